package pace

import "github.com/retry/retry/internal/clock"

// StandAside is for an admitted attempt that is about to wait for the user's own limits.
// The server has not seen it, so it stops counting as in flight. Its scope keeps its place,
// or else one free slot would send the whole queue on to those limits.
func (c *Call) StandAside() {
	c.ticket.aside = true
	if c.ticket.scope == nil && !c.shard.watched.Load() {
		c.shard.inFlight.Add(-1)
		return
	}
	c.shard.mu.Lock()
	defer c.shard.mu.Unlock()
	c.shard.release(c, false, clock.Now())
	if sc := c.ticket.scope; sc != nil {
		sc.aside++
	}
}

// Resume reports whether the attempt that stood aside may now be sent, and if so counts it as
// in flight. It may not if the room has shrunk, or if a refusal has changed the rate since its
// turn. The attempt has then ended, and the caller starts over with Admit.
func (c *Call) Resume() bool {
	if c.ticket.scope == nil && !c.shard.watched.Load() {
		c.ticket = ticket{}
		c.depart(nil)
		return true
	}
	c.shard.mu.Lock()
	defer c.shard.mu.Unlock()
	t, sc := c.withdraw(), c.binding(limits)
	if sc != nil && !t.forced && !sc.controller.keepsTurn(t) && sc.opensFor(0) > clock.Now() && !c.closed(sc) {
		c.last = Unknown // so that a retry does not pay the budget twice
		return false
	}
	c.ticket.forced = t.forced
	c.depart(sc)
	return true
}

// withdraw ends the attempt that stood aside, and returns its ticket. The shard's lock must be held.
func (c *Call) withdraw() ticket {
	t := c.ticket
	c.ticket = ticket{}
	if t.scope != nil {
		t.scope.aside--
		t.scope.waiters.Wake()
	}
	return t
}
