// Package wire makes one HTTP attempt that can be timed out, abandoned, and kept
// from being resent behind our back.
package wire

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

var errNoResponse = errors.New("retry: the inner transport returned neither a response nor an error")

// An Attempt is one send of a request. It is also the context of that send, which
// ends with the response's body.
type Attempt struct {
	Request    http.Request // a copy, to be adjusted before Send
	Repeatable bool         // the request is safe to send twice
	OnEnd      func()       // called once, when the attempt no longer uses a connection

	parent    context.Context
	setup     sync.Once
	live      context.Context
	cancel    context.CancelCauseFunc
	watch     *watch
	unwatched bool // no resend that net/http can make would matter
	silence   *watchdog
	nested    atomic.Bool
	inner     atomic.Int32
	ended     atomic.Bool
	body      Body
}

// New prepares an attempt at req.
func New(req *http.Request) *Attempt {
	a := &Attempt{parent: req.Context()}
	a.Request = *req.WithContext((*attemptContext)(a))
	return a
}

// Send makes the attempt. A positive limit bounds the wait for the response's
// headers; with silence set, it starts again whenever the upload moves.
func (a *Attempt) Send(base http.RoundTripper, limit time.Duration, silence bool) (resp *http.Response, err error) {
	own, _ := base.(*http.Transport)
	to := origin{own, a.Request.URL.Host}
	if a.Repeatable {
		a.unwatched = to.onlyHTTP1(&a.Request)
	} else {
		to.preventResend(&a.Request)
	}
	var timer *watchdog
	if limit > 0 {
		if timer = a.startWatchdog(limit); silence {
			a.silence = timer
			if body := a.Request.Body; body != nil && body != http.NoBody {
				a.Request.Body = upload{progress{body, timer}}
			}
		}
	}
	resp, err = base.RoundTrip(&a.Request)
	switch {
	case timer != nil && timer.stop():
		err = timeout(limit)
	case err != nil:
		if cause := context.Cause(a.context()); cause == errResend || cause == errRefused { //nolint:errorlint // the watch's own
			err = cause
		}
	case resp == nil:
		err = errNoResponse
	}
	if err != nil {
		if resp != nil && resp.Body != nil {
			_ = resp.Body.Close()
		}
		a.End()
		return nil, err
	}
	to.answered(resp)
	a.adopt(resp)
	return resp, nil
}

// End releases what the attempt holds. Closing the response's body calls it.
func (a *Attempt) End() {
	if a.ended.Swap(true) {
		return
	}
	a.setup.Do(func() { a.live = a.parent })
	if a.cancel != nil {
		a.cancel(nil)
	}
	if a.OnEnd != nil {
		a.OnEnd()
	}
}

func (a *Attempt) abort(cause error) {
	if a.context(); a.cancel != nil {
		a.cancel(cause)
	}
}

// context builds the real context when somebody first looks at it, so an inner
// transport that answers from memory does not pay for one.
func (a *Attempt) context() context.Context {
	a.setup.Do(func() {
		a.live, a.cancel = context.WithCancelCause(a.parent)
		if !a.unwatched {
			a.watch = &watch{cancel: a.cancel, repeatable: a.Repeatable, nested: &a.nested}
			a.live = a.watch.attach(a.live)
		}
	})
	return a.live
}

type attemptContext Attempt

type outerKey struct{}

func (c *attemptContext) Deadline() (time.Time, bool) { return c.parent.Deadline() }
func (c *attemptContext) Done() <-chan struct{}       { return (*Attempt)(c).context().Done() }
func (c *attemptContext) Err() error                  { return (*Attempt)(c).context().Err() }

func (c *attemptContext) Value(key any) any {
	if key == (outerKey{}) {
		return (*Attempt)(c)
	}
	return (*Attempt)(c).context().Value(key)
}

// Nest returns the outer attempt that req carries out, if there is one, and tells
// it that an inner Transport has taken over. A request for another path, such as a
// signer's for a token, is not part of it.
func Nest(req *http.Request) *Attempt {
	outer, ok := req.Context().Value(outerKey{}).(*Attempt)
	if !ok || outer.Request.URL.Path != req.URL.Path {
		return nil
	}
	outer.nested.Store(true)
	if outer.silence != nil { // the inner one's waits are not the server's silence
		outer.silence.disarm()
	}
	return outer
}

// Nested reports whether an inner Transport took over.
func (a *Attempt) Nested() bool { return a.nested.Load() }

// Sends returns how many attempts this one came to in the innermost Transport.
func (a *Attempt) Sends() int {
	if a.Nested() {
		return int(a.inner.Load())
	}
	return 1
}

// Include adds an inner Transport's finished attempt to Sends.
func (a *Attempt) Include(inner *Attempt) { a.inner.Add(int32(inner.Sends())) }
