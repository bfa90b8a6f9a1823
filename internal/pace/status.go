package pace

import (
	"cmp"
	"time"

	"github.com/retry/retry/internal/clock"
)

// Untroubled reports whether the admitted call is neither being paced nor failing.
func (c *Call) Untroubled() bool {
	c.shard.mu.Lock()
	defer c.shard.mu.Unlock()
	limited, failing := c.binding(limits), c.binding(faults)
	return (limited == nil || limited.status(clock.Now()).Reason == "") && (failing == nil || failing.health.failingSince == 0)
}

// A Status is what a scope is holding its calls to. It has the fields of retry.Pace.
type Status struct {
	Scope, Reason string
	Rate          float64
	MaxInFlight   int
	Until         time.Time
	Waiting       int
}

// Statuses describes the scopes that are holding calls.
func (p *Pacer) Statuses() (all []Status) {
	for i := range p.shards {
		if !p.shards[i].watched.Load() {
			continue
		}
		p.shards[i].mu.Lock()
		for _, sc := range p.shards[i].scopes {
			if status := sc.status(clock.Now()); status.Reason != "" {
				all = append(all, status)
			}
		}
		p.shards[i].mu.Unlock()
	}
	return all
}

// status has no Reason if the scope is holding nothing.
func (sc *scope) status(now clock.Instant) Status {
	status := Status{Scope: sc.label, Waiting: sc.waiters.Len()}
	until := func(t clock.Instant) time.Time { return time.Now().Add(max(0, t.Sub(now))) }
	switch c := &sc.controller; {
	case sc.idle(now):
	case sc.concern == faults:
		if sc.health.down(now) || sc.health.opens() != 0 {
			status.Reason, status.Until = "failing", until(cmp.Or(sc.health.opens(), sc.health.nextProbe(breakerShare)))
		}
	case c.state == free:
		if sc.opens() > now {
			status.Reason, status.Until = "allowance", until(sc.opens())
		}
	case c.state == capped:
		if status.Waiting > 0 || c.level() <= 2*c.base { // else it has climbed out of the way
			status.Reason, status.MaxInFlight = "concurrency", int(c.level())
		}
	case c.shut():
		status.Reason, status.Until = "refused", until(c.opens(0))
	default:
		status.Reason, status.Rate = "rate", c.level()
	}
	return status
}
