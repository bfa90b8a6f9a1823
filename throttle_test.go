package retry_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// limiterFunc is a limiter that the package cannot inspect.
type limiterFunc func(context.Context) error

func (f limiterFunc) Wait(ctx context.Context) error { return f(ctx) }

// limiterEmbeds has a Wait of its own, which must not be bypassed.
type limiterEmbeds struct{ *retry.Quota }

func (limiterEmbeds) Wait(context.Context) error { return errLoop }

// limiterWant checks that l answers want after exactly d.
func limiterWant(ctx context.Context, t *testing.T, l retry.RateLimiter, d time.Duration, want error) {
	t.Helper()
	began := time.Now()
	if err := l.Wait(ctx); !errors.Is(err, want) || time.Since(began) != d {
		t.Errorf("got %v after %v, want %v after %v", err, time.Since(began), want, d)
	}
}

func limiterTimeout(ctx context.Context, t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(ctx, d)
	t.Cleanup(cancel)
	return ctx
}

// limiterCancelIn ends a context with errLoopCause, without the warning of a deadline.
func limiterCancelIn(ctx context.Context, d time.Duration) context.Context {
	ctx, cancel := context.WithCancelCause(ctx)
	time.AfterFunc(d, func() { cancel(errLoopCause) })
	return ctx
}

func limiterCost(ctx context.Context, estimate int) context.Context {
	ctx, _ = retry.WithCost(ctx, estimate)
	return ctx
}

// limiterShapes are ways to combine two limiters, all with the same promises.
var limiterShapes = map[string]func(a, b retry.RateLimiter) retry.RateLimiter{
	"in order": func(a, b retry.RateLimiter) retry.RateLimiter { return retry.MultiLimiters(a, b) },
	"reversed": func(a, b retry.RateLimiter) retry.RateLimiter { return retry.MultiLimiters(b, a) },
	"nested": func(a, b retry.RateLimiter) retry.RateLimiter {
		return retry.MultiLimiters(retry.MultiLimiters(b), nil, retry.MultiLimiters(retry.MultiLimiters(a)))
	},
	"behind PerKey": func(a, b retry.RateLimiter) retry.RateLimiter {
		return retry.MultiLimiters(b, retry.PerKey(func(string) retry.RateLimiter { return a }))
	},
	"inside PerKey": func(a, b retry.RateLimiter) retry.RateLimiter {
		return retry.PerKey(func(string) retry.RateLimiter { return retry.MultiLimiters(a, b) })
	},
}

func TestMultiLimiterPromises(t *testing.T) {
	for name, combine := range limiterShapes {
		loopRun(t, name+"/a spent quota burns no token", func(t *testing.T) {
			bucket := rate.NewLimiter(1, 2)
			l := combine(retry.NewQuota(time.Hour, 1), bucket)
			limiterWant(t.Context(), t, l, 0, nil)
			for range 3 {
				limiterWant(t.Context(), t, l, 0, retry.ErrQuotaExceeded)
			}
			if got := bucket.Tokens(); got != 1 {
				t.Errorf("%v tokens left, want 1", got)
			}
		})
		loopRun(t, name+"/an unsent request uses no quota", func(t *testing.T) {
			quota := retry.NewQuota(time.Hour, 5)
			l := combine(quota, rate.NewLimiter(0.1, 1))
			limiterWant(t.Context(), t, l, 0, nil)
			limiterWant(limiterTimeout(t.Context(), t, time.Second), t, l, 0, context.DeadlineExceeded)
			cancelled := limiterCancelIn(t.Context(), time.Second)
			limiterWant(cancelled, t, l, time.Second, errLoopCause)
			limiterWant(cancelled, t, l, 0, context.Canceled)
			limiterWant(t.Context(), t, combine(quota, limiterFunc(func(context.Context) error { return errLoop })), 0, errLoop)
			limiterWant(t.Context(), t, combine(quota, retry.NewQuota(time.Hour, 0)), 0, retry.ErrQuotaExceeded)
			if got := quota.Remaining(); got != 4 {
				t.Errorf("%d left, want 4", got)
			}
		})
		loopRun(t, name+"/quota is charged on leaving", func(t *testing.T) {
			quota := retry.NewQuota(time.Hour, 1)
			slow := limiterFunc(func(context.Context) error { time.Sleep(time.Minute); return nil })
			limiterWant(t.Context(), t, combine(quota, slow), time.Minute, nil)
			if d, _ := retry.RetryAfter(quota.Wait(t.Context())); d != time.Hour {
				t.Errorf("the quota has room in %v, want 1h", d)
			}
		})
		loopRun(t, name+"/a quota spent meanwhile undoes the rest", func(t *testing.T) {
			first, last, tokens := retry.NewDailyQuota(3, nil), retry.NewQuota(time.Hour, 1), retry.NewWeighted(1, 1)
			rival := limiterFunc(last.Wait)
			limiterWant(t.Context(), t, combine(retry.MultiLimiters(first, tokens, rival), last), 0, retry.ErrQuotaExceeded)
			limiterWant(t.Context(), t, tokens, 0, nil)
			if got := first.Remaining(); got != 3 {
				t.Errorf("%d left, want 3", got)
			}
		})
	}
}

func TestMultiLimiterMembers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, none := range []retry.RateLimiter{
			nil, (*rate.Limiter)(nil), (*retry.Quota)(nil), (*retry.Weighted)(nil), (*retry.MultiLimiter)(nil), (*limiterEmbeds)(nil),
			retry.MultiLimiters(), &retry.MultiLimiter{}, retry.PerKey(nil), retry.PerKey(func(string) retry.RateLimiter { return nil }),
		} {
			limiterWant(t.Context(), t, retry.MultiLimiters(none), 0, nil)
		}

		for _, none := range []retry.RateLimiter{(*retry.Quota)(nil), (*retry.Weighted)(nil), (*retry.MultiLimiter)(nil)} {
			limiterWant(t.Context(), t, none, 0, nil)
		}

		members := []retry.RateLimiter{limiterEmbeds{retry.NewQuota(time.Hour, 1)}}
		l := retry.MultiLimiters(members...)
		members[0] = nil
		limiterWant(t.Context(), t, l, 0, errLoop)

		if err := retry.MultiLimiters(new(rate.Limiter)).Wait(t.Context()); err == nil || errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a bucket with no burst gave %v", err)
		}
	})
}

// limiterPaths are the ways in which a request reaches a user's *rate.Limiter.
var limiterPaths = map[string]func(*testing.T, *rate.Limiter) func(context.Context) error{
	"MultiLimiter": func(_ *testing.T, l *rate.Limiter) func(context.Context) error { return retry.MultiLimiters(l).Wait },
	"Transport": func(t *testing.T, l *rate.Limiter) func(context.Context) error {
		return benchGet(t, &retry.Transport{Transport: benchStub{}, Limiter: l})
	},
	"PerKey": func(t *testing.T, l *rate.Limiter) func(context.Context) error {
		return benchGet(t, retry.Custom(benchStub{}, retry.PerKey(func(string) retry.RateLimiter { return l })))
	},
	"a new Transport each time": func(t *testing.T, l *rate.Limiter) func(context.Context) error {
		return func(ctx context.Context) error { return benchGet(t, retry.Custom(benchStub{}, l))(ctx) }
	},
}

// limiterOverload starts a call at every gap for this long, cancels each after
// patience, and returns when those that succeeded did.
func limiterOverload(t *testing.T, call func(context.Context) error, gap, length, patience time.Duration) (served []time.Time) {
	var mu sync.Mutex
	var wg sync.WaitGroup
	for range length / gap {
		wg.Go(func() {
			if call(limiterCancelIn(t.Context(), patience)) == nil {
				mu.Lock()
				defer mu.Unlock()
				served = append(served, time.Now())
			}
		})
		time.Sleep(gap)
	}
	wg.Wait()
	return served
}

func TestCancelledWaitsLeaveNoDebt(t *testing.T) {
	for name, path := range limiterPaths {
		for _, perSecond := range []int{1, 10, 500} {
			loopRun(t, fmt.Sprint(name, "/at twice a limit of ", perSecond), func(t *testing.T) {
				const turns = 600
				gap := time.Second / time.Duration(perSecond)
				served := limiterOverload(t, path(t, rate.NewLimiter(rate.Limit(perSecond), 1)), gap/2, turns*gap, 60*gap+gap/4)
				if len(served) < turns {
					t.Errorf("served %d, want at least %d", len(served), turns)
				}
				quotaWantAtMost(t, served, gap-time.Microsecond, 1)
			})
		}
		loopRun(t, name+"/after a crowd", func(t *testing.T) {
			l := rate.NewLimiter(100, 5)
			wait, ctx := limiterFunc(path(t, l)), limiterCancelIn(t.Context(), time.Second+time.Millisecond)
			var wg sync.WaitGroup
			for range 1000 {
				wg.Go(func() { _ = wait(ctx) })
			}
			if wg.Wait(); l.Tokens() < 0 {
				t.Errorf("the bucket is at %v", l.Tokens())
			}
		})
		loopRun(t, name+"/waiters go in order, move up, and count towards a deadline", func(t *testing.T) {
			wait := limiterFunc(path(t, rate.NewLimiter(1, 1)))
			queue := func(ctx context.Context, d time.Duration, want error) {
				go limiterWant(ctx, t, wait, d, want)
				synctest.Wait()
			}
			queue(t.Context(), 0, nil)
			queue(limiterCancelIn(t.Context(), time.Millisecond), time.Millisecond, errLoopCause)
			queue(t.Context(), time.Second, nil)
			queue(t.Context(), 2*time.Second, nil)
			queue(limiterTimeout(t.Context(), t, 3900*time.Millisecond), 0, context.DeadlineExceeded)
			queue(limiterTimeout(t.Context(), t, 4100*time.Millisecond), 3*time.Second, nil)
			time.Sleep(time.Minute)
		})
	}
}

func TestNewClientSurvivesCancellation(t *testing.T) {
	newClient := func() *retry.Client {
		c := retry.NewClient(10, 5)
		c.HTTP.Transport.(*retry.Transport).Transport = benchStub{}
		return c
	}
	loopRun(t, "a steady overload", func(t *testing.T) {
		c := newClient()
		served := limiterOverload(t, func(ctx context.Context) error {
			_, err := c.Get(ctx, httpURL)
			return err
		}, 50*time.Millisecond, time.Minute, 2*time.Second)
		if n := len(served); n < 590 || n > 625 {
			t.Errorf("served %d, want about 600", n)
		}
	})
	loopRun(t, "a cancelled FetchAll", func(t *testing.T) {
		c := newClient()
		c.FetchAll(limiterCancelIn(t.Context(), time.Second), slices.Repeat([]string{httpURL}, 1000), 1000)
		if _, err := c.Get(limiterTimeout(t.Context(), t, 101*time.Millisecond), httpURL); err != nil {
			t.Error(err)
		}
	})
}

func TestRateLimiterStaysTheUsers(t *testing.T) {
	crowd := func(t *testing.T, l retry.RateLimiter, n int) (wait func()) {
		var wg sync.WaitGroup
		for range n {
			wg.Go(func() {
				if err := l.Wait(limiterCancelIn(t.Context(), time.Hour)); err != nil {
					t.Error(err)
				}
			})
		}
		synctest.Wait()
		return wg.Wait
	}
	loopRun(t, "those who wait on it directly starve nobody", func(t *testing.T) {
		l, began := rate.NewLimiter(0.1, 1), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		go func() {
			for l.Wait(ctx) == nil {
				continue
			}
		}()
		if crowd(t, retry.MultiLimiters(l), 10)(); time.Since(began) > 210*time.Second {
			t.Errorf("10 turns took %v, want every other turn", time.Since(began))
		}
	})
	for name, pause := range map[string]func(*rate.Limiter){
		"limit": func(l *rate.Limiter) { l.SetLimit(0) },
		"burst": func(l *rate.Limiter) { l.SetBurst(0) },
	} {
		loopRun(t, "waiters go on after a "+name+" of zero is lifted", func(t *testing.T) {
			l := rate.NewLimiter(1, 1)
			wait := crowd(t, retry.MultiLimiters(l), 10)
			pause(l)
			time.Sleep(time.Minute)
			l.SetLimit(100)
			l.SetBurst(1)
			began := time.Now()
			if wait(); time.Since(began) > 2*time.Second {
				t.Errorf("the rest took %v", time.Since(began))
			}
		})
	}
	loopRun(t, "turns are reserved a little ahead, for timers that fire late", func(t *testing.T) {
		l := rate.NewLimiter(1000, 1)
		wait := crowd(t, retry.MultiLimiters(l), 500)
		time.Sleep(10 * time.Millisecond)
		if ahead := -l.Tokens(); ahead < 10 || ahead > 100 {
			t.Errorf("%v turns are reserved, want 10 to 100 ms of them", ahead)
		}
		wait()
	})
}

func TestPerKeyKeepsKeysApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var made []string
		l := retry.PerKey(func(key string) retry.RateLimiter { made = append(made, key); return rate.NewLimiter(1, 1) })
		a, b := retry.WithKey(t.Context(), "a"), retry.WithKey(t.Context(), "b")
		limiterWant(a, t, l, 0, nil)
		limiterWant(b, t, l, 0, nil)
		limiterWant(t.Context(), t, l, 0, nil)
		limiterWant(limiterCost(retry.WithPolicy(retry.WithKey(b, "a"), retry.Policy{}), 1), t, l, time.Second, nil)
		if want := []string{"a", "b", ""}; !slices.Equal(made, want) {
			t.Errorf("made %q, want %q", made, want)
		}
	})
}

func TestPerKeyBehindAWrapperGetsTheHost(t *testing.T) {
	var keys []string
	l := retry.PerKey(func(key string) retry.RateLimiter { keys = append(keys, key); return nil })
	get := benchGet(t, retry.Custom(benchStub{}, limiterFunc(l.Wait)))
	err := errors.Join(get(t.Context()), get(retry.WithKey(t.Context(), "tenant")))
	if want := []string{"api.invalid", "tenant"}; err != nil || !slices.Equal(keys, want) {
		t.Errorf("got %q and %v, want %q", keys, err, want)
	}
}

func TestPerKeyMakesEachLimiterOnce(t *testing.T) {
	var made atomic.Int32
	entered, finish := make(chan struct{}, 8), make(chan struct{})
	l := retry.PerKey(func(key string) retry.RateLimiter {
		if key == "slow" {
			made.Add(1)
			entered <- struct{}{}
			<-finish
		}
		return retry.NewQuota(time.Hour, 3)
	})
	var wg sync.WaitGroup
	var admitted atomic.Int32
	for range cap(entered) {
		wg.Go(func() {
			if l.Wait(retry.WithKey(t.Context(), "slow")) == nil {
				admitted.Add(1)
			}
		})
	}
	<-entered
	for i := range 100 { // these must not wait for it
		if err := l.Wait(retry.WithKey(t.Context(), strconv.Itoa(i))); err != nil {
			t.Error(err)
		}
		runtime.Gosched()
	}
	close(finish)
	if wg.Wait(); made.Load() != 1 || admitted.Load() != 3 {
		t.Errorf("made %d limiters and admitted %d, want 1 and 3", made.Load(), admitted.Load())
	}
}

func TestPerKeySurvivesAPanic(t *testing.T) {
	calls := 0
	l := retry.PerKey(func(string) retry.RateLimiter {
		if calls++; calls == 1 {
			panic(errLoop)
		}
		return retry.NewQuota(time.Hour, 0)
	})
	func() {
		defer func() { _ = recover() }()
		_ = l.Wait(t.Context())
	}()
	loopWantIs(t, l.Wait(t.Context()), retry.ErrQuotaExceeded)
}

func TestPerKeyDropsOnlyWhatOwesNothing(t *testing.T) {
	const day = 24 * time.Hour
	slowBucket := func() retry.RateLimiter { return rate.NewLimiter(rate.Every(day), 5) }
	busyBucket, busyQuota, busyTokens := rate.NewLimiter(rate.Every(time.Hour), 3), retry.NewQuota(time.Hour, 9), retry.NewWeighted(0.001, 9)
	// A busy limiter is shared with another key, which never lets it recover.
	for name, tt := range map[string]struct {
		make          func() retry.RateLimiter
		kept, dropped time.Duration
	}{
		"bucket":        {slowBucket, day - time.Minute, day + time.Minute},
		"no limit":      {func() retry.RateLimiter { return rate.NewLimiter(rate.Inf, 0) }, time.Second, time.Minute},
		"nil":           {func() retry.RateLimiter { return nil }, time.Second, time.Minute},
		"quota":         {func() retry.RateLimiter { return retry.NewQuota(day, 5) }, day - time.Minute, day + time.Minute},
		"daily quota":   {func() retry.RateLimiter { return retry.NewDailyQuota(5, nil) }, day - time.Minute, day + time.Minute},
		"Weighted":      {func() retry.RateLimiter { return retry.NewWeighted(rate.Every(day), 5) }, day - time.Minute, day + time.Minute},
		"group":         {func() retry.RateLimiter { return retry.MultiLimiters(retry.NewQuota(1, 1), slowBucket()) }, day - time.Minute, day + time.Minute},
		"PerKey":        {func() retry.RateLimiter { return retry.PerKey(func(string) retry.RateLimiter { return slowBucket() }) }, day - time.Minute, day + time.Minute},
		"opaque":        {func() retry.RateLimiter { return limiterFunc(context.Context.Err) }, 59 * time.Minute, 61 * time.Minute},
		"busy bucket":   {func() retry.RateLimiter { return busyBucket }, time.Minute, day},
		"busy quota":    {func() retry.RateLimiter { return busyQuota }, time.Minute, day},
		"busy Weighted": {func() retry.RateLimiter { return busyTokens }, time.Second, day},
	} {
		loopRun(t, name, func(t *testing.T) {
			for _, idle := range []time.Duration{tt.kept, tt.dropped} {
				made := 0
				l := retry.PerKey(func(string) retry.RateLimiter { made++; return tt.make() })
				limiterWant(t.Context(), t, l, 0, nil)
				time.Sleep(idle)
				limiterWant(t.Context(), t, retry.MultiLimiters(tt.make()), 0, nil)
				limiterWant(t.Context(), t, l, 0, nil)
				if dropped := made == 2; dropped != (idle == tt.dropped) {
					t.Errorf("after %v, dropped is %v", idle, dropped)
				}
				time.Sleep(2*day - idle) // to the next midnight but one
			}
		})
	}
}

func TestPerKeyKeepsWhatIsInUse(t *testing.T) {
	churn := func(t *testing.T, l retry.RateLimiter) {
		for i := range 35000 { // over twice the keys that are kept without a reason
			_ = l.Wait(retry.WithKey(t.Context(), strconv.Itoa(i)))
		}
	}
	only := func(own func() retry.RateLimiter) (_ retry.RateLimiter, made *int) {
		made = new(int)
		return retry.PerKey(func(key string) retry.RateLimiter {
			if key != "" {
				return limiterFunc(context.Context.Err)
			}
			*made++
			return own()
		}), made
	}
	loopRun(t, "a spent quota among many keys", func(t *testing.T) {
		l, _ := only(func() retry.RateLimiter { return retry.NewQuota(time.Minute, 1) })
		limiterWant(t.Context(), t, l, 0, nil)
		time.Sleep(time.Second)
		churn(t, l)
		limiterWant(t.Context(), t, l, 0, retry.ErrQuotaExceeded)
	})
	loopRun(t, "a waiter, and the hour after its wait", func(t *testing.T) {
		l, made := only(func() retry.RateLimiter {
			return limiterFunc(func(context.Context) error { time.Sleep(5 * time.Hour); return nil })
		})
		time.AfterFunc(4*time.Hour, func() { _ = l.Wait(retry.WithKey(t.Context(), "other")) })
		limiterWant(t.Context(), t, l, 5*time.Hour, nil)
		time.Sleep(59 * time.Minute)
		if limiterWant(t.Context(), t, l, 5*time.Hour, nil); *made != 1 {
			t.Errorf("made %d limiters, want 1", *made)
		}
	})
	loopRun(t, "a cost that is settled late", func(t *testing.T) {
		l, _ := only(func() retry.RateLimiter { return retry.NewWeighted(1, 10) })
		ctx, settle := retry.WithCost(t.Context(), 0)
		limiterWant(ctx, t, l, 0, nil)
		time.Sleep(30 * time.Minute)
		limiterWant(retry.WithKey(t.Context(), "other"), t, l, 0, nil)
		settle(7209)
		time.Sleep(time.Hour)
		limiterWant(t.Context(), t, l, time.Hour, nil)
	})
}

func TestPerKeyMemory(t *testing.T) {
	keys := 500000
	if underRace() {
		keys = 70000 // the detector makes each call ten times slower
	}
	synctest.Test(t, func(t *testing.T) {
		before, made := liveHeap(), 0
		shared := retry.NewWeighted(1000, 1<<30) // always in debt
		l := retry.PerKey(func(string) retry.RateLimiter {
			switch made++; made % 4 {
			case 0:
				return retry.MultiLimiters(shared, rate.NewLimiter(1, 1))
			case 1:
				return retry.NewQuota(time.Second, 1)
			case 2:
				return retry.NewWeighted(1, 1)
			}
			return limiterFunc(context.Context.Err)
		})
		for i := range keys {
			if err := l.Wait(retry.WithKey(t.Context(), "tenant-"+strconv.Itoa(i))); err != nil {
				t.Fatal(err)
			}
			if i%1000 == 0 {
				time.Sleep(100 * time.Millisecond)
			}
		}
		grew := float64(liveHeap()-before) / (1 << 20)
		time.Sleep(2 * time.Hour)
		limiterWant(t.Context(), t, l, 0, nil)
		left := float64(liveHeap()-before) / (1 << 20)
		t.Logf("%d keys hold %.1f MiB, and %.2f MiB once idle", keys, grew, left)
		if runtime.KeepAlive(l); grew > 16 || left > 1 {
			t.Error("want under 16 MiB, and under 1 MiB once idle")
		}
	})
}

func TestWeightedCosts(t *testing.T) {
	loopRun(t, "charges the cost, or 1", func(t *testing.T) {
		w := retry.NewWeighted(1, 10)
		limiterWant(limiterCost(t.Context(), 10), t, w, 0, nil)
		limiterWant(limiterCost(t.Context(), 0), t, w, 0, nil)
		limiterWant(limiterCost(t.Context(), -5), t, w, 0, nil)
		limiterWant(t.Context(), t, w, time.Second, nil)
		limiterWant(limiterCost(t.Context(), 4), t, w, 4*time.Second, nil)
	})
	for actual, wait := range map[int]time.Duration{0: 0, 2: 2, 6: 6, 30: 30, -1: 6} {
		loopRun(t, fmt.Sprint("settles once at ", actual), func(t *testing.T) {
			w := retry.NewWeighted(1, 10)
			ctx, settle := retry.WithCost(t.Context(), 6)
			limiterWant(ctx, t, w, 0, nil)
			settle(actual)
			settle(1)
			limiterWant(limiterCost(t.Context(), 10), t, w, wait*time.Second, nil)
		})
	}
	loopRun(t, "settles every Weighted on the way", func(t *testing.T) {
		a, b := retry.NewWeighted(1, 10), retry.NewWeighted(1, 10)
		ctx, settle := retry.WithCost(t.Context(), 10)
		limiterWant(ctx, t, retry.MultiLimiters(a, b), 0, nil)
		settle(3)
		limiterWant(limiterCost(t.Context(), 7), t, retry.MultiLimiters(a, b), 0, nil)
	})
	loopRun(t, "an unused cost settles nothing", func(t *testing.T) {
		w := retry.NewWeighted(1, 10)
		limiterWant(limiterCost(t.Context(), 10), t, w, 0, nil)
		ctx, settle := retry.WithCost(limiterCancelIn(t.Context(), time.Second), 10)
		limiterWant(ctx, t, w, time.Second, errLoopCause)
		settle(0)
		limiterWant(limiterCost(t.Context(), 10), t, w, 9*time.Second, nil)
	})
	loopRun(t, "a refund cannot return what would have overflowed", func(t *testing.T) {
		w := retry.NewWeighted(1, 10)
		ctx, settle := retry.WithCost(t.Context(), 10)
		limiterWant(ctx, t, w, 0, nil)
		limiterWant(limiterCost(t.Context(), 10), t, w, 10*time.Second, nil)
		settle(0)
		limiterWant(t.Context(), t, w, time.Second, nil)
	})
	loopRun(t, "the largest debt", func(t *testing.T) {
		w := retry.NewWeighted(1e-9, math.MaxInt)
		ctx, settle := retry.WithCost(t.Context(), 1)
		limiterWant(ctx, t, w, 0, nil)
		settle(math.MaxInt)
		limiterWant(limiterCost(limiterTimeout(t.Context(), t, time.Hour), math.MaxInt), t, w, 0, context.DeadlineExceeded)
		limiterWant(limiterCost(limiterCancelIn(t.Context(), time.Hour), math.MaxInt), t, w, time.Hour, errLoopCause)
	})
	for name, tt := range map[string]struct {
		first error
		wait  time.Duration
	}{"throttled": {retry.Throttled(errLoop), 1}, "failed": {errLoop, 5}} {
		loopRun(t, "a retry after a "+name+" attempt", func(t *testing.T) {
			w, results := retry.NewWeighted(1, 10), []error{tt.first, nil}
			ctx, settle := retry.WithCost(t.Context(), 4)
			began := time.Now()
			err := retry.Policy{}.Execute(ctx, func(ctx context.Context) (err error) {
				err, results = errors.Join(w.Wait(ctx), results[0]), results[1:]
				return err
			})
			settle(1)
			err = errors.Join(err, w.Wait(limiterCost(t.Context(), 10)))
			if got := time.Since(began).Truncate(time.Second); err != nil || got != tt.wait*time.Second {
				t.Errorf("full again after %v with error %v, want %ds", got, err, tt.wait)
			}
		})
	}
}

func TestWeightedArguments(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, w := range []*retry.Weighted{
			{}, retry.NewWeighted(0, 1), retry.NewWeighted(-1, 1), retry.NewWeighted(rate.Limit(math.NaN()), 1),
			retry.NewWeighted(1, 0), retry.NewWeighted(1, -1),
		} {
			if err := w.Wait(limiterCost(t.Context(), 0)); err == nil || !strings.Contains(err.Error(), "must be positive") {
				t.Errorf("%+v: got %v", w, err)
			}
		}
		for _, r := range []rate.Limit{rate.Inf, rate.Limit(math.Inf(1))} {
			ctx, settle := retry.WithCost(t.Context(), math.MaxInt)
			limiterWant(ctx, t, retry.NewWeighted(r, 0), 0, nil)
			settle(1)
		}

		bucket, attempts := rate.NewLimiter(1, 1), 0
		err := retry.Policy{}.Execute(limiterCost(t.Context(), 11), func(ctx context.Context) error {
			attempts++
			return retry.MultiLimiters(bucket, retry.NewWeighted(1, 10)).Wait(ctx)
		})
		if !strings.Contains(fmt.Sprint(err), "cost of 11 exceeds the burst of 10") || attempts != 1 || bucket.Tokens() != 1 {
			t.Errorf("got %v after %d attempts, with %v tokens left", err, attempts, bucket.Tokens())
		}
	})
}

func TestWeightedWaiters(t *testing.T) {
	queue := func(ctx context.Context, t *testing.T, w *retry.Weighted, d time.Duration, want error) {
		go limiterWant(ctx, t, w, d, want)
		synctest.Wait()
	}
	loopRun(t, "go in order, and move up", func(t *testing.T) {
		w := retry.NewWeighted(1, 10)
		limiterWant(limiterCost(t.Context(), 10), t, w, 0, nil)
		queue(limiterCost(t.Context(), 5), t, w, 5*time.Second, nil)
		queue(limiterCost(limiterCancelIn(t.Context(), 7*time.Second), 10), t, w, 7*time.Second, errLoopCause)
		queue(t.Context(), t, w, 7*time.Second, nil)
		time.Sleep(time.Minute)
	})
	loopRun(t, "a refund wakes them", func(t *testing.T) {
		w := retry.NewWeighted(1, 100)
		ctx, settle := retry.WithCost(t.Context(), 100)
		limiterWant(ctx, t, w, 0, nil)
		time.AfterFunc(time.Second, func() { settle(50) })
		limiterWant(limiterCost(limiterTimeout(t.Context(), t, 2*time.Second), 50), t, w, time.Second, nil)
	})
	loopRun(t, "estimates in the queue do not refuse those behind", func(t *testing.T) {
		w := retry.NewWeighted(1, 10)
		ctx, settle := retry.WithCost(t.Context(), 10)
		limiterWant(ctx, t, w, 0, nil)
		settle(10)
		go func() {
			ctx, settle := retry.WithCost(t.Context(), 10)
			limiterWant(ctx, t, w, 10*time.Second, nil)
			settle(0)
		}()
		synctest.Wait()
		limiterWant(limiterCost(limiterTimeout(t.Context(), t, 11*time.Second), 10), t, w, 10*time.Second, nil)
		time.Sleep(time.Minute)
	})
	loopRun(t, "a hopeless wait is not begun", func(t *testing.T) {
		w := retry.NewWeighted(1, 1)
		limiterWant(t.Context(), t, w, 0, nil)
		queue(t.Context(), t, w, time.Second, nil)
		limiterWant(limiterTimeout(t.Context(), t, 2*time.Second), t, w, 0, context.DeadlineExceeded)
		limiterWant(t.Context(), t, w, 2*time.Second, nil)
	})
}

// A package-level limiter sees time restart in each of a user's synctest bubbles.
func TestWeightedSurvivesAnEarlierClock(t *testing.T) {
	w := retry.NewWeighted(1, 10)
	if err := w.Wait(t.Context()); err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) { limiterWant(t.Context(), t, w, 0, nil) })
}

// limiterServer is a token bucket that charges real costs, and never waits.
type limiterServer struct {
	*rate.Limiter
	rejected, spent atomic.Int64
}

func (s *limiterServer) charge(cost int) {
	s.spent.Add(int64(cost))
	if !s.AllowN(time.Now(), cost) {
		s.rejected.Add(1)
	}
}

func TestWeightedReachesTheIdealTime(t *testing.T) {
	for _, tt := range []struct{ perSecond, burst, workers, calls int }{
		{1000, 60000, 16, 1000},
		{5000, 30000, 64, 1000},
		{10000, 600000, 500, 3000},
	} {
		loopRun(t, fmt.Sprintf("%+v", tt), func(t *testing.T) {
			w := retry.NewWeighted(rate.Limit(tt.perSecond), tt.burst)
			server := limiterServer{Limiter: rate.NewLimiter(rate.Limit(tt.perSecond), tt.burst)}
			began := time.Now()
			var taken, lastSent atomic.Int64
			var wg sync.WaitGroup
			for range tt.workers {
				wg.Go(func() {
					for i := taken.Add(1); i <= int64(tt.calls); i = taken.Add(1) {
						rng := rand.New(rand.NewPCG(3, uint64(i)))
						ctx, settle := retry.WithCost(t.Context(), 1200)
						if err := w.Wait(ctx); err != nil {
							t.Error(err)
						}
						actual := 250 + rng.IntN(501)
						server.charge(actual)
						lastSent.Store(int64(time.Since(began)))
						time.Sleep(time.Duration(actual) * 4 * time.Millisecond) // the stream
						settle(actual)
					}
				})
			}
			wg.Wait()
			ideal := float64(server.spent.Load()-int64(tt.burst)) / float64(tt.perSecond)
			ratio := time.Duration(lastSent.Load()).Seconds() / ideal
			t.Logf("%.3f times the ideal %.0fs, %d rejected", ratio, ideal, server.rejected.Load())
			if ratio > 1.05 || server.rejected.Load() > 0 {
				t.Error("want at most 1.05, and none rejected")
			}
		})
	}
}

func TestWeightedRefundsALargeBurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const calls = 1000
		w := retry.NewWeighted(1, calls*1200)
		var settles []func(int)
		for range calls {
			ctx, settle := retry.WithCost(t.Context(), 1200)
			limiterWant(ctx, t, w, 0, nil)
			settles = append(settles, settle)
		}
		for _, settle := range settles {
			settle(500)
		}
		limiterWant(limiterCost(t.Context(), calls*700*99/100), t, w, 0, nil)
	})
}

func TestLimitersUnderRandomSchedules(t *testing.T) {
	shapes := []string{"in order", "reversed", "nested", "behind PerKey", "inside PerKey"}
	for seed := range uint64(30) {
		loopRun(t, fmt.Sprint("seed ", seed), func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 4))
			some := func(d time.Duration) time.Duration { return time.Duration(rng.Int64N(int64(d))) }
			perSecond, burst := 10+rng.IntN(200), 20+rng.IntN(2000)
			interval, limit := time.Second+some(5*time.Second), 5+rng.IntN(100)
			total := retry.NewQuota(time.Hour, 1000)
			l := retry.MultiLimiters(total, retry.PerKey(func(string) retry.RateLimiter {
				return limiterShapes[shapes[seed%5]](retry.NewQuota(interval, limit), retry.NewWeighted(rate.Limit(perSecond), burst))
			}))

			var mu sync.Mutex
			var wg sync.WaitGroup
			sent := map[string][]time.Time{}
			servers := map[string]*limiterServer{}
			for _, key := range []string{"a", "b"} {
				servers[key] = &limiterServer{Limiter: rate.NewLimiter(rate.Limit(perSecond)*1.000001, burst)} // allows for rounding
			}
			for range 300 {
				key, estimate := string(rune('a'+rng.IntN(2))), rng.IntN(21)
				start, patience, stream := some(4*time.Second)+time.Duration(rng.IntN(2))*time.Minute, some(3*time.Second), some(2*time.Second)
				actual, ending := min(estimate, rng.IntN(30)), rng.IntN(3)
				wg.Go(func() {
					time.Sleep(start)
					ctx, settle := retry.WithCost(retry.WithKey(t.Context(), key), estimate)
					switch ending {
					case 0:
						ctx = limiterTimeout(ctx, t, patience)
					case 1:
						ctx = limiterCancelIn(ctx, patience)
					}
					if err := l.Wait(ctx); err != nil {
						if !errors.Is(err, retry.ErrQuotaExceeded) && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, errLoopCause) {
							t.Error(err)
						}
						return
					}
					mu.Lock()
					servers[key].charge(actual)
					sent[key] = append(sent[key], time.Now())
					mu.Unlock()
					time.Sleep(stream)
					settle(actual)
				})
			}
			wg.Wait()

			if used, want := 1000-total.Remaining(), len(sent["a"])+len(sent["b"]); used != want || want == 0 {
				t.Errorf("%d requests used %d of the quota", want, used)
			}
			time.Sleep(interval + time.Duration(burst)*time.Second/time.Duration(perSecond))
			for key, times := range sent {
				quotaWantAtMost(t, times, interval, limit)
				if n := servers[key].rejected.Load(); n > 0 {
					t.Errorf("%d requests overdrew the bucket", n)
				}
				limiterWant(limiterCost(retry.WithKey(t.Context(), key), burst), t, l, 0, nil) // no waiter or token leaked
			}
		})
	}
}

// underRace reports whether the race detector is on, which makes large tests slow.
func underRace() bool {
	info, _ := debug.ReadBuildInfo()
	return info != nil && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// liveHeap returns the bytes in use after a collection.
func liveHeap() int64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}
