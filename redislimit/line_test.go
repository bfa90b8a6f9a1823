package redislimit

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/limit"
)

// A fakeRedis answers requests for turns as limiter.lua does, in virtual time. It
// also counts them, and notes the turns that each process is given.
type fakeRedis struct {
	redis.UniversalClient
	roundTrip time.Duration

	mu     sync.Mutex
	bucket *rate.Limiter
	down   bool
	calls  int
	served map[*Limiter][]time.Time
}

func newFakeRedis(perSecond rate.Limit, burst int, roundTrip time.Duration) *fakeRedis {
	return &fakeRedis{bucket: rate.NewLimiter(perSecond, burst), roundTrip: roundTrip, served: map[*Limiter][]time.Time{}}
}

func (f *fakeRedis) EvalSha(_ context.Context, _ string, _ []string, args ...any) *redis.Cmd {
	time.Sleep(f.roundTrip)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.calls++
	if f.down {
		return redis.NewCmdResult(nil, errors.New("down"))
	}
	wait := int64((1 - f.bucket.Tokens()) / float64(f.bucket.Limit()) * 1e6)
	if max(wait, 0) > args[3].(int64) {
		return redis.NewCmdResult([]any{int64(tooLate), wait, int64(0)}, nil)
	}
	f.bucket.Reserve()
	return redis.NewCmdResult([]any{int64(reserved), wait, int64(0)}, nil)
}

func (f *fakeRedis) setDown(down bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.down = down
}

// process returns the Limiter of one more process.
func (f *fakeRedis) process() *Limiter { return NewLimiter(f, "k", f.bucket.Limit(), f.bucket.Burst()) }

func (f *fakeRedis) wait(ctx context.Context, l *Limiter) error {
	err := l.Wait(ctx)
	if err == nil {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.served[l] = append(f.served[l], time.Now())
	}
	return err
}

// blockedFor returns how far ahead the bucket is booked.
func (f *fakeRedis) blockedFor() time.Duration {
	return time.Duration(-f.bucket.Tokens() / float64(f.bucket.Limit()) * 1e9)
}

// cancelIn ends a context without the warning of a deadline.
func cancelIn(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(d, cancel)
	return ctx
}

func inBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			test(t)
			time.Sleep(time.Minute) // for the calls that nobody waits for
		})
	})
}

func TestCancelledCrowdBlocksNobodyForLong(t *testing.T) {
	for _, processes := range []int{1, 4} {
		for _, burst := range []int{1, 100} {
			inBubble(t, fmt.Sprint(processes, " processes, burst ", burst), func(t *testing.T) {
				f := newFakeRedis(10, burst, 5*time.Millisecond)
				ctx := cancelIn(t, time.Second)
				var wg sync.WaitGroup
				for range processes {
					l := f.process()
					for range 2000 / processes {
						wg.Go(func() { _ = l.Wait(ctx) })
					}
				}
				if wg.Wait(); f.blockedFor() > time.Duration(processes)*400*time.Millisecond {
					t.Errorf("the fleet is blocked for %v", f.blockedFor())
				}
			})
		}
	}
	for name, patience := range map[string]time.Duration{"during the call": time.Millisecond, "after it": 10 * time.Millisecond} {
		inBubble(t, "one by one, "+name, func(t *testing.T) {
			f := newFakeRedis(0.01, 1, 5*time.Millisecond)
			l := retry.PerKey(func(string) retry.RateLimiter { return f.process() })
			for i := range 300 {
				_ = l.Wait(cancelIn(t, patience))
				if i%100 == 50 {
					time.Sleep(20 * time.Second) // longer than an idle key is kept
				}
			}
			if f.blockedFor() > 100*time.Second {
				t.Errorf("the fleet is blocked for %v, more than one turn", f.blockedFor())
			}
		})
	}
}

func TestOverloadWithCancellationServesTheLimit(t *testing.T) {
	for seed := range uint64(10) {
		inBubble(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 1))
			perSecond, burst := 10+random.IntN(100), 1+random.IntN(5)
			f := newFakeRedis(rate.Limit(perSecond), burst, time.Duration(1+random.IntN(50))*time.Millisecond)
			fleet := []*Limiter{f.process(), f.process(), f.process()}
			const seconds = 10
			var mu sync.Mutex
			var wg sync.WaitGroup
			server, served := rate.NewLimiter(rate.Limit(perSecond)*1.001, burst), 0 // allows for rounding
			for range 3 * perSecond * seconds {
				l := fleet[random.IntN(len(fleet))]
				wg.Go(func() {
					if l.Wait(cancelIn(t, 2*time.Second)) == nil {
						mu.Lock()
						defer mu.Unlock()
						if served++; server.Reserve().Delay() > time.Millisecond {
							t.Error("a request left above the limit")
						}
					}
				})
				time.Sleep(time.Second / time.Duration(3*perSecond))
			}
			if wg.Wait(); served < perSecond*seconds {
				t.Errorf("served %d, want at least %d", served, perSecond*seconds)
			}
		})
	}
}

func TestProcessesShareEvenlyAtOneCallEach(t *testing.T) {
	for _, perSecond := range []int{2, 50, 1000} {
		inBubble(t, fmt.Sprint(perSecond, " a second"), func(t *testing.T) {
			const turns = 6000
			f := newFakeRedis(rate.Limit(perSecond), 1, 20*time.Millisecond)
			until := time.Now().Add(turns * time.Second / time.Duration(perSecond))
			var wg sync.WaitGroup
			for _, workers := range []int{400, 400, 1000} {
				l := f.process()
				for range workers {
					wg.Go(func() {
						for time.Now().Before(until) {
							if err := f.wait(t.Context(), l); err != nil {
								t.Error(err)
								return
							}
						}
					})
				}
			}
			wg.Wait()
			all := 0
			for _, times := range f.served {
				all += len(times)
				if share := turns / 3 * 9 / 10; len(times) < share || times[share-1].After(until) {
					t.Errorf("a process had less than %d of %d turns", share, turns)
				}
			}
			if f.calls != all {
				t.Errorf("%d requests made %d calls", all, f.calls)
			}
		})
	}
}

func TestTokensThatAreLeftAreAskedForTogether(t *testing.T) {
	inBubble(t, "a slow rate, a large burst and a far server", func(t *testing.T) {
		l, began := newFakeRedis(1, 1000, 100*time.Millisecond).process(), time.Now()
		var wg sync.WaitGroup
		for range 200 {
			wg.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), time.Second)
				defer cancel()
				if err := l.Wait(ctx); err != nil {
					t.Errorf("after %v: %v", time.Since(began), err)
				}
			})
		}
		wg.Wait()
	})
}

func TestHopelessWaitFailsOnTheFirstReply(t *testing.T) {
	inBubble(t, "another process has emptied the bucket", func(t *testing.T) {
		f := newFakeRedis(0.01, 5, time.Millisecond)
		f.bucket.AllowN(time.Now(), 5)
		l, began := f.process(), time.Now()
		go func() { _ = l.Wait(t.Context()) }()
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), 150*time.Second)
		defer cancel()
		if err := l.Wait(ctx); !errors.Is(err, limit.ErrDeadline) || time.Since(began) != time.Millisecond {
			t.Errorf("got %v after %v", err, time.Since(began))
		}
	})
}

func TestSpareTurnIsNotUsedLate(t *testing.T) {
	inBubble(t, "the bucket has been emptied since", func(t *testing.T) {
		f := newFakeRedis(1, 1, 0)
		l := f.process()
		f.bucket.Allow()
		_ = l.Wait(cancelIn(t, time.Millisecond))
		time.Sleep(10 * time.Second)
		f.bucket.Allow()
		began := time.Now()
		if err := l.Wait(t.Context()); err != nil || time.Since(began) != time.Second {
			t.Errorf("got %v after %v, want a turn after 1s", err, time.Since(began))
		}
	})
}

func TestShortOutageDoesNotFailTheBacklog(t *testing.T) {
	inBubble(t, "one second in twenty", func(t *testing.T) {
		f := newFakeRedis(10, 1, time.Millisecond)
		l := f.process()
		var wg sync.WaitGroup
		for range 200 {
			wg.Go(func() { _ = f.wait(t.Context(), l) })
		}
		time.Sleep(5 * time.Second)
		f.setDown(true)
		time.Sleep(time.Second)
		f.setDown(false)
		if wg.Wait(); len(f.served[l]) < 185 {
			t.Errorf("served %d of 200, want all but those due in the outage", len(f.served[l]))
		}
	})
}
