package retry

import (
	"context"

	"github.com/retry/retry/internal/limit"
)

// A RateLimiter delays or refuses requests. A [*rate.Limiter] is one. It must be
// safe for concurrent use.
type RateLimiter interface {
	// Wait returns nil when one request may go, or an error if it may not.
	Wait(context.Context) error
}

// A MultiLimiter admits a request when all its limiters do. In any order and
// nesting, a spent quota refuses at once and takes nothing from the others, and
// quotas are charged only after every wait, when the request leaves.
type MultiLimiter struct{ group limit.Group }

func init() {
	limit.Register(func(m *MultiLimiter) limit.Gate { return &m.group })
	limit.Register(func(p *perKey) limit.Gate { return &p.gate })
	limit.Register(func(q *Quota) limit.Gate { return quotaGate{quota: q} })
	limit.Register((*Weighted).gate)
}

// MultiLimiters combines limiters. Nil ones are left out.
func MultiLimiters(limiters ...RateLimiter) *MultiLimiter {
	m := new(MultiLimiter)
	for _, l := range limiters {
		m.group.Gates = append(m.group.Gates, limit.GateOf(l))
	}
	return m
}

// Wait waits for each limiter in turn. If a [*rate.Limiter]'s wait would pass the
// deadline it fails at once, with an error that matches [context.DeadlineExceeded].
// A wait that is cancelled leaves its turn to the next. A token that such a limiter
// has granted stays spent if a later limiter refuses; a [Weighted] is refunded.
func (m *MultiLimiter) Wait(ctx context.Context) error { return waitAll(ctx, m) }

// waitAll takes one request through every step of l's plan.
func waitAll(ctx context.Context, l RateLimiter) error {
	if ctx.Err() != nil {
		return limit.ContextError(ctx)
	}
	s := settingsOf(ctx)
	request := limit.Request{Key: s.key, Cost: s.cost, MaxHold: limit.DefaultMaxHold}
	var room limit.Room
	plan := room.Resolve(limit.GateOf(l), s.key)
	defer plan.Release()
	if err := plan.Check(ctx, request); err != nil {
		return err
	}
	if err := plan.Wait(ctx, request); err != nil {
		return err
	}
	return plan.Charge(ctx, request)
}
