package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"testing"
	"time"

	avast "github.com/avast/retry-go/v5"
	cenkalti "github.com/cenkalti/backoff/v7"
	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/ratelimiter"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	"github.com/hashicorp/go-retryablehttp"
	sethvargo "github.com/sethvargo/go-retry"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// An entrant is one way to make a call. All that can be built once and reused, is.
type entrant struct {
	name string
	call func() error
}

func (e entrant) serial(b *testing.B) {
	b.ReportAllocs()
	for b.Loop() {
		if err := e.call(); err != nil {
			b.Fatal(err)
		}
	}
}

func (e entrant) parallel(b *testing.B) {
	b.ReportAllocs()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			if err := e.call(); err != nil {
				b.Error(err)
				return
			}
		}
	})
}

// A contest is one call made by each library. The floor is that call with no library;
// its cost is part of every entrant's.
type contest struct {
	name               string
	floor, ours, peers []entrant
}

func (c contest) entrants() []entrant { return slices.Concat(c.floor, c.ours, c.peers) }

func contests(tb testing.TB) []contest {
	success := loopContest("success", func(error) error { return nil })
	calls := 0
	twoFailures := loopContest("two-failures", func(failure error) error {
		if calls++; calls%3 != 0 {
			return failure
		}
		return nil
	})
	return []contest{success, twoFailures, roundTripContest(), quotaContest(), clientContest(tb)}
}

// loopContest retries op with delays of 1ns. op is given the error with which to fail,
// marked beforehand for the libraries that need a mark.
func loopContest(name string, op func(failure error) error) contest {
	ctx, failure := context.Background(), errors.New("failed")
	ourFailure, sethvargoFailure := retry.Retryable(failure), sethvargo.RetryableError(failure)
	plain := func() error { return op(failure) }
	marked := func() error { return op(ourFailure) }
	withContext := func(context.Context) error { return op(failure) }
	sethvargoOp := func(context.Context) error { return op(sethvargoFailure) }
	cenkaltiOp := cenkalti.Operation[struct{}](func() (struct{}, error) { return struct{}{}, op(failure) })

	policy := retry.Policy{Base: 1, Max: 1, Jitter: retry.NoJitter} // jitter would round the delay to zero
	retrier := avast.New(avast.Attempts(peerAttempts), avast.Delay(1), avast.DelayType(avast.FixedDelay), avast.LastErrorOnly(true))
	options := []cenkalti.RetryOption{cenkalti.WithBackOff(cenkalti.NewConstantBackOff(1)), cenkalti.WithMaxTries(peerAttempts)}
	constant := sethvargo.NewConstant(1) // unbounded, because a bounded one cannot be reused
	executor := failsafe.With(retrypolicy.NewBuilder[any]().WithMaxAttempts(peerAttempts).WithDelay(1).Build())

	return contest{
		name: name,
		floor: []entrant{{"bare", func() error {
			for plain() != nil { //nolint:revive // the condition does the work
			}
			return nil
		}}},
		ours: []entrant{
			{"retry.Do", func() error { return retry.Do(ctx, policy, marked) }},
			{"retry.Execute", func() error { return policy.Execute(ctx, withContext) }},
		},
		peers: []entrant{
			{"avast", func() error { return retrier.Do(plain) }},
			{"cenkalti", func() error { _, err := cenkalti.Retry(ctx, cenkaltiOp, options...); return err }},
			{"sethvargo", func() error { return sethvargo.Do(ctx, constant, sethvargoOp) }},
			{"failsafe-go", func() error { return executor.Run(plain) }},
		},
	}
}

// roundTripContest calls each library's RoundTripper.
func roundTripContest() contest {
	stub, req := stubServer(ordinaryHeader), stubGet()
	get := func(name string, rt http.RoundTripper) entrant {
		return entrant{name, func() error { return closeBody(rt.RoundTrip(req)) }}
	}
	through := func(l library) entrant { return get(l.name, l.wrap(stub)) }
	return contest{
		name:  "GET",
		floor: []entrant{get("bare", stub)},
		ours:  []entrant{through(ourLibrary)},
		peers: []entrant{through(retryablehttpLibrary), through(failsafeLibrary)},
	}
}

// clientContest puts exactly one http.Client in each path. go-retryablehttp has one
// inside its RoundTripper, so roundTripContest charges it for work that the others
// leave to their caller.
func clientContest(tb testing.TB) contest {
	stub, req := stubServer(ordinaryHeader), stubGet()
	get := func(name string, rt http.RoundTripper) entrant {
		client := &http.Client{Transport: rt}
		return entrant{name, func() error { return closeBody(client.Do(req)) }}
	}
	native := quietRetryablehttp(stub)
	nativeReq, err := retryablehttp.FromRequest(req)
	if err != nil {
		tb.Fatal(err)
	}
	return contest{
		name:  "GET-by-client",
		floor: []entrant{get("bare", stub)},
		ours:  []entrant{get(ourLibrary.name, ourLibrary.wrap(stub))},
		peers: []entrant{
			{retryablehttpLibrary.name, func() error { return closeBody(native.Do(nativeReq)) }},
			get(failsafeLibrary.name, failsafeLibrary.wrap(stub)),
		},
	}
}

// quotaContest has limits that are finite, so that each does its accounting, but never reached.
func quotaContest() contest {
	ctx := context.Background()
	quota := retry.NewQuota(time.Hour, math.MaxInt)
	bucket := rate.NewLimiter(1e12, math.MaxInt32)
	window := ratelimiter.NewBursty[any](math.MaxInt32, time.Second)
	return contest{
		name: "limiter",
		ours: []entrant{{"retry.Quota", func() error { return quota.Wait(ctx) }}},
		peers: []entrant{
			{"rate.Limiter", func() error { return bucket.Wait(ctx) }},
			{"failsafe-go", func() error { return window.AcquirePermit(ctx) }},
		},
	}
}

func TestEveryEntrantSucceeds(t *testing.T) {
	for _, c := range contests(t) {
		for _, e := range c.entrants() {
			if err := e.call(); err != nil {
				t.Errorf("%s, %s: %v", c.name, e.name, err)
			}
		}
	}
}

// BenchmarkOverhead is TestReportOverhead's calls one by one, for profiling.
func BenchmarkOverhead(b *testing.B) {
	for _, c := range contests(b) {
		for _, e := range c.entrants() {
			b.Run(c.name+"/"+e.name, e.serial)
		}
	}
}

// TestReportOverhead times the entrants in turn, round after round, so that a change
// in the machine's speed falls on all alike. Each turn lasts -benchtime.
func TestReportOverhead(t *testing.T) {
	needReportFlag(t)
	const rounds = 9
	printHead("Call", "Library", "Median ns", "Least to most", "Allocations", "Over the fastest peer")
	for _, c := range contests(t) {
		times, allocs := map[string][]float64{}, map[string]int64{}
		for range rounds {
			for _, e := range c.entrants() {
				r := testing.Benchmark(e.serial)
				if r.N == 0 {
					t.Fatalf("%s, %s failed", c.name, e.name)
				}
				times[e.name], allocs[e.name] = append(times[e.name], float64(r.T)/float64(r.N)), r.AllocsPerOp()
			}
		}
		fastest := math.Inf(1)
		for _, e := range c.peers {
			fastest = min(fastest, medianOf(times[e.name]))
		}
		for _, e := range c.entrants() {
			ns := times[e.name]
			printRow(c.name, e.name, fmt.Sprintf("%.1f", medianOf(ns)), fmt.Sprintf("%.0f to %.0f", slices.Min(ns), slices.Max(ns)),
				fmt.Sprint(allocs[e.name]), fmt.Sprintf("%.2f", medianOf(ns)/fastest))
		}
	}
}
