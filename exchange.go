package retry

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/pace"
	"github.com/retry/retry/internal/replay"
	"github.com/retry/retry/internal/wire"
)

// An exchange is one request on its way through a Transport. This file follows it
// in order: RoundTrip runs the loop, whose every attempt is admit, send, judge.
type exchange struct {
	*Transport
	req        *http.Request
	settings   settings
	policy     Policy
	body       replay.Body
	repeatable bool
	pace       *pace.Pacer // nil if pacing is off
	call       pace.Call
	outer      *wire.Attempt // of a Transport above this one

	freeSlot func() // set while the next attempt has a slot but has not been sent

	// Of the latest attempt:
	attempt *wire.Attempt
	paid    limit.Payments
	resp    *http.Response
	status  *StatusError // resp as an error, if it is to be retried
	retry   bool
}

var errNilURL = errors.New("retry: nil Request.URL")

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	x := exchange{Transport: t, req: req, settings: settingsOf(ctx), body: replay.New(req)}
	defer x.close()
	if req.URL == nil {
		return nil, errNilURL
	}
	x.configure()

	l := loop{policy: &x.policy, allowed: x.mayRetry, beforeWait: x.park}
	err := l.run(ctx, func(startBy time.Duration) error { return x.try(ctx, startBy) })
	if err != nil && (x.resp == nil || ended(ctx) != nil) {
		return nil, err
	}
	resp := x.resp
	if x.settings.client != nil && resp.StatusCode >= http.StatusMultipleChoices {
		x.keep(wire.MaxStall)       // http.Client would wait without end for a redirect's body
		if why := err; why != nil { // a copy, or err would be on the heap for every request
			x.settings.gaveUp.Store(&why)
		}
	}
	x.resp, x.attempt = nil, nil // they are the caller's now
	return resp, nil
}

func (x *exchange) configure() {
	x.outer = wire.Nest(x.req)
	x.policy = x.Policy
	if x.settings.policy != nil {
		x.policy = *x.settings.policy
		x.policy.inherit(&x.Policy)
	}
	x.policy.ResetAfter = 0
	x.policy.fillDefaults()
	x.repeatable = idempotent(x.req) || x.Idempotent != nil && x.Idempotent(x.req)
	if !x.DisablePacing {
		if x.pace = &x.pacer.state; x.policy.Pacer != nil {
			x.pace = &x.policy.Pacer.state
		}
		x.call = x.policy.pacing(x.settings.key)
		x.call.Queues = x.Limiter != nil || x.MaxInFlight > 0
		describe(&x.call, x.req)
	}
}

// close releases all that is not handed to the caller, even after a panic.
func (x *exchange) close() {
	x.body.Close()
	x.dropSlot()
	if x.resp != nil {
		_ = x.attempt.Body().Close()
	} else if x.attempt != nil {
		x.attempt.End()
	}
	if x.pace != nil {
		x.pace.Abandon(&x.call)
	}
}

// try makes one attempt. It returns nil if x.resp is the answer.
func (x *exchange) try(ctx context.Context, startBy time.Duration) error {
	attempt := wire.New(x.req)
	attempt.Repeatable = x.repeatable
	var err error
	if attempt.Request.Body, attempt.Request.GetBody, err = x.body.Open(); err != nil {
		return refusal{error: err}
	}
	if err := x.admit(ctx, startBy); err != nil {
		if body := attempt.Request.Body; body != nil {
			_ = body.Close()
		}
		return err
	}
	if free := x.freeSlot; free != nil {
		stop := context.AfterFunc(ctx, free) // a cancelled caller may never close the body
		attempt.OnEnd, x.freeSlot = func() { stop(); free() }, nil
	}
	x.attempt, x.resp, x.status = attempt, nil, nil
	if x.resp, err = x.send(); err != nil && isEOF(err) {
		err = hangUp{err}
	}
	return x.judge(ctx, err)
}

// admit waits for the learned pace, then for a slot and the user's limiters.
func (x *exchange) admit(ctx context.Context, startBy time.Duration) error {
	if x.OnWait != nil {
		defer x.reportWait(ctx, clock.Now())
	}
	if x.Limiter == nil && x.MaxInFlight <= 0 {
		return x.awaitPace(ctx, startBy)
	}
	var room limit.Room
	limiters := room.Resolve(limit.GateOf(x.Limiter), x.key())
	defer limiters.Release()
	if err := limiters.Check(ctx, x.limitRequest()); err != nil {
		return refusal{error: err}
	}
	for {
		if err := x.awaitPace(ctx, startBy); err != nil {
			return err
		}
		if err := x.awaitLimiters(ctx, limiters, startBy); err != nil {
			return err
		}
		if x.pace == nil || x.pace.Leave(ctx, &x.call, startBy) {
			break
		}
		x.dropSlot() // a hold began meanwhile
		limiters.Payments().Refund()
	}
	if err := limiters.Charge(ctx, x.limitRequest()); err != nil {
		return refusal{error: err}
	}
	x.paid = limiters.Payments()
	return nil
}

func (x *exchange) dropSlot() {
	if x.freeSlot != nil {
		x.freeSlot()
		x.freeSlot = nil
	}
}

func (x *exchange) key() string { return cmp.Or(x.settings.key, x.req.URL.Host) }

// limitRequest describes the request to the user's limiters.
func (x *exchange) limitRequest() limit.Request {
	return limit.Request{Key: x.key(), Cost: x.settings.cost, MaxHold: x.policy.MaxRetryAfter, WithKey: WithKey}
}

func (x *exchange) reportWait(ctx context.Context, since time.Duration) {
	if waited := clock.Now() - since; waited >= time.Millisecond {
		x.OnWait(ctx, waited)
	}
}

func (x *exchange) awaitPace(ctx context.Context, startBy time.Duration) error {
	if x.pace != nil {
		if err := x.pace.Wait(ctx, &x.call, startBy); err != nil {
			return paceRefusal(ctx, err)
		}
	}
	return nil
}

// awaitLimiters takes the slot first: tokens earned while waiting for one would
// leave in a burst.
func (x *exchange) awaitLimiters(ctx context.Context, limiters limit.Plan, startBy time.Duration) (err error) {
	waitCtx, late := ctx, startBy != 0 && startBy-clock.Now() < clock.Left(ctx)
	if late {
		var cancel context.CancelFunc
		waitCtx, cancel = context.WithTimeout(ctx, startBy-clock.Now())
		defer cancel()
	}
	if x.MaxInFlight > 0 {
		x.freeSlot, err = x.inFlight.Acquire(waitCtx, x.key(), x.MaxInFlight)
	}
	if err == nil {
		err = limiters.Wait(waitCtx, x.limitRequest())
	}
	switch {
	case err == nil:
		return nil
	case late && errors.Is(err, context.DeadlineExceeded):
		return refusal{ErrExhausted, pastMaxElapsed}
	}
	return refusal{error: err}
}

// send makes the attempt, and under a Client reads its body too.
func (x *exchange) send() (*http.Response, error) {
	if x.outer != nil {
		defer x.outer.Include(x.attempt)
	}
	client := x.settings.client
	timeout, silence := x.AttemptTimeout, false
	if timeout <= 0 && client != nil {
		timeout, silence = client.silence, true
	}
	resp, err := x.attempt.Send(x.base(), timeout, silence)
	if err != nil {
		return nil, withoutURL(err)
	}
	if resp.Request == nil || resp.Request.URL == x.req.URL {
		resp.Request = x.req
	} else { // the inner transport's own, but not with a context that ends with the body
		resp.Request = resp.Request.WithContext(x.req.Context())
	}
	if client != nil && resp.StatusCode/100 == 2 {
		if err := client.load(x.attempt.Body(), resp.ContentLength); err != nil {
			return nil, err
		}
	}
	return resp, nil
}

// judge tells the pacer how the attempt went, and decides whether it may be repeated.
func (x *exchange) judge(ctx context.Context, err error) error {
	if err != nil {
		outcome := pace.Outcome{Kind: pace.Unknown}
		if ended(ctx) == nil && Transient(x.req, nil, err) {
			outcome = outcomeOf(err)
		}
		x.report(ctx, &outcome)
		x.retry = x.wantsRetry(err) && (x.repeatable || x.attempt.Unsent(err))
		if x.retry && x.attempt.Nested() {
			return Retryable(err) // the inner Transport gave up without a retry
		}
		return err
	}
	resp := x.resp
	signal := header.Parse(resp.StatusCode, resp.Header, time.Now)
	outcome := responseOutcome(resp.StatusCode, &signal)
	x.report(ctx, &outcome)
	if x.retry = x.wantsRetry(nil) && (x.repeatable || unprocessed(resp, &signal)); !x.retry {
		return nil
	}
	x.status = &StatusError{StatusCode: resp.StatusCode, Header: resp.Header}
	return x.status
}

func (x *exchange) report(ctx context.Context, outcome *pace.Outcome) {
	if outcome.Kind == pace.Throttled {
		x.paid.Refund()
	}
	if x.pace == nil {
		return
	}
	if x.attempt.Nested() { // the inner Transport does the pacing
		*outcome = pace.Outcome{Kind: pace.Unknown}
	}
	if hold := x.pace.Done(&x.call, outcome); hold > 0 && hold <= x.policy.MaxRetryAfter {
		limiters := new(limit.Room).Resolve(limit.GateOf(x.Limiter), x.key())
		defer limiters.Release()
		limiters.Hold(ctx, hold)
	}
}

func (x *exchange) wantsRetry(err error) bool {
	// Retries do not multiply, an inner limiter's refusal stands, and a Client leaves
	// retrying to a Transport under it.
	if x.attempt.Sends() != 1 || x.implicit && x.attempt.Nested() {
		return false
	}
	if x.ShouldRetry == nil {
		return Transient(x.req, x.resp, err)
	}
	if x.resp == nil {
		return x.ShouldRetry(x.req, nil, err)
	}
	view := *x.resp
	view.Body = x.attempt.Body().Peek(view.StatusCode >= http.StatusBadRequest)
	return x.ShouldRetry(x.req, &view, nil)
}

// mayRetry is the loop's last question before a backoff.
func (x *exchange) mayRetry(err error) bool {
	if !x.retry || !x.body.Replayable() {
		return false
	}
	if x.policy.RetryIf == nil {
		return true
	}
	if x.status != nil {
		x.status.Body = x.attempt.Body().Start(statusBodyBytes, min(wire.MaxStall, clock.Left(x.req.Context())/2))
	}
	return x.policy.RetryIf(err)
}

// park frees the failed response's connection and slot for the backoff, and keeps
// the response in case the retry is refused.
func (x *exchange) park(delay time.Duration) {
	if x.resp == nil {
		return
	}
	const minStall = wire.MaxStall / 4 // a body can trail its headers by a round trip
	x.keep(min(max(delay, minStall), wire.MaxStall, max(delay, clock.Left(x.req.Context())/2)))
}

// keep moves the response's body into memory, waiting no longer than stall.
func (x *exchange) keep(stall time.Duration) {
	body := x.attempt.Body()
	body.Park(stall)
	if x.status != nil && x.status.Body == nil {
		x.status.Body = body.Start(statusBodyBytes, 0)
	}
}
