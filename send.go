package retry

import (
	"context"
	"errors"
	"net/http"
	"sync"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/replay"
	"github.com/retry/retry/internal/wire"
)

// A result is what came of an attempt, and what was paid for it.
type result struct {
	wire.Result
	paid limit.Payments
}

// send makes the attempt that was admitted. Its result becomes the latest.
func (c *call) send(ctx context.Context) {
	c.retrier.begin()
	plain := c.plain.Has(c.req.URL)
	if plain && c.needsNoGuard() {
		c.latest.paid, c.pass.paid = c.pass.paid, nil
		c.latest.Send(c.base, c.req)
	} else {
		c.sendGuarded(ctx)
	}
	c.plain.Learn(c.req.URL, plain, &c.latest.Result)
	if resp := c.latest.Resp; resp != nil && resp.Request != c.req {
		c.adopt(resp)
	}
}

// adopt gives resp the caller's request in place of the one that was sent. It keeps the note
// of a Transport further in, even one that did not know that it was nested.
func (c *call) adopt(resp *http.Response) {
	inner := noteOn(resp)
	c.latest.InnerDecided = c.latest.InnerDecided || inner.retried
	if sent := resp.Request; sent == nil || sent.URL == c.req.URL {
		resp.Request = c.req
	} else { // keep the inner transport's changes, but not its context, which ends with the body
		resp.Request = sent.WithContext(c.req.Context())
	}
	if inner.gaveUp != nil {
		inner.attach(resp)
	}
}

// needsNoGuard reports whether the request may go to a plain host as it is: it is the first
// attempt of a read, with nothing to time or to free, and no setting for a Transport further in.
func (c *call) needsNoGuard() bool {
	timed := c.AttemptTimeout > 0 || c.stall > 0 || c.hedgeAfter > 0
	_, last := c.base.(*http.Transport) // net/http's own has no Transport in it
	passesOn := !last && (c.fetch != nil || c.maxWait > 0 || c.retrier.policy.Pacer != nil)
	return c.retrier.attempts == 1 && onlyReads(c.req.Method) && !replay.HasBody(c.req) && !timed && !passesOn && !c.pass.holdsPlace()
}

// An attempt is one guarded send of a call's request. It is in the context of that send,
// as the token by which a Transport further in knows that it is nested.
type attempt struct {
	wire.Attempt
	of        *http.Request // the call's request
	fetch     *fetch
	inherited inherited
	pass      pass
	offer     *offer // nil unless the call has a shared Pacer
}

type attemptKey struct{}

// newAttempt returns an attempt that must be sent, and gives it the call's pass.
func (c *call) newAttempt(ctx context.Context) *attempt {
	a, method := &attempt{of: c.req, fetch: c.fetch, inherited: c.inherited, pass: c.pass}, c.req.Method
	c.pass = pass{}
	// Only our own loop repeats a PUT or DELETE that may have had an effect. It has to know
	// that in order to read a 412, and MaxAttempts must hold for a caller who opts out.
	oursToRepeat := (method == http.MethodPut || method == http.MethodDelete) && !hasIdempotencyKey(c.req)
	o := wire.Options{
		Base: c.base, Repeatable: c.repeatable && !oursToRepeat, PlainRead: onlyReads(method) && c.plain.Has(c.req.URL),
		Racing: c.hedges(), Timeout: c.AttemptTimeout, Stall: c.stall,
	}
	if p := &a.pass; p.holdsPlace() {
		stop := context.AfterFunc(ctx, p.release) // a cancelled caller may never close the body
		o.OnEnd = func() { stop(); p.release() }
	}
	a.Prepare(context.WithValue(ctx, attemptKey{}, a), c.req, &c.body, o)
	return a
}

func (c *call) sendGuarded(ctx context.Context) {
	a := c.newAttempt(ctx)
	if c.retrier.policy.Pacer != nil && !c.DisablePacing {
		a.offer = c.retrier.pace.offer()
		defer c.retrier.pace.takeBack(a.offer)
	}
	if c.hedges() {
		c.sendHedged(ctx, a)
	} else {
		c.latest = result{a.Send(), a.pass.paid}
	}
}

// hedges reports whether HedgeAfter is set, and two copies of the request can race without harm.
func (c *call) hedges() bool {
	read := c.req.Method == http.MethodGet || c.req.Method == http.MethodHead || c.req.Method == ""
	return c.hedgeAfter > 0 && read && !replay.HasBody(c.req) && c.req.Header.Get("Upgrade") == ""
}

var errOutrun = errors.New("retry: another copy of the request was answered first")

// A finish is the end of an attempt that was sent in a goroutine of its own.
type finish struct {
	result
	panicked any // what the inner transport panicked with, or nil
}

// sendHedged sends first, and a copy if that is slow. The better result becomes the latest,
// and the other attempt is cancelled and closed.
func (c *call) sendHedged(ctx context.Context, first *attempt) {
	c.copies.enter()
	defer c.copies.leave()
	unanswered, answered := context.WithCancel(ctx)
	defer answered()
	undecided, decided := context.WithCancel(context.Background())
	defer decided()
	finishes := make(chan finish)
	race := func(a *attempt) {
		var f finish
		spare := context.AfterFunc(undecided, func() { a.Abort(errOutrun) })
		defer func() {
			f.panicked = recover()
			spare()
			answered()
			select {
			case finishes <- f:
			case <-undecided.Done():
				f.Close()
			}
		}()
		f.result = result{a.Send(), a.pass.paid}
	}

	go race(first)
	running := 1
	if c.admitCopy(unanswered, first) {
		c.retrier.pace.count(attempts, 1)
		c.retrier.pace.count(hedges, 1)
		go race(c.newAttempt(ctx))
		running++
	}
	for c.latest = (result{}); running > 0 && !c.latest.good(); running-- {
		f := <-finishes
		if c.latest.Resp == nil || f.good() { // of two bad results, a response says more than an error
			c.latest, f.result = f.result, c.latest
		}
		f.Close()
		if f.panicked != nil {
			panic(f.panicked) // in the caller's goroutine, as without hedging
		}
	}
}

// admitCopy waits until a copy of first may be sent. It reports false if unanswered ends
// before HedgeAfter and the user's limits let one go, or if none is allowed.
func (c *call) admitCopy(unanswered context.Context, first *attempt) bool {
	slow := clock.Sleep(unanswered, clock.Now().Add(c.hedgeAfter), nil) == nil
	// A Transport further in does its own hedging, and may only be waiting.
	if !slow || first.Delegated.Load() || !c.retrier.pace.mayHedge() || !c.copies.spend() {
		return false
	}
	admitted := c.passLimits(unanswered, new(pacing)) == nil && c.retrier.pace.mayHedge()
	if !admitted {
		c.pass.giveBack()
	}
	return admitted
}

// good reports whether r has a response whose status and headers do not call for a retry.
func (r *result) good() bool {
	return r.Resp != nil && !judgeStatus(r.Resp.StatusCode, r.Resp.Header, nil).retry
}

const (
	// attemptsPerCopy keeps the copies within a tenth, although the first is given in advance.
	attemptsPerCopy = 11
	// savedCopies is how many can be saved up, beyond the share of the attempts that overlap.
	// It is small, so that a service that turns slow does not get a burst of them.
	savedCopies = 10
)

// A hedgeBudget is how many copies a Transport may still send. The zero value has one.
type hedgeBudget struct {
	mu       sync.Mutex
	credit   int // in attempts; it is negative while the first copy is being paid for
	underWay int
	peak     int // the most that have been under way since none was
}

// enter counts an attempt that could be hedged, until leave is called.
func (b *hedgeBudget) enter() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.underWay == 0 {
		b.peak = 0
	}
	b.underWay++
	b.peak = max(b.peak, b.underWay)
	b.credit = min(b.credit+1, savedCopies*attemptsPerCopy+b.peak)
}

func (b *hedgeBudget) leave() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.underWay--
}

// spend pays for a copy, and reports whether it could.
func (b *hedgeBudget) spend() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.credit <= 0 {
		return false
	}
	b.credit -= attemptsPerCopy
	return true
}
