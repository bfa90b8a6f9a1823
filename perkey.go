package retry

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/keyed"
	"github.com/retry/retry/internal/limit"
)

// PerKey returns a limiter that gives each key (see [WithKey]) a limiter of its
// own, which newLimiter makes at the key's first use, and again if it was dropped.
// newLimiter may run for several keys at once. If it is nil or returns nil, the key
// is not limited.
//
// A key's limiter is dropped, during later calls, once it owes nothing: nobody is
// waiting, its bucket is full and its quota unused. Of a limiter that is neither
// ours nor a [*rate.Limiter] that cannot be known. It is kept for an hour after
// its last use, or until 16,384 other keys have been used since. So is a [Weighted]
// that is full but has a cost still to be settled.
func PerKey(newLimiter func(key string) RateLimiter) RateLimiter {
	return &perKey{newLimiter: newLimiter}
}

const (
	keepIdle   = 10 * time.Second // spares a key in steady use from being rebuilt
	keepOpaque = time.Hour
)

type perKey struct {
	newLimiter func(string) RateLimiter
	mu         sync.Mutex
	limiters   keyed.Table[string, *keyedLimiter]
}

type keyedLimiter struct {
	pins atomic.Int32
	used atomic.Int64 // the instant of the last unpin

	mu      sync.Mutex // held while newLimiter runs, so a slow one holds up no other key
	made    bool
	limiter RateLimiter
}

func (p *perKey) Wait(ctx context.Context) error { return waitAll(ctx, p) }

// pin returns key's entry, which is kept until the caller unpins it.
func (p *perKey) pin(key string) *keyedLimiter {
	now := clock.Now()
	p.mu.Lock()
	entry, ok := p.limiters.Get(key, now)
	if !ok {
		entry = new(keyedLimiter)
		p.limiters.Put(strings.Clone(key), entry) // a host is a slice of its whole URL
	}
	entry.pins.Add(1)
	p.mu.Unlock()

	entry.mu.Lock()
	defer entry.mu.Unlock()
	if !entry.made && p.newLimiter != nil { // sync.Once would leave the key unlimited after a panic
		entry.limiter, entry.made = p.newLimiter(key), true
	}
	return entry
}

func (k *keyedLimiter) unpin() {
	k.used.Store(int64(clock.Now()))
	k.pins.Add(-1)
}

func (k *keyedLimiter) KeepUntil() time.Duration {
	if k.pins.Load() > 0 {
		return clock.Never
	}
	used := time.Duration(k.used.Load())
	return clock.Add(used, keepFor(k.limiter, used))
}

// keepFor returns how long a key that last used l at the instant used is worth
// keeping. Debt that this key cannot have caused is no reason: l is then shared
// with other keys, which may never let it recover, and outlives this one anyway.
func keepFor(l RateLimiter, used time.Duration) time.Duration {
	owes, keep := false, keepIdle
	if limit.IsNil(l) {
		return keep
	}
	switch l := l.(type) {
	case *rate.Limiter:
		burst := float64(l.Burst())
		owes = l.Limit() < rate.Inf && l.Tokens() < burst && (clock.Now()-used).Seconds()*float64(l.Limit()) <= burst
	case *Quota: // twice Interval covers rounding and the longest day
		owes = l.Remaining() < l.Limit && (clock.Now()-used)/2 < l.Interval
	case *Weighted:
		return l.keepFor(used)
	case *MultiLimiter:
		for _, member := range l.limiters {
			keep = max(keep, keepFor(member, used))
		}
	case *perKey:
		l.mu.Lock()
		defer l.mu.Unlock()
		for entry := range l.limiters.Values() { // unless l is shared, it has only this key
			if entry.pins.Load() == 0 {
				return keepFor(entry.limiter, used)
			}
		}
	default:
		if remote := limit.RemoteOf(l); remote != nil {
			fallback, _ := remote.Fallback()
			return keepFor(fallback, used)
		}
		return keepOpaque
	}
	if owes {
		return clock.Never
	}
	return keep
}
