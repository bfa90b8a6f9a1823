package pace

import "github.com/retry/retry/internal/clock"

// Admitted reports whether the call has an attempt to end.
func (c *Call) Admitted() bool { return c.admitted }

// MoveTo makes the admitted attempt another Call's to end.
func (c *Call) MoveTo(to *Call) {
	to.service, to.shard, to.waited = c.service, c.shard, c.waited
	to.admitted, to.countedIn, to.ticket = c.admitted, c.countedIn, c.ticket
	c.admitted, c.countedIn, c.ticket = false, nil, ticket{}
}

// TakeOver gives c the attempt of outer, a Call of the same service that c carries out, so
// that one request does not take two turns or two probes. c's request may have gained traits
// on the way, such as a credential. So it stays admitted only if outer was given the turn
// or the probe that c would need, and otherwise has to be admitted as usual.
func (p *Pacer) TakeOver(c, outer *Call) {
	outer.MoveTo(c)
	s := c.shard
	if !s.watched.Load() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	now, faulty := clock.Now(), s.binding(c, faults)
	hasTurn := c.countedIn != nil && c.countedIn == s.binding(c, limits)
	hasProbe := faulty != nil && faulty == s.binding(outer, faults) && faulty.health.down(now)
	if !hasTurn && !hasProbe {
		s.withdraw(c, now)
	}
}
