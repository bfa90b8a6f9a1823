// Package pace learns which requests a service limits and how fast it lets them go, and
// holds them to that. It sends nothing itself. docs/pacing.md describes it for users.
//
// The parts that decide are pure, with no lock and no clock:
//
//   - package trait: which requests share their trouble
//   - controller.go: how fast they may go, from meter.go and evidence.go
//   - countdown.go: what the server says is left
//   - health.go: how many retries a failing service gets
//
// scope.go keeps those for each service, wait.go makes calls wait for them, aside.go lets
// the user's limits follow, and this file passes them each attempt's outcome.
package pace

import (
	"cmp"
	"hash/maphash"
	"net/http"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/trait"
)

// Kind is how an attempt ended.
type Kind uint8

// The kinds of Outcome. Their order matters: all after Served are trouble, and Busy and
// Throttled are the refusals.
const (
	Unknown   Kind = iota // it says nothing of the service: the caller cancelled, the fault was ours, or an inner loop has the facts
	Served                // the service gave its answer, even if that was no, or a failure that no retry would change
	Expired               // the caller's deadline passed first
	Failed                // the service is in trouble
	Busy                  // either Failed or Throttled: only slowing down will tell
	Throttled             // refused for going too fast
)

// An Outcome is what one attempt learned.
type Outcome struct {
	Kind      Kind
	Delay     time.Duration // that the server asked for in so many words, or zero
	Allowance header.Quota  // what the server says is left; absent if its Reset is zero
}

// Advice is what a Pacer makes of an Outcome.
type Advice struct {
	Excused bool          // the attempt should not count as one of the call's failures
	Refills bool          // the limit has room long before its announced reset
	Hold    time.Duration // if positive, how long the whole service says that it is closed
}

// A Call is one piece of work across its attempts. For each attempt the caller calls
// AdmitAtOnce and if need be Admit, then StandAside and Resume around any wait of its
// own, and then Done.
type Call struct {
	Host, Key string        // name the service; no scope binds another service
	Request   *http.Request // nil for a function's call

	MaxWait    time.Duration // if positive, in all; a call that would wait longer is Overloaded
	MaxHold    time.Duration // the longest pause that a server can impose
	MaxBackoff time.Duration // the longest of the call's own, or clock.Forever if it never gives up
	Retries    int           // that it would make with no Pacer
	StartBy    clock.Instant // the latest for its next attempt to leave, or zero

	progress
	service uint64
	shard   *shard
	values  *trait.Values // see the method traits
	ticket  ticket        // zero unless an attempt is under way
}

type progress struct {
	attempts          int  // that have ended
	last              Kind // of the latest
	lastSent          clock.Instant
	joinedAt          clock.Instant // when it was refused, although free, by a service that was serving others
	lastDelay, waited time.Duration // that it was asked to wait; and in queues, in all
}

// A ticket records how an attempt was admitted.
type ticket struct {
	sent   clock.Instant
	scope  *scope  // in which it had a turn or jumped the queue, or nil
	base   float64 // that scope's controller.base when it left, or zero if nothing was being held back
	aside  bool    // it is between StandAside and Resume
	forced bool    // it could not wait for its turn
}

// slowed reports whether attempts were being held back when this one left.
func (t ticket) slowed() bool { return t.base > 0 }

// Restart makes the call's next attempt count as its first.
func (c *Call) Restart() { c.progress = progress{} }

// Admitted reports whether the call has an attempt to end.
func (c *Call) Admitted() bool { return c.ticket.sent != 0 }

// TakeOver makes the attempt that from has had admitted c's to end, so that one request
// does not take two turns or two probes. Both must be of one service.
func (c *Call) TakeOver(from *Call) {
	c.Request, c.service, c.shard, c.waited = from.Request, from.service, from.shard, from.waited
	c.ticket, from.ticket = from.ticket, ticket{}
}

// traits hashes the request when first needed, which for a healthy service is never.
func (c *Call) traits() *trait.Values {
	if c.values == nil {
		c.values = trait.Of(c.Request)
	}
	return c.values
}

var seed = maphash.MakeSeed()

// A Pacer is safe for concurrent use. The zero value is ready.
type Pacer struct{ shards [128]shard }

// AdmitAtOnce admits the call's next attempt and reports true, if its service is in
// no trouble.
func (p *Pacer) AdmitAtOnce(c *Call) bool {
	if c.shard == nil {
		c.service = maphash.String(seed, c.Host) - 2*maphash.String(seed, c.Key)
		c.shard = &p.shards[c.service%uint64(len(p.shards))]
	}
	if c.shard.watched.Load() {
		return false
	}
	c.shard.sent(c, clock.Now())
	return true
}

// Done records how the admitted attempt ended.
func (c *Call) Done(o *Outcome) (advice Advice) {
	s, t := c.shard, c.ticket
	if t.aside { // it was never sent
		s.mu.Lock()
		defer s.mu.Unlock()
		c.withdraw()
		return advice
	}
	if o.Kind == Served {
		s.countServed(c)
	}
	if warned := low(&o.Allowance, int(s.inFlight.Load())-1); s.watched.Load() || o.Kind > Served || warned {
		s.mu.Lock()
		defer s.mu.Unlock()
		now := clock.Now()
		s.release(c, o.Kind == Served, now)
		if o.Kind != Unknown {
			c.learnFault(o, now)
			advice = c.learnLimit(o, warned, now)
		}
	} else {
		s.inFlight.Add(-1)
	}
	if o.Kind != Unknown {
		c.attempts++
	}
	c.ticket, c.last, c.lastSent, c.lastDelay = ticket{}, o.Kind, t.sent, o.Delay
	return advice
}

// learnFault passes on what an outcome shows of the service's health.
func (c *Call) learnFault(o *Outcome, now clock.Instant) {
	failed, allowed := o.Kind > Served && o.Kind < Throttled, clock.Forever
	if o.Kind == Expired {
		allowed = now.Sub(c.ticket.sent)
	}
	if sc := c.learner(faults, failed, 0, now); sc != nil && failed {
		sc.health.failed(c.attempts > 0, allowed, c.ticket.sent, now)
	} else if sc != nil {
		sc.health.served(earnedBySuccess+float64(min(c.attempts, 1)), c.ticket.sent) // a retry that works is refunded
	}
	// The first 503s of a quiet service may come from a cap that slower attempts have filled. So
	// while others are in flight, it gets the grace that it would have had after a success.
	if sc := c.covering(faults); o.Kind == Busy && c.shard.inFlight.Load() > 0 && sc.health.failingSince.Sub(sc.answeredAt) > busyGrace {
		sc.servedAt = sc.health.failingSince
	}
}

// mayBeLimit reports whether the call's 503 may be a limit, and not an outage. That takes a
// success not long ago, though a limit that is known to answer 503 may stay shut for a window.
// A server that is saying 429 for its limit means something else by 503.
func (c *Call) mayBeLimit(now clock.Instant) bool {
	limited, failing, grace := c.covering(limits), c.covering(faults), busyGrace
	if limited != nil && limited.controller.throttles && limited.controller.state != free {
		return false
	} else if limited != nil && limited.controller.reopened && !limited.controller.throttles {
		grace = longestWindow
	}
	return failing != nil && now.Sub(failing.servedAt) < grace
}

// learnLimit passes on what an outcome shows of a limit. warned is whether it announced
// one that is running out.
func (c *Call) learnLimit(o *Outcome, warned bool, now clock.Instant) Advice {
	if o.Kind == Busy && !c.mayBeLimit(now) { // an outage is the retry budget's job
		if sc := c.covering(limits); sc != nil && !sc.controller.throttles {
			sc.controller.letGo()
		}
		return Advice{}
	}
	t, refused := c.ticket, o.Kind >= Busy
	sc := c.learner(limits, refused || warned, max(o.Allowance.Limit, 0), now)
	if sc == nil {
		return Advice{Excused: refused}
	}
	k, advice := &sc.controller, Advice{Excused: refused, Refills: sc.countdown.moving || o.Allowance.Refills}
	switch {
	case !refused:
		k.accepted(t, now)
		sc.countdown.announced(&o.Allowance, t.sent, sc.pattern.Width() == 0, k.state != free)
		sc.health.served(earnedUnderLimit, t.sent)
	case o.Delay == 0 && o.Allowance.Remaining == 0 && !advice.Refills: // the reset stands for a delay
		k.refused(t, o.Kind, o.Allowance.Reset, now)
	default:
		k.refused(t, o.Kind, o.Delay, now)
	}
	sc.troubledAt = max(sc.troubledAt, min(sc.heldUntil(), now.Add(24*time.Hour)))
	// Other processes are told to wait only if nothing at all is being served.
	if sc.servedAt <= cmp.Or(k.refusingSince, t.sent) {
		advice.Hold = sc.heldUntil().Sub(now)
		if k.shut() {
			advice.Hold = max(advice.Hold, o.Delay)
		}
	}
	return advice
}
