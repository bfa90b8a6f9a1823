package limit

import (
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/keyed"
)

// A Group is the Gate of a retry.MultiLimiter: a request must pass all its Gates.
type Group struct {
	Open
	Gates []Gate
}

// Members implements [Gate].
func (g *Group) Members(string) []Gate { return g.Gates }

// KeepFor implements [Gate].
func (g *Group) KeepFor(lastUsed time.Duration) (keep time.Duration) {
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
)

// A PerKey is the Gate of retry.PerKey: a request must pass its own key's limiter.
type PerKey struct {
	Open
	NewLimiter func(key string) Limiter

	mu      sync.Mutex
	entries keyed.Table[string, *entry]
}

// An entry is one key's limiter. It is also a Gate, so that a Plan releases it.
type entry struct {
	Open
	users    atomic.Int32 // the Plans that have not released it
	lastUsed atomic.Int64 // the instant of the latest release

	mu    sync.Mutex // held while NewLimiter runs, so that a slow one delays no other key
	gates [2]Gate    // the entry itself and its limiter, once that is made
}

// Members implements [Gate]. The key is kept until the Plan is released.
func (p *PerKey) Members(key string) []Gate {
	p.mu.Lock()
	e, ok := p.entries.Get(key, clock.Now())
	if !ok {
		e = new(entry)
		p.entries.Put(strings.Clone(key), e) // a host would keep its whole URL in memory
	}
	e.users.Add(1)
	p.mu.Unlock()

	e.mu.Lock()
	defer e.mu.Unlock()
	if e.gates[0] == nil { // unlike sync.Once, this tries again after NewLimiter has panicked
		e.gates = [2]Gate{e, GateOf(p.NewLimiter(key))}
	}
	return e.gates[:]
}

// KeepFor implements [Gate], for a PerKey inside another. Unless it is shared it has
// only one key, so any idle entry answers for it.
func (p *PerKey) KeepFor(lastUsed time.Duration) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	for e := range p.entries.Values() {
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

func (e *entry) KeepUntil() time.Duration {
	if e.users.Load() > 0 {
		return clock.Never
	}
	lastUsed := time.Duration(e.lastUsed.Load())
	return clock.Add(lastUsed, max(keepIdle, e.gates[1].KeepFor(lastUsed)))
}
