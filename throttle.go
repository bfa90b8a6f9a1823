package retry

import (
	"context"

	"golang.org/x/time/rate"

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
	limit.Register(func(w *Weighted) limit.Gate { return &w.bucket })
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
	plan := limit.Resolve(limit.GateOf(l), s.key)
	defer plan.Release()
	if err := plan.Check(ctx, request); err != nil {
		return err
	}
	paid, err := plan.Wait(ctx, request)
	if err == nil {
		err = plan.Charge(ctx, request)
	}
	if err != nil {
		paid.Refund()
	}
	return err
}

// PerKey returns a limiter that gives each key (see [WithKey]) a limiter of its
// own, which newLimiter makes at the key's first use, and again if it was dropped.
// newLimiter may run for several keys at once. If it is nil or returns nil, the key
// is not limited.
//
// A key's limiter is dropped, during later calls, once it is as good as new: nobody
// is waiting, its bucket is full and its quota unused. That cannot be known of a
// limiter that is neither ours nor a [*rate.Limiter]. Such a limiter is kept for an
// hour after its last use, or until 16,384 other keys have been used since. So is a
// [Weighted] that is full but has a cost still to be settled.
func PerKey(newLimiter func(key string) RateLimiter) RateLimiter {
	if newLimiter == nil {
		return MultiLimiters()
	}
	return &perKey{limit.PerKey{NewLimiter: func(key string) limit.Limiter { return newLimiter(key) }}}
}

type perKey struct{ gate limit.PerKey }

func (p *perKey) Wait(ctx context.Context) error { return waitAll(ctx, p) }

// A Weighted is a token bucket that charges each request the cost in its context
// (see [WithCost]), or 1 if there is none. Waiters are served in order. An attempt
// that the server throttles, or that is never sent, is refunded.
//
// A Weighted is safe for concurrent use.
type Weighted struct{ bucket limit.Weighted }

// NewWeighted returns a full bucket of burst tokens that refills at r a second.
// At [rate.Inf] it admits everything. Otherwise it refuses everything unless r and
// burst are both positive, which NaN is not.
func NewWeighted(r rate.Limit, burst int) *Weighted {
	return &Weighted{limit.Weighted{Rate: float64(r), Burst: burst}}
}

// Wait blocks until the bucket can pay ctx's cost. A cost above the burst fails at
// once, with an error that matches [ErrUnretryable]. So does a wait that no refund
// could end before the deadline, with one that matches [context.DeadlineExceeded].
func (w *Weighted) Wait(ctx context.Context) error { return waitAll(ctx, w) }

// WithCost gives one call an estimated cost, which every [Weighted] on its way
// charges before each attempt. A negative estimate counts as 0.
//
// Call settle when the real cost is known: it refunds or charges the difference for
// the last attempt. Only its first call counts. If it is not called, or actual is
// negative, the estimate stands.
func WithCost(ctx context.Context, estimate int) (_ context.Context, settle func(actual int)) {
	s := settingsOf(ctx)
	s.cost = &limit.Cost{Estimate: max(estimate, 0)}
	return s.attach(ctx), s.cost.Settle
}
