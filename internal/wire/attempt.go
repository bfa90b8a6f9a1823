// Package wire makes one HTTP attempt that can be timed out, abandoned, and kept
// from being resent unsafely by net/http.
package wire

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/neterr"
	"github.com/retry/retry/internal/replay"
)

var errNoResponse = errors.New("retry: the inner transport returned neither a response nor an error")

// A Result is what came of one send. It has either a Resp, whose Body is not nil, or an Err.
type Result struct {
	Resp                    *http.Response
	Err                     error
	Unsent                  bool // the request failed, and provably had no effect
	Resent                  bool // net/http sent it again, having had no answer to it
	Delegated, InnerDecided bool // as in Attempt

	body        *Body // Resp's, once it has been wrapped
	foreignBody bool  // Resp's is middleware's own; a plain success is not looked at
}

// Send fills an empty Result by sending req as it is, with none of an [Attempt]'s guards.
func (r *Result) Send(base http.RoundTripper, req *http.Request) {
	r.set(base.RoundTrip(req))
	r.foreignBody = r.Resp != nil && r.Resp.StatusCode >= http.StatusBadRequest && foreign(r.Resp.Body)
}

// set takes what any RoundTripper returned, even one that breaks the rules.
func (r *Result) set(resp *http.Response, err error) {
	if resp != nil && resp.Body == nil {
		resp.Body = http.NoBody
	}
	r.Resp = resp
	if resp == nil || err != nil {
		r.Close()
		r.Resp, r.Err = nil, neterr.FromConnection(cmp.Or(err, errNoResponse))
	}
}

// Close closes the response, if there is one.
func (r *Result) Close() {
	if r.Resp != nil {
		_ = r.Resp.Body.Close()
	}
}

// Options say how an attempt is made.
type Options struct {
	Base       http.RoundTripper
	Repeatable bool          // net/http may resend the request even if it may have had an effect
	PlainRead  bool          // it changes nothing, and its host is one of [PlainHosts]
	Racing     bool          // Send may outlast the caller's use of the request, or run beside another
	Timeout    time.Duration // if positive, bounds the wait for the response's headers
	Stall      time.Duration // if positive, bounds each silence of the server
	OnEnd      func()        // if set, is called once, when the attempt no longer uses a connection
}

// An Attempt is one send of a request, with a context of its own that ends with the
// response's body. Call Prepare, and then Send once.
type Attempt struct {
	// Abort cancels the attempt's context. It is safe to call at any time after Prepare.
	Abort context.CancelCauseFunc
	// Delegated says that a Transport further in has taken the request over. That one
	// guards its own attempts, and its waits are not the server's silence.
	Delegated atomic.Bool
	// InnerDecided says that one has retried the request, or would not send it.
	InnerDecided atomic.Bool

	options Options
	parent  context.Context
	request *http.Request
	watch   watch
	upload  upload
	ended   atomic.Bool
}

// Prepare readies the attempt to send a copy of req under ctx, with the next reader of content.
func (a *Attempt) Prepare(ctx context.Context, req *http.Request, content *replay.Body, o Options) {
	a.options, a.parent = o, ctx
	ctx, a.Abort = context.WithCancelCause(ctx)
	if !o.PlainRead {
		ctx = a.trace(ctx, req)
	}
	req = req.WithContext(ctx)
	req.Body, req.GetBody = content.Take()
	// net/http sends the readers that it knows more cheaply, so they are hidden only for a reason.
	if _, own := o.Base.(*http.Transport); replay.HasBody(req) && (o.Stall > 0 || !o.Repeatable && !own) {
		a.upload.follow(req)
	}
	if o.Racing {
		req.Header = req.Header.Clone()
	}
	if !o.Repeatable {
		dropBlankKeys(req)
	}
	a.request = req
}

// Send makes the attempt, which ends with the body of its response.
func (a *Attempt) Send() (r Result) {
	defer func() {
		if r.Resp == nil { // even after a panic
			a.end()
		}
	}()
	timeout := newWatchdog(a.options.Timeout, "retry: attempt timed out after ", a.Abort)
	a.upload.stall = newWatchdog(a.options.Stall, silent, func(cause error) {
		if !a.Delegated.Load() {
			a.Abort(cause)
		}
	})
	timeout.start()
	a.upload.stall.start()
	resp, err := a.options.Base.RoundTrip(a.request)
	timeout.stop()
	a.upload.stall.stop()
	err = cmp.Or(a.aborted(), err)
	r.set(resp, err)
	r.Unsent = resp == nil && err != nil && a.unsent(err)
	r.Resent, r.Delegated, r.InnerDecided = a.watch.repeated.Load(), a.Delegated.Load(), a.InnerDecided.Load()
	if r.Resp != nil {
		r.foreignBody = a.watch.connected.Load() && foreign(r.Resp.Body) // with no connection there is none to leak
		r.wrap(a)
	}
	return r
}

// aborted returns the cause with which the attempt itself was aborted, or nil. That says more
// than the inner transport's error, which may be only that the request was cancelled.
func (a *Attempt) aborted() error {
	if cause := context.Cause(a.request.Context()); a.parent.Err() == nil && cause != context.Canceled { //nolint:errorlint // the method end cancels with exactly this
		return cause
	}
	return nil
}

// end cancels the context and calls OnEnd, the first time that it is called. It does
// nothing to a nil Attempt.
func (a *Attempt) end() {
	if a == nil || a.ended.Swap(true) {
		return
	}
	a.Abort(nil)
	if a.options.OnEnd != nil {
		a.options.OnEnd()
	}
}
