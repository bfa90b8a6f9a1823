package pace

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/queue"
	"github.com/retry/retry/internal/trait"
)

// A concern is a kind of trouble. Each has scopes of its own, because the requests
// that share a limit need not be those that share a fault.
type concern uint8

const (
	limits concern = iota // refusals for going too fast
	faults                // failures of the service
)

// A scope is a set of requests that are in the same trouble, what has been learned
// about them, and the queue in which they wait.
type scope struct {
	service uint64
	concern concern
	pattern trait.Pattern
	label   string
	limit   float64 // the size of the allowance that its answers announce, or zero
	waiters *queue.Queue
	aside   float64 // attempts that have had their turn, and are waiting for the user's limits

	controller controller
	countdown  countdown
	health     health

	servedAt    clock.Instant // as in shard, for the scope's whole service
	answeredAt  clock.Instant // when the latest such answer came
	inheritedAt clock.Instant // attempts that were sent until then are in the counts that it inherited
	troubledAt  clock.Instant // the latest trouble, or the end of a hold
	backlogEnd  clock.Instant // when all that has arrived would have gone, had it all waited
}

// A shard holds the scopes of the services that hash to it. While it has none, an
// attempt takes no lock, and only adds to the counts that a new scope starts from.
// Services that share a shard share those counts.
type shard struct {
	watched       atomic.Bool // it has a scope
	inFlight      atomic.Int64
	served, since atomic.Int64  // the attempts that succeeded, and from which instant
	servedAt      atomic.Int64  // when one of the latest of those was sent
	servedBy      atomic.Uint64 // its service

	mu     sync.Mutex // guards scopes, and all that is in them
	scopes []*scope
}

const (
	// maxScopes is how many a shard keeps, apart from those in which calls are waiting.
	maxScopes = 32
	// forgetAfter is how long a scope is kept after its last trouble.
	forgetAfter = 10 * time.Minute
)

// sent counts an attempt that is leaving now.
func (s *shard) sent(c *Call, now clock.Instant) {
	c.ticket.sent = now
	if age := now.Sub(clock.Instant(s.since.Load())); age.Abs() > 2*longestWindow {
		s.since.Store(int64(now))
		s.served.Store(0)
	} else if age > longestWindow { // the older half fades, so that steady traffic always has a past
		s.since.Store(int64(now.Add(-age / 2)))
		s.served.Store(s.served.Load() / 2)
	}
	s.inFlight.Add(1)
}

// countServed counts the success of the call's attempt.
func (s *shard) countServed(c *Call) {
	s.served.Add(1)
	if s.servedBy.Load() != c.service || c.ticket.sent.Sub(clock.Instant(s.servedAt.Load())) > rounding {
		s.servedAt.Store(int64(c.ticket.sent)) // only now and then, since a store costs more than a load
		s.servedBy.Store(c.service)
	}
}

// release stops counting the call's attempt as in flight, and forgets idle scopes.
func (s *shard) release(c *Call, served bool, now clock.Instant) {
	inFlight := float64(s.inFlight.Add(-1)) // under the lock, or a new scope would count it out twice
	for _, sc := range s.scopes {
		sc.waiters.Wake() // they look once the lock is free, when the outcome has been learned
		if served && sc.service == c.service {
			sc.servedAt, sc.answeredAt = max(sc.servedAt, c.ticket.sent), now
		}
		// A scope counts the attempts that it bound or inherited. One that left just as it inherited
		// may pass for neither, so its count is also held to the shard's.
		if m := &sc.controller.meter; c.ticket.scope == sc || c.ticket.sent <= sc.inheritedAt || m.inFlight > inFlight {
			m.inFlight = max(0, min(m.inFlight-1, inFlight))
		}
	}
	s.scopes = slices.DeleteFunc(s.scopes, func(sc *scope) bool { return sc.idle(now) })
	s.watched.Store(len(s.scopes) > 0)
}

// inherit gives a scope the shard's counts, when it comes to bind requests that it has
// not been counting. Some may be another scope's, but a rate that starts too high harms no one.
func (s *shard) inherit(sc *scope, now clock.Instant) {
	began := spell{to: clock.Instant(s.since.Load()) - 1} // so that an attempt that was sent at since is after it
	sc.controller.meter, sc.inheritedAt = meter{float64(s.served.Load()), float64(s.inFlight.Load()), []spell{began}}, now
}

// idle reports whether the scope can be forgotten.
func (sc *scope) idle(now clock.Instant) bool {
	return now.Sub(sc.troubledAt) > forgetAfter && sc.waiters.Len() == 0
}

// opens returns when the scope's next attempt may go.
func (sc *scope) opens() clock.Instant { return sc.opensFor(sc.aside) }

// opensFor is opens, if room is kept for this many attempts beside those in flight.
func (sc *scope) opensFor(kept float64) clock.Instant {
	taken := sc.controller.meter.inFlight + kept
	return max(sc.controller.opens(taken), sc.countdown.opens(taken))
}

// heldUntil returns the end of a pause that the server has credibly asked for.
func (sc *scope) heldUntil() clock.Instant {
	return max(sc.controller.heldUntil, sc.countdown.opens(0))
}

// requeue has every waiter look again at where it belongs. Those that stay keep their order.
func (sc *scope) requeue() {
	sc.waiters.Wake()
	sc.waiters = new(queue.Queue)
}

// covering returns the narrowest scope whose pattern covers the call, or nil.
func (c *Call) covering(about concern) (best *scope) {
	for _, sc := range c.shard.scopes {
		if sc.service == c.service && sc.concern == about && sc.pattern.Distance(c.traits()) == 0 &&
			(best == nil || sc.pattern.Width() < best.pattern.Width()) {
			best = sc
		}
	}
	return best
}

// binding returns the scope with which the call has to wait, or nil.
func (c *Call) binding(about concern) *scope {
	if sc := c.covering(about); sc != nil && (sc.pattern.Binds(c.traits()) || about == limits && c.keepsBeingRefused()) {
		return sc
	}
	return nil
}

// keepsBeingRefused reports whether the call's own attempts show that it shares a limit,
// whatever its traits say.
func (c *Call) keepsBeingRefused() bool { return c.attempts >= 2 && c.last >= Busy }

// cover returns a scope for a call in trouble that has none: one that is near enough to
// widen, or else a new one. Requests that announce different limits are kept apart.
func (c *Call) cover(about concern, limit float64, now clock.Instant) *scope {
	for _, sc := range c.shard.scopes {
		if sc.service == c.service && sc.concern == about && sc.limit == limit && sc.pattern.Widen(c.traits()) {
			sc.label = sc.pattern.Label(c.Request)
			return sc
		}
	}
	return c.add(&scope{concern: about, limit: limit, pattern: trait.Exactly(c.traits())}, now)
}

// add completes a new scope for the call, and keeps it. If the shard is full, that is in
// place of the oldest in which no call is waiting.
func (c *Call) add(sc *scope, now clock.Instant) *scope {
	s := c.shard
	if i := slices.IndexFunc(s.scopes, func(old *scope) bool { return old.waiters.Len() == 0 }); i >= 0 && len(s.scopes) >= maxScopes {
		s.scopes = slices.Delete(s.scopes, i, i+1)
	}
	sc.service, sc.label, sc.waiters, sc.troubledAt = c.service, sc.pattern.Label(c.Request), new(queue.Queue), now
	if s.servedBy.Load() == c.service {
		sc.servedAt = clock.Instant(s.servedAt.Load())
	}
	s.inherit(sc, now)
	s.scopes = append(s.scopes, sc)
	s.watched.Store(true)
	return sc
}

// learner tells the call's pattern whether it met trouble, and returns the scope that
// should learn the details. It returns nil if the call is bound by none.
func (c *Call) learner(about concern, trouble bool, limit float64, now clock.Instant) *scope {
	sc := c.covering(about)
	if trouble && (sc == nil || limit > 0 && sc.limit > 0 && sc.limit != limit) {
		sc = c.cover(about, limit, now)
	}
	if sc == nil {
		return nil
	}
	p, k := &sc.pattern, &sc.controller
	wasBound, wasOpen := c.binding(about) == sc, p.Open()
	if trouble {
		sc.troubledAt = max(sc.troubledAt, now)
		// The scope's refusals may be those of calls that gave up long ago. They must not use up this one's patience.
		if !wasBound && sc.servedAt > k.refusingSince {
			c.joinedAt = now
		}
		if culprit := p.Troubled(c.traits(), c.attempts > 0); culprit != 0 {
			k.letGo()
			return c.add(&scope{concern: about, pattern: p.Narrowed(c.traits(), culprit)}, now)
		}
	} else {
		// One success proves that a request does not share a fault. It proves the same of
		// a limit only if the request was free while the scope had long been refused.
		apart := !wasBound && k.state == blocked && c.ticket.sent.Sub(k.refusingSince) > 2*rounding
		p.Spared(c.traits(), about == faults || apart)
	}
	if wasOpen&^p.Open() != 0 {
		sc.requeue()
	}
	if p.Open()&^wasOpen != 0 { // what was measured of the members does not hold for the rest
		k.ramp()
		c.shard.inherit(sc, now)
	} else if !wasBound && (k.state != free || !p.Binds(c.traits())) { // it kept no pace, so it says nothing of that
		return nil
	}
	if !wasBound { // a newcomer gets the chance to succeed
		sc.health.failedCalls = 0
	}
	return sc
}
