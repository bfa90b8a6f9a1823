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
// scope.go keeps those for each service, wait.go makes calls wait for them, and this
// file passes them each attempt's outcome.
package pace

import (
	"cmp"
	"hash/maphash"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/trait"
)

// Kind is how an attempt ended.
type Kind uint8

// The kinds of Outcome.
const (
	Unknown   Kind = iota // it says nothing of the service
	Served                // the service did its work, even if the answer was no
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
// AdmitAtOnce and if need be Admit, then Leave if the attempt has waited elsewhere
// since, and then Done.
type Call struct {
	// Request's host and Key name the service. No scope binds another
	// service. Request is nil for a function's call.
	Request *http.Request
	Key     string

	MaxWait    time.Duration // if positive, in all; a call that would wait longer is Overloaded
	MaxHold    time.Duration // the longest pause that a server can impose
	MaxBackoff time.Duration // the longest of the call's own backoffs
	Retries    int           // that it would make with no Pacer, or math.MaxInt for no end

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
	lastDelay, waited time.Duration // that it was asked to wait; and in queues, in all
}

// A ticket records how an attempt was admitted.
type ticket struct {
	sent   clock.Instant
	scope  *scope // in which it had a turn or jumped the queue, or nil
	forced bool   // it could not wait for its turn
}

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
type Pacer struct{ shards [256]atomic.Pointer[shard] }

// AdmitAtOnce admits the call's next attempt and reports true, if its service is in
// no trouble.
func (p *Pacer) AdmitAtOnce(c *Call) bool {
	if c.shard == nil {
		if c.Request != nil {
			c.service = maphash.String(seed, c.Request.URL.Host)
		}
		if c.Key != "" {
			c.service = maphash.Comparable(seed, [2]uint64{c.service, maphash.String(seed, c.Key)})
		}
		slot := &p.shards[c.service%uint64(len(p.shards))]
		if slot.Load() == nil {
			slot.CompareAndSwap(nil, new(shard))
		}
		c.shard = slot.Load()
	}
	if c.shard.watched.Load() {
		return false
	}
	c.shard.sent(c, clock.Now())
	return true
}

// Done records how the admitted attempt ended.
func (c *Call) Done(o *Outcome) (advice Advice) {
	s := c.shard
	warned := low(&o.Allowance, int(s.inFlight.Load())-1)
	if other := s.servedBy.Load() != c.service; o.Kind == Served && (other || int64(c.ticket.sent) > s.servedAt.Load()) {
		s.servedAt.Store(int64(c.ticket.sent))
		if other { // a store costs more than a load
			s.servedBy.Store(c.service)
		}
	}
	if s.watched.Load() || o.Kind > Served || warned {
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
	c.ticket, c.progress = ticket{}, progress{c.attempts + 1, o.Kind, c.ticket.sent, o.Delay, c.waited}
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
}

// serving reports whether the call's 503 may be a limit, because there was a success not
// long ago. A limit that has shown itself in 503s may stay shut for a whole window.
func (c *Call) serving(now clock.Instant) bool {
	grace := busyGrace
	if sc := c.covering(limits); sc != nil && sc.controller.reopened && !sc.controller.throttles {
		grace = longestWindow
	}
	sc := c.covering(faults)
	return sc != nil && now.Sub(sc.servedAt) < grace
}

// learnLimit passes on what an outcome shows of a limit. warned is whether it announced
// one that is running out.
func (c *Call) learnLimit(o *Outcome, warned bool, now clock.Instant) (advice Advice) {
	t, refused, outage := c.ticket, o.Kind >= Busy, o.Kind == Busy && !c.serving(now)
	if refused {
		defer c.shard.accepted.Add(-1) // last, since a scope that inherits now takes it off itself
		// Others that are in flight may yet be served, if answers are slow.
		advice.Excused = !outage || c.shard.inFlight.Load() > 0
	}
	if sc := c.covering(limits); o.Kind == Busy && sc != nil && sc.controller.throttles {
		return advice // a server that says 429 for its limit means something else by 503
	}
	sc := c.learner(limits, refused || warned, bucketOf(&o.Allowance), now)
	if sc == nil {
		return advice
	}
	k := &sc.controller
	if !sc.counts(t) { // it was sent before it was known to belong here
		k.meter.accepted++
	}
	if refused {
		k.refused(t, o.Kind == Throttled, cmp.Or(o.Delay, sc.countdown.spentFor(&o.Allowance)), now)
	} else {
		k.accepted(t, now)
		sc.countdown.announced(&o.Allowance, t.sent, sc.pattern.Width() == 0)
		sc.health.served(earnedUnderLimit, t.sent)
	}
	// An outage is the retry budget's job. But at first it may be a cap, whose answers are still to come.
	if outage && (k.state != capped || now.Sub(k.refusingSince) > busyGrace) {
		k.letGo()
	}
	sc.troubledAt = max(sc.troubledAt, min(sc.heldUntil(), now.Add(24*time.Hour)))
	advice.Refills = sc.countdown.moving || o.Allowance.Refills
	// Other processes are told to wait only if nothing at all is being served.
	if sc.servedAt <= cmp.Or(k.refusingSince, t.sent) {
		advice.Hold = sc.heldUntil().Sub(now)
		if k.shut() {
			advice.Hold = max(advice.Hold, o.Delay)
		}
	}
	return advice
}
