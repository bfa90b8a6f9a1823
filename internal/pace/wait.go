package pace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

// Overloaded is the error of a call that would have to wait past its MaxWait. It is
// about how long the wait would be.
type Overloaded time.Duration

func (o Overloaded) Error() string {
	return fmt.Sprintf("%v: the call would be held for %v, past MaxWait", ErrOverloaded, time.Duration(o).Round(time.Millisecond))
}

func (Overloaded) Unwrap() error { return ErrOverloaded }

// ErrOverloaded is retry.ErrOverloaded.
var ErrOverloaded = errors.New("retry: overloaded")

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
// ends, or with Overloaded. A retry must leave by startBy, unless that is zero.
func (c *Call) Admit(ctx context.Context, startBy clock.Instant) error {
	c.shard.mu.Lock()
	defer c.shard.mu.Unlock()
	if sc := c.covering(limits); sc != nil && c.attempts == 0 && sc.pattern.Arrived(c.traits()) {
		sc.requeue()
	}
	w := waiter{c, clock.Now(), startBy}
	err := w.awaitHealth(ctx)
	if err == nil {
		err = w.awaitTurn(ctx)
	}
	if err == nil {
		c.shard.sent(c, w.now)
	}
	return err
}

// Leave reports whether an admitted attempt that has since waited elsewhere may still go.
// If not, it is as if it had never been admitted. That other queue may have filled before
// the limit was known.
func (c *Call) Leave() bool {
	s, t, now := c.shard, c.ticket, clock.Now()
	if s.watched.Load() && !t.forced {
		s.mu.Lock()
		defer s.mu.Unlock()
		if sc := c.binding(limits); sc != nil {
			k, held := &sc.controller, sc.heldUntil().Sub(now) // Admit has dealt with a hold that is too long
			if held <= c.MaxHold && (held > 0 || k.state != free && (t.scope != sc || k.shut() && k.lastRefused > t.sent)) {
				if sc.counts(t) {
					k.meter.accepted--
				}
				s.accepted.Add(-1)
				s.release(c, false, now)
				c.ticket = ticket{}
				return false
			}
			if k.state == paced && now.Sub(t.sent) > k.gap() { // let that queue drain, or the pace would act late
				k.next = max(k.next, now.Add(k.gap()))
			}
		}
	}
	c.ticket.sent = now
	return true
}

// A waiter is one attempt on its way through Admit. It holds the shard's lock, except
// while it sleeps.
type waiter struct {
	*Call
	now, startBy clock.Instant
}

// queue waits until the call is first in its scope and opens has come, and reports whether
// that was before until and the end of ctx. The call may change scopes meanwhile, so it
// also returns the last one, or nil if none binds the call any more.
func (w *waiter) queue(ctx context.Context, about concern, until clock.Instant, opens func(*scope) clock.Instant) (sc *scope, inTime bool) {
	for sc = w.binding(about); sc != nil; sc = w.binding(about) {
		began, q, moved := w.now, sc.waiters, false
		w.now, inTime = q.Wait(ctx, &w.shard.mu, w.now, until, func(now clock.Instant) clock.Instant {
			w.now, moved = now, sc.waiters != q || w.binding(about) != sc
			if moved {
				return 0
			}
			return opens(sc)
		})
		w.waited += w.now.Sub(began)
		if !moved {
			return sc, inTime
		}
	}
	return nil, true
}

// latest returns the last instant at which the attempt is worth sending, if it needs
// this much room before the deadline.
func (w *waiter) latest(ctx context.Context, room time.Duration) clock.Instant {
	latest := w.now.Add(clock.Left(ctx))
	if latest != clock.Never {
		latest = latest.Add(-room)
	}
	return max(min(latest, cmp.Or(w.startBy, clock.Never)), w.now)
}

// overloadedAt returns when the call's MaxWait runs out.
func (w *waiter) overloadedAt() clock.Instant {
	if w.MaxWait <= 0 {
		return clock.Never
	}
	return w.now.Add(max(0, w.MaxWait-w.waited))
}

// paysBudget reports whether the attempt retries a failure. One that will be paced does
// not pay, since it adds no load.
func (w *waiter) paysBudget() bool {
	if w.last != Busy {
		return w.last == Failed
	}
	sc := w.binding(limits)
	paced := sc != nil && sc.controller.state != free && !sc.controller.throttles && w.serving(w.now)
	return !paced
}

// awaitHealth applies the circuit breaker, and has the retry of a failure pay the budget.
func (w *waiter) awaitHealth(ctx context.Context) error {
	if sc := w.binding(faults); sc != nil && w.MaxWait > 0 && sc.health.down(w.now) {
		return sc.health.probe(w.traits(), clock.Left(ctx), w.now)
	}
	if !w.paysBudget() {
		return nil
	}
	patience := w.MaxBackoff
	if w.Retries == math.MaxInt {
		patience = clock.Forever
	} else if w.last == Busy && w.serving(w.now) {
		patience = max(patience, busyGrace)
	}
	until := min(w.now.Add(patience-w.waited), w.latest(ctx, clock.Left(ctx)/2), w.overloadedAt())
	sc, inTime := w.queue(ctx, faults, until, func(sc *scope) clock.Instant {
		if !w.paysBudget() { // its 503 has since been taken for a limit
			return 0
		}
		return sc.health.opens()
	})
	if !inTime {
		return errors.New("the retry budget is spent")
	}
	if sc != nil {
		sc.health.spend(w.now)
	}
	return nil
}

// opens returns when the scope's next attempt may go. Refusals are the truth, so once
// they have set a pace, what the server announces no longer counts.
func (sc *scope) opens() clock.Instant {
	if sc.controller.state == free {
		return sc.countdown.opens(sc.controller.inFlight)
	}
	return sc.controller.opens()
}

// heldUntil returns the end of a pause that the server has credibly asked for.
func (sc *scope) heldUntil() clock.Instant {
	if sc.controller.state == free {
		return sc.countdown.opens(0)
	}
	return sc.controller.heldUntil
}

// closed reports whether the scope has been refused for longer than the call would wait,
// or is told that it will be. The call waits at least as long as it would with no Pacer.
func (w *waiter) closed(sc *scope) bool {
	k := &sc.controller
	unpaced := clock.Seconds(float64(w.Retries) * max(w.MaxBackoff, min(w.lastDelay, w.MaxHold)).Seconds())
	refusedTooLong := k.refusingSince != 0 && k.lastRefused.Sub(k.refusingSince) > max(k.patience(), unpaced)
	return k.state != free && refusedTooLong || sc.heldUntil().Sub(w.now) > w.MaxHold
}

// schedule returns when the scope's next attempt may go, and the gap between those after it.
func (w *waiter) schedule(sc *scope) (opens clock.Instant, gap time.Duration) {
	switch {
	case !w.closed(sc):
		return sc.opens(), sc.controller.gap()
	case w.attempts > 0: // it gives up at once
		return 0, 0
	case w.MaxWait > 0: // it need not be sent, so only probes are
		return sc.controller.lastSent.Add(longestProbe), longestProbe
	}
	return sc.controller.lastSent.Add(trickleGap), trickleGap
}

// needsRoom reports whether the call should wait for another's answer before it goes.
//
// A call that keeps being refused while others are served may be losing a race for a slot.
// Each slot that an answer frees is taken at once by a new call, so the only time to try is
// just after an answer. The call does not wait for one if that would hold up a queue that moves.
func (w *waiter) needsRoom(sc *scope) bool {
	k := &sc.controller
	moving := k.state == paced && k.refusingSince == 0 || k.state == free && sc.waiters.Len() > 1
	outrun := w.keepsBeingRefused() && sc.answeredAt > w.lastSent && w.shard.inFlight.Load() > 0
	return outrun && !moving && w.now.Sub(sc.answeredAt) > timerSlack
}

// awaitTurn waits for the learned pace. It decides on arrival whether the call can.
func (w *waiter) awaitTurn(ctx context.Context) error {
	sc := w.binding(limits)
	if sc == nil {
		return nil
	}
	opens, gap := w.schedule(sc)
	began, turnAt := w.now, max(opens, w.now).Add(clock.Seconds(float64(sc.waiters.Len())*gap.Seconds()))
	latest, overloadedAt := w.latest(ctx, 2*max(sc.controller.answerTime, sc.controller.refusalTime)), w.overloadedAt()
	inTime := false
	switch {
	case turnAt > overloadedAt:
	case max(turnAt, sc.backlogEnd) > latest:
		// Calls that jump the queue use up what the server has, so a turn would gain the next
		// call nothing. backlogEnd grows as if they had queued, which makes that one jump too.
		sc.backlogEnd = max(sc.backlogEnd, min(max(turnAt, sc.backlogEnd).Add(gap), latest.Add(latest.Sub(w.now))))
	default:
		if w.closed(sc) { // more patient calls may be ahead of it
			latest = min(latest, turnAt.Add(gap))
		}
		if turnAt == w.now {
			sc.waiters.Wake() // the first may be waiting for room, which must not hold this one up
		}
		sc, inTime = w.queue(ctx, limits, min(latest, overloadedAt), func(sc *scope) clock.Instant {
			opens, _ = w.schedule(sc)
			if w.needsRoom(sc) {
				return max(opens, began).Add(longestProbe / 2)
			}
			return opens
		})
	}
	if sc == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	switch k, overloaded := &sc.controller, turnAt > overloadedAt || w.now >= overloadedAt; {
	case w.attempts > 0 && w.closed(sc):
		return errors.New("the service refuses every attempt")
	case inTime:
		k.scheduled(w.now.Sub(began), w.now)
	case overloaded && k.state != free && k.evidence.weak(): // more attempts at full speed will tell
		k.letGo()
		sc.waiters.Wake()
	case overloaded:
		k.shed = true
		return Overloaded(max(turnAt, opens, sc.heldUntil()).Sub(began))
	case w.attempts == 0: // it has no time to wait for its turn, so it jumps the queue
		w.ticket.forced = true
	case sc.health.opens() != 0 || sc.heldUntil() > w.now:
		return limit.ErrDeadline
	default: // a retry pays for that
		sc.health.spend(w.now)
		w.ticket.forced = true
	}
	w.ticket.scope = sc
	sc.controller.sent(w.now)
	return nil
}
