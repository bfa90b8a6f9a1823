package limit

import (
	"context"
	"sync"
)

// Slots bounds the attempts under way for each key. The zero value is ready, and
// safe for concurrent use.
type Slots struct {
	mu   sync.Mutex
	keys map[string]*keySlots // only the keys that have a user
}

type keySlots struct {
	taken chan struct{} // has an element for each slot that is taken
	users int           // those that have a slot or wait for one; guarded by Slots.mu
}

// Acquire waits, in order of arrival, for one of key's n slots. The caller frees it
// with release, of which only the first call counts.
func (s *Slots) Acquire(ctx context.Context, key string, n int) (release func(), err error) {
	taken := s.addUsers(key, n, 1)
	select {
	case taken <- struct{}{}:
		return sync.OnceFunc(func() {
			<-taken
			s.addUsers(key, n, -1)
		}), nil
	case <-ctx.Done():
		s.addUsers(key, n, -1)
		return nil, ContextError(ctx)
	}
}

// addUsers changes the number of key's users by delta, and returns its n slots.
func (s *Slots) addUsers(key string, n, delta int) chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.keys == nil {
		s.keys = map[string]*keySlots{}
	}
	slots := s.keys[key]
	if slots == nil {
		slots = &keySlots{taken: make(chan struct{}, n)}
		s.keys[key] = slots
	}
	slots.users += delta
	if slots.users == 0 {
		delete(s.keys, key)
	}
	return slots.taken
}
