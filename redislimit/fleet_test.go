package redislimit_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/limit/limittest"
	"github.com/retry/retry/redislimit"
	"github.com/retry/retry/redislimit/internal/redistest"
)

const processes, fleetRate, fleetBurst = 3, 50, 5

type job struct {
	Addr string
	Each int    // turns for each of four goroutines
	Ask  string // or a URL to tell of every turn, until it answers Gone
}

type report struct {
	Admitted []time.Time
	Errors   []string
}

func launch(t *testing.T, j job) (began time.Time, wait func() []report) {
	wait = redistest.Fleet[report](t, processes, func() any {
		began = time.Now()
		return j
	})
	return began, wait
}

// work has four goroutines wait for l, each until it has had enough or is refused.
func work(l retry.RateLimiter, enough func(turns int) bool) (r report) {
	var mu sync.Mutex
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			var err error
			for turns := 0; err == nil && !enough(turns); turns++ {
				err = l.Wait(context.Background())
				mu.Lock()
				if err == nil {
					r.Admitted = append(r.Admitted, time.Now())
				} else if !errors.Is(err, retry.ErrQuotaExceeded) {
					r.Errors = append(r.Errors, err.Error())
				}
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	return r
}

func merge(t *testing.T, reports []report) (admitted []time.Time) {
	t.Helper()
	for i, r := range reports {
		t.Logf("process %d was admitted %d times", i, len(r.Admitted))
		if admitted = append(admitted, r.Admitted...); r.Errors != nil {
			t.Errorf("process %d: %q", i, r.Errors)
		}
	}
	slices.SortFunc(admitted, time.Time.Compare)
	return admitted
}

// checkRate counts from the start only: a process that is scheduled late notes its
// turns late, so they can look bunched in any later span.
func checkRate(t *testing.T, began time.Time, admitted []time.Time, burst int) {
	t.Helper()
	for i, at := range admitted {
		if span := at.Sub(began); float64(i+1) > float64(burst)+fleetRate*span.Seconds() {
			t.Fatalf("admitted %d in %v, more than %d + %v a second", i+1, span, burst, fleetRate)
		}
	}
	t.Logf("admitted %d in %v", len(admitted), admitted[len(admitted)-1].Sub(began))
}

func TestFleetSharesARate(t *testing.T) {
	if redistest.Worker(t, func(j job) report {
		l := newLimiter(connect(t, redis.Options{Addr: j.Addr}), "k", fleetRate, fleetBurst)
		return work(l, func(turns int) bool { return turns == j.Each })
	}) {
		return
	}
	began, wait := launch(t, job{Addr: start(t).Options().Addr, Each: 15})
	admitted := merge(t, wait())
	if len(admitted) != processes*4*15 {
		t.Fatalf("admitted %d, want all", len(admitted))
	}
	checkRate(t, began, admitted, fleetBurst)
}

func TestFleetSharesAQuota(t *testing.T) {
	if redistest.Worker(t, func(j job) report {
		q := newQuota(connect(t, redis.Options{Addr: j.Addr}), "k", time.Hour, 1000)
		return work(retry.MultiLimiters(q), func(turns int) bool { return turns == j.Each })
	}) {
		return
	}
	_, wait := launch(t, job{Addr: start(t).Options().Addr, Each: 1001})
	if n := len(merge(t, wait())); n != 1000 {
		t.Errorf("admitted %d, want 1000", n)
	}
}

// TestFleetSharesAHold has this process meet a Retry-After, of which the others can
// learn only through Redis.
func TestFleetSharesAHold(t *testing.T) {
	newClient := func(addr string) *http.Client {
		transport := retry.Default(newLimiter(connect(t, redis.Options{Addr: addr}), "k", fleetRate, fleetBurst))
		transport.Policy.MaxAttempts = 1
		return &http.Client{Transport: transport}
	}
	get := func(c *http.Client, url string) error {
		resp, err := c.Get(url)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	}
	if redistest.Worker(t, func(j job) report {
		c := newClient(j.Addr)
		return work(limittest.Func(func(context.Context) error { return get(c, j.Ask) }), func(turns int) bool { return turns == j.Each })
	}) {
		return
	}
	c := start(t)
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/refuse" {
			w.Header().Set("Retry-After", "2")
			w.WriteHeader(http.StatusTooManyRequests)
		}
	}))
	defer api.Close()
	var holdEnds time.Time
	wait := redistest.Fleet[report](t, processes, func() any {
		refused := newClient(c.Options().Addr)
		must(t, errors.Join(get(refused, api.URL+"/refuse"), get(refused, api.URL+"/refuse")))
		held, err := c.HGet(t.Context(), "retry:v1:{limiter:k}", "held").Int64()
		must(t, err)
		holdEnds = time.UnixMicro(held)
		return job{Addr: c.Options().Addr, Each: 2, Ask: api.URL}
	})
	admitted := merge(t, wait())
	if len(admitted) != processes*4*2 || admitted[0].Before(holdEnds) {
		t.Fatalf("%d requests were answered, the first %v after the hold", len(admitted), admitted[0].Sub(holdEnds))
	}
	checkRate(t, holdEnds, admitted, fleetBurst)
}

func TestFleetOutlivesOutages(t *testing.T) {
	const share = fleetRate / float64(processes)
	if redistest.Worker(t, func(j job) report {
		l := redislimit.NewLimiter(connect(t, redis.Options{Addr: j.Addr}), "k", fleetRate, fleetBurst)
		local := rate.NewLimiter(rate.Limit(share), 1)
		type sourceKey struct{}
		l.Fallback = limittest.Func(func(ctx context.Context) error {
			*ctx.Value(sourceKey{}).(*string) = "fallback"
			return local.Wait(ctx)
		})
		var gone atomic.Bool
		return work(limittest.Func(func(ctx context.Context) error {
			source := "redis"
			if err := l.Wait(context.WithValue(ctx, sourceKey{}, &source)); err != nil {
				return err
			}
			resp, err := http.Get(fmt.Sprintf("%s/%s?%d", j.Ask, source, os.Getpid()))
			if err != nil {
				return err
			}
			gone.Store(resp.StatusCode == http.StatusGone)
			return resp.Body.Close()
		}), func(int) bool { return gone.Load() })
	}) {
		return
	}
	t.Parallel()
	var mu sync.Mutex
	var over bool
	arrivals := map[string][]time.Time{}   // by source
	streaks := map[string]map[string]int{} // by process: its turns since the source last changed
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		source, process := r.URL.Path[1:], r.URL.RawQuery
		arrivals[source] = append(arrivals[source], time.Now())
		if streaks[process] = map[string]int{source: streaks[process][source] + 1}; over {
			w.WriteHeader(http.StatusGone)
		}
	}))
	defer api.Close()
	settleOn := func(source string) {
		eventually(t, "every process is on "+source, func() bool {
			mu.Lock()
			defer mu.Unlock()
			settled := 0
			for _, streak := range streaks {
				if streak[source] >= 10 {
					settled++
				}
			}
			return settled == processes
		})
	}

	server := redistest.Start(t)
	began, wait := launch(t, job{Addr: server.Addr, Ask: api.URL})
	settleOn("redis")
	for _, begin := range outages {
		mend := begin(t, server)
		settleOn("fallback")
		mend()
		settleOn("redis")
	}
	mu.Lock()
	over = true
	mu.Unlock()
	merge(t, wait())
	api.Close()
	// The restart fills the bucket, and forgets the turns that were reserved.
	checkRate(t, began, arrivals["redis"], 2*fleetBurst+4*processes)
	checkRate(t, began, arrivals["fallback"], processes)
	all := slices.SortedFunc(slices.Values(slices.Concat(arrivals["redis"], arrivals["fallback"])), time.Time.Compare)
	t.Logf("%.1f a second in all", float64(len(all))/all[len(all)-1].Sub(began).Seconds())
}
