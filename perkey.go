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
// own, made by newLimiter at first use. A nil one leaves that key unlimited.
//
// A key's limiter is dropped, during later calls, once it owes nothing: nobody is
// waiting, its bucket is full and its quota unused. Of a limiter that is neither
// ours nor a [*rate.Limiter] that cannot be known. It is kept for an hour after
// its last use, or until 16,384 other keys have been used since.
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
	limiter RateLimiter
	used    time.Duration
	pins    atomic.Int32
}

func (p *perKey) Wait(ctx context.Context) error { return waitAll(ctx, p) }

// pin returns key's entry, which is kept until the caller lowers its pins.
func (p *perKey) pin(key string) *keyedLimiter {
	if entry := p.pinOrAdd(key, nil); entry != nil {
		return entry
	}
	// newLimiter runs unlocked, so a slow one holds up no other key. If two calls
	// race, one result is thrown away unused.
	fresh := new(keyedLimiter)
	if p.newLimiter != nil {
		fresh.limiter = p.newLimiter(key)
	}
	return p.pinOrAdd(key, fresh)
}

func (p *perKey) pinOrAdd(key string, fresh *keyedLimiter) *keyedLimiter {
	now := clock.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	entry, ok := p.limiters.Get(key, now)
	if !ok {
		if entry = fresh; entry == nil {
			return nil
		}
		p.limiters.Put(strings.Clone(key), entry) // a host is a slice of its whole URL
	}
	entry.used = now
	entry.pins.Add(1)
	return entry
}

func (k *keyedLimiter) KeepUntil() time.Duration {
	if k.pins.Load() > 0 {
		return clock.Never
	}
	return clock.Add(k.used, keepFor(k.limiter))
}

// keepFor returns how long after its last use l is worth keeping.
func keepFor(l RateLimiter) time.Duration {
	owes, keep := false, keepIdle
	if isNil(l) {
		return keep
	}
	switch l := l.(type) {
	case *rate.Limiter:
		owes = l.Limit() != rate.Inf && l.Tokens() < float64(l.Burst())
	case *Quota:
		owes = l.Interval > 0 && l.Remaining() < l.Limit
	case *Weighted:
		return l.keepFor()
	case *MultiLimiter:
		for _, member := range l.limiters {
			keep = max(keep, keepFor(member))
		}
	case *perKey:
		l.mu.Lock()
		defer l.mu.Unlock()
		for entry := range l.limiters.Values() {
			keep = max(keep, keepFor(entry.limiter))
		}
	default:
		if remote := limit.RemoteOf(l); remote != nil {
			fallback, _ := remote.Fallback()
			return keepFor(fallback)
		}
		return keepOpaque
	}
	if owes {
		return clock.Never
	}
	return keep
}
