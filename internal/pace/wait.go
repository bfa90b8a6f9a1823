package pace

import (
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

var (
	errBudget = errors.New("the retry budget is spent")
	errClosed = errors.New("the service refuses every attempt")
)

const (
	// longestWindow is a minute, the longest common window of a limit, and some slack.
	longestWindow = 70 * time.Second
	// After spreadAfter retries, a refused call spreads as many more over longestWindow.
	spreadAfter = 9
	// busyGrace is how long after a success a 503 may still be a limit, and not an outage.
	busyGrace = 10 * time.Second
	// trickleGap spaces the attempts at a service that is closed, since vendors ban
	// clients that keep sending.
	trickleGap = 100 * time.Millisecond
)

// Admit blocks until the call's next attempt may go. It fails a first attempt only if ctx
// ends, or with Overloaded. A retry must leave by startBy, unless that is zero.
func (p *Pacer) Admit(ctx context.Context, c *Call, startBy clock.Instant) error {
	c.shard.mu.Lock()
	defer c.shard.mu.Unlock()
	w := waiter{Call: *c, ctx: ctx, now: clock.Now(), startBy: startBy}
	if sc := c.shard.covering(&w.Call, limits); sc != nil && c.attempts == 0 && sc.pattern.Arrived(w.traits()) {
		sc.requeue()
	}
	err := w.awaitHealth()
	if err == nil {
		err = w.awaitTurn()
	}
	*c = w.Call
	if err == nil {
		c.shard.sent(c, w.now)
	}
	return err
}

// Leave reports whether an admitted attempt that has since waited elsewhere may still go.
// If not, it is as if it had never been admitted. That other queue may have filled before
// the limit was known, and may empty faster than the pace.
func (p *Pacer) Leave(c *Call) bool {
	s, t, now := c.shard, &c.ticket, clock.Now()
	if !s.watched.Load() || t.forced || now.Sub(t.sent) <= timerSlack {
		t.sent = now
		return true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if sc := s.binding(c, limits); sc != nil {
		k := &sc.controller
		outdated := c.countedIn != sc || k.refusingSince != 0 && k.lastRefused > t.sent
		held := sc.heldUntil().Sub(now) // Admit has already dealt with a hold that is too long
		if held <= c.MaxHold && (held > 0 || k.slowing() && (outdated || k.state == paced && now.Sub(sc.leftAt) < k.gap()/2)) {
			k.meter.accepted -= one(c.countedIn != sc && t.sent <= sc.inheritedAt)
			s.withdraw(c, now)
			return false
		}
		sc.leftAt = now
	}
	t.sent = now
	return true
}

// withdraw stops counting an admitted attempt that was not sent.
func (s *shard) withdraw(c *Call, now clock.Instant) {
	s.inFlight.Add(-1)
	s.accepted.Add(-1)
	if c.countedIn != nil {
		c.countedIn.controller.meter.accepted--
	}
	s.release(c, now)
	c.admitted, c.countedIn, c.ticket = false, nil, ticket{}
}

// A waiter is one attempt on its way through Admit. It holds the shard's lock, except
// while it sleeps.
type waiter struct {
	Call    // a copy, so that the caller's need not move to the heap
	ctx     context.Context
	now     clock.Instant
	startBy clock.Instant
}

// queue waits in sc until the waiter is first and opens has come, and reports whether it
// has. It also ends at until, with ctx, or when the call may belong elsewhere.
func (w *waiter) queue(sc *scope, until clock.Instant, opens func() clock.Instant) (turn bool) {
	began, q := w.now, sc.waiters
	now, _ := q.Wait(w.ctx, &w.shard.mu, w.now, until, func(now clock.Instant) clock.Instant {
		w.now = now
		if sc.waiters != q || w.shard.binding(&w.Call, sc.concern) != sc {
			return 0
		}
		at := opens()
		turn = at <= w.now
		return at
	})
	w.now = now
	w.waited += w.now.Sub(began)
	return turn
}

// latest returns the last instant at which the attempt is worth sending, if it needs
// this much room before the deadline.
func (w *waiter) latest(room time.Duration) clock.Instant {
	latest := w.now.Add(clock.Left(w.ctx))
	if latest != clock.Never {
		latest = latest.Add(-room)
	}
	if w.startBy != 0 {
		latest = min(latest, w.startBy)
	}
	return max(latest, w.now)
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
	sc := w.shard.binding(&w.Call, limits)
	return sc == nil || !sc.controller.slowing() || sc.controller.throttles
}

// awaitHealth applies the circuit breaker, and has the retry of a failure pay the budget.
func (w *waiter) awaitHealth() error {
	patience := w.MaxBackoff
	if w.Retries == math.MaxInt {
		patience = clock.Forever
	} else if w.last == Busy && w.shard.serving(&w.Call, w.now) {
		patience = max(patience, busyGrace)
	}
	until := min(w.now.Add(patience-w.waited), w.latest(clock.Left(w.ctx)/2), w.overloadedAt())
	for w.ctx.Err() == nil {
		sc := w.shard.binding(&w.Call, faults)
		switch {
		case sc == nil:
			return nil
		case w.MaxWait > 0 && sc.health.down(w.now):
			wait, left := sc.health.nextProbe(gapShare).Sub(w.now), clock.Left(w.ctx)
			if sc.probed == *w.traits() { // other requests come first, since they may have recovered
				wait += shortestProbe
			}
			if wait > 0 && !sc.health.outlastsProbe(left) {
				return Overloaded(wait)
			}
			sc.health.probedAt, sc.health.probeHad, sc.probed = w.now, left, *w.traits()
			return nil
		case !w.paysBudget():
			return nil
		}
		turn := w.queue(sc, until, func() clock.Instant {
			if !w.paysBudget() { // its 503 has since been taken for a limit
				return 0
			}
			return sc.health.opens()
		})
		if turn {
			if w.paysBudget() {
				sc.health.spend(w.now)
			}
			return nil
		}
		if w.now >= until {
			return errBudget
		}
	}
	return w.ctx.Err()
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
// or is told that it will be. The call waits at least as long as it would with no Pacer,
// and longer if the scope has come back from long refusals before.
func (w *waiter) closed(sc *scope) bool {
	k := &sc.controller
	unpaced := clock.Seconds(float64(w.Retries) * max(w.MaxBackoff, min(w.lastDelay, w.MaxHold)).Seconds())
	// A sliding window that counts refusals stays shut into the next, if it was ever open.
	longest := max(k.longestRefusal, longestWindow/4*time.Duration(one(k.meter.last().accepted > 0)))
	refusedTooLong := k.lastRefused.Sub(k.refusingSince) > max(longestWindow+2*longest, unpaced)
	return k.slowing() && k.refusingSince != 0 && refusedTooLong || sc.heldUntil().Sub(w.now) > w.MaxHold
}

// schedule returns when the scope's next attempt may go, and the gap between those after
// it. It returns errClosed if the call should make no more attempts.
func (w *waiter) schedule(sc *scope) (opens clock.Instant, gap time.Duration, err error) {
	switch {
	case !w.closed(sc):
		return sc.opens(), sc.controller.gap(), nil
	case w.attempts > 0:
		return 0, 0, errClosed
	case w.MaxWait > 0: // it need not be sent, so only probes are
		return sc.controller.lastSent.Add(longestProbe), longestProbe, nil
	}
	return sc.controller.lastSent.Add(trickleGap), trickleGap, nil
}

// awaitTurn waits for the learned pace. It decides on arrival whether the call can.
func (w *waiter) awaitTurn() error {
	began, timedOut := w.now, false
	for w.ctx.Err() == nil {
		sc := w.shard.binding(&w.Call, limits)
		if sc == nil {
			return nil
		}
		k := &sc.controller
		opens, gap, err := w.schedule(sc)
		turnAt := max(opens, w.now).Add(clock.Seconds(float64(sc.waiters.Len()) * gap.Seconds()))
		latest, overloadedAt := w.latest(2*max(k.answerTime, k.refusalTime)), w.overloadedAt()
		overloaded := turnAt > overloadedAt || timedOut
		switch {
		case err != nil:
			return err
		case overloaded && k.doubtful(): // more attempts at full speed will tell
			k.letGo()
			sc.waiters.Wake()
			w.countIn(sc, false)
			return nil
		case overloaded:
			k.shed = true
			return Overloaded(max(turnAt, sc.heldUntil()).Sub(w.now))
		case max(turnAt, sc.backlogEnd) > latest:
			// While calls come faster than the pace and cannot wait, they take what the
			// server has, and waiting would gain the others nothing. So they count as queued.
			sc.backlogEnd = max(sc.backlogEnd, min(max(turnAt, sc.backlogEnd).Add(gap), latest.Add(latest.Sub(w.now))))
			return w.jump(sc)
		}
		if w.closed(sc) && w.MaxWait == 0 { // more patient calls may be ahead of it
			latest = min(latest, turnAt.Add(gap))
		}
		turn := w.queue(sc, min(latest, overloadedAt), func() clock.Instant {
			opens, _, err = w.schedule(sc)
			return opens
		})
		switch {
		case turn && err == nil:
			k.scheduled(w.now.Sub(began), w.now)
			w.countIn(sc, false)
			return nil
		case w.now >= overloadedAt: // the pace fell while it waited
			timedOut = true // or with no gap it would come here again without having slept
		case w.now >= latest:
			return w.jump(sc)
		}
	}
	return w.ctx.Err()
}

// jump sends an attempt that has no time to wait for its turn. A retry must pay.
func (w *waiter) jump(sc *scope) error {
	if w.attempts > 0 {
		if sc.health.opens() != 0 || sc.heldUntil() > w.now {
			return limit.ErrDeadline
		}
		sc.health.spend(w.now)
	}
	w.countIn(sc, true)
	return nil
}

// countIn has sc count the attempt as sent. forced is whether it could not wait for its turn.
func (w *waiter) countIn(sc *scope, forced bool) {
	w.countedIn, w.ticket = sc, sc.controller.sent(forced, w.now)
}
