// Package queue makes goroutines wait in order for a condition that may change
// while they wait. Only the first waiter watches the condition, so a long queue
// costs no more per admission than a short one.
package queue

import (
	"container/list"
	"context"
	"sync"

	"github.com/retry/retry/internal/clock"
)

// A Queue is guarded by its owner's mutex. The zero value is empty.
type Queue struct{ waiters list.List }

// Len returns the number of waiters.
func (q *Queue) Len() int { return q.waiters.Len() }

// Wake makes the first waiter look at its condition again.
func (q *Queue) Wake() {
	if first := q.waiters.Front(); first != nil {
		select {
		case first.Value.(chan struct{}) <- struct{}{}:
		default:
		}
	}
}

// Wait blocks until the caller is first in the queue and may go.
//
// Only the first waiter calls opens, with mu held. It returns the instant from which
// the caller may go. If that is still to come, it is called again then, or after a Wake.
//
// Wait is called and returns with mu held, so the caller takes what it waited for
// before the next waiter looks. The caller passes its own reading of the clock as now.
// Wait returns the latest reading, and false if ctx ended or the instant until came first.
func (q *Queue) Wait(ctx context.Context, mu *sync.Mutex, now, until clock.Instant, opens func(now clock.Instant) clock.Instant) (clock.Instant, bool) {
	if q.Len() == 0 && opens(now) <= now {
		return now, true
	}
	wake := make(chan struct{}, 1)
	place := q.waiters.PushBack(wake)
	defer func() {
		wasFirst := q.waiters.Front() == place
		q.waiters.Remove(place)
		if wasFirst {
			q.Wake()
		}
	}()
	for ctx.Err() == nil {
		next := clock.Never
		if q.waiters.Front() == place {
			next = opens(now)
		}
		if next <= now || until <= now {
			return now, next <= now
		}
		mu.Unlock()
		_ = clock.Sleep(ctx, min(next, until), wake) // the loop asks ctx
		mu.Lock()
		now = clock.Now()
	}
	return now, false
}
