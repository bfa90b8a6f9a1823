package retry_test

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	_ "time/tzdata"

	"github.com/retry/retry"
)

// quotaWantAtMost checks that no span of interval holds more than limit of the sorted times.
func quotaWantAtMost(t *testing.T, times []time.Time, interval time.Duration, limit int) {
	t.Helper()
	for i := limit; i < len(times); i++ {
		if span := times[i].Sub(times[i-limit]); span < interval {
			t.Fatalf("admitted %d in %v, want at most %d in %v", limit+1, span, limit, interval)
		}
	}
}

// quotaWantSpent checks that q refuses at once, and has room again after d.
func quotaWantSpent(t *testing.T, q *retry.Quota, d time.Duration) {
	t.Helper()
	err := q.Wait(t.Context())
	if got, _ := retry.RetryAfter(err); !errors.Is(err, retry.ErrQuotaExceeded) || got != d || q.Remaining() != 0 {
		t.Errorf("got %v with %d remaining, want a refusal for %v", err, q.Remaining(), d)
	}
}

func TestQuotaSlides(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := &retry.Quota{Interval: time.Hour, Limit: 2}
		limiterWant(t.Context(), t, q, 0, nil)
		time.Sleep(59 * time.Minute)
		limiterWant(t.Context(), t, q, 0, nil)
		quotaWantSpent(t, q, time.Minute)
		time.Sleep(time.Minute)
		limiterWant(t.Context(), t, q, 0, nil)
		quotaWantSpent(t, q, 59*time.Minute) // a fixed window would have room
		time.Sleep(time.Hour)

		ended, cancel := context.WithCancel(t.Context())
		cancel()
		limiterWant(ended, t, q, 0, context.Canceled)
		if got := q.Remaining(); got != 2 {
			t.Errorf("%d remaining, want 2", got)
		}
	})
}

func TestQuotaArguments(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, q := range []*retry.Quota{
			{}, retry.NewQuota(time.Hour, 0), retry.NewQuota(time.Hour, -1), retry.NewQuota(0, 1), retry.NewQuota(-1, 1),
			retry.NewDailyQuota(0, nil), retry.NewDailyQuota(-1, time.UTC),
		} {
			err := q.Wait(t.Context())
			if _, ends := retry.RetryAfter(err); !errors.Is(err, retry.ErrQuotaExceeded) || !strings.Contains(err.Error(), "admits nothing") || ends || q.Remaining() != 0 {
				t.Errorf("%d per %v: got %v with %d remaining", q.Limit, q.Interval, err, q.Remaining())
			}
		}
		forever := retry.NewQuota(math.MaxInt64, 1)
		limiterWant(t.Context(), t, forever, 0, nil)
		time.Sleep(10000 * time.Hour)
		limiterWant(t.Context(), t, forever, 0, retry.ErrQuotaExceeded)
	})
}

func TestQuotaAgainstAnExactLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(5, 5))
		for range 20 {
			interval, limit := time.Duration(1+rng.Int64N(1<<rng.IntN(40))), 1+rng.IntN(1<<rng.IntN(11))
			q := retry.NewQuota(interval, limit)
			var admitted []time.Time
			for range 3 * limit {
				time.Sleep(time.Duration(rng.Int64N(1 + int64(interval)/int64(limit))))
				if err := q.Wait(t.Context()); err != nil {
					wait, _ := retry.RetryAfter(err)
					needed := time.Until(admitted[len(admitted)-limit].Add(interval))
					if wait <= 0 || wait < needed || wait > needed+interval/1000 {
						t.Fatalf("%d per %v: refused for %v, where %v is needed", limit, interval, wait, needed)
					}
					time.Sleep(wait)
					limiterWant(t.Context(), t, q, 0, nil)
				}
				admitted = append(admitted, time.Now())
			}
			quotaWantAtMost(t, admitted, interval, limit)
		}
	})
}

func TestQuotaMemoryIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := retry.NewQuota(time.Second, math.MaxInt)
		time.Sleep(time.Nanosecond) // allocates this goroutine's timer
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		for range 50000 {
			time.Sleep(50 * time.Microsecond)
			_ = q.Wait(t.Context())
		}
		runtime.ReadMemStats(&after)
		if used, bytes := math.MaxInt-q.Remaining(), after.TotalAlloc-before.TotalAlloc; used < 20000 || used > 20020 || bytes > 256<<10 {
			t.Errorf("counts %d requests in %d bytes, want 20000 in under 256 KiB", used, bytes)
		}
	})
}

func TestQuotasInParallel(t *testing.T) {
	small, large := retry.NewQuota(time.Hour, 1000), retry.NewQuota(time.Hour, 1500)
	var admitted atomic.Int64
	var wg sync.WaitGroup
	for i := range 8 {
		l := retry.MultiLimiters(large, small)
		if i%2 == 0 {
			l = retry.MultiLimiters(small, large)
		}
		wg.Go(func() {
			for range 500 {
				if l.Wait(t.Context()) == nil {
					admitted.Add(1)
				}
			}
		})
	}
	if wg.Wait(); admitted.Load() != 1000 || large.Remaining() != 500 {
		t.Errorf("admitted %d and left %d, want 1000 and 500", admitted.Load(), large.Remaining())
	}
}

func TestDailyQuota(t *testing.T) {
	for _, tt := range []struct {
		name, zone, start string
		length            time.Duration
	}{
		{"no zone", "", "2024-02-29T00:00:00Z", 24 * time.Hour},
		{"odd offset", "Asia/Kathmandu", "2024-12-31T00:00:00+05:45", 24 * time.Hour},
		{"23 hours", "America/Los_Angeles", "2024-03-10T00:00:00-08:00", 23 * time.Hour},
		{"25 hours", "America/Los_Angeles", "2024-11-03T00:00:00-07:00", 25 * time.Hour},
		{"before a skipped midnight", "America/Sao_Paulo", "2018-11-03T00:00:00-03:00", 24 * time.Hour},
		{"after a skipped midnight", "America/Sao_Paulo", "2018-11-04T01:00:00-02:00", 23 * time.Hour},
		{"last hour repeated", "America/Sao_Paulo", "2019-02-16T00:00:00-02:00", 25 * time.Hour},
		{"midnight repeated", "America/Havana", "2024-11-03T00:00:00-04:00", 25 * time.Hour},
		{"before a skipped day", "Pacific/Apia", "2011-12-29T00:00:00-10:00", 24 * time.Hour},
	} {
		loopRun(t, tt.name, func(t *testing.T) {
			start, err := time.Parse(time.RFC3339, tt.start)
			var loc *time.Location
			if err == nil && tt.zone != "" {
				loc, err = time.LoadLocation(tt.zone)
			}
			if err != nil {
				t.Fatal(err)
			}
			q := retry.NewDailyQuota(2, loc)
			time.Sleep(time.Until(start) - 1)
			limiterWant(t.Context(), t, q, 0, nil) // the day before, whose rest does not carry over
			time.Sleep(time.Nanosecond)
			limiterWant(t.Context(), t, q, 0, nil)
			time.Sleep(time.Hour)
			limiterWant(t.Context(), t, q, 0, nil)
			quotaWantSpent(t, q, tt.length-time.Hour)
			time.Sleep(tt.length - time.Hour - 1)
			quotaWantSpent(t, q, 1)
			time.Sleep(time.Nanosecond)
			if got := q.Remaining(); got != 2 {
				t.Errorf("%d remaining on the next day, want 2", got)
			}
		})
	}
}
