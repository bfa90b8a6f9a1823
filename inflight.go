package retry

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/keyed"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/queue"
)

// inFlight bounds the attempts under way for each key.
type inFlight struct {
	mu   sync.Mutex
	keys keyed.Table[string, *slots]
}

type slots struct {
	taken   int
	waiters queue.Queue
}

func (s *slots) KeepUntil() time.Duration {
	if s.taken > 0 || s.waiters.Len() > 0 {
		return clock.Never
	}
	return 0
}

// acquire waits, in order, for one of key's n slots. Only the first call of release counts.
func (f *inFlight) acquire(ctx context.Context, key string, n int) (release func(), err error) {
	now := clock.Now()
	f.mu.Lock()
	defer f.mu.Unlock()
	s, ok := f.keys.Get(key, now)
	if !ok {
		s = new(slots)
		f.keys.Put(strings.Clone(key), s)
	}
	_, ok = s.waiters.Wait(ctx, &f.mu, now, clock.Never, func(time.Duration) time.Duration {
		if s.taken < n {
			return 0
		}
		return clock.Never
	})
	if !ok {
		return nil, limit.ContextError(ctx)
	}
	s.taken++
	released := false
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		if !released {
			released = true
			s.taken--
			s.waiters.Wake()
		}
	}, nil
}
