package retry_test

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// benchCall times call, serial and parallel. Its argument counts up.
func benchCall(b *testing.B, call func(i int) error) {
	b.Run("serial", func(b *testing.B) {
		b.ReportAllocs()
		for i := 0; b.Loop(); i++ {
			if err := call(i); err != nil {
				b.Fatal(err)
			}
		}
	})
	b.Run("parallel", func(b *testing.B) {
		b.ReportAllocs()
		b.RunParallel(func(pb *testing.PB) {
			for i := rand.IntN(1 << 20); pb.Next(); i++ {
				if err := call(i); err != nil {
					b.Error(err)
					return
				}
			}
		})
	})
}

func benchWait(b *testing.B, l retry.RateLimiter) {
	ctx := context.Background()
	benchCall(b, func(int) error { return l.Wait(ctx) })
}

// benchKeys times the call that newCall makes, with 1 and with 100,000 keys in turn.
func benchKeys(b *testing.B, newCall func() func(context.Context) error) {
	for _, n := range []int{1, 100000} {
		b.Run(fmt.Sprint("keys=", n), func(b *testing.B) {
			keys := make([]context.Context, n)
			for i := range keys {
				keys[i] = retry.WithKey(context.Background(), strconv.Itoa(i))
			}
			call := newCall()
			for _, ctx := range keys { // first use is not what is timed
				if err := call(ctx); err != nil {
					b.Fatal(err)
				}
			}
			benchCall(b, func(i int) error { return call(keys[i%n]) })
		})
	}
}

// benchStub answers at once, with eight ordinary headers.
type benchStub struct{}

var benchHeader = http.Header{
	"Cache-Control": {"no-cache"}, "Content-Length": {"0"}, "Content-Type": {"application/json"}, "Date": {"Fri, 15 Jan 2027 12:00:00 GMT"},
	"Etag": {`"1"`}, "Server": {"stub"}, "Vary": {"Accept"}, "X-Request-Id": {"1"},
}

func (benchStub) RoundTrip(req *http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Header: benchHeader, Body: http.NoBody, Request: req}, nil
}

func benchGet(b testing.TB, t http.RoundTripper) func(context.Context) error {
	req, err := http.NewRequest(http.MethodGet, "http://api.invalid/v1/users/1", nil)
	if err != nil {
		b.Fatal(err)
	}
	req.Header.Set("Authorization", "Bearer 0123456789abcdef")
	return func(ctx context.Context) error {
		req := req
		if ctx != req.Context() {
			req = req.WithContext(ctx)
		}
		resp, err := t.RoundTrip(req)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	}
}

func BenchmarkDo(b *testing.B) {
	ctx := context.Background()
	benchCall(b, func(int) error { return retry.Do(ctx, retry.Policy{}, func() error { return nil }) })
}

func BenchmarkExecute(b *testing.B) {
	ctx, p := context.Background(), retry.Policy{Base: 1, Max: 1}
	for _, failures := range []int{0, 2} {
		b.Run(fmt.Sprint("failures=", failures), func(b *testing.B) {
			benchCall(b, func(int) error {
				attempts := 0
				return p.Execute(ctx, func(context.Context) error {
					if attempts++; attempts <= failures {
						return errLoop
					}
					return nil
				})
			})
		})
	}
}

// BenchmarkRateLimiter is the yardstick for the limiters below.
func BenchmarkRateLimiter(b *testing.B) { benchWait(b, rate.NewLimiter(1e12, math.MaxInt32)) }

func BenchmarkQuota(b *testing.B) { benchWait(b, retry.NewQuota(time.Second, math.MaxInt)) }

func BenchmarkDailyQuota(b *testing.B) { benchWait(b, retry.NewDailyQuota(math.MaxInt, time.Local)) }

func BenchmarkMultiLimiter(b *testing.B) {
	benchWait(b, retry.MultiLimiters(retry.NewQuota(time.Second, math.MaxInt), rate.NewLimiter(1e12, math.MaxInt32)))
}

func BenchmarkWeighted(b *testing.B) {
	b.Run("plain", func(b *testing.B) { benchWait(b, retry.NewWeighted(1e12, math.MaxInt)) })
	b.Run("draining", func(b *testing.B) { benchWait(b, retry.NewWeighted(1, math.MaxInt)) })
	b.Run("settled", func(b *testing.B) {
		w := retry.NewWeighted(1e12, math.MaxInt)
		benchCall(b, func(int) error {
			ctx, settle := retry.WithCost(context.Background(), 1200)
			defer settle(500)
			return w.Wait(ctx)
		})
	})
}

func BenchmarkPerKey(b *testing.B) {
	run := func(name string, newLimiter func(string) retry.RateLimiter) { // each stays in debt, so no key is dropped
		b.Run(name, func(b *testing.B) {
			benchKeys(b, func() func(context.Context) error { return retry.PerKey(newLimiter).Wait })
		})
	}
	run("rate", func(string) retry.RateLimiter { return rate.NewLimiter(0.001, math.MaxInt32) })
	run("Weighted", func(string) retry.RateLimiter { return retry.NewWeighted(0.001, math.MaxInt) })
	run("daily", func(string) retry.RateLimiter { return retry.NewDailyQuota(math.MaxInt, nil) })
}

func BenchmarkTransport(b *testing.B) {
	ctx, get := context.Background(), benchGet(b, retry.Custom(benchStub{}))
	benchCall(b, func(int) error { return get(ctx) })
}

func BenchmarkMaxInFlight(b *testing.B) {
	benchKeys(b, func() func(context.Context) error {
		return benchGet(b, &retry.Transport{Transport: benchStub{}, MaxInFlight: 64})
	})
}

// benchGate holds every request until it is closed.
type benchGate chan struct{}

func (g benchGate) RoundTrip(req *http.Request) (*http.Response, error) {
	<-g
	return benchStub{}.RoundTrip(req)
}

// BenchmarkWaiters queues goroutines behind a shut limiter, and then opens it.
func BenchmarkWaiters(b *testing.B) {
	run := func(name string, shut func(*testing.B) (wait func(context.Context) error, open func())) {
		for _, n := range []int{100, 10000} {
			b.Run(fmt.Sprint(name, "/waiters=", n), func(b *testing.B) {
				for b.Loop() {
					wait, open := shut(b)
					var started, done sync.WaitGroup
					started.Add(n)
					for range n {
						done.Go(func() {
							started.Done()
							if err := wait(context.Background()); err != nil {
								b.Error(err)
							}
						})
					}
					started.Wait()
					open()
					done.Wait()
				}
				b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/waiter")
			})
		}
	}
	run("Weighted", func(b *testing.B) (func(context.Context) error, func()) {
		w := retry.NewWeighted(0.001, 10000)
		ctx, settle := retry.WithCost(context.Background(), 10000)
		if err := w.Wait(ctx); err != nil {
			b.Fatal(err)
		}
		return w.Wait, func() { settle(0) }
	})
	run("MaxInFlight", func(b *testing.B) (func(context.Context) error, func()) {
		gate := make(benchGate)
		return benchGet(b, &retry.Transport{Transport: gate, MaxInFlight: 1}), func() { close(gate) }
	})
}
