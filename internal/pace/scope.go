package pace

import (
	"hash/maphash"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/queue"
)

// A scope is a set of calls that share what is learned. Scopes nest:
//
//	service  a host and key: it has the retry budget
//	account  a credential: paces its routes once many are throttled together
//	route    where calls are normally paced
//	item     one URL that is throttled again and again, kept away from its route
type scope struct {
	parent  *scope
	waiters queue.Queue
	used    time.Duration

	sent     uint64 // the number of the latest ticket
	inFlight int
	served   int
	servedAt time.Duration
	failing  float64       // the recent share of attempts that were not served
	rtt      time.Duration // how long a refusal takes to come back
	recovery chan struct{} // closed at the next success, if anyone waits for one

	rate     rate
	evidence evidence
	descent  descent
	hold     hold
	quota    quota
	budget   budget

	announces bool // successes carry a quota

	refusedAt   time.Duration
	refusedItem uint64
	hasItems    bool
	spread      int // in an account: how many routes were refused in a row
	wideUntil   time.Duration
}

const (
	// forgetAfter outlasts the waits that callers accept by default.
	forgetAfter = 5 * time.Minute
	// wideRoutes refused within wideWithin of one another mean one limit for the whole
	// account. Fewer routes just share it as separate clients would.
	wideRoutes = 8
	wideWithin = time.Minute
	// wideOnTrial is how long 503s, which may be a blip, have to show such a limit.
	wideOnTrial = 5 * time.Second
	// failingMemory is roughly how many attempts scope.failing remembers.
	failingMemory = 16
)

// KeepUntil implements keyed.Value.
func (s *scope) KeepUntil() time.Duration {
	if s.inFlight > 0 || s.waiters.Len() > 0 || s.budget.waiters.Len() > 0 {
		return clock.Never
	}
	return max(s.used+forgetAfter, min(s.closedUntil(), s.used+24*time.Hour))
}

// Scopes are known only by hash, so no credential or URL is kept.
var seed = maphash.MakeSeed()

func hash(parent uint64, name string) uint64 {
	const odd = 0x9e3779b97f4a7c15
	return (parent+1)*odd ^ maphash.String(seed, name)
}

type ids struct{ service, account, route uint64 }

func (c *Call) ids() (id ids) {
	id.service = hash(hash(0, c.Host), c.Key)
	id.account = hash(id.service, c.Credential)
	id.route = hash(id.account, c.Route)
	return id
}

func (c *Call) item() uint64 { return hash(hash(c.ids().route, c.Path), c.Query) }

// scopeOf returns the scope in which c is paced now.
func (p *Pacer) scopeOf(c *Call, now time.Duration) *scope {
	id := c.ids()
	s, known := p.scopes.Get(id.route, now)
	if !known {
		s = p.child(p.child(nil, id.service, now), id.account, now)
		if now >= s.wideUntil {
			s = p.child(s, id.route, now)
		}
	} else if now < s.parent.wideUntil && !s.standsAlone(now) {
		s = s.parent
	}
	if s.hasItems {
		if item, ok := p.scopes.Get(c.item(), now); ok {
			s = item
		}
	}
	for up := s; up != nil; up = up.parent {
		up.used = now
	}
	return s
}

func (p *Pacer) child(parent *scope, id uint64, now time.Duration) *scope {
	s, ok := p.scopes.Get(id, now)
	if !ok {
		s = &scope{parent: parent, used: now}
		p.scopes.Put(id, s)
	}
	return s
}

// standsAlone reports whether a route has shown that its account's limit is not its own.
func (s *scope) standsAlone(now time.Duration) bool {
	return s.served > 1 && (s.quota.known || now-s.refusedAt > forgetAfter)
}

func (s *scope) service() *scope {
	for s.parent != nil {
		s = s.parent
	}
	return s
}

// rescope notes where a refusal fell, and returns the scope that should learn from it.
func (p *Pacer) rescope(c *Call, s *scope, o *Outcome, now time.Duration) *scope {
	account := p.child(s.service(), c.ids().account, now)
	if now-account.refusedAt > wideWithin {
		account.spread = 0
	}
	if s.parent == account && now-s.refusedAt > wideWithin {
		account.spread++
	}
	if s == account || account.spread >= wideRoutes {
		wideFor := forgetAfter
		if o.Kind == Busy && !account.rate.paced() {
			wideFor = wideOnTrial
		}
		account.wideUntil = max(account.wideUntil, now+wideFor)
	}
	if s == account || now-s.refusedAt > wideWithin {
		account.refusedAt = now
	}
	s.refusedAt = now

	s = p.scopeOf(c, now)
	if item := c.item(); c.failures == 0 && c.Path != "" && o.Kind == Throttled && !o.Quota.spent() && !s.rate.paced() {
		if _, split := p.scopes.Get(item, now); item == s.refusedItem && !split {
			own := p.child(s, item, now)
			own.hold, own.rtt, own.served = s.hold, s.rtt, s.served
			own.hold.since = 0
			s.hasItems, s.evidence.score = true, 0
			return own
		}
		s.refusedItem = item
	}
	return s
}

// opens returns when c may go, if it is next.
func (s *scope) opens(c *Call) time.Duration {
	return max(s.rate.nextFor(c), s.hold.opens(), s.quota.opens(s.inFlight, s.rtt))
}

// closedUntil is the part of opens that no answer under way is likely to bring forward.
func (s *scope) closedUntil() time.Duration {
	return max(s.hold.confirmedUntil(), s.quota.spentUntil())
}

func (s *scope) admit(c *Call, now time.Duration) {
	c.scope = s
	s.inFlight++
	s.rate.take(&c.ticket, s.rtt, now)
}

func (s *scope) send(c *Call, now time.Duration) {
	s.sent++
	c.ticket.number, c.ticket.sent = s.sent, now
	s.hold.sending(&c.ticket, s.rtt)
}

func (s *scope) release(c *Call) {
	c.scope = nil
	s.inFlight--
	s.waiters.Wake()
}

// note records what every answer tells, good or bad.
func (s *scope) note(c *Call, o *Outcome, now time.Duration) {
	t := c.ticket
	if o.Quota.Reset > 0 || s.quota.known {
		s.quota.update(o.Quota, t, s.sent, now)
	}
	if o.Kind < Busy { // even a failure got past the limit
		s.rate.accepted(t, s.served+1, s.rtt, now)
	}
	failed := 1.0
	if o.Kind == Served {
		failed = 0
		s.announces = s.announces || o.Quota.Reset > 0
		s.evidence.accepted(t, s.sent, s.rate.paced())
		for up := s; up != nil; up = up.parent {
			up.served++
			up.servedAt = now
			if up.recovery != nil {
				close(up.recovery)
				up.recovery = nil
			}
		}
		s.service().budget.earn(c.paid)
	}
	s.failing += (failed - s.failing) / float64(min(max(s.sent-uint64(s.inFlight), 1), failingMemory))
	if took := now - t.sent; o.Kind >= Busy || s.rtt == 0 || took < s.rtt {
		s.rtt = took
	}
}
