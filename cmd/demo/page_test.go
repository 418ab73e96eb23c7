//go:build browser

package main

import (
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
)

const (
	common    = "#common "
	listRow   = "#routes li:nth-child(1) "
	createRow = "#routes li:nth-child(2) "
	exportRow = "#routes li:nth-child(4) "
	eventRow  = "#routes li:nth-child(5) "
)

func TestPageShowsAFloodAndARaise(t *testing.T) {
	db, demo := start(t, "tiered")
	db.FreezeClock(t, time.Now())
	db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests) VALUES ('key_123', 'standard', 100)`)
	b := open(t, demo.URL, 1200, 800)

	b.click(exportRow + ".send")
	b.await(exportRow+".remaining", "9")
	b.awaitPart("#headers", "x-ratelimit-remaining: 9\n")
	b.await("#body", `{"status":"accepted"}`)

	b.click(listRow + ".flood")
	b.await("#total-denied", "50")
	b.await("#total-admitted", "101")
	b.await("#total-burst", "100")
	b.await("#status", "429 Too Many Requests")
	b.awaitPart("#body", "RATE_LIMIT_EXCEEDED")
	b.awaitPart(listRow+".countdown", "retry in ")
	b.require(`["admitted", "burst", "denied"].every((outcome) => document.querySelector("#chart rect." + outcome))`)

	db.Exec(t, b.text("#sql"))
	b.await(listRow+".limit", "left of 1,100")
	b.await(listRow+".remaining", "1,000")
}

func TestPageWorksByKeyboardAndKeepsAKeyAsText(t *testing.T) {
	db, demo := start(t, "flat")
	b := open(t, demo.URL, 1200, 800)
	const id = `<b>'x"`

	// Tab selects a field's text, so typing replaces it.
	b.do(chromedp.KeyEvent(kb.Tab + kb.Tab + " " + kb.Enter))
	b.awaitPart("#key-problem", `"id" has 0 bytes`)
	b.do(chromedp.KeyEvent(kb.Backspace + id + kb.Enter))
	b.await("#current-key", id)
	b.await("#key-problem", "")
	b.awaitPart("#sql", `'<b>''x"'`)
	b.require(`document.querySelector("#current-key *, #sql *") === null`)

	b.do(chromedp.KeyEvent(kb.Tab + kb.Tab + kb.Tab + kb.Enter))
	b.await(common+".remaining", "599")
	b.awaitPart(common+".countdown", "more in ")
	first := b.text(common + ".countdown")
	b.awaitThat(common+".countdown", first, func(got, first string) bool { return got != first })

	db.Exec(t, b.text("#sql"))
	b.await(common+".limit", "left of 1,200")
	b.require(`document.activeElement.matches("` + listRow + `.send")`)

	b.do(chromedp.KeyEvent(kb.Tab + kb.Enter))
	b.await(listRow+".flood", "Stop")
	b.do(chromedp.KeyEvent(kb.Enter))
	b.await(listRow+".flood", "Flood 1,500")
	b.screenshot("keyboard")

	demo.Kill()
	b.awaitPart("#problem", "does not answer")
}

func TestPageExplainsEachRow(t *testing.T) {
	_, demo := start(t, "tiered")
	b := open(t, demo.URL, 1200, 800)

	b.await(listRow+".budget p", "1,000 left of 1,000 a minute")
	b.await(listRow+".about", "standard Rolling window, for each key and app. ")
	b.await(listRow+".burst-note", "When it runs out, a burst gives the workspace 1,000 more for 10 s.")
	b.await(createRow+".shared", "Shared with POST /v1/office/events.")
	b.await(eventRow+".about", "office.events Fixed window, shared by the workspace's keys. ")
	b.await(eventRow+"[data-policy=write] .shared", "Shared with POST /v1/office/documents.")
	b.await(exportRow+".burst-note", "")

	b.click("#language")
	b.await(listRow+".budget p", "1,000 נותרו מתוך 1,000 בדקה")
	const words = `(words) => JSON.stringify(words, (_, value) => typeof value === "object" ? value : typeof value)`
	same, err := chromedp.Run(b.ctx, chromedp.Evaluate[bool](`Promise.all([import("/page/english.js"), import("/page/hebrew.js")])
		.then(([{english}, {hebrew}]) => new Set([english, {...hebrew, units: {}}].map(`+words+`)).size === 1)`, chromedp.EvalAwaitPromise))
	if err != nil || !same {
		t.Errorf("the two languages do not have the same entries: %v", err)
	}
}

func TestPageSaysWhenTheNextBurstCanOpen(t *testing.T) {
	db, demo := start(t, "tiered")
	clock := db.FreezeClock(t, time.Now())
	db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests) VALUES ('key_123', 'standard', 10), ('key_456', 'standard', 10)`)
	b := open(t, demo.URL, 1200, 800)
	list := request(listCall, demo.NewKey(t, sample.key, sample.workspace))

	demo.Flood(t, 14, list)
	b.await(listRow+".burst-note", "The workspace's burst is open: 6 left for 10 s.")
	demo.Flood(t, 6, list)
	b.await(listRow+".burst-note", "The workspace's burst is over. The next can open in 70 s.")

	// Another key of the workspace has its whole limit, and no burst.
	clock.Advance(25 * time.Second)
	b.createKey("key_456", sample.workspace)
	b.await(listRow+".remaining", "10")
	b.await(listRow+".burst-note", "The workspace's burst is over. The next can open in 45 s.")

	clock.Advance(45 * time.Second)
	b.awaitPart(listRow+".burst-note", "a burst gives the workspace 10 more")
}

func TestPageFloodsOnADoubleClick(t *testing.T) {
	db, demo := start(t, "tiered")
	db.FreezeClock(t, time.Now())
	b := open(t, demo.URL, 1200, 800)
	// chromedp's DoubleClick is only the second of the two clicks.
	doubleClick := func(button chromedp.CSS) { b.do(chromedp.Click(button), chromedp.DoubleClick(button)) }

	doubleClick(exportRow + ".flood")
	b.await("#total-denied", "10")
	b.await(exportRow+".flood", "Flood 20")

	b.click(createRow + ".flood")
	doubleClick(createRow + ".flood")
	if label := b.text(createRow + ".flood"); label != "Flood 380" {
		t.Errorf("after a double click on Stop, the button reads %q", label)
	}

	// The button has the focus, and Enter is held down.
	// chromedp's KeyEvent would type the character even if the page cancels the key.
	for _, repeat := range []bool{false, true} {
		_, err := chromedp.Call(b.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{
			Type: input.DispatchKeyEventTypeKeyDown, Key: "Enter", Text: "\r", AutoRepeat: new(repeat),
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	b.await(createRow+".flood", "Stop")
}

func TestPageIsTrueOfAZeroLimitAndASuspension(t *testing.T) {
	db, demo := start(t, "tiered")
	b := open(t, demo.URL, 1200, 800)

	db.Exec(t, `INSERT INTO pglimit.overrides (key, policy, max_requests) VALUES ('key_123', 'standard', 0)`)
	b.await(listRow+".countdown", "the limit is 0: waiting will not help")
	b.await(listRow+".burst-note", "")

	db.Exec(t, `UPDATE pglimit.policies SET suspended = true WHERE name = 'bulk'`)
	b.click(exportRow + ".send")
	b.await(exportRow+".countdown", "suspended: nothing is denied")
	b.await(exportRow+".remaining", "∞")
	b.await("#sql-purpose", "Resume the policy")
	b.screenshot("zero-and-suspended")

	b.click("#copy")
	db.Exec(t, b.eval("getSelection()"))
	b.await(exportRow+".limit", "left of 10")
}

func TestPageRemembersItsLanguageAndKey(t *testing.T) {
	_, demo := start(t, "flat")
	b := open(t, demo.URL, 1200, 800)
	b.createKey("key_456", "globex")
	b.click(listRow + ".send")
	b.await(common+".remaining", "599")
	b.click("#language")

	b.do(chromedp.Reload())
	b.await("#current-key", "key_456")
	b.await("#routes-title", "נתיבים")
	b.require(`document.querySelector("#key-id").value === "key_456" && document.querySelector("#workspace").value === "globex"`)

	for _, stored := range []string{`{"id":" "}`, `{"id":7}`, `{`} {
		b.eval(fmt.Sprintf(`localStorage.setItem("pglimit.key", %q)`, stored))
		b.do(chromedp.Reload())
		b.await("#current-key", sample.key)
	}
}

func TestPageInHebrewOnANarrowScreen(t *testing.T) {
	db, demo := start(t, "tiered")
	db.FreezeClock(t, time.Now())
	b := open(t, demo.URL, 320, 640)
	const fits = `document.documentElement.scrollWidth <= innerWidth`
	b.require(fits)
	b.screenshot("narrow")

	b.click("#language")
	b.await("#routes-title", "נתיבים")
	b.click(exportRow + ".flood")
	b.await("#total-denied", "10")
	b.require(`/^[א-ת]/.test(document.querySelector("#message").textContent)`)
	b.require(`["main", "#message"].every((s) => document.querySelector(s).matches(":dir(rtl)"))`)
	b.require(`["#sql", "#response", "#routes code"].every((s) => document.querySelector(s).matches(":dir(ltr)"))`)
	b.require(`[...document.querySelectorAll("[data-text]")].every((element) => element.textContent)`)
	b.require(fits)
	b.screenshot("narrow-hebrew")
	b.do(chromedp.EmulateViewport(1200, 800))
	b.screenshot("wide-hebrew")
}
