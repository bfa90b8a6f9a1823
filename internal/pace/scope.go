package pace

import (
	"math"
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
	service  uint64
	concern  concern
	pattern  trait.Pattern
	label    string
	bucket   uint64 // which of the server's allowances it announces, or zero
	narrowed bool   // it was split from a wider scope, and is never widened
	waiters  *queue.Queue

	controller controller
	countdown  countdown
	health     health

	probed   trait.Values  // of the circuit breaker's latest probe
	servedAt clock.Instant // as in shard, for the scope's whole service

	inherited   int           // of controller.inFlight, the attempts that were sent before inheritedAt
	inheritedAt clock.Instant // see inherit
	troubledAt  clock.Instant // the latest trouble, or the end of a hold
	leftAt      clock.Instant // when Leave last let an attempt go
	backlogEnd  clock.Instant // when all that has arrived would have gone, had it all waited
}

// A shard holds the scopes of the services that hash to it. While it has none, an
// attempt takes no lock, and only adds to the counts that a new scope starts from.
// Services that share a shard share those counts.
type shard struct {
	watched  atomic.Bool // it has a scope
	inFlight atomic.Int64
	accepted atomic.Int64 // the attempts that were sent and not refused, from the instant since
	since    atomic.Int64
	servedAt atomic.Int64  // when the latest attempt that succeeded was sent
	servedBy atomic.Uint64 // its service
	answers  stopwatch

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
	c.admitted, c.ticket.sent = true, now
	if now.Sub(clock.Instant(s.since.Load())).Abs() > longestWindow {
		s.since.Store(int64(now))
		s.accepted.Store(0)
	}
	s.accepted.Add(1)
	s.inFlight.Add(1)
}

// served notes the success of the call's attempt, unless a later one of its service has.
func (s *shard) served(c *Call) {
	if s.servedBy.Load() != c.service {
		s.servedAt.Store(int64(c.ticket.sent))
		s.servedBy.Store(c.service)
	} else if int64(c.ticket.sent) > s.servedAt.Load() {
		s.servedAt.Store(int64(c.ticket.sent))
	}
}

// lastServed returns when the latest attempt that the call's service served was sent, or
// zero if that is not known.
func (s *shard) lastServed(c *Call) (sent clock.Instant) {
	if s.servedBy.Load() == c.service {
		sent = clock.Instant(s.servedAt.Load())
	}
	for _, sc := range s.scopes {
		if sc.service == c.service {
			return sc.servedAt // release keeps it up to date
		}
	}
	return sent
}

// inherit gives a scope the shard's counts, when it comes to bind requests that it has
// not been counting. Some may be another scope's, but a rate that starts too high harms no one.
func (s *shard) inherit(sc *scope, now clock.Instant) {
	own := sc.controller.inFlight - sc.inherited
	sc.inherited, sc.inheritedAt = int(s.inFlight.Load())-own, now
	sc.controller.inFlight = own + sc.inherited
	// Counting began just before since, so that an attempt sent at that instant is after it.
	sc.controller.meter = meter{float64(s.accepted.Load()), []spell{{to: clock.Instant(s.since.Load()) - 1}}}
}

// covering returns the narrowest scope whose pattern covers the call, or nil.
func (s *shard) covering(c *Call, about concern) (best *scope) {
	for _, sc := range s.scopes {
		if sc.service == c.service && sc.concern == about && sc.pattern.Distance(c.traits()) == 0 &&
			(best == nil || sc.pattern.Width() < best.pattern.Width()) {
			best = sc
		}
	}
	return best
}

// binding returns the scope with which the call has to wait, or nil.
func (s *shard) binding(c *Call, about concern) *scope {
	if sc := s.covering(c, about); sc != nil && sc.pattern.Binds(c.traits()) {
		return sc
	}
	return nil
}

// cover returns a scope for a call in trouble that has none. It widens the nearest, if
// that is of a single request or differs in just one trait, and otherwise makes one.
func (s *shard) cover(c *Call, about concern, bucket uint64, now clock.Instant) *scope {
	var nearest *scope
	least := math.MaxInt
	for _, sc := range s.scopes {
		alike := sc.service == c.service && sc.concern == about && sc.bucket == bucket && !sc.narrowed
		if distance := sc.pattern.Distance(c.traits()); alike && distance < least && (distance <= 1 || sc.pattern.Width() == 0) {
			nearest, least = sc, distance
		}
	}
	if nearest == nil {
		return s.add(c, &scope{concern: about, bucket: bucket, pattern: trait.Exactly(c.traits())}, now)
	}
	nearest.pattern.Widen(c.traits())
	nearest.label = nearest.pattern.Label(c.Request)
	return nearest
}

// add completes a new scope for the call, and keeps it. If the shard is full, that is in
// place of the scope whose trouble is oldest.
func (s *shard) add(c *Call, sc *scope, now clock.Instant) *scope {
	var oldest *scope
	for _, old := range s.scopes {
		if len(s.scopes) >= maxScopes && old.waiters.Len() == 0 && (oldest == nil || old.troubledAt < oldest.troubledAt) {
			oldest = old
		}
	}
	sc.service, sc.label, sc.waiters, sc.troubledAt = c.service, sc.pattern.Label(c.Request), new(queue.Queue), now
	sc.servedAt = s.lastServed(c)
	s.inherit(sc, now)
	s.scopes = append(s.scopes, sc)
	s.forget(func(old *scope) bool { return old == oldest })
	return sc
}

func (s *shard) forget(which func(*scope) bool) {
	s.scopes = slices.DeleteFunc(s.scopes, which)
	s.watched.Store(len(s.scopes) > 0)
}

// requeue has every waiter look again at where it belongs. Those that stay keep their order.
func (sc *scope) requeue() {
	sc.waiters.Wake()
	sc.waiters = new(queue.Queue)
}

// learner tells the call's pattern whether it met trouble, and returns the scope that
// should learn the details. It returns nil if the call is bound by none.
func (s *shard) learner(c *Call, about concern, trouble bool, bucket uint64, now clock.Instant) *scope {
	sc := s.covering(c, about)
	if trouble && (sc == nil || bucket != 0 && sc.bucket != 0 && sc.bucket != bucket) {
		sc = s.cover(c, about, bucket, now)
	}
	if sc == nil {
		return nil
	}
	p := &sc.pattern
	wasBound, wasOpen := p.Binds(c.traits()), p.Open()
	if trouble {
		sc.troubledAt = max(sc.troubledAt, now)
		if culprit := p.Troubled(c.traits(), c.attempts > 0); culprit != 0 {
			sc.controller.ease()
			sc.requeue()
			return s.add(c, &scope{concern: about, narrowed: true, pattern: p.Narrowed(c.traits(), culprit)}, now)
		}
	} else {
		// One success proves that a request does not share a fault. It proves the same of
		// a limit only if the request was free while the scope had long been refused.
		k := &sc.controller
		apart := !wasBound && k.state == blocked && c.ticket.sent.Sub(k.refusingSince) > 2*rounding
		p.Spared(c.traits(), about == faults || apart)
	}
	if p.Open()&^wasOpen != 0 { // what was learned of the members may not hold for the rest
		sc.controller.ease()
		s.inherit(sc, now)
	} else if p.Open() != wasOpen {
		sc.requeue()
	}
	if !wasBound && p.Binds(c.traits()) { // a newcomer gets the chance to succeed
		sc.health.failedCalls = 0
	}
	if wasBound || p.Binds(c.traits()) {
		return sc
	}
	// If the others share a cap on requests in flight after all, this one has just left
	// room, and a member that does not go now will never find any.
	if k := &sc.controller; k.refusingSince != 0 && k.next.Sub(now) < now.Sub(k.lastRefused) {
		k.next = now
		sc.waiters.Wake()
	}
	return nil
}

// release stops counting the call's attempt as in flight, and forgets idle scopes.
func (s *shard) release(c *Call, now clock.Instant) {
	for _, sc := range s.scopes {
		if sc.service == s.servedBy.Load() {
			sc.servedAt = max(sc.servedAt, clock.Instant(s.servedAt.Load()))
		}
		before := sc.controller.inFlight
		own := before - sc.inherited - int(one(sc == c.countedIn))
		left := sc.inherited - int(one(sc != c.countedIn && c.ticket.sent <= sc.inheritedAt))
		// Some may have ended unseen, but no more than the shard's can be left.
		sc.inherited = max(0, min(left, int(s.inFlight.Load())-own))
		sc.controller.inFlight = own + sc.inherited
		if sc.controller.inFlight < before {
			sc.waiters.Wake()
		}
	}
	s.forget(func(sc *scope) bool { return now.Sub(sc.troubledAt) > forgetAfter && sc.waiters.Len() == 0 })
}
