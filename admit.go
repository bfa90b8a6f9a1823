package retry

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

// A pass is what an attempt has taken from the user's limits.
type pass struct {
	paid                limit.Payments
	freeSlot, leaveGate func() // nil if none was taken; safe to call twice
}

// holdsPlace reports whether p has anything to release.
func (p *pass) holdsPlace() bool { return p.freeSlot != nil || p.leaveGate != nil }

// release frees the slot, and the place in a Client's gate.
func (p *pass) release() {
	if p.freeSlot != nil {
		p.freeSlot()
	}
	if p.leaveGate != nil {
		p.leaveGate()
	}
}

// giveBack returns all of a pass that will not be used, and leaves it empty.
func (p *pass) giveBack() {
	p.release()
	p.paid.Refund()
	*p = pass{}
}

// admit waits until the next attempt may leave, and puts what that takes in the call's pass.
func (c *call) admit(ctx context.Context) error {
	if ctx.Err() != nil {
		return limit.ContextError(ctx)
	}
	if err := c.body.Ready(); err != nil {
		return err
	}
	if c.OnWait != nil {
		defer c.reportWait(ctx, clock.Now())
	}
	if c.Limiter == nil && c.MaxInFlight <= 0 && (c.fetch == nil || c.fetch.gate == nil) {
		return c.retrier.pace.admit(ctx, c.retrier.startBy())
	}
	return c.passLimits(ctx, &c.retrier.pace)
}

func (c *call) reportWait(ctx context.Context, since clock.Instant) {
	if waited := clock.Now().Sub(since); waited >= time.Millisecond {
		c.OnWait(ctx, waited)
	}
}

// limitRequest describes the call to the user's limiters.
func (c *call) limitRequest() limit.Request {
	key := cmp.Or(c.settings.key, c.req.URL.Host)
	return limit.Request{Key: key, Cost: c.settings.cost, MaxHold: c.retrier.policy.MaxRetryAfter, WithKey: WithKey}
}

// passLimits takes an attempt through the learned pace and then the user's limits. A spent
// quota refuses before anything waits, and quotas are charged only when it is about to leave.
func (c *call) passLimits(ctx context.Context, pace *pacing) error {
	request := c.limitRequest()
	limiters := limit.Resolve(limit.GateOf(c.Limiter), request.Key)
	defer limiters.Release()
	if err := limiters.Check(ctx, request); err != nil {
		return err
	}
	for {
		if err := pace.admit(ctx, c.retrier.startBy()); err != nil {
			return err
		}
		pace.standAside()
		if err := c.awaitLimits(ctx, limiters, request); err != nil {
			return err
		}
		if pace.resume() {
			return limiters.Charge(ctx, request)
		}
		c.pass.giveBack() // the pace changed meanwhile, so it queues again
	}
}

// awaitLimits waits for a slot, a Client's gate and the limiters, for no longer than MaxElapsed
// allows. The limiters come last: tokens earned during another wait would leave in a burst.
func (c *call) awaitLimits(ctx context.Context, limiters limit.Plan, request limit.Request) (err error) {
	c.retrier.pace.count(waiting, 1)
	defer c.retrier.pace.count(waiting, -1)
	startBy := c.retrier.startBy()
	endsFirst := startBy != 0 && startBy.Sub(clock.Now()) < clock.Left(ctx)
	if endsFirst {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, startBy.Sub(clock.Now()))
		defer cancel()
	}
	if c.MaxInFlight > 0 {
		c.pass.freeSlot, err = c.inFlight.Acquire(ctx, request.Key, c.MaxInFlight)
	}
	if err == nil && c.fetch != nil && c.fetch.gate != nil {
		c.pass.leaveGate, err = c.fetch.gate(ctx)
	}
	if err == nil {
		c.pass.paid, err = limiters.Wait(ctx, request)
	}
	if endsFirst && errors.Is(err, context.DeadlineExceeded) {
		return errMaxElapsed
	}
	return err
}

// shareHold passes the Pacer's advice that everyone should wait on to the limiters.
func (c *call) shareHold(ctx context.Context, hold time.Duration) {
	if hold > 0 && hold <= c.retrier.policy.MaxRetryAfter {
		limiters := limit.Resolve(limit.GateOf(c.Limiter), c.limitRequest().Key)
		defer limiters.Release()
		limiters.Hold(ctx, hold)
	}
}
