//go:build browser

package main

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/pglimit/pglimit/internal/testdb"
)

const (
	completeRow   = "#routes li:nth-child(2) "
	slowExportRow = "#routes li:nth-child(3) "

	rateBudget    = "[data-policy=rate] "
	monthlyBudget = "[data-policy=monthly] "
)

func TestPageShowsEachMeteredLimit(t *testing.T) {
	db, demo := start(t, "metered")
	db.FreezeClock(t, midMonth)
	b := open(t, demo.URL, 1200, 800)
	b.await(common+rateBudget+"p", "10 left of 10 a second")
	b.await(common+monthlyBudget+"p", "500 left of 500 a month")
	b.await(completeRow+".budget p", "10,000 left of 10,000 tokens a minute")
	b.await(slowExportRow+".budget p", "3 left of 3 exports at a time")

	b.click(completeRow + ".send")
	b.await("#status", "200 OK")
	var reply struct{ Tokens int }
	testdb.Require(t, json.Unmarshal([]byte(b.text("#body")), &reply))
	b.await(completeRow+".remaining", fmt.Sprintf("9,%03d", 1000-reply.Tokens))
	b.await(monthlyBudget+".remaining", "499")
	b.await(rateBudget+".countdown", "refilling")
	b.await(monthlyBudget+".countdown", "more in 17 days")

	b.eval(`[1, 2, 3, 4].forEach(() => document.querySelector("` + slowExportRow + `.send").click())`)
	b.await(slowExportRow+".countdown", "3 in progress")
	b.await("#total-denied", "1")
	b.await(slowExportRow+".countdown", "0 in progress")

	b.flood(listRow)
	b.await("#total-admitted", "10")
	b.await(rateBudget+".remaining", "0")
	b.await(monthlyBudget+".remaining", "490")
}

func TestPageChangesAPlanAndBlocksAKey(t *testing.T) {
	db, demo := start(t, "metered")
	b := open(t, demo.URL, 320, 640)
	b.await("#current-plan", "free")
	b.screenshot("metered-narrow")

	b.set("#plan", "pro")
	b.click("#key-form button")
	b.await(rateBudget+".limit", "left of 100")
	b.do(chromedp.Reload())
	b.await("#current-plan", "pro")
	b.require(`document.querySelector("#plan").value === "pro"`)

	b.set("#sql-policy", monthlyPolicy)
	b.awaitPart("#sql", "plan => 'pro', policy => 'monthly'")
	db.Exec(t, b.text("#sql"))
	b.await(monthlyBudget+".limit", "left of 100,500")

	db.Exec(t, b.text("#block-sql"))
	b.awaitPart("#problem", "is blocked")
	b.await(rateBudget+".countdown", "blocked")
	b.await("#copy", "")
	b.click(listRow + ".send")
	b.await("#status", "403 Forbidden")
	b.await("#total-denied", "1")
	b.screenshot("blocked-narrow")

	db.Exec(t, b.text("#block-sql"))
	b.await("#problem", "")
	b.await("#block-purpose", "Block this key")

	db.Exec(t, `SELECT pglimit.block(workspace => $1)`, sample.workspace)
	b.await("#block-purpose", "Unblock this key's workspace")
	db.Exec(t, b.text("#block-sql"))
	b.await("#problem", "")
	b.click(listRow + ".send")
	b.await("#status", "200 OK")

	b.click("#language")
	b.await(completeRow+".window", "טוקנים בדקה")
	b.require(`document.documentElement.scrollWidth <= innerWidth`)
	b.screenshot("metered-narrow-hebrew")
	b.do(chromedp.EmulateViewport(1200, 800))
	b.screenshot("metered-wide-hebrew")
}

func TestPagePictureForTheManual(t *testing.T) {
	if *screenshots == "" {
		t.Skip("only with -screenshots")
	}
	_, demo := start(t, "metered")
	b := open(t, demo.URL, 1200, 800)

	for _, row := range []string{listRow, listRow, completeRow} {
		b.flood(row)
		time.Sleep(3 * time.Second)
	}
	b.click(slowExportRow + ".send")
	b.click(slowExportRow + ".send")
	b.click(completeRow + ".send")
	b.await(slowExportRow+".countdown", "2 in progress")
	b.screenshot("demo")
}
