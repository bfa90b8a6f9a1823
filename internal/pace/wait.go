package pace

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

const (
	// longestWindow is a minute, the longest common window of a limit, and some slack.
	longestWindow = 70 * time.Second
	// busyGrace is how long after a success a 503 may still be a limit, and not an outage.
	busyGrace = 10 * time.Second
	// trickleGap spaces the attempts at a service that is closed, since vendors ban
	// clients that keep sending.
	trickleGap = 100 * time.Millisecond
)

// Admit blocks until the call's next attempt may go. It fails a first attempt only if ctx
// ends, or with limit.Overloaded. It holds the shard's lock, except while it sleeps.
func (c *Call) Admit(ctx context.Context) (err error) {
	c.shard.mu.Lock()
	defer c.shard.mu.Unlock()
	if sc := c.covering(limits); sc != nil && c.attempts == 0 && sc.pattern.Arrived(c.traits()) {
		sc.requeue()
	}
	if sc := c.binding(faults); sc != nil && c.MaxWait > 0 && sc.health.down(clock.Now()) {
		err = sc.health.probe(c.traits(), clock.Left(ctx), clock.Now()) // the circuit breaker; its rare probes need no turn
	} else if err = c.awaitTurn(ctx); err == nil {
		err = c.awaitBudget(ctx) // last, because a 503 can prove an outage while its retry waits for a turn
	}
	if err == nil {
		c.depart(c.binding(limits))
	}
	return err
}

// depart counts the call's attempt as in flight, in its shard and in sc, which may be nil.
func (c *Call) depart(sc *scope) {
	c.shard.sent(c, clock.Now())
	if c.ticket.scope = sc; sc != nil {
		c.ticket.base = sc.controller.sent(c.ticket.sent)
	}
}

// queue waits until the call is first in its scope and opens has come, and reports whether
// that was before until and the end of ctx. The call may change scopes meanwhile, so it
// also returns the last one, or nil if none binds the call any more.
func (c *Call) queue(ctx context.Context, about concern, until clock.Instant, opens func(*scope) clock.Instant) (sc *scope, inTime bool) {
	for sc = c.binding(about); sc != nil; sc = c.binding(about) {
		began, q, moved := clock.Now(), sc.waiters, false
		ended, inTime := q.Wait(ctx, &c.shard.mu, began, until, func(clock.Instant) clock.Instant {
			moved = sc.waiters != q || c.binding(about) != sc
			if moved {
				return 0
			}
			return opens(sc)
		})
		c.waited += ended.Sub(began)
		if !moved {
			return sc, inTime
		}
	}
	return nil, true
}

// deadlines returns two instants, neither of them past. latest is the last at which the attempt
// is worth sending, if it needs this much room before the deadline. At overloadedAt the
// call's MaxWait runs out.
func (c *Call) deadlines(ctx context.Context, room time.Duration, now clock.Instant) (latest, overloadedAt clock.Instant) {
	latest, overloadedAt = cmp.Or(c.StartBy, clock.Never), clock.Never
	if left := clock.Left(ctx); left != clock.Forever {
		latest = min(latest, now.Add(left-room))
	}
	if c.MaxWait > 0 {
		overloadedAt = now.Add(c.MaxWait - c.waited)
	}
	return max(latest, now), max(overloadedAt, now)
}

// awaitBudget has the retry of a failure pay the retry budget.
func (c *Call) awaitBudget(ctx context.Context) error {
	now := clock.Now()
	if c.last != Failed && (c.last != Busy || c.mayBeLimit(now)) {
		return nil
	}
	latest, overloadedAt := c.deadlines(ctx, clock.Left(ctx)/2, now)
	sc, inTime := c.queue(ctx, faults, min(now.Add(c.MaxBackoff-c.waited), latest, overloadedAt), func(sc *scope) clock.Instant { return sc.health.opens() })
	if !inTime {
		return errors.New("the retry budget is spent")
	} else if sc != nil {
		sc.health.spend(clock.Now())
	}
	return nil
}

// closed reports whether the scope has been refused for longer than the call would wait,
// or is told that it will be. The call waits at least as long as it would with no Pacer.
func (c *Call) closed(sc *scope) bool {
	k := &sc.controller
	unpaced := clock.Seconds(float64(c.Retries) * max(c.MaxBackoff, min(c.lastDelay, c.MaxHold)).Seconds())
	refusedTooLong := k.refusingSince != 0 && k.lastRefused.Sub(max(k.refusingSince, c.joinedAt)) > max(k.patience(), unpaced)
	return k.state != free && refusedTooLong || sc.heldUntil().Sub(clock.Now()) > c.MaxHold
}

// schedule returns when the scope's next attempt may go, and the gap between those after it.
func (c *Call) schedule(sc *scope) (opens clock.Instant, gap time.Duration) {
	switch {
	case !c.closed(sc):
		return sc.opens(), sc.controller.gap()
	case c.attempts > 0: // it gives up at once
		return 0, 0
	case c.MaxWait > 0: // it need not be sent, so only probes are
		return sc.controller.lastSent.Add(longestProbe), longestProbe
	}
	return sc.controller.lastSent.Add(trickleGap), trickleGap
}

// needsRoom reports whether the call should wait for another's answer before it goes.
//
// A call that keeps being refused while others are served may be losing a race for a slot.
// Each slot that an answer frees is taken at once by a new call, so the only time to try is
// just after an answer. The call does not wait for one if that would hold up a queue that moves.
func (c *Call) needsRoom(sc *scope) bool {
	moving := sc.controller.state == paced && sc.controller.refusingSince == 0 || sc.controller.state == free && sc.waiters.Len() > 1
	outrun := c.keepsBeingRefused() && sc.answeredAt > c.lastSent && c.shard.inFlight.Load() > 0
	return outrun && !moving && clock.Now().Sub(sc.answeredAt) > timerSlack
}

// awaitTurn waits for the learned pace. It decides on arrival whether the call can.
func (c *Call) awaitTurn(ctx context.Context) error {
	sc := c.binding(limits)
	if sc == nil {
		return nil
	}
	opens, gap := c.schedule(sc)
	began, waitedBefore, inTime := clock.Now(), c.waited, false
	if sc.controller.state == capped { // an answer will free a slot before the cap climbs
		opens = min(opens, began.Add(gap))
	}
	turnAt := max(opens, began).Add(clock.Seconds(float64(sc.waiters.Len()) * gap.Seconds()))
	latest, overloadedAt := c.deadlines(ctx, 2*max(sc.controller.answerTime, sc.controller.refusalTime), began)
	switch {
	case turnAt > overloadedAt: // it is turned away below
	case max(turnAt, sc.backlogEnd) > latest:
		// Calls that jump the queue use up what the server has, so a turn would gain the next
		// call nothing. backlogEnd grows as if they had queued, which makes that one jump too.
		sc.backlogEnd = max(sc.backlogEnd, min(max(turnAt, sc.backlogEnd).Add(gap), latest.Add(latest.Sub(began))))
	default:
		if c.closed(sc) { // more patient calls may be ahead of it
			latest = min(latest, turnAt.Add(gap))
		}
		sc.waiters.Wake() // the first may be waiting for room, which must not hold this one up
		sc, inTime = c.queue(ctx, limits, min(latest, overloadedAt), func(sc *scope) clock.Instant {
			opens, _ = c.schedule(sc)
			if c.needsRoom(sc) {
				return max(opens, began).Add(longestProbe / 2)
			}
			return opens
		})
	}
	if sc == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	switch k, overloaded := &sc.controller, turnAt > overloadedAt || clock.Now() >= overloadedAt; {
	case c.attempts > 0 && c.closed(sc):
		return errors.New("the service refuses every attempt")
	case inTime:
		k.scheduled(c.waited > waitedBefore, clock.Now())
	case overloaded && k.state != free && k.evidence.weak(): // more attempts at full speed will tell
		k.letGo()
		sc.waiters.Wake()
	case overloaded:
		return limit.Overloaded(max(turnAt, opens, sc.heldUntil()).Sub(began))
	case c.attempts == 0: // it has no time to wait for its turn, so it jumps the queue
		c.ticket.forced = true
	case sc.health.opens() != 0 || sc.heldUntil() > clock.Now():
		return limit.ErrDeadline
	default: // a retry pays for that
		sc.health.spend(clock.Now())
		c.ticket.forced = true
	}
	return nil
}
