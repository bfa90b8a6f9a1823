package wire

// net/http resends an HTTP/2 request of any method after REFUSED_STREAM or GOAWAY,
// which is safe. Older versions of golang.org/x/net/http2 also do so after PROTOCOL_ERROR,
// without limit, which is not. A watch stops any resend that might be unsafe.

import (
	"context"
	"crypto/tls"
	"errors"
	"hash/maphash"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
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

// PlainHosts remembers the hosts whose next read can do without an Attempt. It is only a hint,
// and never allows an unsafe resend. A wrong one leaves one read to the inner transport, which
// may resend it without bound, as it would with no Transport.
// The zero value is ready, and safe for concurrent use.
type PlainHosts struct {
	hashes [256]atomic.Uint64
	never  atomic.Bool // some middleware beneath needs the guards, and may do so for any request
}

var hostSeed = maphash.MakeSeed()

func hostHash(u *url.URL) uint64 { return maphash.String(hostSeed, u.Host) }

// Has reports whether u's host is plain.
func (p *PlainHosts) Has(u *url.URL) bool {
	hash := hostHash(u)
	return p.hashes[uint8(hash)].Load() == hash && !p.never.Load()
}

// Learn takes in the result of a request for u. was is what Has said before it. A host is plain
// after a success. None is, once there has been a Transport further in, or a body that closing
// may not be enough to abandon.
func (p *PlainHosts) Learn(u *url.URL, was bool, r *Result) {
	if p.never.Load() {
		return
	}
	if r.Delegated || r.foreignBody {
		p.never.Store(true)
	}
	switch plain := r.Resp != nil && r.Resp.StatusCode < http.StatusBadRequest; {
	case plain && !was:
		hash := hostHash(u)
		p.hashes[uint8(hash)].Store(hash) // in place of any other host's
	case was && !plain:
		p.hashes[uint8(hostHash(u))].Store(0)
	}
}

// foreign reports whether body is middleware's own, whose Close may wait for a stalled Read.
// The standard library's do not, and as their types are unexported only reflection can tell.
func foreign(body io.ReadCloser) bool {
	t := reflect.TypeOf(body)
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t.PkgPath() != "io" && !strings.HasPrefix(t.PkgPath(), "net/http")
}

// mayUseHTTP2 reports whether base may send req over HTTP/2 or later.
func mayUseHTTP2(base http.RoundTripper, req *http.Request) bool {
	own, isOwn := base.(*http.Transport)
	return !isOwn || req.URL.Scheme != "http" || own.Protocols != nil && own.Protocols.UnencryptedHTTP2()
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

// A watch is how far an attempt has got through net/http.
type watch struct {
	trace *httptrace.ClientTrace // nil for a read of a plain host

	dialing    atomic.Bool  // a connection was asked for
	connected  atomic.Bool  // one was given
	awaiting   atomic.Bool  // the latest send has had no final response
	answered   atomic.Bool  // some send has had a response
	wroteHTTP2 atomic.Bool  // the latest send was over HTTP/2 or HTTP/3, and its headers were written
	repeated   atomic.Bool  // net/http has sent the request again, over any protocol
	interim    atomic.Int32 // the 1xx responses so far

	mu     sync.Mutex // held by gotConn, which alone uses the two below
	conn   net.Conn   // of the latest send
	resent bool       // net/http has sent the request again over HTTP/2
}

// trace returns a context in which req reports to the attempt's watch.
func (a *Attempt) trace(ctx context.Context, req *http.Request) context.Context {
	w := &a.watch
	w.trace = &httptrace.ClientTrace{
		GetConn: func(string) { w.dialing.Store(true) },
		GotConn: a.gotConn,
		// What follows an answer is a new request: a signer's, after fetching a token.
		GotFirstResponseByte: func() { w.awaiting.Store(false); w.answered.Store(true) },
		Got1xxResponse:       w.got1xx,
	}
	if mayUseHTTP2(a.options.Base, req) { // this hook costs an allocation for each header
		w.trace.WroteHeaderField = func(name string, _ []string) {
			if name == ":method" {
				w.wroteHTTP2.Store(true)
			}
		}
	}
	return httptrace.WithClientTrace(ctx, w.trace)
}

func (w *watch) got1xx(int, textproto.MIMEHeader) error {
	w.awaiting.Store(true)
	if w.interim.Add(1) > max1xx {
		return errTooMany1xx
	}
	return nil
}

// gotConn runs before every send, and aborts the attempt before a resend that might be
// unsafe. PROTOCOL_ERROR retires its connection, so a resend on the same one follows
// REFUSED_STREAM and is safe. A move to another connection is safe for a repeatable
// request. Either is allowed once: net/http would go on for a minute or more, unseen by
// the limiters.
func (a *Attempt) gotConn(info httptrace.GotConnInfo) {
	w := &a.watch
	w.mu.Lock()
	defer w.mu.Unlock()
	unanswered, overHTTP2 := w.awaiting.Swap(true), w.wroteHTTP2.Swap(false)
	if unanswered && overHTTP2 && !a.Delegated.Load() && !overQUIC(info.Conn) {
		sameConn := reflect.ValueOf(info.Conn).Comparable() && info.Conn == w.conn
		switch {
		case sameConn && w.resent:
			a.Abort(neterr.ErrRefused)
		case !sameConn && (w.resent || !a.options.Repeatable) && mayFollowProtocolError():
			a.Abort(neterr.ErrDropped)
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

// unsafeResender is the function through which x/net/http2 calls gotConn, in the versions
// that may resend after PROTOCOL_ERROR. Tests name one of their own.
var unsafeResender = "golang.org/x/net/http2.traceGotConn"

// mayFollowProtocolError reports whether the transport that is calling a trace hook is one
// that resends after PROTOCOL_ERROR.
func mayFollowProtocolError() bool { return strings.Contains(string(debug.Stack()), unsafeResender) }

// overQUIC reports whether conn is HTTP/3's, which resends only what was not processed.
func overQUIC(conn net.Conn) bool {
	return conn != nil && conn.RemoteAddr() != nil && conn.RemoteAddr().Network() == "udp"
}

// unsent reports whether a write that failed with err provably had no effect.
func (a *Attempt) unsent(err error) bool {
	w := &a.watch
	_, fromClient := errors.AsType[*url.Error](err)
	err = neterr.FromConnection(err)
	if neterr.Unprocessed(err) {
		return !fromClient || !w.answered.Load() // an http.Client may have been following a redirect
	}
	if !w.connected.Load() && (w.dialing.Load() || neterr.Undialled(err)) {
		return true
	}
	// An inner transport closes the body unread when a signer or token source in it fails. The
	// headers may still have gone if they ask to be answered first, or if err is a failure of
	// the request's own connection. One from another http.Client is not.
	closedUnread := a.upload.closed.Load() && !a.upload.read.Load()
	return closedUnread && !w.awaiting.Load() && a.request.Header.Get("Expect") == "" && (fromClient || !neterr.Broken(err))
}

// Aside returns ctx, which derives from the attempt's, for some other request: one that
// a signer makes for a token, say. The attempt does not take that one's sends for its own.
func (a *Attempt) Aside(ctx context.Context) context.Context { return aside{ctx, a} }

// An aside is a context that hides an attempt's trace hooks, but not its caller's.
type aside struct {
	context.Context
	attempt *Attempt
}

func (c aside) Value(key any) any {
	value := c.Context.Value(key)
	if value == c.attempt.watch.trace {
		return c.attempt.parent.Value(key)
	}
	return value
}
