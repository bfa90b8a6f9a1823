// Package jitter is the library's only source of chance. Tests can seed it.
package jitter

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

// A source is a seeded generator that is safe for concurrent use.
type source struct {
	sync.Mutex
	*rand.Rand
}

// seeded is nil except in tests that have called Seed.
var seeded atomic.Pointer[source]

// UpTo returns a random duration from zero to d, which must not be negative.
func UpTo(d time.Duration) time.Duration {
	s := seeded.Load()
	if s == nil {
		return time.Duration(rand.Uint64N(uint64(d) + 1))
	}
	s.Lock()
	defer s.Unlock()
	return time.Duration(s.Uint64N(uint64(d) + 1))
}

// Seed makes UpTo repeatable, in the whole process, until restore is called.
func Seed(seed uint64) (restore func()) {
	previous := seeded.Swap(&source{Rand: rand.New(rand.NewPCG(seed, 0))})
	return func() { seeded.Store(previous) }
}
