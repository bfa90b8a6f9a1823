package retry_test

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retry/retry"
)

// httpQuick makes three attempts with no wait to speak of.
var httpQuick = retry.Policy{MaxAttempts: 3, Base: time.Microsecond}

// httpPatience only turns a hang into a failure.
const httpPatience = 30 * time.Second

// An httpHandler answers a server's nth request, counted from 1.
type httpHandler func(n int, w http.ResponseWriter, r *http.Request)

// An httpServer is a loopback server, with a transport that reaches it.
type httpServer struct {
	*httptest.Server
	base              *http.Transport
	hits, dials, open atomic.Int32
}

// httpBoth runs test for HTTP/1 in the clear and for HTTP/2 over TLS.
func httpBoth(t *testing.T, test func(t *testing.T, proto string)) {
	t.Helper()
	t.Parallel()
	for _, proto := range []string{"h1", "h2"} {
		t.Run(proto, func(t *testing.T) {
			t.Parallel()
			test(t, proto)
		})
	}
}

// httpServe starts a server for "h1", "h1-tls" or "h2".
func httpServe(t *testing.T, proto string, handle httpHandler) *httpServer {
	s := new(httpServer)
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handle(int(s.hits.Add(1)), w, r)
	}))
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	if s.EnableHTTP2 = proto == "h2"; proto == "h1" {
		s.Start()
	} else {
		s.StartTLS()
	}
	s.base = s.Client().Transport.(*http.Transport)
	s.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		s.dials.Add(1)
		s.open.Add(1)
		return httpConn{conn, sync.OnceFunc(func() { s.open.Add(-1) })}, nil
	}
	t.Cleanup(func() {
		s.CloseClientConnections()
		s.Close()
	})
	return s
}

// An httpConn reports its Close. Like some in the wild, it panics if compared.
type httpConn struct {
	net.Conn
	closed func()
}

func (c httpConn) Close() error {
	c.closed()
	return c.Conn.Close()
}

func httpTransport(base http.RoundTripper) *retry.Transport {
	return &retry.Transport{Transport: base, Policy: httpQuick, DisablePacing: true}
}

// httpFailFirst answers the first request with fail, and echoes the body of others.
func httpFailFirst(fail httpHandler) httpHandler {
	return func(n int, w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if n == 1 {
			fail(n, w, r)
		} else {
			_, _ = w.Write(body)
		}
	}
}

// httpStatus answers with a status, a body, and headers given as name, value, ….
func httpStatus(status int, body string, header ...string) httpHandler {
	return func(_ int, w http.ResponseWriter, _ *http.Request) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func httpAbort(int, http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func httpHang(_ int, _ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

// httpPartial sends a status and the start of a body, and leaves the rest to then.
func httpPartial(status int, then httpHandler) httpHandler {
	return func(n int, w http.ResponseWriter, r *http.Request) {
		httpStatus(status, "start")(n, w, r)
		w.(http.Flusher).Flush()
		then(n, w, r)
	}
}

func httpEndless(_ int, w http.ResponseWriter, _ *http.Request) {
	for chunk := make([]byte, 32<<10); ; {
		if _, err := w.Write(chunk); err != nil {
			return
		}
	}
}

func httpRequest(t *testing.T, method, url string, body io.Reader, header ...string) *http.Request {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, url, body)
	if err != nil {
		t.Fatal(err)
	}
	for i := 0; i < len(header); i += 2 {
		req.Header.Set(header[i], header[i+1])
	}
	return req
}

// An httpResult is a response that was read to its end. With no response, status is 0.
type httpResult struct {
	status int
	body   string
	err    error
}

func httpDo(rt http.RoundTripper, req *http.Request) httpResult {
	resp, err := rt.RoundTrip(req)
	if err != nil {
		return httpResult{err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return httpResult{resp.StatusCode, string(body), err}
}

func httpGet(t *testing.T, rt http.RoundTripper, url string) httpResult {
	t.Helper()
	return httpDo(rt, httpRequest(t, http.MethodGet, url, nil))
}

func (r httpResult) want(t *testing.T, status int, body string) {
	t.Helper()
	if r.err != nil || r.status != status || r.body != body {
		t.Errorf("got %d %.40q (%d bytes), %v; want %d %.40q (%d bytes)", r.status, r.body, len(r.body), r.err, status, body, len(body))
	}
}

func httpCount(t *testing.T, what string, got *atomic.Int32, want int) {
	t.Helper()
	if n := int(got.Load()); n != want {
		t.Errorf("%s: got %d, want %d", what, n, want)
	}
}

func httpEventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(httpPatience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting until %s", what)
		}
	}
}

// An httpBody is a stream that counts how often it is closed.
type httpBody struct {
	io.Reader
	closes atomic.Int32
}

func (b *httpBody) Close() error {
	b.closes.Add(1)
	return nil
}

type httpFunc func(*http.Request) (*http.Response, error)

func (f httpFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// httpWrap hides rt's type, as any middleware does.
func httpWrap(rt http.RoundTripper) http.RoundTripper { return httpFunc(rt.RoundTrip) }

// httpURL is for requests that never reach a socket.
const httpURL = "http://api.invalid/items"

// An httpStub runs a handler without a socket, for tests in a synctest bubble.
type httpStub struct {
	handle httpHandler
	hits   atomic.Int32
}

func (s *httpStub) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		defer req.Body.Close()
	} else {
		req = req.Clone(req.Context())
		req.Body = http.NoBody
	}
	w := httptest.NewRecorder()
	s.handle(int(s.hits.Add(1)), w, req)
	if err := req.Context().Err(); err != nil {
		return nil, err
	}
	return w.Result(), nil
}

// httpDrip answers with a body that gives a byte after each gap, unless it is
// cancelled or closed.
func httpDrip(status int, gaps ...time.Duration) httpFunc {
	return func(req *http.Request) (*http.Response, error) {
		r, w := io.Pipe()
		context.AfterFunc(req.Context(), func() { w.CloseWithError(req.Context().Err()) })
		go func() {
			for _, gap := range gaps {
				select {
				case <-time.After(gap):
					_, _ = w.Write([]byte("x"))
				case <-req.Context().Done():
					return
				}
			}
			w.Close()
		}()
		return &http.Response{StatusCode: status, Header: http.Header{}, Body: struct{ io.ReadCloser }{r}}, nil
	}
}

// Frame types, flags and error codes of RFC 9113.
const (
	h2Data, h2Headers, h2Reset, h2Settings, h2GoAway = 0, 1, 3, 4, 7
	h2EndStream, h2Ack, h2EndHeaders                 = 1, 1, 4
	h2ProtocolError, h2InternalError, h2Refused      = 1, 2, 7
)

// An h2Answer writes the frames that answer a stream.
type h2Answer func(conn net.Conn, stream uint32)

func h2Write(conn net.Conn, kind, flags byte, stream uint32, payload ...byte) {
	frame := binary.BigEndian.AppendUint32([]byte{0, 0, byte(len(payload)), kind, flags}, stream)
	_, _ = conn.Write(append(frame, payload...))
}

const h2Status200 = 0x88 // in HPACK's static table

func h2OK(conn net.Conn, stream uint32) {
	h2Write(conn, h2Headers, h2EndStream|h2EndHeaders, stream, h2Status200)
}

func h2ResetWith(code byte) h2Answer {
	return func(conn net.Conn, stream uint32) { h2Write(conn, h2Reset, 0, stream, 0, 0, 0, code) }
}

// h2GoAwayBefore says that no stream was processed.
func h2GoAwayBefore(code byte) h2Answer {
	return func(conn net.Conn, _ uint32) { h2Write(conn, h2GoAway, 0, 0, 0, 0, 0, 0, 0, 0, 0, code) }
}

// h2GoAwayAfter says that the stream may have been processed, and hangs up.
func h2GoAwayAfter(conn net.Conn, stream uint32) {
	h2Write(conn, h2GoAway, 0, 0, 0, 0, 0, byte(stream), 0, 0, 0, 0)
	conn.Close()
}

// h2Serve starts a frame server for "h2" or "h2c". It gives the first failures
// requests that answer, and the others a 200. Over TLS, it also serves HTTP/1.
func h2Serve(t *testing.T, proto string, failures int, answer h2Answer) *httpServer {
	s := new(httpServer)
	serve := func(conn net.Conn) {
		defer conn.Close()
		_, _ = io.CopyN(io.Discard, conn, int64(len("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")))
		h2Write(conn, h2Settings, 0, 0)
		for head := make([]byte, 9); ; {
			if _, err := io.ReadFull(conn, head); err != nil {
				return
			}
			_, _ = io.CopyN(io.Discard, conn, int64(binary.BigEndian.Uint32(head)>>8))
			switch kind, flags, stream := head[3], head[4], binary.BigEndian.Uint32(head[5:]); {
			case kind == h2Settings && flags&h2Ack == 0:
				h2Write(conn, h2Settings, h2Ack, 0)
			case kind != h2Data && kind != h2Headers || flags&h2EndStream == 0:
			case int(s.hits.Add(1)) <= failures:
				answer(conn, stream)
			default:
				h2OK(conn, stream)
			}
		}
	}
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { s.hits.Add(1) }))
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	t.Cleanup(func() {
		s.base.CloseIdleConnections()
		s.CloseClientConnections()
		s.Close()
	})
	if proto == "h2" {
		s.EnableHTTP2 = true
		s.Config.TLSNextProto = map[string]func(*http.Server, *tls.Conn, http.Handler){
			"h2": func(_ *http.Server, conn *tls.Conn, _ http.Handler) { serve(conn) },
		}
		s.StartTLS()
		s.base = s.Client().Transport.(*http.Transport)
		return s
	}
	s.URL, s.base = "http://"+s.Listener.Addr().String(), &http.Transport{Protocols: new(http.Protocols)}
	s.base.Protocols.SetUnencryptedHTTP2(true)
	go func() {
		for {
			conn, err := s.Listener.Accept()
			if err != nil {
				return
			}
			go serve(conn)
		}
	}()
	return s
}

// httpPayload is a body that net/http can rewind, or none if s is empty.
func httpPayload(s string) io.Reader {
	if s == "" {
		return nil
	}
	return strings.NewReader(s)
}
