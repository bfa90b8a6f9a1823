// Package wire makes one HTTP attempt that can be timed out, abandoned, and kept
// from being resent unsafely by net/http.
package wire

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/neterr"
	"github.com/retry/retry/internal/replay"
)

var errNoResponse = errors.New("retry: the inner transport returned neither a response nor an error")

// Options say how an attempt is made.
type Options struct {
	Base       http.RoundTripper
	Repeatable bool          // net/http may resend the request even if it may have had an effect
	Keyed      bool          // it has an idempotency key, so the caller may ask Resent
	Abortable  bool          // Abort may be called during Send, which may then outlast the caller's use of the request
	Timeout    time.Duration // if positive, bounds the wait for the response's headers
	Stall      time.Duration // if positive, bounds each silence of the server
}

// An Attempt is one send of a request. It is also the context of that send, which
// ends with the response's body. Call Prepare, then Send at most once, then Close.
type Attempt struct {
	// OnEnd, if set before Send, is called once, when the attempt no longer uses a connection.
	OnEnd func()

	request            *http.Request // nil once it is sent
	options            Options
	parent             context.Context
	upload             *upload // nil if the use of the request's body does not matter
	mayUseHTTP2        bool
	watched            bool // net/http's progress matters, so the context needs a watch
	cancellable        bool // the context needs a cancel of its own
	failedBeforeUpload bool // see upload.neverBegan

	setup  sync.Once // sets the three below
	live   context.Context
	cancel context.CancelCauseFunc
	watch  *watch

	delegated atomic.Bool
	ended     atomic.Bool
	body      body
}

// Prepare readies the attempt to send req, which it leaves unchanged, with the next
// reader of content. self is the context to send with: the Attempt, or a type that embeds it.
func (a *Attempt) Prepare(self context.Context, req *http.Request, content *replay.Body, o Options) (err error) {
	a.request, a.parent, a.options = req, req.Context(), o
	own, isOwn := o.Base.(*http.Transport)
	a.mayUseHTTP2 = !isOwn || req.URL.Scheme != "http" || own.Protocols != nil && own.Protocols.UnencryptedHTTP2()
	a.watched = !o.Repeatable || o.Keyed || a.mayUseHTTP2 && resendsAfterProtocolError
	// Closing the body of net/http's own response frees all that the request held.
	// Any other transport may be relying on the context for that.
	a.cancellable = !isOwn || a.watched || o.Abortable || o.Timeout > 0 || o.Stall > 0
	hasBody := req.Body != nil && req.Body != http.NoBody
	if !a.cancellable && !hasBody {
		return nil // a copy would be no different
	}
	req = req.WithContext(self)
	if req.Body, req.GetBody, err = content.Open(); err != nil {
		return err
	}
	if hasBody && (o.Stall > 0 || !o.Repeatable && !isOwn) {
		a.upload = follow(req)
	}
	if o.Abortable {
		req.Header = req.Header.Clone()
	}
	if !o.Repeatable {
		dropBlankKeys(req)
	}
	a.request = req
	return nil
}

// Send makes the attempt. The attempt ends with the body of its response.
func (a *Attempt) Send() (*http.Response, error) {
	req := a.request
	a.request = nil // its body is now the inner transport's to close
	timeout, stall := a.newWatchdog(a.options.Timeout, untilHeaders), a.newWatchdog(a.options.Stall, silenceBeforeHeaders)
	if a.upload != nil {
		a.upload.stall = stall
	}
	timeout.start()
	stall.start()
	resp, err := a.roundTrip(req)
	timedOut, stalled := timeout.stop(), stall.stop()
	switch {
	case timedOut || stalled || err != nil && a.stoppedResend():
		err = context.Cause(a.context())
	case err == nil && resp == nil:
		err = errNoResponse
	}
	if err != nil {
		if resp != nil && resp.Body != nil {
			_ = resp.Body.Close()
		}
		a.failedBeforeUpload = a.upload.neverBegan(req, err)
		a.end()
		if _, inClient := neterr.As[*url.Error](err); inClient && a.watch != nil {
			a.watch.mayBeRedirect = a.watch.answered.Load()
		}
		return nil, neterr.FromConnection(err)
	}
	a.adopt(resp)
	return resp, nil
}

// Abort cancels the attempt's context. It is safe to call at any time after Prepare.
func (a *Attempt) Abort(cause error) {
	a.context()
	if a.cancel != nil {
		a.cancel(cause)
	}
}

// Close releases all that the attempt holds. It must not be called during Send.
func (a *Attempt) Close() {
	if a.request != nil && a.request.Body != nil {
		_ = a.request.Body.Close()
	} else if a.body.source != nil {
		_ = a.body.Close()
	}
	a.end()
}

// end cancels the context and calls OnEnd, the first time that it is called.
func (a *Attempt) end() {
	if a.ended.Swap(true) {
		return
	}
	a.body.stall.stop()
	if a.cancellable {
		a.setup.Do(func() { a.live = a.parent }) // nobody has looked at it, so nothing needs cancelling
		a.Abort(nil)
	}
	if a.OnEnd != nil {
		a.OnEnd()
	}
}

// Delegate says that a Transport further in has taken the request over. That one
// guards its own attempts, and its waits are not the server's silence.
func (a *Attempt) Delegate() { a.delegated.Store(true) }

// Delegated reports whether Delegate was called.
func (a *Attempt) Delegated() bool { return a.delegated.Load() }

// context builds the real context when somebody first looks at it, so an inner
// transport that answers from memory does not pay for one.
func (a *Attempt) context() context.Context {
	if !a.cancellable {
		return a.parent
	}
	a.setup.Do(func() {
		a.live, a.cancel = context.WithCancelCause(a.parent)
		if a.watched {
			a.watch = &watch{attempt: a}
			a.live = a.watch.attach(a.live)
		}
	})
	return a.live
}

// Deadline implements [context.Context].
func (a *Attempt) Deadline() (time.Time, bool) { return a.parent.Deadline() }

// Done implements [context.Context].
func (a *Attempt) Done() <-chan struct{} { return a.context().Done() }

// Err implements [context.Context].
func (a *Attempt) Err() error { return a.context().Err() }

// Value implements [context.Context].
func (a *Attempt) Value(key any) any { return a.context().Value(key) }
