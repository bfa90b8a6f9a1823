package pace

import (
	"cmp"
	"slices"
	"time"

	"github.com/retry/retry/internal/clock"
)

// Untroubled reports whether the admitted call is neither being paced nor failing.
func (p *Pacer) Untroubled(c *Call) bool {
	s := c.shard
	s.mu.Lock()
	defer s.mu.Unlock()
	now := clock.Now()
	limited, failing := s.binding(c, limits), s.binding(c, faults)
	return (limited == nil || limited.status(now).Reason == "") && (failing == nil || failing.health.failingSince == 0)
}

// A Status is what a scope is holding its calls to. It has the fields of retry.Pace.
type Status struct {
	Scope, Reason string
	Rate          float64
	MaxInFlight   int
	Until         time.Time
	Waiting       int
}

// maxStatuses bounds the result of Statuses.
const maxStatuses = 100

// Statuses describes the scopes that are holding calls, those with the most waiting first.
func (p *Pacer) Statuses() (all []Status) {
	now := clock.Now()
	for i := range p.shards {
		if s := p.shards[i].Load(); s != nil {
			s.mu.Lock()
			for _, sc := range s.scopes {
				if status := sc.status(now); status.Reason != "" {
					all = append(all, status)
				}
			}
			s.mu.Unlock()
		}
	}
	slices.SortFunc(all, func(a, b Status) int { return cmp.Or(b.Waiting-a.Waiting, cmp.Compare(a.Scope, b.Scope)) })
	return all[:min(len(all), maxStatuses)]
}

// status has no Reason if the scope is holding nothing.
func (sc *scope) status(now clock.Instant) Status {
	status := Status{Scope: sc.label, Waiting: sc.waiters.Len()}
	until := func(t clock.Instant) time.Time { return time.Now().Add(max(0, t.Sub(now))) }
	switch c := &sc.controller; {
	case now.Sub(sc.troubledAt) > forgetAfter && status.Waiting == 0:
	case sc.concern == faults:
		if sc.health.down(now) || sc.health.opens() != 0 {
			status.Reason, status.Until = "failing", until(cmp.Or(sc.health.opens(), sc.health.nextProbe(gapShare)))
		}
	case c.state == free:
		if sc.opens() > now {
			status.Reason, status.Until = "allowance", until(sc.opens())
		}
	case c.state == capped:
		status.Reason, status.MaxInFlight = "concurrency", int(c.level())
	case c.refusingSince != 0 && c.meter.last().repeated:
		status.Reason, status.Until = "refused", until(c.opens())
	default:
		status.Reason, status.Rate = "rate", c.level()
	}
	return status
}
