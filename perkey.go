package retry

import (
	"context"

	"github.com/retry/retry/internal/limit"
)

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
