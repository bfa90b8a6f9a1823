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

	parent context.Context
	setup  sync.Once
	live   context.Context
	cancel context.CancelCauseFunc
	watch  *watch
	inner  atomic.Int32
	ended  atomic.Bool
	body   Body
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
	if !a.Repeatable {
		preventResend(base, &a.Request)
	}
	var timer *watchdog
	if limit > 0 {
		timer = a.startWatchdog(limit)
		if body := a.Request.Body; silence && body != nil && body != http.NoBody {
			a.Request.Body = progress{body, timer}
		}
	}
	resp, err = base.RoundTrip(&a.Request)
	if timer != nil && timer.stop() {
		err = timeout(limit)
	} else if err != nil && errors.Is(context.Cause(a.context()), errResend) {
		err = errResend
	} else if err == nil && resp == nil {
		err = errNoResponse
	}
	if err != nil {
		if resp != nil && resp.Body != nil {
			_ = resp.Body.Close()
		}
		a.End()
		return nil, err
	}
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
		// Reading over plain HTTP/1 is the one case with nothing to watch for.
		if r := &a.Request; !a.Repeatable || r.Method != http.MethodGet || r.URL.Scheme != "http" {
			a.watch = &watch{cancel: a.cancel, repeatable: a.Repeatable, inner: &a.inner}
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

// CountNested tells an outer attempt at the same resource, if req is part of one,
// that an inner Transport is making an attempt for it.
func CountNested(req *http.Request) {
	if outer, ok := req.Context().Value(outerKey{}).(*Attempt); ok && outer.Request.URL.Path == req.URL.Path {
		outer.inner.Add(1)
	}
}

// Nested returns the number of attempts that an inner Transport made.
func (a *Attempt) Nested() int { return int(a.inner.Load()) }
