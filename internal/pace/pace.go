// Package pace learns how fast a service lets its callers go, and holds them to
// that. It knows no HTTP. docs/pacing.md explains it; each part has a file:
//
//   - scope.go: which calls share what is learned
//   - rate.go: a rate learned from refusals
//   - window.go: the same for a limit that is renewed all at once
//   - evidence.go: which refusals show a limit
//   - descent.go: when slowing down has not helped
//   - hold.go: a pause that the server asked for
//   - quota.go: an allowance that the server announced
//   - budget.go: how many retries a failing service gets
package pace

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/keyed"
	"github.com/retry/retry/internal/limit"
)

// Kind is how an attempt ended.
type Kind uint8

// The kinds of Outcome.
const (
	Unknown   Kind = iota // it says nothing of the service
	Served                // the service did its work, even if the answer was no
	Failed                // the service is in trouble
	Busy                  // either Failed or Throttled: only slowing down will tell
	Throttled             // refused for going too fast
)

// An Outcome is what one attempt learned.
type Outcome struct {
	Kind  Kind
	Delay time.Duration // that a Throttled attempt was asked to wait, or zero
	Quota Quota
}

// A Call is one piece of work across its attempts. For each, the caller calls Wait,
// then Leave if Queues is set, and then Done or Abandon.
type Call struct {
	Host, Key, Credential, Route string // see scope
	Path, Query                  string // the item

	Attempts      int           // in all
	Base, Max     time.Duration // of the caller's backoff, which set the time scale
	MaxWait       time.Duration // bounds the wait for the pace, for each attempt; see awaitTurn
	MaxBudgetWait time.Duration // bounds the waits for the budget, in all
	Queues        bool          // an attempt may wait elsewhere between Wait and Leave

	failures                int
	last                    Kind
	firstFailedAt, failedAt time.Duration
	waited                  time.Duration // for the pace, by this attempt
	retriesWaited           time.Duration // for the pace, by earlier retries
	told                    bool          // the last refusal said how long to wait
	bounces                 int           // how often Leave sent this attempt back
	paid                    bool          // this attempt has spent budget
	scope                   *scope        // set from Wait until Done
	ticket                  ticket
}

// A ticket is an attempt's place among those sent in its scope. Outcomes arrive in
// any order, and the ticket tells what was known when each was sent.
type ticket struct {
	number uint64
	sent   time.Duration
	rate   float64 // at which attempts were going, if paced
	single bool    // it was let through a stall
	probe  bool    // it tests a hold
	forced bool    // it ran out of patience and went ahead of the pace
}

// A Pacer is safe for concurrent use. The zero value is ready.
type Pacer struct {
	mu     sync.Mutex
	scopes keyed.Table[uint64, *scope]
}

var (
	errBudget = errors.New("the retry budget is spent")
	errQueue  = errors.New("the wait for the pace would be too long")
)

// Wait blocks until the next attempt may go. It fails a first attempt only if ctx
// ends. A retry must start by the instant startBy, unless that is zero.
func (p *Pacer) Wait(ctx context.Context, c *Call, startBy time.Duration) error {
	now := clock.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.failures > 0 && c.bounces == 0 {
		var err error
		if now, err = p.awaitBudget(ctx, c, p.awaitRecovery(ctx, c, now, startBy), startBy); err != nil {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	s := p.scopeOf(c, now)
	if c.ticket = (ticket{}); s.waiters.Len() > 0 || s.opens(c) > now {
		began := now
		var err error
		s, now, err = p.awaitTurn(ctx, c, s, now, startBy)
		if c.waited += now - began; err != nil {
			return err
		}
	}
	s.admit(c, now)
	if !c.Queues {
		s.send(c, now)
	}
	return nil
}

// patience cuts a wait down to what the call has time for. It returns the instant
// at which it ends, and why a retry that would have to wait longer fails.
func (c *Call) patience(ctx context.Context, now, startBy, wait time.Duration, reason error) (time.Duration, error) {
	if startBy != 0 {
		wait = min(wait, startBy-now)
	}
	if left := clock.Left(ctx); left != clock.Never && (left-c.waited)/2 < wait { // half of what there was
		wait, reason = (left-c.waited)/2, limit.ErrDeadline
	}
	return clock.Add(now, max(0, wait)), reason
}

// awaitTurn queues in s, or wherever the call belongs by the time that it is first.
func (p *Pacer) awaitTurn(ctx context.Context, c *Call, s *scope, now, startBy time.Duration) (*scope, time.Duration, error) {
	until, tooLong := c.patience(ctx, now, startBy, c.MaxWait-c.waited, errQueue)
	latest := until
	if c.failures > 0 {
		// Giving up in a queue that moves would lose work that is sure to be done. So
		// while others are served, a retry may use the waits of all the call's retries.
		all := clock.Seconds(float64(c.Attempts-1) * c.MaxWait.Seconds())
		latest, tooLong = c.patience(ctx, now, startBy, all-c.retriesWaited-c.waited, errQueue)
	}
	end := func() time.Duration { return min(latest, max(until, clock.Add(s.servedAt, c.MaxWait))) }
	for {
		current, turn := s, false
		if s.closedUntil() <= end() {
			now, turn = s.waiters.Wait(ctx, &p.mu, now, latest, func(now time.Duration) time.Duration {
				if current = p.scopeOf(c, now); current != s || s.closedUntil() > end() {
					return now
				}
				return min(s.opens(c), end())
			})
		}
		if ctx.Err() != nil {
			return s, now, ctx.Err()
		}
		if current != s {
			s = current
			continue
		}
		if c.ticket.forced = !turn || s.opens(c) > now; c.ticket.forced && c.failures > 0 {
			return s, now, tooLong
		}
		return s, now, nil
	}
}

// maxBounces is how often an attempt is sent back for the rate alone.
const maxBounces = 3

// Leave reports whether an attempt that queued elsewhere may still go. If it may
// not, the caller starts again with Wait.
func (p *Pacer) Leave(ctx context.Context, c *Call, startBy time.Duration) bool {
	now := clock.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.scopeOf(c, now)
	c.scope.release(c)
	held := max(s.hold.opens(), s.quota.spentUntil()) > now
	if held || c.bounces < maxBounces && !s.rate.leave(&c.ticket, now) {
		if until, _ := c.patience(ctx, now, startBy, c.MaxWait-c.waited, errQueue); until > now && s.closedUntil() <= until || c.failures > 0 {
			c.bounces++
			return false
		}
	}
	s.inFlight++
	c.scope = s
	s.send(c, now)
	return true
}

// Done records how the attempt ended. If that confirms that everyone should wait,
// it returns for how long.
func (p *Pacer) Done(c *Call, o *Outcome) (hold time.Duration) {
	now := clock.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	s := c.scope
	s.release(c)
	s.hold.answered(c.ticket, o.Kind, s.rtt)
	if o.Kind != Unknown {
		s.note(c, o, now)
	}
	if o.Kind >= Busy {
		hold = p.refused(c, s, o, now)
	}
	if c.failures++; c.failures == 1 {
		c.firstFailedAt = now
	} else {
		c.retriesWaited += c.waited
	}
	c.last, c.failedAt, c.told = o.Kind, now, o.Delay > 0
	c.waited, c.bounces, c.paid = 0, 0, false
	return hold
}

// Abandon is Done for an attempt that has no outcome. It does nothing if Done was called.
func (p *Pacer) Abandon(c *Call) {
	if c.scope != nil {
		p.Done(c, &Outcome{})
	}
}

// refused draws the lessons of an attempt in s that was not served.
func (p *Pacer) refused(c *Call, s *scope, o *Outcome, now time.Duration) time.Duration {
	t, retry := c.ticket, c.failures > 0
	if moved := p.rescope(c, s, o, now); moved != s {
		s, t.number = moved, 0
		s.quota.update(o.Quota, t, s.sent, now)
	}
	f := refusal{ticket: t, latest: s.sent, kind: o.Kind, told: o.Delay > 0}
	if o.Quota.spent() { // the server has explained itself
		if !s.announces { // but will not warn us next time
			f.told, f.confirmed = true, true
			s.learn(f, c, now)
		}
		return s.quota.spentUntil() - now
	}
	paced := s.rate.paced()
	// A retry that is refused while others are served may be its own item's trouble.
	if retry && s.servedAt > c.failedAt && !paced && o.Kind == Throttled && !s.evidence.noisy() {
		return 0
	}
	confirms := f.told && s.hold.refused(t, s.sent, now, clock.Add(now, o.Delay), !retry || paced)
	f.confirmed = f.told && s.hold.confirmed
	s.learn(f, c, now)
	if confirms {
		return o.Delay
	}
	return 0
}
