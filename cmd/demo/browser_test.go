//go:build browser

package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
)

var screenshots = flag.String("screenshots", "", "`folder` to save pictures of the page in")

// A tab shows a demo's page in a real Chromium.
type tab struct {
	t   *testing.T
	ctx context.Context
}

// open loads the page, and waits until it shows the sample key.
func open(t *testing.T, url string, width, height int64) tab {
	t.Helper()
	b := load(t, url, width, height)
	b.await("#current-key", sample.key)
	return b
}

// load fails the test on any exception, and on anything that the page's
// security policy blocks, such as a file from elsewhere.
func load(t *testing.T, url string, width, height int64) tab {
	t.Helper()
	ctx, closeBrowser := chromedp.NewContext(context.Background(), chromedp.WithAllocatorOptions(
		chromedp.DisableGPU, chromedp.Flag("disable-component-update", true), chromedp.Flag("accept-lang", "en-US")))
	b := tab{t, ctx}
	messages, done := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(done)
		for m, err := range messages {
			if err == nil && (m.IsException() || m.Source == "security") {
				t.Errorf("console: %s", m)
			}
		}
	}()
	t.Cleanup(func() {
		closeBrowser()
		<-done
	})
	b.do(chromedp.EmulateViewport(width, height), chromedp.Navigate(url))
	return b
}

func (b tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, time.Minute)
	defer cancel()
	if err := chromedp.Do(ctx, steps...); err != nil {
		b.t.Fatal(err)
	}
}

func (b tab) eval(expression string) string {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	if err != nil {
		b.t.Fatalf("%s: %v", expression, err)
	}
	return value
}

func (b tab) require(condition string) {
	b.t.Helper()
	if b.eval(condition) != "true" {
		b.t.Errorf("false: %s", condition)
	}
}

// text returns what a reader sees of an element: nothing if it is hidden, a
// plain space for a no-break one, and no marks of direction.
func (b tab) text(selector string) string {
	b.t.Helper()
	text := b.eval(fmt.Sprintf(`((e) => e?.checkVisibility() ? e.textContent : "")(document.querySelector(%q))`, selector))
	return strings.NewReplacer("\u00a0", " ", "\u2066", "", "\u2069", "").Replace(text)
}

func (b tab) awaitThat(selector, want string, matches func(got, want string) bool) {
	b.t.Helper()
	for deadline := time.Now().Add(time.Minute); !matches(b.text(selector), want); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.t.Fatalf("%s reads %q, want %q", selector, b.text(selector), want)
		}
	}
}

func (b tab) await(selector, want string) {
	b.t.Helper()
	b.awaitThat(selector, want, func(got, want string) bool { return got == want })
}

func (b tab) awaitPart(selector, want string) {
	b.t.Helper()
	b.awaitThat(selector, want, strings.Contains)
}

func (b tab) click(selector string) {
	b.t.Helper()
	b.do(chromedp.Click(chromedp.CSS(selector)))
}

func (b tab) set(selector, value string) {
	b.t.Helper()
	b.eval(fmt.Sprintf(`document.querySelector(%q).value = %q`, selector, value))
}

func (b tab) createKey(id, workspace string) {
	b.t.Helper()
	b.set("#key-id", id)
	b.set("#workspace", workspace)
	b.click("#key-form button")
	b.await("#current-key", id)
}

// flood floods a row's route, and waits for the end.
func (b tab) flood(row string) {
	b.t.Helper()
	label := b.text(row + ".flood")
	b.click(row + ".flood")
	b.await(row+".flood", label)
}

func (b tab) screenshot(name string) {
	b.t.Helper()
	if *screenshots == "" {
		return
	}
	time.Sleep(500 * time.Millisecond) // The meters glide.
	picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
	if err == nil {
		err = os.WriteFile(filepath.Join(*screenshots, name+".png"), picture, 0o644)
	}
	if err != nil {
		b.t.Fatal(err)
	}
}
