package limit

import (
	"context"
	"sync"
)

// A Semaphore has as many slots as its capacity, and an element for each that is taken.
type Semaphore chan struct{}

// Acquire waits, in order of arrival, for a slot.
func (s Semaphore) Acquire(ctx context.Context) error {
	select {
	case s <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ContextError(ctx)
	}
}

// Free gives a slot back.
func (s Semaphore) Free() { <-s }

// Slots bounds the attempts under way for each key. The zero value is ready, and
// safe for concurrent use.
type Slots struct {
	mu   sync.Mutex
	keys map[string]*keySlots // only the keys that have a user
}

type keySlots struct {
	Semaphore
	users int // those that have a slot or wait for one; guarded by Slots.mu
}

// Acquire waits, in order of arrival, for one of key's n slots. The caller frees it
// with release, of which only the first call counts.
func (s *Slots) Acquire(ctx context.Context, key string, n int) (release func(), err error) {
	slots := s.addUsers(key, n, 1)
	if err := slots.Acquire(ctx); err != nil {
		s.addUsers(key, n, -1)
		return nil, err
	}
	return sync.OnceFunc(func() {
		slots.Free()
		s.addUsers(key, n, -1)
	}), nil
}

// addUsers changes the number of key's users by delta, and returns its n slots.
func (s *Slots) addUsers(key string, n, delta int) Semaphore {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.keys == nil {
		s.keys = map[string]*keySlots{}
	}
	slots := s.keys[key]
	if slots == nil {
		slots = &keySlots{Semaphore: make(Semaphore, n)}
		s.keys[key] = slots
	}
	slots.users += delta
	if slots.users == 0 {
		delete(s.keys, key)
	}
	return slots.Semaphore
}
