package limit

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A Group is the Gate of a retry.MultiLimiter: a request must pass all its Gates.
type Group struct {
	Open
	Gates []Gate
}

// Members implements [Gate].
func (g *Group) Members(string) []Gate { return g.Gates }

// KeepFor implements [Gate].
func (g *Group) KeepFor(lastUsed clock.Instant) (keep time.Duration) {
	for _, gate := range g.Gates {
		keep = max(keep, gate.KeepFor(lastUsed))
	}
	return keep
}

const (
	// keepIdle is the least that a key is kept, so that one in steady use is not rebuilt.
	keepIdle = 10 * time.Second
	// keepUnknown is how long a key is kept if we cannot tell whether it has recovered.
	keepUnknown = time.Hour
	// maxSpare is how many keys that may be dropped survive a sweep.
	maxSpare = 16384

	// A sweep visits every key, so it waits until their number has doubled or until
	// enough time has passed to make its cost negligible.
	minSweepSize   = 1024
	minSweepPeriod = time.Second
	periodPerKey   = 10 * time.Microsecond
)

// A PerKey is the Gate of retry.PerKey: a request must pass its own key's limiter. It
// forgets the keys that it no longer needs, without a goroutine.
type PerKey struct {
	Open
	NewLimiter func(key string) Limiter

	mu        sync.Mutex
	entries   map[string]*entry
	sweepSize int
	sweepAt   clock.Instant
}

// An entry is one key's limiter. It is also a Gate, so that a Plan releases it.
type entry struct {
	Open
	key       string
	keepUntil clock.Instant // as of the latest sweep
	users     atomic.Int32  // the Plans that have not released it
	lastUsed  atomic.Int64  // the instant of the latest release

	mu    sync.Mutex // held while NewLimiter runs, so that a slow one delays no other key
	gates [2]Gate    // the entry itself and its limiter; nil and Open until that is made
}

// Members implements [Gate]. The key is kept until the Plan is released.
func (p *PerKey) Members(key string) []Gate {
	p.mu.Lock()
	if now := clock.Now(); len(p.entries) >= p.sweepSize || now >= p.sweepAt {
		p.sweep(now)
	}
	e := p.entries[key]
	if e == nil {
		e = &entry{key: strings.Clone(key), gates: [2]Gate{nil, Open{}}} // a host would keep its whole URL in memory
		p.entries[e.key] = e
	}
	e.users.Add(1)
	p.mu.Unlock()

	e.mu.Lock()
	defer e.mu.Unlock()
	if e.gates[0] == nil { // unlike sync.Once, this tries again after NewLimiter has panicked
		defer func() {
			if e.gates[0] == nil { // NewLimiter panicked, so no Plan will release the entry
				e.Release()
			}
		}()
		e.gates = [2]Gate{e, GateOf(p.NewLimiter(key))}
	}
	return e.gates[:]
}

// KeepFor implements [Gate], for a PerKey inside another. Unless it is shared it has
// only one key, so any idle entry answers for it.
func (p *PerKey) KeepFor(lastUsed clock.Instant) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.entries {
		if e.users.Load() == 0 {
			return e.gates[1].KeepFor(lastUsed)
		}
	}
	return 0
}

func (e *entry) Release() {
	e.lastUsed.Store(int64(clock.Now()))
	e.users.Add(-1)
}

// sweep drops the keys whose time is up, and all but maxSpare of those that are only
// worth keeping. It builds a new map, since a Go map never gives memory back.
func (p *PerKey) sweep(now clock.Instant) {
	kept := map[string]*entry{}
	var spare []*entry
	for _, e := range p.entries {
		e.keepUntil = clock.Never
		if e.users.Load() == 0 {
			lastUsed := clock.Instant(e.lastUsed.Load())
			e.keepUntil = lastUsed.Add(max(keepIdle, e.gates[1].KeepFor(lastUsed)))
		}
		if e.keepUntil == clock.Never {
			kept[e.key] = e
		} else if e.keepUntil > now {
			spare = append(spare, e)
		}
	}
	slices.SortFunc(spare, func(a, b *entry) int { return cmp.Compare(b.keepUntil, a.keepUntil) })
	for _, e := range spare[:min(len(spare), maxSpare)] {
		kept[e.key] = e
	}
	p.entries, p.sweepSize = kept, max(minSweepSize, 2*len(kept))
	p.sweepAt = now.Add(max(minSweepPeriod, time.Duration(len(kept))*periodPerKey))
}
