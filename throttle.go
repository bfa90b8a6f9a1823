package retry

import (
	"context"
	"slices"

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
type MultiLimiter struct{ limiters []RateLimiter }

// MultiLimiters combines limiters. Nil ones are left out.
func MultiLimiters(limiters ...RateLimiter) *MultiLimiter {
	return &MultiLimiter{slices.Clone(limiters)}
}

// Wait waits for each limiter in turn. If a [*rate.Limiter]'s wait would pass the
// deadline, the error matches [context.DeadlineExceeded]. A token that one has
// granted stays spent if a later limiter refuses; a [Weighted] is refunded.
func (m *MultiLimiter) Wait(ctx context.Context) error { return waitAll(ctx, m) }

func waitAll(ctx context.Context, l RateLimiter) error {
	if ctx.Err() != nil {
		return limit.ContextError(ctx)
	}
	var room [planRoom]step
	s := settingsOf(ctx)
	p := plan(room[:0]).add(l, s.key)
	defer p.release()
	if err := p.check(ctx, s.cost); err != nil {
		return err
	}
	if err := p.wait(ctx, &s, s.key, limit.DefaultMaxHold); err != nil {
		return err
	}
	return p.charge(ctx)
}
