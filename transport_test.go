package retry_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

func TestTransportRepeatsOnlyWhatIsSafe(t *testing.T) {
	const never, ifSafe, always = 0, 1, 2
	failures := map[string]struct {
		answer httpHandler
		retry  int
	}{
		"reset":         {httpAbort, ifSafe},
		"400":           {httpStatus(400, ""), never},
		"403":           {httpStatus(403, ""), never},
		"403 throttled": {httpStatus(403, "", "Retry-After", "0"), always},
		"404":           {httpStatus(404, ""), never},
		"408":           {httpStatus(408, ""), ifSafe},
		"409 invited":   {httpStatus(409, "", "X-Should-Retry", "true"), always},
		"429":           {httpStatus(429, ""), always},
		"429 forbidden": {httpStatus(429, "", "X-Should-Retry", "false"), never},
		"500":           {httpStatus(500, ""), ifSafe},
		"500 invited":   {httpStatus(500, "", "Stripe-Should-Retry", "true"), always},
		"500 forbidden": {httpStatus(500, "", "Stripe-Should-Retry", "false"), never},
		"501":           {httpStatus(501, ""), never},
		"502":           {httpStatus(502, ""), ifSafe},
		"503":           {httpStatus(503, "", "Retry-After", "0"), ifSafe},
		"504":           {httpStatus(504, ""), ifSafe},
		"413":           {httpStatus(413, ""), never},
		"413 for now":   {httpStatus(413, "", "Retry-After", "0"), always},
		"520":           {httpStatus(520, ""), ifSafe},
		"521":           {httpStatus(521, ""), ifSafe},
		"522":           {httpStatus(522, ""), ifSafe},
		"523":           {httpStatus(523, ""), ifSafe},
		"524":           {httpStatus(524, ""), ifSafe},
		"525":           {httpStatus(525, ""), never},
		"409":           {httpStatus(409, ""), never},
		"400 by code":   {httpStatus(400, `{"__type":"ThrottlingException"}`), always},
		"403 by code":   {httpStatus(403, googleThrottle), always},
		"403 Discord":   {httpStatus(403, "", "X-RateLimit-Bucket", "b", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset-After", "0.001"), never},
		"429 no credit": {httpStatus(429, openAINoCredit), never},
		"429 in part":   {httpStatus(429, `{"took":3,"updated":7,"batches":1,"failures":[{"status":429}]}`), ifSafe},
		"529":           {httpStatus(529, ""), always},
		"200 invited":   {httpStatus(200, "", "X-Should-Retry", "true"), never},
		"302":           {httpStatus(302, "", "Location", "/", "Retry-After", "0"), never},
	}
	requests := []struct {
		method, body string
		header       []string
		safe         bool
	}{
		{"GET", "", nil, true},
		{"PUT", "data", nil, true},
		{"DELETE", "", nil, true},
		{"QUERY", "data", nil, true},
		{"POST", "data", []string{"Idempotency-Key", "k"}, true},
		{"POST", "data", []string{"X-Idempotency-Key", "k"}, true},
		{"POST", "data", []string{"Named-Safe", "1"}, true},
		{"POST", "data", []string{"Idempotency-Key", ""}, false},
		{"POST", "data", nil, false},
		{"POST", "", nil, false},
		{"PATCH", "data", nil, false},
	}
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, httpFailFirst(func(n int, w http.ResponseWriter, r *http.Request) {
			failures[r.Header.Get("Failure")].answer(n, w, r)
		}))
		for name, failure := range failures {
			for _, r := range requests {
				s.hits.Store(0)
				rt := httpTransport(s.base)
				rt.Idempotent = func(req *http.Request) bool { return req.Header.Get("Named-Safe") != "" }
				got := httpDo(rt, httpRequest(t, r.method, s.URL, httpPayload(r.body), append(r.header, "Failure", name)...))
				sends := 1
				if failure.retry == always || failure.retry == ifSafe && r.safe {
					sends = 2
					got.want(t, 200, r.body)
				}
				httpCount(t, fmt.Sprint(r, " after ", name), &s.hits, sends)
			}
		}
	})
}

func TestTransportZeroValue(t *testing.T) {
	t.Parallel()
	for _, rt := range []*retry.Transport{{}, retry.Default(), retry.Custom(nil, rate.NewLimiter(rate.Inf, 0))} {
		s := httpServe(t, "h1", httpFailFirst(httpStatus(503, "")))
		httpDo(rt, httpRequest(t, "PUT", s.URL, httpPayload("data"))).want(t, 200, "data")
	}
}

// httpRefusingAddr is a port that nobody listens on, or can: one end of our own connection.
func httpRefusingAddr(t *testing.T, s *httpServer) string {
	conn, err := net.Dial("tcp", s.Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn.LocalAddr().String()
}

func TestTransportRetriesPostThatNeverLeft(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		for _, body := range []io.Reader{httpPayload("data"), &httpBody{Reader: httpPayload("data")}} {
			s := httpServe(t, proto, func(_ int, w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
			refusing, dial := httpRefusingAddr(t, s), s.base.DialContext
			var dials atomic.Int32
			s.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
				if dials.Add(1) < 3 {
					addr = refusing
				}
				return dial(ctx, network, addr)
			}
			httpDo(httpTransport(s.base), httpRequest(t, "POST", s.URL, body)).want(t, 200, "data")
			httpCount(t, "sends", &s.hits, 1)
		}
	})
}

// An httpDyingConn fails one write when told to, as if it had died while idle.
type httpDyingConn struct {
	net.Conn
	die *atomic.Bool
}

func (c *httpDyingConn) Write(p []byte) (int, error) {
	if c.die.Swap(false) {
		return 0, io.ErrClosedPipe
	}
	return c.Conn.Write(p)
}

func TestTransportKeepsResendOfUnwrittenPost(t *testing.T) {
	t.Parallel()
	for _, proto := range []string{"h1", "h1-tls"} {
		s := httpServe(t, proto, httpFailFirst(httpStatus(200, "")))
		var die atomic.Bool
		dial := s.base.DialContext
		s.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dial(ctx, network, addr)
			return &httpDyingConn{conn, &die}, err
		}
		rt := httpTransport(s.base)
		httpGet(t, rt, s.URL).want(t, 200, "")
		die.Store(true)
		httpDo(rt, httpRequest(t, "POST", s.URL, httpPayload("data"))).want(t, 200, "data")
		httpCount(t, proto+" sends", &s.hits, 2)
	}
}

func TestTransportSurvivesClosedIdleConnections(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, httpStatus(200, "ok"))
		rt := httpTransport(s.base)
		for range 10 { // net/http itself would not resend a PUT
			httpDo(rt, httpRequest(t, "PUT", s.URL, httpPayload("data"))).want(t, 200, "ok")
			s.CloseClientConnections()
		}
	})
}

func TestTransportHTTP2Frames(t *testing.T) {
	t.Parallel()
	const forever = 50
	hintThenReset := func(conn net.Conn, stream uint32) {
		h2Write(conn, h2Headers, h2EndHeaders, stream, 0x08, 3, '1', '0', '3') // :status, as a literal
		h2ResetWith(h2ProtocolError)(conn, stream)
	}
	for _, c := range []struct {
		name         string
		answer       h2Answer
		failures     int
		method, body string
		wrapped      bool
		ok           bool
		min, max     int32 // sends
	}{
		{"protocol error", h2ResetWith(h2ProtocolError), forever, "POST", "data", false, false, 1, 1},
		{"protocol error", h2ResetWith(h2ProtocolError), forever, "POST", "data", true, false, 1, 1},
		{"protocol error", h2ResetWith(h2ProtocolError), forever, "POST", "", false, false, 1, 1},
		{"protocol error", h2ResetWith(h2ProtocolError), forever, "POST", "", true, false, 1, 1},
		{"protocol error", h2ResetWith(h2ProtocolError), forever, "GET", "", false, false, 3, 6},
		{"protocol error", h2ResetWith(h2ProtocolError), forever, "PUT", "data", true, false, 3, 6},
		{"protocol error", h2ResetWith(h2ProtocolError), 2, "GET", "", false, true, 3, 3},
		{"protocol error after 103", hintThenReset, forever, "POST", "", true, false, 1, 1},
		{"internal error", h2ResetWith(h2InternalError), 1, "POST", "data", false, false, 1, 1},
		{"internal error", h2ResetWith(h2InternalError), 2, "PUT", "data", false, true, 3, 3},
		{"refused", h2ResetWith(h2Refused), 2, "POST", "data", false, true, 3, 3},
		{"refused", h2ResetWith(h2Refused), 1, "POST", "data", true, true, 2, 2},
		{"refused", h2ResetWith(h2Refused), 1, "POST", "", false, true, 2, 2},
		{"refused", h2ResetWith(h2Refused), forever, "POST", "data", false, false, 3, 6},
		{"beyond goaway", h2GoAwayBefore(0), 2, "POST", "data", false, true, 3, 3},
		{"beyond goaway", h2GoAwayBefore(h2InternalError), 1, "POST", "", true, true, 2, 2},
		{"beyond goaway", h2GoAwayBefore(0), 1, "GET", "", true, true, 2, 2},
		{"beyond goaway", h2GoAwayBefore(0), 1, "DELETE", "", true, true, 2, 2},
		{"beyond goaway", h2GoAwayBefore(0), 1, "POST", "data", true, true, 2, 2},
		{"beyond goaway", h2GoAwayBefore(0), 1, "POST", "", false, true, 2, 2},
		{"within goaway", h2GoAwayAfter, 1, "POST", "data", false, false, 1, 1},
		{"within goaway", h2GoAwayAfter, 1, "PUT", "data", false, true, 2, 2},
	} {
		for _, proto := range []string{"h2", "h2c"} {
			t.Run(fmt.Sprintf("%s/%s %q wrapped=%t/%s", c.name, c.method, c.body, c.wrapped, proto), func(t *testing.T) {
				s := h2Serve(t, proto, c.failures, c.answer)
				rt := httpTransport(s.base)
				if c.wrapped {
					rt.Transport = httpWrap(s.base)
				}
				got := httpDo(rt, httpRequest(t, c.method, s.URL, httpPayload(c.body)))
				if sends := s.hits.Load(); c.ok != (got.err == nil) || sends < c.min || sends > c.max {
					t.Errorf("%d sends, error %v; want %d to %d, success %t", sends, got.err, c.min, c.max, c.ok)
				}
				if got.err != nil && (errors.Is(got.err, context.Canceled) || !retry.IsTransient(got.err)) {
					t.Errorf("%v should be transient, and no cancellation", got.err)
				}
			})
		}
	}
}

func TestTransportBoundsResendsOfRefusedStream(t *testing.T) {
	t.Parallel()
	s := h2Serve(t, "h2c", 3, h2ResetWith(h2Refused))
	rt := httpTransport(s.base)
	var retries atomic.Int32
	rt.Policy.OnRetry = func(context.Context, retry.Event) { retries.Add(1) }
	httpDo(rt, httpRequest(t, "POST", s.URL, nil)).want(t, 200, "")
	httpCount(t, "retries of our own", &retries, 1)
}

func TestTransportHTTP2OverUncomparableConn(t *testing.T) {
	t.Parallel()
	s := h2Serve(t, "h2c", 1, h2ResetWith(h2Refused))
	s.base.DialContext = func(_ context.Context, network, addr string) (net.Conn, error) {
		conn, err := net.Dial(network, addr)
		return httpConn{conn, func() {}}, err
	}
	httpGet(t, httpTransport(s.base), s.URL).want(t, 200, "")
}

func TestTransportStopsResendThatFallsToHTTP1(t *testing.T) {
	t.Parallel()
	s := h2Serve(t, "h2", 1, h2ResetWith(h2ProtocolError))
	s.base.DialTLSContext = func(_ context.Context, network, addr string) (net.Conn, error) {
		config := s.base.TLSClientConfig.Clone()
		if s.hits.Load() > 0 {
			config.NextProtos = nil
		}
		return tls.Dial(network, addr, config)
	}
	if got := httpDo(httpTransport(s.base), httpRequest(t, "POST", s.URL, nil)); got.err == nil {
		t.Error("the POST was answered")
	}
	s.Close() // waits for handlers
	httpCount(t, "sends", &s.hits, 1)
}

func TestTransportPermanentErrors(t *testing.T) {
	t.Parallel()
	read := func(_ int, _ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }
	secure, plain := httpServe(t, "h2", read), httpServe(t, "h1", read)
	lookup := func(err *net.DNSError) *http.Transport {
		return &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
			return nil, &net.OpError{Op: "dial", Err: err}
		}}
	}
	withTLS := func(change func(*tls.Config)) *http.Transport {
		base := secure.base.Clone()
		change(base.TLSClientConfig)
		return base
	}
	claiming := func(length int64, url string) *http.Request {
		req := httpRequest(t, "PUT", url, httpPayload("data"))
		req.ContentLength = length
		return req
	}
	get := func(url string, header ...string) *http.Request { return httpRequest(t, "GET", url, nil, header...) }
	for name, c := range map[string]struct {
		base     *http.Transport
		req      *http.Request
		attempts int
	}{
		"unknown authority": {withTLS(func(c *tls.Config) { c.RootCAs = nil }), get(secure.URL), 1},
		"wrong name":        {withTLS(func(c *tls.Config) { c.ServerName = "other.invalid" }), get(secure.URL), 1},
		"old TLS":           {withTLS(func(c *tls.Config) { c.MinVersion, c.MaxVersion = tls.VersionTLS10, tls.VersionTLS10 }), get(secure.URL), 1},
		"TLS to plain port": {secure.base, get("https" + plain.URL[4:]), 1},
		"scheme":            {plain.base, get("ftp" + plain.URL[4:]), 1},
		"no host":           {plain.base, get("http:///path"), 1},
		"header":            {plain.base, get(plain.URL, "Name", "a\nb"), 1},
		"HTTP/2 header":     {secure.base, get(secure.URL, "Transfer-Encoding", "odd"), 1},
		"length":            {plain.base, claiming(9, plain.URL), 1},
		"HTTP/2 length":     {secure.base, claiming(2, secure.URL), 1},
		"no such host":      {lookup(&net.DNSError{IsNotFound: true}), get(httpURL), 1},
		"DNS timeout":       {lookup(&net.DNSError{IsTimeout: true}), httpRequest(t, "POST", httpURL, nil), 3},
	} {
		var attempts atomic.Int32
		rt := httpTransport(c.base)
		rt.Limiter = limiterFunc(func(context.Context) error { attempts.Add(1); return nil })
		got := httpDo(rt, c.req)
		if got.err == nil || errors.Is(got.err, retry.ErrExhausted) != (c.attempts > 1) {
			t.Errorf("%s: got %v", name, got.err)
		}
		httpCount(t, fmt.Sprintf("%s (%v): attempts", name, got.err), &attempts, c.attempts)
	}
	_, err := (&http.Client{Transport: httpTransport(secure.base)}).Do(get("https" + plain.URL[4:]))
	if !errors.Is(err, http.ErrSchemeMismatch) {
		t.Errorf("got %v, want ErrSchemeMismatch", err)
	}
}

func TestIsTransientOnNetworkErrors(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", httpAbort)
	_, refused := net.Dial("tcp", httpRefusingAddr(t, s))
	_, dropped := s.Client().Get(s.URL)
	for _, err := range []error{refused, dropped, os.ErrDeadlineExceeded, &net.OpError{Op: "dial", Err: &net.DNSError{IsTemporary: true}}} {
		if !retry.IsTransient(err) || retry.IsTransient(retry.Unretryable(err)) {
			t.Errorf("%v should be transient until it is marked", err)
		}
	}
	for _, err := range []error{
		nil, io.EOF, context.Canceled, &retry.StatusError{StatusCode: http.StatusNotFound},
		&net.OpError{Op: "read", Err: net.ErrClosed}, &net.OpError{Op: "dial", Err: &net.DNSError{IsNotFound: true}},
	} {
		if retry.IsTransient(err) {
			t.Errorf("%v is transient", err)
		}
	}
}

func TestTransportBadInput(t *testing.T) {
	body := &httpBody{}
	if _, err := httpTransport(nil).RoundTrip(&http.Request{Body: body}); err == nil {
		t.Error("a request with no URL succeeded")
	}
	httpCount(t, "closes", &body.closes, 1)
	answer := func(resp *http.Response) *retry.Transport {
		return httpTransport(httpFunc(func(*http.Request) (*http.Response, error) { return resp, nil }))
	}
	if httpGet(t, answer(nil), httpURL).err == nil {
		t.Error("a nil response succeeded")
	}
	httpGet(t, answer(&http.Response{StatusCode: http.StatusServiceUnavailable}), httpURL).want(t, 503, "")
}

func httpFile(t *testing.T, content string, offset int64) *os.File {
	f, err := os.Create(filepath.Join(t.TempDir(), "upload"))
	if err == nil {
		_, err = f.WriteString(content)
	}
	if err == nil {
		_, err = f.Seek(offset, io.SeekStart)
	}
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func TestTransportUploadsAfterEarlyRefusal(t *testing.T) {
	var content strings.Builder
	for i := 0; content.Len() < 2<<20; i++ {
		fmt.Fprintln(&content, i)
	}
	const offset = 1000
	want := content.String()[offset:]
	httpBoth(t, func(t *testing.T, proto string) {
		file := httpFile(t, content.String(), offset)
		for _, body := range []io.Reader{strings.NewReader(want), file} {
			s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
				if n < 3 {
					_ = http.NewResponseController(w).EnableFullDuplex()
					httpStatus(503, "", "Connection", "close")(n, w, r)
				} else if got, err := io.ReadAll(r.Body); err == nil {
					fmt.Fprint(w, string(got) == want)
				}
			})
			httpDo(httpTransport(s.base), httpRequest(t, "PUT", s.URL, body)).want(t, 200, "true")
		}
		httpEventually(t, "the file is closed", func() bool {
			_, err := file.Stat()
			return errors.Is(err, os.ErrClosed)
		})
	})
}

type httpUpperFile struct{ *os.File }

func (f httpUpperFile) Read(p []byte) (int, error) {
	n, err := f.File.Read(p)
	return copy(p, bytes.ToUpper(p[:n])), err
}

func TestTransportReadsWrappedFileThroughItsRead(t *testing.T) {
	stub := &httpStub{handle: func(_ int, w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }}
	httpDo(httpTransport(stub), httpRequest(t, "PUT", httpURL, httpUpperFile{httpFile(t, "data", 0)})).want(t, 200, "DATA")
}

type httpFiller struct{}

func (httpFiller) Read(p []byte) (int, error) { return len(p), nil }

func TestTransportNeitherBuffersNorRepeatsStream(t *testing.T) {
	const size = 128 << 20
	s := httpServe(t, "h1", func(_ int, w http.ResponseWriter, r *http.Request) {
		n, _ := io.Copy(io.Discard, r.Body)
		w.WriteHeader(http.StatusServiceUnavailable)
		fmt.Fprint(w, n)
	})
	body := &httpBody{Reader: io.LimitReader(httpFiller{}, size)}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	httpDo(httpTransport(s.base), httpRequest(t, "PUT", s.URL, body)).want(t, 503, fmt.Sprint(size))
	runtime.ReadMemStats(&after)
	if used := after.TotalAlloc - before.TotalAlloc; used > size/8 {
		t.Errorf("allocated %d bytes", used)
	}
	httpCount(t, "sends", &s.hits, 1)
	httpEventually(t, "the body is closed once", func() bool { return body.closes.Load() == 1 })
}

func TestTransportRetriesStreamThatWasNotRead(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
			if n == 1 {
				w.WriteHeader(http.StatusTooManyRequests)
			} else if body, err := io.ReadAll(r.Body); err == nil {
				_, _ = w.Write(body)
			}
		})
		s.base.ExpectContinueTimeout = httpPatience
		body := &httpBody{Reader: httpPayload("data")}
		httpDo(httpTransport(s.base), httpRequest(t, "POST", s.URL, body, "Expect", "100-continue")).want(t, 200, "data")
		httpEventually(t, "the body is closed once", func() bool { return body.closes.Load() == 1 })
	})
}

func TestTransportLendsStreamToOneAttempt(t *testing.T) {
	var lent []io.Reader
	rt := httpTransport(httpFunc(func(req *http.Request) (*http.Response, error) {
		if lent = append(lent, req.Body); len(lent) == 1 {
			return &http.Response{StatusCode: http.StatusServiceUnavailable}, nil
		}
		_, _ = io.ReadAll(lent[0]) // the first attempt is still uploading
		return &http.Response{StatusCode: http.StatusOK, Body: req.Body}, nil
	}))
	httpDo(rt, httpRequest(t, "PUT", httpURL, &httpBody{Reader: httpPayload("data")})).want(t, 200, "data")

	lent = nil
	rt.Policy.OnRetry = func(context.Context, retry.Event) { _, _ = lent[0].Read(make([]byte, 1)) }
	httpDo(rt, httpRequest(t, "PUT", httpURL, &httpBody{Reader: httpPayload("data")})).want(t, 503, "")
}

func TestTransportBoundsInformationalResponses(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", func(n int, w http.ResponseWriter, r *http.Request) {
		for i := 0; r.Context().Err() == nil && (n > 1 || i < 200); i++ {
			w.WriteHeader(http.StatusProcessing)
		}
	})
	httpDo(httpTransport(s.base), httpRequest(t, "POST", s.URL, nil)).want(t, 200, "")
	if httpDo(httpTransport(s.base), httpRequest(t, "POST", s.URL, nil)).err == nil {
		t.Error("an endless series succeeded")
	}
}

func TestTransportClosesBodyOfUnsentRequest(t *testing.T) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	refusal := errors.New("refused")
	for _, c := range []struct {
		ctx     context.Context
		limiter retry.RateLimiter
		want    error
	}{
		{cancelled, nil, context.Canceled},
		{t.Context(), retry.NewQuota(time.Hour, 0), retry.ErrQuotaExceeded},
		{t.Context(), limiterFunc(func(context.Context) error { return retry.Retryable(refusal) }), refusal},
	} {
		for _, getBody := range []func() (io.ReadCloser, error){nil, func() (io.ReadCloser, error) { return http.NoBody, nil }} {
			stub, body := &httpStub{}, &httpBody{}
			req := httpRequest(t, "PUT", httpURL, body).WithContext(c.ctx)
			req.GetBody = getBody
			if got := httpDo(retry.Custom(stub, c.limiter), req); !errors.Is(got.err, c.want) || errors.Is(got.err, retry.ErrExhausted) {
				t.Errorf("got %v, want %v", got.err, c.want)
			}
			httpCount(t, "sends", &stub.hits, 0)
			httpCount(t, "closes", &body.closes, 1)
		}
	}
}

func TestTransportLeavesRequestAlone(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, httpFailFirst(httpStatus(429, "")))
		req := httpRequest(t, "POST", s.URL, httpPayload("data"), "Idempotency-Key", "")
		header, body := req.Header.Clone(), req.Body
		resp, err := httpTransport(s.base).RoundTrip(req)
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		if !reflect.DeepEqual(req.Header, header) || req.Body != body || req.GetBody == nil || resp.Request != req {
			t.Errorf("request is now %+v, and the response's is %+v", req, resp.Request)
		}
	})
}

func TestTransportRunsSignerForEachAttempt(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		tokens := httpServe(t, proto, httpStatus(200, "token"))
		s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
			httpStatus([]int{429, 200}[n-1], r.Header.Get("Signature"))(n, w, r)
		})
		signer := httpFunc(func(req *http.Request) (*http.Response, error) {
			token := httpDo(httpTransport(tokens.base), httpRequest(t, "POST", tokens.URL+"/token", nil).WithContext(req.Context()))
			copied, err := req.GetBody()
			if err != nil {
				return nil, err
			}
			signed, _ := io.ReadAll(copied) // left unclosed, as signers do
			req = req.Clone(req.Context())
			req.Header.Set("Signature", token.body+" "+string(signed))
			return s.base.RoundTrip(req)
		})
		file := httpFile(t, "data", 0)
		resp, err := httpTransport(signer).RoundTrip(httpRequest(t, "POST", s.URL, file))
		if err != nil {
			t.Fatal(err)
		}
		body, err := io.ReadAll(resp.Body)
		resp.Body.Close()
		httpResult{resp.StatusCode, string(body), errors.Join(err, resp.Request.Context().Err())}.want(t, 200, "token data")
		httpCount(t, "tokens", &tokens.hits, 2)
		httpEventually(t, "the file is closed", func() bool {
			_, err := file.Stat()
			return errors.Is(err, os.ErrClosed)
		})
	})
}

func TestTransportObeysServerDelay(t *testing.T) {
	const backoff, givesUp = time.Duration(0), time.Duration(-1)
	for _, c := range []struct {
		header []string
		wait   time.Duration
	}{
		{[]string{"Retry-After", "30"}, 30 * time.Second},
		{[]string{"Retry-After", "1.5"}, 1500 * time.Millisecond},
		{[]string{"Retry-After-Ms", "2500", "Retry-After", "60"}, 2500 * time.Millisecond},
		{[]string{"Retry-After", "Sat, 01 Jan 2000 00:00:40 GMT"}, 40 * time.Second},
		{[]string{"Retry-After", "Fri, 15 Jan 2027 12:00:20 GMT", "Date", "Fri, 15 Jan 2027 12:00:00 GMT"}, 20 * time.Second},
		{[]string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "946684850"}, 50 * time.Second},
		{[]string{"Retry-After", "0"}, backoff},
		{[]string{"Retry-After", "-5"}, backoff},
		{[]string{"Retry-After", "soon"}, backoff},
		{[]string{"Retry-After", "NaN"}, backoff},
		{[]string{"Retry-After", "Fri, 31 Dec 1999 00:00:00 GMT"}, backoff},
		{[]string{"Retry-After", "121"}, givesUp},
		{[]string{"Retry-After", "31536000"}, givesUp},
		{[]string{"Retry-After", "9223372037"}, givesUp},
	} {
		for _, unpaced := range []bool{true, false} {
			synctest.Test(t, func(t *testing.T) {
				stub := &httpStub{handle: httpFailFirst(httpStatus(429, "busy", c.header...))}
				rt := &retry.Transport{Transport: stub, DisablePacing: unpaced, Policy: retry.Policy{Jitter: retry.EqualJitter}}
				start := time.Now()
				got := httpGet(t, rt, httpURL)
				status, least, most := 200, c.wait, c.wait+c.wait/5
				switch c.wait {
				case backoff:
					least, most = 50*time.Millisecond, 100*time.Millisecond
				case givesUp:
					status, least, most = 429, 0, 0
				}
				if !unpaced && c.wait != givesUp {
					most += 2 * time.Second
				}
				if took := time.Since(start); got.status != status || took < least || took > most {
					t.Errorf("%q, unpaced %t: %d after %v, want %d after %v to %v", c.header, unpaced, got.status, took, status, least, most)
				}
			})
		}
	}
}

func TestTransportObeysEverySampleDelay(t *testing.T) {
	var samples []struct {
		Name    string
		Now     time.Time
		Status  int
		Headers map[string]string
		Expect  struct {
			Throttled bool
			Delay     float64 `json:"retry_after_s"`
		}
	}
	data, err := os.ReadFile("internal/header/testdata/samples.json")
	if err := errors.Join(err, json.Unmarshal(data, &samples)); err != nil || len(samples) == 0 {
		t.Fatal("no samples:", err)
	}
	for _, sample := range samples {
		if !sample.Expect.Throttled || sample.Expect.Delay == 0 || sample.Expect.Delay > 3600 {
			continue
		}
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(time.Until(sample.Now))
			var header []string
			for name, value := range sample.Headers {
				header = append(header, name, value)
			}
			rt := httpTransport(&httpStub{handle: httpFailFirst(httpStatus(sample.Status, "", header...))})
			rt.Policy.Jitter, rt.Policy.MaxRetryAfter = retry.NoJitter, time.Hour
			httpGet(t, rt, httpURL).want(t, 200, "")
			if took := time.Since(sample.Now).Seconds(); took < sample.Expect.Delay || took > sample.Expect.Delay+0.001 {
				t.Errorf("%s: waited %vs, want %vs", sample.Name, took, sample.Expect.Delay)
			}
		})
	}
}

func TestTransportReturnsLastResponse(t *testing.T) {
	refuseRetry := func() retry.RateLimiter {
		var calls atomic.Int32
		return limiterFunc(func(context.Context) error {
			if calls.Add(1) > 1 {
				return errors.New("refused")
			}
			return nil
		})
	}
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
			httpStatus(503, fmt.Sprint("failure ", n))(n, w, r)
		})
		for name, c := range map[string]struct {
			change func(*retry.Transport, *http.Request)
			sends  int
		}{
			"attempts": {func(*retry.Transport, *http.Request) {}, 3},
			"quota":    {func(rt *retry.Transport, _ *http.Request) { rt.Limiter = retry.NewQuota(time.Hour, 2) }, 2},
			"limiter":  {func(rt *retry.Transport, _ *http.Request) { rt.Limiter = refuseRetry() }, 1},
			"token past deadline": {func(rt *retry.Transport, _ *http.Request) {
				rt.Limiter = rate.NewLimiter(rate.Every(2*time.Hour), 1)
			}, 1},
			"backoff past deadline": {func(rt *retry.Transport, _ *http.Request) {
				rt.Policy = retry.Policy{Base: 2 * time.Hour, Jitter: retry.NoJitter}
			}, 1},
			"token past MaxElapsed": {func(rt *retry.Transport, _ *http.Request) {
				rt.Limiter, rt.Policy.MaxElapsed = rate.NewLimiter(rate.Every(30*time.Minute), 1), time.Minute
			}, 1},
			"veto": {func(rt *retry.Transport, _ *http.Request) { rt.Policy.RetryIf = func(error) bool { return false } }, 1},
			"GetBody": {func(_ *retry.Transport, req *http.Request) {
				req.GetBody = func() (io.ReadCloser, error) { return nil, io.ErrClosedPipe }
			}, 1},
		} {
			for _, unpaced := range []bool{true, false} {
				t.Run(fmt.Sprint(name, " unpaced=", unpaced), func(t *testing.T) {
					s.hits.Store(0)
					ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
					defer cancel()
					rt, req := httpTransport(s.base), httpRequest(t, "PUT", s.URL, httpPayload("data")).WithContext(ctx)
					rt.DisablePacing = unpaced
					c.change(rt, req)
					httpDo(rt, req).want(t, 503, fmt.Sprint("failure ", c.sends))
				})
			}
		}
	})
}

func TestTransportOutageEndsInResponses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const callers = 200
		stub := &httpStub{handle: httpStatus(500, "down")}
		rt := retry.Custom(stub)
		var wg sync.WaitGroup
		for range callers {
			wg.Go(func() { httpGet(t, rt, httpURL).want(t, 500, "down") })
		}
		wg.Wait()
		if n := stub.hits.Load(); n >= 5*callers {
			t.Errorf("%d attempts: the budget refused none", n)
		}
	})
}

func TestTransportCancelledInBackoff(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, httpStatus(503, "busy"))
		ctx, cancel := context.WithCancelCause(t.Context())
		cause := errors.New("shutting down")
		rt := httpTransport(s.base)
		rt.Policy.OnRetry = func(context.Context, retry.Event) { cancel(cause) }
		err := httpDo(rt, httpRequest(t, "GET", s.URL, nil).WithContext(ctx)).err
		var status *retry.StatusError
		if !errors.Is(err, context.Canceled) || !errors.Is(err, cause) || !errors.As(err, &status) || status.StatusCode != http.StatusServiceUnavailable {
			t.Errorf("got %v", err)
		}
		httpCount(t, "sends", &s.hits, 1)
	})
}

func TestTransportCancelledInFlight(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		ctx, cancel := context.WithCancelCause(t.Context())
		cause := errors.New("shutting down")
		s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) { cancel(cause); httpHang(n, w, r) })
		err := httpDo(retry.Custom(s.base), httpRequest(t, "GET", s.URL, nil).WithContext(ctx)).err
		if !errors.Is(err, context.Canceled) || !errors.Is(err, cause) {
			t.Errorf("got %v", err)
		}
		httpCount(t, "sends", &s.hits, 1)
	})
}

func TestTransportBoundsFailedBodies(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		for name, rest := range map[string]httpHandler{"endless": httpEndless, "stalled": httpHang, "broken": httpAbort} {
			var ended atomic.Int32
			s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
				defer ended.Add(1)
				httpPartial(503, rest)(n, w, r)
			})
			rt := httpTransport(s.base)
			rt.Limiter = retry.NewQuota(time.Hour, 1)
			resp, err := rt.RoundTrip(httpRequest(t, "GET", s.URL, nil))
			if err != nil {
				t.Fatal(err)
			}
			httpEventually(t, "the "+name+" response is abandoned", func() bool { return ended.Load() == 1 })
			body, err := io.ReadAll(resp.Body)
			if !bytes.HasPrefix(body, []byte("start")) || len(body) > 257<<10 || err == nil || errors.Is(err, context.Canceled) {
				t.Errorf("%s: read %d bytes, then %v", name, len(body), err)
			}
			resp.Body.Close()
		}
	})
}

func TestTransportStalledBodyDelaysRetryBySecondAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := httpTransport(httpDrip(503, slices.Repeat([]time.Duration{100 * time.Millisecond}, 100)...))
		rt.Policy.RetryIf = retry.IsTransient
		start := time.Now()
		resp, err := rt.RoundTrip(httpRequest(t, "GET", httpURL, nil))
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		if took := time.Since(start); took > 3*time.Second+time.Millisecond {
			t.Errorf("three attempts took %v", took)
		}
	})
}

func TestTransportLastBodyIsWhole(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		long := strings.Repeat("x", 1<<20)
		s := httpServe(t, proto, httpStatus(503, long))
		rt := httpTransport(s.base)
		rt.Policy.RetryIf = retry.IsTransient
		httpGet(t, rt, s.URL).want(t, 503, long)
		httpCount(t, "sends", &s.hits, 3)
	})
}

func TestTransportReusesAndClosesConnections(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, httpStatus(503, strings.Repeat("x", 10<<10)))
		client := &http.Client{Transport: httpTransport(s.base)}
		for range 20 {
			httpGet(t, client.Transport, s.URL)
		}
		httpCount(t, "sends", &s.hits, 60)
		if n := s.dials.Load(); n > 5 {
			t.Errorf("%d connections for requests made one after another", n)
		}
		httpEventually(t, "all connections are closed", func() bool {
			client.CloseIdleConnections()
			return s.open.Load() == 0
		})
	})
}

func TestTransportAttemptTimeout(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, httpHang)
		rt := httpTransport(s.base)
		rt.AttemptTimeout = 10 * time.Millisecond
		var retries atomic.Int32
		rt.Policy.OnRetry = func(context.Context, retry.Event) { retries.Add(1) }
		_, err := (&http.Client{Transport: rt}).Do(httpRequest(t, "GET", s.URL, nil))
		if !os.IsTimeout(err) || !errors.Is(err, retry.ErrExhausted) || errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		httpCount(t, "retries", &retries, 2)

		s = httpServe(t, proto, httpHang)
		rt.Transport = s.base
		if err := httpDo(rt, httpRequest(t, "POST", s.URL, nil)).err; err == nil || s.hits.Load() > 1 {
			t.Errorf("a POST was sent %d times, and gave %v", s.hits.Load(), err)
		}
	})
}

func TestTransportAttemptTimeoutSparesLimiterAndBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := httpTransport(httpDrip(200, time.Minute, time.Minute))
		rt.AttemptTimeout = time.Second
		rt.Limiter = limiterFunc(func(context.Context) error { time.Sleep(time.Minute); return nil })
		httpGet(t, rt, httpURL).want(t, 200, "xx")
	})
}

// httpOpen returns a response whose body has outlived the AttemptTimeout that it beat.
func httpOpen(t *testing.T, s *httpServer, header ...string) *http.Response {
	rt := retry.Custom(s.base)
	rt.MaxInFlight, rt.Policy.MaxAttempts = 1, 1
	rt.ShouldRetry = retry.Transient
	for rt.AttemptTimeout = 20 * time.Millisecond; ; rt.AttemptTimeout *= 2 {
		resp, err := rt.RoundTrip(httpRequest(t, "GET", s.URL, nil, header...))
		if err == nil {
			time.Sleep(2 * rt.AttemptTimeout)
			t.Cleanup(func() { resp.Body.Close() })
			return resp
		} else if !os.IsTimeout(err) {
			t.Fatal(err)
		}
	}
}

func TestTransportStreams(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		more := make(chan struct{})
		s := httpServe(t, proto, httpPartial(200, func(_ int, w http.ResponseWriter, r *http.Request) {
			select {
			case <-more:
				w.Header().Set(http.TrailerPrefix+"Sum", "42")
				fmt.Fprint(w, " end")
			case <-r.Context().Done():
			}
		}))
		resp := httpOpen(t, s)
		close(more)
		if body, err := io.ReadAll(resp.Body); string(body) != "start end" || err != nil || resp.Trailer.Get("Sum") != "42" {
			t.Errorf("got %q, %v, trailer %v", body, err, resp.Trailer)
		}
	})
}

func httpUpgrade(_ int, w http.ResponseWriter, _ *http.Request) {
	conn, rw, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return
	}
	defer conn.Close()
	fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
	_, _ = io.Copy(conn, rw.Reader)
}

func TestTransportUpgrades(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", httpUpgrade)
	s.base.DialContext = nil // an httpConn has no CloseWrite
	conn, ok := httpOpen(t, s, "Connection", "Upgrade", "Upgrade", "echo").Body.(io.ReadWriter)
	if !ok {
		t.Fatal("the body is not writable")
	}
	fmt.Fprintln(conn, "ping")
	if line, err := bufio.NewReader(conn).ReadString('\n'); line != "ping\n" {
		t.Errorf("got %q, %v", line, err)
	}
	if err := conn.(interface{ CloseWrite() error }).CloseWrite(); err != nil {
		t.Fatal(err)
	}
	if rest, err := io.ReadAll(conn); len(rest) != 0 || err != nil {
		t.Errorf("after CloseWrite got %q, %v", rest, err)
	}
}

func TestTransportUnderClientTimeout(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, httpHang)
		rt := retry.Custom(s.base)
		var retries atomic.Int32
		rt.Policy.OnRetry = func(context.Context, retry.Event) { retries.Add(1) }
		for range 20 { // its two timers race
			_, err := (&http.Client{Transport: rt, Timeout: 5 * time.Millisecond}).Get(s.URL)
			if !os.IsTimeout(err) || !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("got %v", err)
			}
		}
		httpCount(t, "retries", &retries, 0)

		s = httpServe(t, proto, httpStatus(429, "", "Retry-After", "100"))
		resp, err := (&http.Client{Transport: retry.Custom(s.base), Timeout: time.Minute}).Get(s.URL)
		if err != nil || resp.StatusCode != http.StatusTooManyRequests {
			t.Fatalf("a wait past the timeout gave %v, %v", resp, err)
		}
		resp.Body.Close()
	})
}

func TestTransportShouldRetry(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		long := strings.Repeat("x", 300<<10)
		s := httpServe(t, proto, func(n int, w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, []string{"again", long}[n-1]) })
		rt := httpTransport(s.base)
		rt.ShouldRetry = func(_ *http.Request, resp *http.Response, _ error) bool {
			defer resp.Body.Close()
			body, err := io.ReadAll(resp.Body)
			if (err == nil) != (len(body) < 256<<10) {
				t.Errorf("peeked at %d bytes, then %v", len(body), err)
			}
			return string(body) == "again"
		}
		httpGet(t, rt, s.URL).want(t, 200, long)

		s.hits.Store(0) // it cannot make a POST safe
		httpDo(rt, httpRequest(t, "POST", s.URL, nil)).want(t, 200, "again")

		s = httpServe(t, proto, httpStatus(503, "busy"))
		rt.Transport = s.base
		httpGet(t, rt, s.URL).want(t, 503, "busy")
		httpCount(t, "sends", &s.hits, 1)
	})
}

func TestTransportPeekAtStalledErrorEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := httpTransport(httpDrip(400, 0, time.Hour))
		start := time.Now()
		rt.ShouldRetry = func(_ *http.Request, resp *http.Response, _ error) bool {
			if body, err := io.ReadAll(resp.Body); string(body) != "x" || err == nil || time.Since(start) != time.Second {
				t.Errorf("peeked at %q, then %v after %v", body, err, time.Since(start))
			}
			return false
		}
		httpGet(t, rt, httpURL).want(t, 400, "xx")
	})
}

func TestTransportRetryIf(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
			[]httpHandler{httpAbort, httpStatus(429, "slow down"), httpStatus(429, "no credit")}[n-1](n, w, r)
		})
		rt := httpTransport(s.base)
		rt.Policy.MaxAttempts = 5
		rt.Policy.RetryIf = func(err error) bool {
			var status *retry.StatusError
			return retry.IsTransient(err) && (!errors.As(err, &status) || string(status.Body) != "no credit")
		}
		httpGet(t, rt, s.URL).want(t, 429, "no credit")
	})
}

func TestTransportOnWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := httpTransport(&httpStub{handle: httpFailFirst(httpStatus(500, ""))})
		rt.Policy = retry.Policy{Base: time.Second, Jitter: retry.NoJitter}
		rt.Limiter = rate.NewLimiter(rate.Every(4*time.Second), 1)
		var waits []time.Duration
		rt.OnWait = func(_ context.Context, d time.Duration) { waits = append(waits, d) }
		httpGet(t, rt, httpURL).want(t, 200, "")
		if !slices.Equal(waits, []time.Duration{3 * time.Second}) {
			t.Errorf("waits %v, want only the limiter's 3s", waits)
		}
	})
}

func TestTransportsDoNotMultiply(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		for _, fail := range []httpHandler{httpStatus(503, ""), httpAbort} {
			s := httpServe(t, proto, fail)
			httpDo(httpTransport(httpWrap(httpTransport(httpTransport(s.base)))), httpRequest(t, "PUT", s.URL, httpPayload("data")))
			httpCount(t, "sends", &s.hits, 3)
		}

		var asked atomic.Int32
		refusing := retry.Custom(&httpStub{}, limiterFunc(func(context.Context) error { asked.Add(1); return errors.New("refused") }))
		httpGet(t, httpTransport(refusing), httpURL)
		httpCount(t, "calls of the inner limiter", &asked, 1)
	})
}

func TestTransportsDoNotMultiplyAcrossARewrite(t *testing.T) {
	stub := &httpStub{handle: httpStatus(503, "")}
	for _, base := range []httpFunc{stub.RoundTrip, func(*http.Request) (*http.Response, error) { stub.hits.Add(1); return nil, io.EOF }} {
		stub.hits.Store(0)
		inner := httpTransport(base)
		httpGet(t, httpTransport(httpFunc(func(req *http.Request) (*http.Response, error) {
			req = req.Clone(req.Context())
			req.URL.Host, req.URL.Path = "mirror.invalid", "/v2"+req.URL.Path
			return inner.RoundTrip(req)
		})), httpURL)
		httpCount(t, "sends", &stub.hits, 3)
	}
}

func TestTransportOverOneThatNeverRetries(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		for _, fail := range []httpHandler{httpStatus(503, ""), httpAbort} {
			s := httpServe(t, proto, httpFailFirst(fail))
			inner := httpTransport(s.base)
			inner.Policy.MaxAttempts = 1
			httpDo(httpTransport(inner), httpRequest(t, "PUT", s.URL, httpPayload("data"))).want(t, 200, "data")
		}
	})
}

func TestTransportKeepsSecretsOutOfErrors(t *testing.T) {
	const secretURL = "http://SECRET:SECRET@api.invalid/SECRET?key=SECRET"
	cause := errors.New("no token")
	inURL := func(err error) error { return &url.Error{Op: "Post", URL: secretURL, Err: err} }
	_, unparsable := http.NewRequest(http.MethodGet, "http://api.invalid:SECRET", nil)
	for _, failure := range []error{
		inURL(cause),
		fmt.Errorf("token: %w", inURL(cause)),
		fmt.Errorf("token: %w", inURL(fmt.Errorf("proxy: %w", inURL(cause)))),
		errors.Join(inURL(cause), inURL(io.EOF)),
		fmt.Errorf("%w: %w", cause, unparsable),
	} {
		rt := httpTransport(httpFunc(func(*http.Request) (*http.Response, error) { return nil, failure }))
		var events []any
		rt.Policy.OnRetry = func(_ context.Context, e retry.Event) { events = append(events, e, e.LogValue()) }
		err := httpGet(t, rt, secretURL).err
		if text := fmt.Sprintf("%+v %+v", err, events); strings.Contains(text, "SECRET") || !errors.Is(err, cause) {
			t.Errorf("got %s", text)
		}
	}
}

func TestTransportMovesPostPastGoAwayInOneAttempt(t *testing.T) {
	t.Parallel()
	s := h2Serve(t, "h2", 1, h2GoAwayBefore(0))
	rt := httpTransport(s.base)
	rt.Policy.MaxAttempts = 1
	httpDo(rt, httpRequest(t, "POST", s.URL, httpPayload("data"))).want(t, 200, "")
}

func TestTransportSendsOptedOutRequestOnce(t *testing.T) {
	t.Parallel()
	once := retry.WithPolicy(t.Context(), retry.Policy{MaxAttempts: 1})
	for method, body := range map[string]string{"PUT": "data", "DELETE": ""} {
		s := h2Serve(t, "h2", 1, h2ResetWith(h2ProtocolError))
		httpDo(httpTransport(httpWrap(s.base)), httpRequest(t, method, s.URL, httpPayload(body)).WithContext(once))
		httpCount(t, method, &s.hits, 1)
	}
}

// httpSigner makes a side request with each request's context, and then sends the request.
func httpSigner(t *testing.T, side http.RoundTripper, method, url string, base http.RoundTripper) http.RoundTripper {
	return httpFunc(func(req *http.Request) (*http.Response, error) {
		if err := httpDo(side, httpRequest(t, method, url, nil).WithContext(req.Context())).err; err != nil {
			return nil, err
		}
		return base.RoundTrip(req)
	})
}

func TestSideRequestAtTheSamePathLeavesTheGuardOn(t *testing.T) {
	t.Parallel()
	tokens := httpServe(t, "h2", httpStatus(200, "token"))
	s := h2Serve(t, "h2", 1, h2ResetWith(h2ProtocolError))
	rt := httpTransport(httpSigner(t, httpTransport(tokens.base), "POST", tokens.URL+"/v1", s.base))
	httpDo(rt, httpRequest(t, "POST", s.URL+"/v1", httpPayload("data")))
	httpCount(t, "sends", &s.hits, 1)
}

func TestSideRequestMayBeRetriedUnderAPost(t *testing.T) {
	t.Parallel()
	tokens := h2Serve(t, "h2", 1, h2GoAwayAfter)
	s := httpServe(t, "h2", httpStatus(200, "ok"))
	rt := httpTransport(httpSigner(t, httpTransport(tokens.base), "GET", tokens.URL, s.base))
	httpDo(rt, httpRequest(t, "POST", s.URL, httpPayload("data"))).want(t, 200, "ok")
}

func TestSideRequestKeepsItsOwnSettings(t *testing.T) {
	for _, side := range []struct{ method, url string }{{"GET", "http://tokens.invalid/items"}, {"POST", httpURL}, {"GET", httpURL + "/token"}} {
		tokens := &httpStub{handle: httpInTurn(httpStatus(429, ""), httpStatus(200, strings.Repeat("x", 2000)))}
		own := httpTransport(tokens)
		own.Policy.MaxAttempts = 1
		api := &httpStub{handle: httpFailFirst(httpStatus(503, ""))}
		for name, c := range clientShapes(httpSigner(t, own, side.method, side.url, api)) {
			tokens.hits.Store(0)
			api.hits.Store(0)
			c.MaxBodyBytes = 1000
			if _, err := c.Get(t.Context(), httpURL); err != nil {
				t.Errorf("%v, %s: %v", side, name, err)
			}
			httpCount(t, fmt.Sprint(side, name, ": token requests"), &tokens.hits, 2)
		}
	}
}

func TestTransportRetriesPostThatItsSignerFailed(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", httpStatus(200, "ok"))
	tokens := httpServe(t, "h1", httpStatus(500, ""))
	for name, c := range map[string]struct {
		body    string
		fail    func(*http.Request) error
		retried bool
	}{
		"no token": {"data", func(*http.Request) error { return errLoop }, true},
		"the token's server timed out": {"data", func(*http.Request) error {
			return &url.Error{Op: "Post", Err: os.ErrDeadlineExceeded}
		}, true},
		"the token's server failed": {"data", func(req *http.Request) error {
			httpDo(tokens.base, httpRequest(t, "GET", tokens.URL, nil).WithContext(req.Context()))
			return errLoop
		}, true},
		"no body to go by":  {"", func(*http.Request) error { return errLoop }, false},
		"the body was read": {"data", func(req *http.Request) error { _, _ = req.Body.Read(make([]byte, 1)); return errLoop }, false},
		"a copy was taken":  {"data", func(req *http.Request) error { _, _ = req.GetBody(); return errLoop }, false},
		"a lost connection": {"data", func(*http.Request) error { return io.ErrUnexpectedEOF }, false},
	} {
		failed := false
		rt := httpTransport(httpFunc(func(req *http.Request) (*http.Response, error) {
			if failed {
				return s.base.RoundTrip(req)
			}
			if failed = true; req.Body != nil {
				defer req.Body.Close()
			}
			return nil, c.fail(req)
		}))
		if got := httpDo(rt, httpRequest(t, "POST", s.URL, httpPayload(c.body))); (got.err == nil) != c.retried {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestUnreadBodyProvesNothingAfterExpectContinue(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", httpStatus(500, ""))
	s.base.ExpectContinueTimeout = httpPatience
	strict := httpFunc(func(req *http.Request) (*http.Response, error) { // it turns a status into an error
		defer req.Body.Close()
		return nil, fmt.Errorf("status %d", httpDo(s.base, req).status)
	})
	httpDo(httpTransport(strict), httpRequest(t, "POST", s.URL, httpPayload("data"), "Expect", "100-continue"))
	httpCount(t, "sends", &s.hits, 1)
}

func TestLoopAroundATransportDoesNotMultiply(t *testing.T) {
	for name, c := range map[string]struct {
		inner   int
		timeout time.Duration // makes http.Client wrap the body
		nested  bool
	}{"plain": {}, "with a Timeout": {timeout: time.Hour}, "nested": {nested: true}, "that leaves it the retries": {inner: 1}} {
		loopRun(t, name, func(t *testing.T) {
			stub := &httpStub{handle: httpStatus(503, "down")}
			client := &http.Client{Timeout: c.timeout, Transport: &retry.Transport{Transport: stub, Policy: retry.Policy{MaxAttempts: c.inner}}}
			if c.nested {
				client.Transport = retry.Custom(httpWrap(client.Transport))
			}
			var last error
			err := retry.Policy{}.Execute(t.Context(), func(context.Context) error {
				resp, err := client.Get(httpURL)
				if err != nil {
					return err
				}
				last = retry.CheckResponse(resp)
				return last
			})
			if status, ok := last.(*retry.StatusError); !ok || string(status.Body) != "down" || !errors.Is(err, retry.ErrExhausted) { //nolint:errorlint // callers may assert the type
				t.Errorf("got %v, from %#v", err, last)
			}
			httpCount(t, "sends", &stub.hits, 5)
		})
	}
}

func TestStallTimeout(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		for name, stall := range map[string]httpHandler{"headers": httpHang, "body": httpPartial(200, httpHang)} {
			s := httpServe(t, proto, stall)
			rt := httpTransport(s.base)
			rt.StallTimeout = 20 * time.Millisecond
			if got := httpGet(t, rt, s.URL); !os.IsTimeout(got.err) || errors.Is(got.err, context.Canceled) {
				t.Errorf("%s: got %+v", name, got)
			}
		}
	})
}

func TestStallTimeoutSparesSlowReaderAndInnerWaits(t *testing.T) {
	for _, nested := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			rt := httpTransport(httpDrip(200, 0, 0, time.Hour))
			rt.Limiter = limiterFunc(func(context.Context) error { time.Sleep(time.Minute); return nil })
			if nested {
				rt = httpTransport(rt)
			}
			rt.StallTimeout = time.Second
			start := time.Now()
			resp, err := rt.RoundTrip(httpRequest(t, "GET", httpURL, nil))
			if err != nil {
				t.Fatal(err)
			}
			defer resp.Body.Close()
			for i := range 3 {
				time.Sleep(time.Minute)
				if _, err := resp.Body.Read(make([]byte, 1)); os.IsTimeout(err) != (i == 2) {
					t.Errorf("nested %t: read %d gave %v", nested, i, err)
				}
			}
			if took := time.Since(start); took != 4*time.Minute+time.Second {
				t.Errorf("nested %t: took %v", nested, took)
			}
		})
	}
}

func TestWriteIsNotRepeatedForARedirectFollowedBeneath(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		redirect int
		then     httpHandler
		posts    int
	}{
		"429":        {303, httpStatus(429, ""), 1},
		"invited":    {302, httpStatus(500, "", "X-Should-Retry", "true"), 1},
		"IsThrottle": {303, httpStatus(418, ""), 1},
		"no stream":  {303, httpStatus(302, "", "Location", "/refused"), 1},
		"passed on":  {307, httpStatus(429, ""), 3},
	} {
		var posts atomic.Int32
		s := httpServe(t, "h1", func(n int, w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/orders" {
				c.then(n, w, r)
				return
			}
			posts.Add(1)
			http.Redirect(w, r, "/orders/1", c.redirect)
		})
		follower := &http.Client{Transport: httpFunc(func(req *http.Request) (*http.Response, error) {
			if req.URL.Path == "/refused" {
				return nil, errors.New("http2: Transport received Server's graceful shutdown GOAWAY")
			}
			return s.base.RoundTrip(req)
		})}
		rt := httpTransport(httpFunc(follower.Do))
		rt.IsThrottle = func(resp *http.Response) (time.Duration, bool) { return 0, resp.StatusCode == http.StatusTeapot }
		httpDo(rt, httpRequest(t, http.MethodPost, s.URL+"/orders", httpPayload("buy")))
		httpCount(t, name, &posts, c.posts)
	}
}
