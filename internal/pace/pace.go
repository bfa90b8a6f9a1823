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
	"github.com/retry/retry/internal/trait"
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
	Kind      Kind
	Expired   bool          // it Failed because the caller's own deadline passed
	Delay     time.Duration // that the server asked for in so many words, or zero
	Allowance Allowance
}

// Advice is what a Pacer makes of an Outcome.
type Advice struct {
	Excused   bool          // the attempt should not count as one of the call's failures
	LeastWait time.Duration // before the next attempt
	Refills   bool          // the limit has room long before its announced reset
	Hold      time.Duration // if positive, how long the whole service says that it is closed
}

// A Call is one piece of work across its attempts. For each attempt the caller calls
// AdmitAtOnce and if need be Admit, then Leave if the attempt has waited elsewhere
// since, and then Done or Abandon.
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

	admitted  bool   // an attempt is under way
	countedIn *scope // that counts it as in flight, or nil
	ticket    ticket
}

type progress struct {
	attempts  int           // that have ended
	last      Kind          // of the latest
	lastDelay time.Duration // that it was asked to wait
	waited    time.Duration // in queues, in all
}

// Restart makes the call's next attempt count as its first.
func (c *Call) Restart() { c.progress = progress{} }

// A ticket records how things stood when an attempt was sent.
type ticket struct {
	sent     clock.Instant
	inFlight int  // in its scope, before it
	overCap  bool // it was one more than was known to be allowed
	forced   bool // it could not wait for its turn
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

// Abandon is Done for an attempt that has no outcome. It does nothing if there is none.
func (p *Pacer) Abandon(c *Call) {
	if c.admitted {
		p.Done(c, &Outcome{})
	}
}

// Done records how the admitted attempt ended. It changes o.Kind to Unknown if the
// caller's deadline was too short to show anything.
func (p *Pacer) Done(c *Call, o *Outcome) (advice Advice) {
	s := c.shard
	warned := o.Allowance.low(int(s.inFlight.Load()) - 1)
	if o.Kind == Served {
		s.served(c)
		s.answers.served(c.ticket.sent)
	} else if o.Expired && s.answers.tooSoon(c.ticket.sent) { // the caller's haste is not the service's fault
		o.Kind = Unknown
	}
	if s.watched.Load() || o.Kind > Served || warned {
		s.mu.Lock()
		defer s.mu.Unlock()
		now := clock.Now()
		s.inFlight.Add(-1) // under the lock, or a new scope would count this attempt out twice
		s.release(c, now)
		if o.Kind != Unknown {
			advice = s.learnLimit(c, o, warned, now)
			s.learnFault(c, o, now)
		}
	} else {
		s.inFlight.Add(-1)
	}
	c.admitted, c.countedIn, c.ticket, c.last, c.lastDelay = false, nil, ticket{}, o.Kind, o.Delay
	c.attempts++
	return advice
}

// serving reports whether a 503 may be a limit, because there was a success not long ago.
// A scope that has come back from long refusals before gets longer.
func (s *shard) serving(c *Call, now clock.Instant) bool {
	grace := busyGrace
	if sc := s.covering(c, limits); sc != nil {
		grace += 2 * sc.controller.longestRefusal
	}
	return now.Sub(s.lastServed(c)) < grace
}

// learnLimit passes on what an outcome shows of a limit. warned is whether it announced
// one that is running out.
func (s *shard) learnLimit(c *Call, o *Outcome, warned bool, now clock.Instant) (advice Advice) {
	t, refused, outage := c.ticket, o.Kind >= Busy, o.Kind == Busy && !s.serving(c, now)
	defer s.accepted.Add(-int64(one(refused))) // last, since a scope that inherits now takes it off itself
	// Others that are in flight may yet be served, if answers are slow.
	advice.Excused = refused && (!outage || s.inFlight.Load() > 0)
	if advice.Excused && c.attempts >= spreadAfter {
		advice.LeastWait = longestWindow / (spreadAfter + 1)
	}
	if sc := s.covering(c, limits); o.Kind == Busy && sc != nil && sc.controller.throttles {
		return advice // a server that says 429 for its limit means something else by 503
	}
	sc := s.learner(c, limits, refused || warned, o.Allowance.bucket(), now)
	if sc == nil {
		return advice
	}
	k := &sc.controller
	k.meter.accepted += one(c.countedIn != sc && t.sent > sc.inheritedAt) // it was sent before it was known to belong here
	if refused {
		k.refused(t, o.Kind, cmp.Or(o.Delay, sc.countdown.spentFor(&o.Allowance)), now)
	} else {
		k.accepted(t, now)
		sc.countdown.announced(&o.Allowance, t.sent, sc.pattern.Width() == 0)
		sc.health.served(earnedUnderLimit, t.sent)
	}
	if outage { // which is the retry budget's job
		k.letGo()
	}
	sc.waiters.Wake()
	sc.troubledAt = max(sc.troubledAt, min(sc.heldUntil(), now.Add(24*time.Hour)))
	advice.Refills = sc.countdown.moving || o.Allowance.Refills
	// Other processes are told to wait only if nothing at all is being served.
	if s.lastServed(c) <= cmp.Or(k.refusingSince, t.sent) {
		advice.Hold = sc.heldUntil().Sub(now)
		if refused && k.meter.last().repeated && !k.onTrial() {
			advice.Hold = max(advice.Hold, o.Delay)
		}
	}
	return advice
}

// learnFault passes on what an outcome shows of the service's health.
func (s *shard) learnFault(c *Call, o *Outcome, now clock.Instant) {
	failed := o.Kind == Failed || o.Kind == Busy
	if sc := s.learner(c, faults, failed, 0, now); sc != nil && failed {
		sc.health.failed(c.attempts > 0, c.ticket.sent, now)
	} else if sc != nil {
		sc.health.served(earnedBySuccess, c.ticket.sent)
		sc.waiters.Wake()
	}
}
