package httpmw_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/go-chi/chi/v5/middleware"

	"github.com/pglimit/pglimit/httpmw"
	"github.com/pglimit/pglimit/internal/testdb"
)

// describeWriter answers with what its writer can do.
func describeWriter(w http.ResponseWriter, _ *http.Request) {
	_, flusher := w.(http.Flusher)
	_, hijacker := w.(http.Hijacker)
	_, pusher := w.(http.Pusher)
	_, notifier := w.(interface{ CloseNotify() <-chan bool })
	c, later := http.NewResponseController(w), time.Now().Add(time.Minute)
	fmt.Fprint(w, flusher, hijacker, pusher, notifier, c.SetReadDeadline(later), c.SetWriteDeadline(later), c.EnableFullDuplex(), c.Flush())
}

func TestWriterCanDoWhatItCanWithoutTheMiddleware(t *testing.T) {
	t.Parallel()
	limited := newRig(t).middleware(httpmw.Config{}).Handler(http.HandlerFunc(describeWriter))
	for name, above := range map[string]func(http.Handler) http.Handler{
		"the server's":     middleware.NoCache,
		"TimeoutHandler's": func(next http.Handler) http.Handler { return http.TimeoutHandler(next, time.Minute, "") },
		"chi's": func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				next.ServeHTTP(middleware.NewWrapResponseWriter(w, r.ProtoMajor), r)
			})
		},
	} {
		for _, http2 := range []bool{false, true} {
			want := fetch(t, listen(t, above(http.HandlerFunc(describeWriter)), http2), "GET /", "").Body.String()
			got := fetch(t, listen(t, above(limited), http2), "GET /", "").Body.String()
			equal(t, fmt.Sprintf("%s writer, HTTP/2 %t", name, http2), got, want)
		}
	}
}

func TestFlushReachesTheClientBeforeTheHandlerReturns(t *testing.T) {
	t.Parallel()
	mw := newRig(t).middleware(httpmw.Config{})
	for _, http2 := range []bool{false, true} {
		server := listen(t, mw.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(w, "event")
			flusher, _ := w.(http.Flusher)
			flusher.Flush()
			<-r.Context().Done()
		})), http2)
		response, err := server.Client().Get(server.URL)
		testdb.Require(t, err)
		line, _ := bufio.NewReader(response.Body).ReadString('\n')
		response.Body.Close()
		equal(t, "first line", line, "event\n")
		equal(t, "limit", response.Header.Get("X-RateLimit-Limit"), "600")
	}
}

func TestHijack(t *testing.T) {
	t.Parallel()
	server := listen(t, newRig(t).middleware(httpmw.Config{}).Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		hijacker, _ := w.(http.Hijacker)
		conn, _, _ := hijacker.Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 418 Teapot\r\n\r\nraw")
	})), false)
	w := fetch(t, server, "GET /", "")
	expect(t, w, 418)
	equal(t, "body", w.Body.String(), "raw")
}

func TestUploadedFilesAreRemoved(t *testing.T) {
	t.Parallel()
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	part, _ := form.CreateFormFile("upload", "a.bin")
	_, _ = part.Write(make([]byte, 1000))
	testdb.Require(t, form.Close())

	mw := newRig(t).middleware(httpmw.Config{})
	spilled, returned := make(chan string, 1), make(chan struct{}, 1)
	upload := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_ = r.ParseMultipartForm(1)
		file, _, _ := r.FormFile("upload")
		onDisk, _ := file.(*os.File)
		spilled <- onDisk.Name()
		_ = file.Close()
		if r.URL.Path == "/panic" {
			panic("failed")
		}
	})
	router := behind(mw.Handler)
	router.Post("/", upload)
	for name, c := range map[string]struct {
		h    http.Handler
		path string
	}{
		"alone":      {mw.Handler(upload), "/"},
		"in chi":     {router, "/"},
		"panic":      {mw.Handler(upload), "/panic"},
		"StripPorts": {httpmw.StripPorts("X-Forwarded-For")(upload), "/"},
	} {
		server := listen(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			defer func() { _ = recover(); returned <- struct{}{} }()
			c.h.ServeHTTP(w, r)
		}), false)
		fetch(t, server, "POST "+c.path, body.String(), "Content-Type: "+form.FormDataContentType(), "X-Forwarded-For: 192.0.2.7:80")
		<-returned
		_, err := os.Stat(<-spilled)
		equal(t, name+": the file is gone", os.IsNotExist(err), true)
	}
}

func TestOuterMiddlewareSeesTheMatchedPattern(t *testing.T) {
	t.Parallel()
	mux := http.NewServeMux()
	mux.HandleFunc("GET /documents/{id}", ok)
	limited := newRig(t).middleware(httpmw.Config{}).Handler(mux)
	send(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		limited.ServeHTTP(w, r)
		equal(t, "pattern", r.Pattern, "GET /documents/{id}")
	}), "GET /documents/7")
}
