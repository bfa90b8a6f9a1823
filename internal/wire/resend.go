package wire

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"sync"
	"sync/atomic"
)

// net/http resends an HTTP/2 request of any method after REFUSED_STREAM or GOAWAY,
// which is safe, and without limit after PROTOCOL_ERROR, which is not. It never
// says which it was, unless the request has a body that it cannot rewind.

var (
	errResend     = errors.New("retry: the server dropped the HTTP/2 stream, and may have processed the request")
	errTooMany1xx = errors.New("retry: too many informational responses")
)

// max1xx replaces net/http's own bound, which a Got1xxResponse hook turns off.
const max1xx = 100

// preventResend prepares a request that must not be sent twice.
func preventResend(base http.RoundTripper, req *http.Request) {
	// Without GetBody net/http reports the cause, and Unsent can judge it. Any other
	// transport keeps GetBody, which a signer may need, and the watch guards it.
	if t, ok := base.(*http.Transport); ok && (req.URL.Scheme == "https" || t.Protocols != nil && t.Protocols.UnencryptedHTTP2()) {
		req.GetBody = nil
	}
	// The mere presence of a key, even an empty one, turns on HTTP/1 resends.
	for _, name := range IdempotencyKeys {
		if _, ok := req.Header[name]; ok {
			req.Header = req.Header.Clone()
			delete(req.Header, name)
		}
	}
}

// IdempotencyKeys are the headers that make a request safe to repeat.
var IdempotencyKeys = [...]string{"Idempotency-Key", "X-Idempotency-Key"}

// A watch follows an attempt through net/http, and cancels it before an HTTP/2
// resend that might follow a PROTOCOL_ERROR.
type watch struct {
	cancel     context.CancelCauseFunc
	repeatable bool
	inner      *atomic.Int32 // an inner Transport has a watch of its own
	trace      httptrace.ClientTrace

	mu         sync.Mutex
	dialing    bool
	conn       net.Conn
	connected  bool
	unanswered bool // an HTTP/2 request was written to conn and has no final response
	resent     bool
	interim    int
}

func (w *watch) attach(ctx context.Context) context.Context {
	w.trace = httptrace.ClientTrace{
		GetConn: func(string) { w.set(&w.dialing, true) },
		GotConn: w.gotConn,
		WroteHeaderField: func(name string, _ []string) {
			if name == ":method" {
				w.set(&w.unanswered, true)
			}
		},
		// What follows an answer is a new request: a signer's, after fetching a token.
		GotFirstResponseByte: func() { w.set(&w.unanswered, false) },
		Got1xxResponse:       w.got1xx,
	}
	return httptrace.WithClientTrace(ctx, &w.trace)
}

func (w *watch) set(flag *bool, to bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	*flag = to
}

func (w *watch) got1xx(int, textproto.MIMEHeader) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unanswered = true
	if w.interim++; w.interim > max1xx {
		return errTooMany1xx
	}
	return nil
}

// gotConn runs before every send. PROTOCOL_ERROR retires its connection, so a
// resend on the same one follows REFUSED_STREAM. A repeatable request may also
// move once, which gets it past a GOAWAY.
func (w *watch) gotConn(info httptrace.GotConnInfo) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unanswered && info.Conn != w.conn && w.inner.Load() == 0 {
		if w.resent || !w.repeatable {
			w.cancel(errResend)
		}
		w.resent = true
	}
	w.conn, w.connected, w.unanswered = info.Conn, true, false
}

// Unsent reports whether err, from Send, proves that the server did not process
// the request.
func (a *Attempt) Unsent(err error) bool {
	if refusedByHTTP2(err) {
		return true
	}
	w := a.watch
	if w == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	var op *net.OpError
	var dns *net.DNSError
	return !w.connected && (w.dialing || errors.As(err, &dns) || errors.As(err, &op) && (op.Op == "dial" || op.Op == "proxyconnect"))
}

// refusedByHTTP2 recognises REFUSED_STREAM and a stream beyond a GOAWAY. They have
// no exported types. Anchoring the match keeps out text that a server chose.
func refusedByHTTP2(err error) bool {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	text := strings.TrimPrefix(err.Error(), "http2: Transport: cannot retry err [")
	return strings.HasPrefix(text, "stream error: ") && strings.Contains(text, "; REFUSED_STREAM") ||
		strings.HasPrefix(text, "http2: Transport received Server's graceful shutdown GOAWAY") ||
		strings.HasPrefix(text, "http2: Transport received GOAWAY from server")
}
