package retry_test

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
)

// downloadData returns n bytes that differ for each version.
func downloadData(version byte, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{version}).Read(data)
	return data
}

// downloadFile serves data with ranges, and with headers given as name, value, ….
func downloadFile(data []byte, header ...string) httpHandler {
	return func(_ int, w http.ResponseWriter, r *http.Request) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		modified, _ := http.ParseTime(w.Header().Get("Last-Modified"))
		http.ServeContent(w, r, "file.bin", modified, bytes.NewReader(data))
	}
}

// A downloadCutter passes on the start of a response, and then calls cut and aborts.
type downloadCutter struct {
	http.ResponseWriter
	left int
	cut  func()
}

func (c *downloadCutter) Write(p []byte) (int, error) {
	n, err := c.ResponseWriter.Write(p[:min(len(p), c.left)])
	if c.left -= n; n < len(p) {
		c.ResponseWriter.(http.Flusher).Flush()
		c.cut()
		panic(http.ErrAbortHandler)
	}
	return n, err
}

// downloadCut makes each response of rt break with errDownloadCut after so many bytes.
// It adds what it passes on to fetched.
func downloadCut(rt http.RoundTripper, after func() int, fetched *atomic.Int32) http.RoundTripper {
	return httpFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := rt.RoundTrip(req)
		if err != nil {
			return nil, err
		}
		body, _ := io.ReadAll(resp.Body)
		n := min(after(), len(body))
		fetched.Add(int32(n))
		resp.Body = io.NopCloser(bytes.NewReader(body))
		if n < len(body) {
			resp.Body = io.NopCloser(io.MultiReader(bytes.NewReader(body[:n]), iotest.ErrReader(errDownloadCut)))
		}
		return resp, nil
	})
}

var errDownloadCut = fmt.Errorf("cut: %w", io.ErrUnexpectedEOF)

// downloadThrough returns a Transport to a stub whose responses break after so many bytes.
func downloadThrough(after int, handle httpHandler) (*retry.Transport, *httpStub) {
	stub := &httpStub{handle: handle}
	return httpTransport(downloadCut(stub, func() int { return after }, new(atomic.Int32))), stub
}

func TestDownloadResumesOnSockets(t *testing.T) {
	data := downloadData(1, 200_000)
	httpBoth(t, func(t *testing.T, proto string) {
		for _, stall := range []bool{false, true} {
			s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
				downloadFile(data, "Etag", `"1"`)(n, &downloadCutter{w, 30_000, func() {
					if stall {
						<-r.Context().Done()
					}
				}}, r)
			})
			rt := retry.Custom(s.base)
			rt.Policy, rt.MaxInFlight = retry.Policy{Base: time.Microsecond, MaxAttempts: 20}, 1
			if stall {
				rt.StallTimeout = 30 * time.Millisecond
			}
			httpGet(t, rt, s.URL).want(t, 200, string(data))
			httpDo(rt, httpRequest(t, "GET", s.URL, nil, "Range", "bytes=1000-99999")).want(t, 206, string(data[1000:100_000]))
		}
	})
}

func TestDownloadResumesUnderEveryCaller(t *testing.T) {
	data := downloadData(1, 10_000)
	var fetched atomic.Int32
	stub := &httpStub{handle: downloadFile(data, "Etag", `"1"`)}
	link := downloadCut(stub, func() int { return 1000 }, &fetched)
	callers := map[string]func() ([]byte, error){}
	for name, c := range clientShapes(link) {
		callers["Client with "+name] = func() ([]byte, error) { return c.Get(t.Context(), httpURL) }
	}
	for name, rt := range map[string]http.RoundTripper{"Transport": httpTransport(link), "nested": httpTransport(httpWrap(httpTransport(link)))} {
		callers[name] = func() ([]byte, error) { got := httpGet(t, rt, httpURL); return []byte(got.body), got.err }
	}
	for name, get := range callers {
		stub.hits.Store(0)
		fetched.Store(0)
		if got, err := get(); !bytes.Equal(got, data) || err != nil {
			t.Errorf("%s: got %d bytes, %v", name, len(got), err)
		}
		httpCount(t, name+": sends", &stub.hits, 10)
		httpCount(t, name+": bytes fetched", &fetched, len(data))
	}
}

func TestEachResumeIsAnAttempt(t *testing.T) {
	data := downloadData(1, 3000)
	file := downloadFile(data, "Etag", `"1"`)
	var asked []string
	rt, _ := downloadThrough(1000, func(n int, w http.ResponseWriter, r *http.Request) {
		asked = append(asked, r.Header.Get("Range")+r.Header.Get("If-Range"))
		httpInTurn(file, httpStatus(503, ""), file)(n, w, r)
	})
	var admitted, retries atomic.Int32
	rt.Limiter = limiterFunc(func(context.Context) error { admitted.Add(1); return nil })
	rt.Policy.OnRetry = func(context.Context, retry.Event) { retries.Add(1) }
	req := httpRequest(t, "GET", httpURL, nil)
	httpDo(rt, req).want(t, 200, string(data))
	if want := []string{"", `bytes=1000-"1"`, `bytes=1000-"1"`, `bytes=2000-"1"`}; !slices.Equal(asked, want) || len(req.Header) != 0 {
		t.Errorf("asked for %q, and left the request with %v", asked, req.Header)
	}
	httpCount(t, "admitted", &admitted, 4)
	httpCount(t, "retries", &retries, 3)
}

func TestDownloadResumesTheCallersRange(t *testing.T) {
	data := downloadData(1, 5000)
	for spec, want := range map[string][]byte{"500-3999": data[500:4000], "500-": data[500:], "-2500": data[2500:], "0-99999": data} {
		rt, _ := downloadThrough(1000, downloadFile(data, "Etag", `"1"`))
		httpDo(rt, httpRequest(t, "GET", httpURL, nil, "Range", "bytes="+spec)).want(t, 206, string(want))
	}
}

func TestWhichDownloadsResume(t *testing.T) {
	const old, now = "Mon, 04 Jan 2027 11:00:00 GMT", "Mon, 04 Jan 2027 12:00:00 GMT"
	data, other := downloadData(1, 1500), downloadData(2, 1500)
	file := downloadFile(data, "Etag", `"1"`)
	without := func(name string, handle httpHandler) httpHandler {
		return func(n int, w http.ResponseWriter, r *http.Request) { r.Header.Del(name); handle(n, w, r) }
	}
	part := func(contentRange string, body []byte, header ...string) httpHandler {
		return httpStatus(206, string(body), append(header, "Etag", `"1"`, "Content-Range", contentRange)...)
	}
	chunked := httpStatus(200, string(data), "Etag", `"1"`)
	dated := downloadFile(data, "Last-Modified", old, "Date", now)
	for name, c := range map[string]struct {
		answers []httpHandler // the last is asked for, and no more
		whole   bool
	}{
		"a strong tag":        {[]httpHandler{file, file}, true},
		"an old date":         {[]httpHandler{dated, dated}, true},
		"an unknown length":   {[]httpHandler{chunked, file}, true},
		"less than was asked": {[]httpHandler{file, part("bytes 1000-1299/1500", data[1000:1300]), file}, true},
		"more than it says":   {[]httpHandler{file, part("bytes 1000-1499/1500", slices.Concat(data[1000:], other[:9]))}, true},
		"a stored encoding": {[]httpHandler{
			httpStatus(200, string(data), "Etag", `"1"`, "Content-Encoding", "gzip", "Content-Length", "1500"),
			part("bytes 1000-1499/1500", data[1000:], "Content-Encoding", "gzip"),
		}, true},

		"no validator":           {[]httpHandler{downloadFile(data)}, false},
		"a weak tag":             {[]httpHandler{downloadFile(data, "Etag", `W/"1"`, "Last-Modified", old, "Date", now)}, false},
		"a recent date":          {[]httpHandler{downloadFile(data, "Last-Modified", now, "Date", now)}, false},
		"no ranges":              {[]httpHandler{httpStatus(200, string(data), "Etag", `"1"`, "Accept-Ranges", "none")}, false},
		"trailers":               {[]httpHandler{httpStatus(200, string(data), "Etag", `"1"`, "Trailer", "Sum", "Sum", "42")}, false},
		"compressed on the way":  {[]httpHandler{httpStatus(200, string(data), "Etag", `"1"`, "Content-Encoding", "gzip")}, false},
		"a changed file":         {[]httpHandler{file, downloadFile(other, "Etag", `"2"`)}, false},
		"If-Range is ignored":    {[]httpHandler{file, without("If-Range", downloadFile(other, "Etag", `"2"`))}, false},
		"a date that is ignored": {[]httpHandler{dated, without("If-Range", downloadFile(other, "Last-Modified", now))}, false},
		"Range is ignored":       {[]httpHandler{file, without("Range", file)}, false},
		"a part with no tag":     {[]httpHandler{file, without("If-Range", downloadFile(other))}, false},
		"a 416":                  {[]httpHandler{file, httpStatus(416, "", "Etag", `"1"`)}, false},
		"a 404":                  {[]httpHandler{file, httpStatus(404, "")}, false},
		"another offset":         {[]httpHandler{file, part("bytes 999-1499/1500", data[999:])}, false},
		"another length":         {[]httpHandler{file, part("bytes 1000-1499/1600", other[1000:])}, false},
		"never a length":         {[]httpHandler{chunked, part("bytes 1000-1199/*", data[1000:1200])}, false},
		"another encoding":       {[]httpHandler{file, part("bytes 1000-1499/1500", other[1000:], "Content-Encoding", "br")}, false},
		"a length that differs":  {[]httpHandler{file, part("bytes 1000-1499/1500", other[:600], "Content-Length", "600")}, false},
	} {
		rt, stub := downloadThrough(1000, httpInTurn(c.answers...))
		if got := httpGet(t, rt, httpURL); c.whole && (got.err != nil || got.body != string(data)) ||
			!c.whole && (got.err != errDownloadCut || got.body != string(data[:1000])) { //nolint:errorlint // the very error
			t.Errorf("%s: got %d bytes, %v", name, len(got.body), got.err)
		}
		httpCount(t, name+": sends", &stub.hits, len(c.answers))
	}
}

func TestDownloadIsNotResumed(t *testing.T) {
	for name, change := range map[string]func(*retry.Transport, *http.Request){
		"for a POST":      func(_ *retry.Transport, req *http.Request) { req.Method = http.MethodPost },
		"in one attempt":  func(rt *retry.Transport, _ *http.Request) { rt.Policy.MaxAttempts = 1 },
		"against RetryIf": func(rt *retry.Transport, _ *http.Request) { rt.Policy.RetryIf = func(error) bool { return false } },
		"past a quota":    func(rt *retry.Transport, _ *http.Request) { rt.Limiter = retry.NewQuota(time.Hour, 1) },
	} {
		rt, stub := downloadThrough(1000, downloadFile(downloadData(1, 1500), "Etag", `"1"`))
		req := httpRequest(t, "GET", httpURL, nil)
		change(rt, req)
		if got := httpDo(rt, req); !errors.Is(got.err, errDownloadCut) {
			t.Errorf("%s: got %d bytes, %v", name, len(got.body), got.err)
		}
		httpCount(t, name+": sends", &stub.hits, 1)
	}
}

func TestDownloadThatNetHTTPDecompressesIsNotResumed(t *testing.T) {
	var zipped bytes.Buffer
	data, zip := downloadData(1, 50_000), gzip.NewWriter(&zipped)
	_, _ = zip.Write(data)
	zip.Close()
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
			downloadFile(zipped.Bytes(), "Etag", `"1"`, "Content-Encoding", "gzip")(n, &downloadCutter{w, 30_000, func() {}}, r)
		})
		if got := httpGet(t, httpTransport(s.base), s.URL); got.err == nil || !strings.HasPrefix(string(data), got.body) {
			t.Errorf("got %d bytes, %v", len(got.body), got.err)
		}
		httpCount(t, "sends", &s.hits, 1)
	})
}

func TestDownloadThatMakesNoProgressGivesUp(t *testing.T) {
	file := downloadFile(downloadData(1, 100_000), "Etag", `"1"`)
	for name, c := range map[string]struct {
		after  int
		handle httpHandler
	}{"a byte at a time": {1, file}, "no byte": {0, file}, "an outage": {1000, httpInTurn(file, httpStatus(503, ""))}} {
		rt, stub := downloadThrough(c.after, c.handle)
		_, err := clientOver(rt).Get(t.Context(), httpURL)
		loopWantIs(t, err, retry.ErrExhausted, errDownloadCut)
		httpCount(t, name+": sends", &stub.hits, 3)
	}
}

func TestClientStartsAgainWhenTheFileHasChanged(t *testing.T) {
	second := downloadData(2, 900)
	rt, stub := downloadThrough(1000, httpInTurn(downloadFile(downloadData(1, 1500), "Etag", `"1"`), downloadFile(second, "Etag", `"2"`)))
	if got, err := clientOver(rt).Get(t.Context(), httpURL); !bytes.Equal(got, second) || err != nil {
		t.Errorf("got %d bytes, %v", len(got), err)
	}
	httpCount(t, "sends", &stub.hits, 3)
}

func TestClientResumesTheFileThatReplacedAnother(t *testing.T) {
	second := downloadData(2, 5000)
	rt, stub := downloadThrough(1000, httpInTurn(downloadFile(downloadData(1, 5000), "Etag", `"1"`), downloadFile(second, "Etag", `"2"`)))
	if got, err := clientOver(rt).Get(t.Context(), httpURL); !bytes.Equal(got, second) || err != nil {
		t.Errorf("got %d bytes, %v", len(got), err)
	}
	httpCount(t, "sends", &stub.hits, 2+5)
}

func TestClientAsksForTheRestOnceIfRangesAreIgnored(t *testing.T) {
	rt, stub := downloadThrough(1000, httpStatus(200, string(downloadData(1, 1500)), "Etag", `"1"`))
	_, err := clientOver(rt).Get(t.Context(), httpURL)
	loopWantIs(t, err, retry.ErrExhausted, errDownloadCut)
	httpCount(t, "sends", &stub.hits, 1+httpQuick.MaxAttempts)
}

func TestDownloadEndsWithItsCaller(t *testing.T) {
	for _, name := range []string{"Close", "cancel", "deadline"} {
		loopRun(t, name, func(t *testing.T) {
			rt, stub := downloadThrough(1000, httpInTurn(downloadFile(downloadData(1, 1500), "Etag", `"1"`), httpHang))
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			start := time.Now()
			resp, err := rt.RoundTrip(httpRequest(t, "GET", httpURL, nil).WithContext(ctx))
			if err != nil {
				t.Fatal(err)
			}
			time.AfterFunc(time.Second, map[string]func(){"Close": func() { resp.Body.Close() }, "cancel": cancel, "deadline": func() {}}[name])
			_, err = io.ReadAll(resp.Body)
			if took := time.Since(start); err == nil || os.IsTimeout(err) != (name == "deadline") || name != "deadline" && took != time.Second {
				t.Errorf("got %v after %v", err, took)
			}
			httpCount(t, "sends", &stub.hits, 2)
		})
	}
}

// Servers cut, fail, change the file, and ignore Range or If-Range, all at random.
func TestDownloadGivesTrueBytesOrAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		wholes, errs := 0, 0
		for seed := range uint64(1500) {
			rng := rand.New(rand.NewPCG(seed, 12))
			size, version, first := 1+rng.IntN(6000), byte(1), byte(0)
			validator := []string{`"%d"`, `"%d"`, `"%d"`, `W/"%d"`}[rng.IntN(4)]
			var fetched atomic.Int32
			rt := httpTransport(downloadCut(httpFunc(func(req *http.Request) (*http.Response, error) {
				req = req.Clone(req.Context())
				switch rng.IntN(14) {
				case 0:
					return nil, io.EOF
				case 1:
					return &http.Response{StatusCode: http.StatusServiceUnavailable, Body: http.NoBody}, nil
				case 2:
					version++
				case 3:
					version++
					req.Header.Del("If-Range")
				case 4:
					if first != 0 {
						req.Header.Del("Range")
					}
				}
				first = cmp.Or(first, version)
				w := httptest.NewRecorder()
				downloadFile(downloadData(version, size), "Etag", fmt.Sprintf(validator, version))(0, w, req)
				resp := w.Result()
				if rng.IntN(4) == 0 {
					resp.ContentLength = -1
				}
				return resp, nil
			}), func() int { return rng.IntN(3000) }, &fetched))
			req, from, to := httpRequest(t, "GET", httpURL, nil), 0, size
			if rng.IntN(3) == 0 {
				from = rng.IntN(size)
				to = from + 1 + rng.IntN(size-from)
				req.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", from, to-1))
			}
			got := httpDo(rt, req)
			switch want := string(downloadData(first, size)[from:to]); {
			case got.status/100 != 2:
			case got.err == nil && got.body == want:
				wholes++
			case got.err != nil && strings.HasPrefix(want, got.body):
				errs++
			default:
				t.Fatalf("seed %d: got %d of %d bytes, %v", seed, len(got.body), len(want), got.err)
			}
		}
		if wholes < 750 || errs < 100 {
			t.Errorf("%d whole and %d broken: too few to show anything", wholes, errs)
		}
	})
}
