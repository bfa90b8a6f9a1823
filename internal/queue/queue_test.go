package queue

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry/internal/clock"
)

func TestWakeShowsAnEarlierOpening(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var q Queue
		began, opens := clock.Now(), clock.Never
		mu.Lock()
		defer mu.Unlock()
		time.AfterFunc(time.Second, func() {
			mu.Lock()
			defer mu.Unlock()
			opens = began.Add(2 * time.Second)
			q.Wake()
		})
		now, ok := q.Wait(t.Context(), &mu, began, clock.Never, func(clock.Instant) clock.Instant { return opens })
		if !ok || now.Sub(began) != 2*time.Second {
			t.Errorf("got %v after %v, want true after 2s", ok, now.Sub(began))
		}
	})
}

func TestOrderAndCostWithWaitersLeaving(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const waiters = 1000
		var mu sync.Mutex
		var q Queue
		var wg sync.WaitGroup
		var served []int
		rng := rand.New(rand.NewPCG(1, 1))
		began, looks := clock.Now(), 0
		due := func() clock.Instant { return began.Add(time.Duration(len(served)+1) * time.Second) }
		for i := range waiters {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			leaves, until := began.Add(time.Duration(rng.IntN(waiters))*time.Second), clock.Never
			switch i % 3 {
			case 0:
				leaves = clock.Never
			case 1:
				time.AfterFunc(leaves.Sub(began), cancel)
			case 2:
				until = leaves
			}
			wg.Go(func() {
				mu.Lock()
				defer mu.Unlock()
				now, ok := q.Wait(ctx, &mu, began, until, func(clock.Instant) clock.Instant { looks++; return due() })
				if ok && now != due() || !ok && now != leaves {
					t.Errorf("waiter %d got %v after %v", i, ok, now.Sub(began))
				}
				if ok {
					served = append(served, i)
				}
			})
			synctest.Wait()
		}
		wg.Wait()
		if !slices.IsSorted(served) || q.Len() != 0 || looks > 3*waiters {
			t.Errorf("%d left after %d looks, and served %v", q.Len(), looks, served)
		}
	})
}
