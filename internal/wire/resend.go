package wire

// net/http resends an HTTP/2 request of any method after REFUSED_STREAM or GOAWAY,
// which is safe. Before Go 1.27 it also does so after PROTOCOL_ERROR, without limit,
// which is not. It says which it was only if it cannot rewind the request's body.
// So a request that must not be repeated goes without GetBody where that is harmless,
// and everywhere else a watch stops any resend that might be unsafe.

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
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/retry/retry/internal/neterr"
)

var errTooMany1xx = errors.New("retry: too many informational responses")

// max1xx replaces net/http's own bound, which a Got1xxResponse hook turns off.
// It allows a day of 102 Processing, one every ten seconds.
const max1xx = 10_000

// An origin is a host as one transport reaches it.
type origin struct {
	base *http.Transport
	host string
}

// spokeHTTP1 holds the hashes of origins whose last response was HTTP/1. It is only a
// hint: a wrong one can cost a safe resend, but never allows an unsafe one.
var (
	spokeHTTP1 [256]atomic.Uint64
	originSeed = maphash.MakeSeed()
)

// roundTrip calls the inner transport. Only net/http's own is denied GetBody, since any
// other may have a signer in it that needs it.
func (a *Attempt) roundTrip(req *http.Request) (resp *http.Response, err error) {
	own, isOwn := a.options.Base.(*http.Transport)
	if !resendsAfterProtocolError || !isOwn || !a.mayUseHTTP2 {
		return a.options.Base.RoundTrip(req)
	}
	hash := maphash.Comparable(originSeed, origin{own, req.URL.Host})
	hint := &spokeHTTP1[hash%uint64(len(spokeHTTP1))]
	// HTTP/1 needs GetBody to resend what it never wrote.
	if a.options.Repeatable || req.GetBody == nil || hint.Load() == hash {
		resp, err = own.RoundTrip(req)
	} else {
		resp, err = a.withoutGetBody(*req)
	}
	if err == nil && resp.ProtoMajor == 1 {
		hint.Store(hash)
	} else if err == nil {
		hint.CompareAndSwap(hash, 0)
	}
	return resp, err
}

// withoutGetBody sends req so that net/http cannot rewind it, and has to say why it would
// have. If the connection was only going away, req moves to another, as it would without us.
func (a *Attempt) withoutGetBody(req http.Request) (*http.Response, error) {
	getBody := req.GetBody
	req.GetBody = nil
	resp, err := a.options.Base.RoundTrip(&req)
	if err == nil || !neterr.Unprocessed(err) || strings.Contains(err.Error(), "REFUSED_STREAM") {
		return resp, err
	}
	again := req
	if again.Body, err = getBody(); err != nil {
		return nil, err
	}
	a.watch.wroteHTTP2.Store(false)
	return a.options.Base.RoundTrip(&again)
}

// IdempotencyKeys are the headers that make a request safe to repeat.
var IdempotencyKeys = [...]string{"Idempotency-Key", "X-Idempotency-Key"}

// dropBlankKeys removes the idempotency keys of a request that is not repeatable, which
// are blank. Their mere presence would turn on net/http's resends over HTTP/1.
func dropBlankKeys(req *http.Request) {
	for _, name := range IdempotencyKeys {
		if _, ok := req.Header[name]; ok {
			req.Header = req.Header.Clone()
			delete(req.Header, name)
		}
	}
}

// A watch follows an attempt through net/http. It knows how far the request got, and
// aborts the attempt before a resend that might be unsafe.
type watch struct {
	attempt *Attempt
	trace   httptrace.ClientTrace

	dialing    atomic.Bool  // a connection was asked for
	connected  atomic.Bool  // one was given
	awaiting   atomic.Bool  // the latest send has had no final response
	answered   atomic.Bool  // some send has had a response
	wroteHTTP2 atomic.Bool  // the latest send was over HTTP/2 or HTTP/3, and its headers were written
	repeated   atomic.Bool  // net/http has sent the request again, over any protocol
	interim    atomic.Int32 // the 1xx responses so far

	// The attempt failed in an http.Client that had had an answer, and so may have been
	// following a redirect. Send sets it.
	mayBeRedirect bool

	mu     sync.Mutex // held by gotConn, which alone uses the two below
	conn   net.Conn   // of the latest send
	resent bool       // net/http has sent the request again over HTTP/2
}

// attach returns a context that reports to the watch.
func (w *watch) attach(ctx context.Context) context.Context {
	w.trace = httptrace.ClientTrace{
		GetConn: func(string) { w.dialing.Store(true) },
		GotConn: w.gotConn,
		// What follows an answer is a new request: a signer's, after fetching a token.
		GotFirstResponseByte: func() { w.awaiting.Store(false); w.answered.Store(true) },
		Got1xxResponse:       w.got1xx,
	}
	if w.attempt.mayUseHTTP2 { // this hook costs an allocation for each header
		w.trace.WroteHeaderField = func(name string, _ []string) {
			if name == ":method" {
				w.wroteHTTP2.Store(true)
			}
		}
	}
	return httptrace.WithClientTrace(ctx, &w.trace)
}

func (w *watch) got1xx(int, textproto.MIMEHeader) error {
	w.awaiting.Store(true)
	if w.interim.Add(1) > max1xx {
		return errTooMany1xx
	}
	return nil
}

// gotConn runs before every send. PROTOCOL_ERROR retires its connection, so a resend
// on the same one follows REFUSED_STREAM and is safe. A move to another connection is
// safe for a repeatable request. Either is allowed once: net/http would go on for a
// minute or more, unseen by the limiters.
func (w *watch) gotConn(info httptrace.GotConnInfo) {
	w.mu.Lock()
	defer w.mu.Unlock()
	unanswered, overHTTP2 := w.awaiting.Swap(true), w.wroteHTTP2.Swap(false)
	if unanswered && overHTTP2 && !w.attempt.Delegated() && !overQUIC(info.Conn) {
		sameConn := reflect.ValueOf(info.Conn).Comparable() && info.Conn == w.conn
		switch {
		case sameConn && w.resent:
			w.attempt.Abort(neterr.ErrRefused)
		case !sameConn && (w.resent || !w.attempt.options.Repeatable) && mayFollowProtocolError():
			w.attempt.Abort(neterr.ErrDropped)
			if conn, ok := info.Conn.(*tls.Conn); ok && conn.ConnectionState().NegotiatedProtocol != "h2" {
				_ = conn.NetConn().Close() // HTTP/1 writes before it looks at the context
			}
		}
		w.resent = true
	}
	w.repeated.CompareAndSwap(false, unanswered)
	w.connected.Store(true)
	w.conn = info.Conn
}

// mayFollowProtocolError reports whether the transport that is calling a trace hook is one
// that resends after PROTOCOL_ERROR. Older versions of x/net/http2 do, under any Go.
func mayFollowProtocolError() bool {
	return resendsAfterProtocolError || strings.Contains(string(debug.Stack()), "golang.org/x/net/http2.traceGotConn")
}

// overQUIC reports whether conn is HTTP/3's, which resends only what was not processed.
func overQUIC(conn net.Conn) bool {
	return conn != nil && conn.RemoteAddr() != nil && conn.RemoteAddr().Network() == "udp"
}

// stoppedResend reports whether the watch aborted the attempt.
func (a *Attempt) stoppedResend() bool {
	cause := context.Cause(a.context())
	return cause == neterr.ErrDropped || cause == neterr.ErrRefused //nolint:errorlint // never wrapped
}

// Resent reports whether net/http sent a keyed request again, having had no answer to it.
func (a *Attempt) Resent() bool {
	a.context()
	return a.watch != nil && a.watch.repeated.Load()
}

// Unsent reports whether an attempt that is not repeatable, and failed with err,
// provably had no effect.
func (a *Attempt) Unsent(err error) bool {
	switch {
	case a.body.source != nil: // there was a response
		return false
	case neterr.Unprocessed(err):
		return a.watch == nil || !a.watch.mayBeRedirect
	case a.watch == nil:
		return false
	}
	w := a.watch
	neverConnected := !w.connected.Load() && (w.dialing.Load() || neterr.Undialled(err))
	return neverConnected || a.failedBeforeUpload && !w.awaiting.Load()
}

// Aside returns ctx, which derives from the attempt, for some other request: one that
// a signer makes for a token, say. The attempt does not take that one's sends for its own.
func (a *Attempt) Aside(ctx context.Context) context.Context {
	a.context()
	if a.watch == nil {
		return ctx
	}
	return aside{ctx, a}
}

// An aside is a context that hides an attempt's trace hooks, but not its caller's.
type aside struct {
	context.Context
	attempt *Attempt
}

func (c aside) Value(key any) any {
	value := c.Context.Value(key)
	if value == &c.attempt.watch.trace {
		return c.attempt.parent.Value(key)
	}
	return value
}
