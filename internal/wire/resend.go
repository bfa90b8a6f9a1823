package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"hash/maphash"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
)

// net/http resends an HTTP/2 request of any method after REFUSED_STREAM or GOAWAY,
// which is safe, and without limit after PROTOCOL_ERROR, which is not. It never
// says which it was, unless the request has a body that it cannot rewind.

var (
	errResend     = errors.New("retry: the server dropped the HTTP/2 stream, and may have processed the request")
	errRefused    = errors.New("retry: the server refused the HTTP/2 stream")
	errTooMany1xx = errors.New("retry: too many informational responses")
)

// max1xx replaces net/http's own bound, which a Got1xxResponse hook turns off.
// It allows a day of 102 Processing, one every ten seconds.
const max1xx = 10_000

// An origin is a host as one of net/http's own transports reaches it.
type origin struct {
	base *http.Transport
	host string
}

// spokeHTTP1 holds the hashes of origins whose last response over TLS was HTTP/1.
// It is a hint: a wrong one can cost a safe resend, and never allows an unsafe one.
var (
	spokeHTTP1 [256]atomic.Uint64
	originSeed = maphash.MakeSeed()
)

func (o origin) hint() (slot *atomic.Uint64, http1 uint64) {
	hash := maphash.Comparable(originSeed, o)
	return &spokeHTTP1[hash%uint64(len(spokeHTTP1))], hash
}

func (o origin) answered(resp *http.Response) {
	if o.base == nil || resp.TLS == nil {
		return
	}
	if slot, http1 := o.hint(); resp.ProtoMajor == 1 {
		slot.Store(http1)
	} else {
		slot.CompareAndSwap(http1, 0)
	}
}

// onlyHTTP1 reports whether it is certain that req will not use HTTP/2.
func (o origin) onlyHTTP1(req *http.Request) bool {
	return o.base != nil && req.URL.Scheme == "http" && (o.base.Protocols == nil || !o.base.Protocols.UnencryptedHTTP2())
}

// preventResend prepares a request that must not be sent twice.
func (o origin) preventResend(req *http.Request) {
	// Without GetBody HTTP/2 reports the cause, and Unsent can judge it. HTTP/1 needs
	// GetBody to resend what it never wrote, and a signer may need it too: there the
	// watch is the guard.
	if o.base != nil && !o.onlyHTTP1(req) {
		if slot, http1 := o.hint(); slot.Load() != http1 {
			req.GetBody = nil
		}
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
	nested     *atomic.Bool // an inner Transport has a watch of its own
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
// move, which gets it past a GOAWAY. Either gets one resend: net/http would go on
// for a minute or more, unseen by the limiters.
func (w *watch) gotConn(info httptrace.GotConnInfo) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unanswered && !w.nested.Load() {
		refused := reflect.ValueOf(info.Conn).Comparable() && info.Conn == w.conn
		switch {
		case refused && w.resent:
			w.cancel(errRefused)
		case !refused && (w.resent || !w.repeatable):
			w.cancel(errResend)
			if conn, ok := info.Conn.(*tls.Conn); ok && conn.ConnectionState().NegotiatedProtocol != "h2" {
				_ = conn.NetConn().Close() // HTTP/1 writes before it looks at the context
			}
		}
		w.resent = true
	}
	w.conn, w.connected, w.unanswered = info.Conn, true, false
}

// Unsent reports whether the attempt's error proves that the server did not process
// the request.
func (a *Attempt) Unsent(err error) bool {
	if a.body.source != nil { // there was a response
		return false
	}
	for link := err; link != nil; link = errors.Unwrap(link) {
		if unprocessed(link) {
			return true
		}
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

// Dropped reports whether err, one link of a chain, tells of a lost stream or connection.
func Dropped(err error) bool {
	return errors.Is(err, errResend) || unprocessed(err) || begins(err,
		"stream error: ", "http2: server sent GOAWAY", "http2: client connection lost", "http: server closed idle connection")
}

// unprocessed recognises the errors of a request that net/http would itself resend
// if it could rewind the body, less PROTOCOL_ERROR.
func unprocessed(err error) bool {
	_, code, _ := strings.Cut(err.Error(), "; ")
	return errors.Is(err, errRefused) ||
		begins(err, "stream error: ") && strings.HasPrefix(code, "REFUSED_STREAM") ||
		begins(err,
			"http2: Transport received Server's graceful shutdown GOAWAY", "http2: Transport received GOAWAY from server",
			"http2: client conn not usable", "http2: client conn could not be established",
			"net/http: cannot rewind body after connection loss")
}

// begins matches errors that have no exported type. Anchoring keeps out text that a
// server chose.
func begins(err error, prefixes ...string) bool {
	text := strings.TrimPrefix(err.Error(), "http2: Transport: cannot retry err [")
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}
