package bench

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/hedgepolicy"
	"github.com/sony/gobreaker/v2"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sim"
)

// The tables of docs/services.md: MaxWait and HedgeAfter beside their peers, in virtual time.

const (
	callsPerSecond = 100
	callDeadline   = time.Second
	usualAnswer    = 20 * time.Millisecond
	slowAnswer     = 900 * time.Millisecond
	hedgeDelay     = 50 * time.Millisecond
	outageStart    = 10 * time.Second
)

var (
	plainLibrary   = library{"no library", func(base http.RoundTripper) http.RoundTripper { return base }}
	maxWaitLibrary = library{"MaxWait of 50 ms", func(base http.RoundTripper) http.RoundTripper {
		return &retry.Transport{Transport: base, Policy: retry.Policy{MaxWait: 50 * time.Millisecond}}
	}}
	// Both peers stay open for a minute by default. Five seconds is about as eager as we are.
	peerBreakers = []library{gobreakerFor(time.Minute), gobreakerFor(5 * time.Second), failsafeBreakerFor(time.Minute), failsafeBreakerFor(5 * time.Second)}

	hedgeAfterLibrary = library{"HedgeAfter", func(base http.RoundTripper) http.RoundTripper {
		return &retry.Transport{Transport: base, HedgeAfter: hedgeDelay}
	}}
	failsafeHedgeLibrary = library{"failsafe-go", func(base http.RoundTripper) http.RoundTripper {
		return failsafehttp.NewRoundTripper(base, hedgepolicy.NewWithDelay[*http.Response](hedgeDelay))
	}}
)

// gobreakerFor opens at the sixth failure in a row, as by default. It has no retries.
func gobreakerFor(open time.Duration) library {
	return library{fmt.Sprintf("gobreaker, open for %.0f s", open.Seconds()), func(base http.RoundTripper) http.RoundTripper {
		breaker := gobreaker.NewCircuitBreaker[*http.Response](gobreaker.Settings{Timeout: open})
		return tripperFunc(func(req *http.Request) (*http.Response, error) {
			return breaker.Execute(func() (*http.Response, error) {
				resp, err := base.RoundTrip(req)
				if err == nil && resp.StatusCode >= http.StatusInternalServerError {
					return nil, retry.CheckResponse(resp)
				}
				return resp, err
			})
		})
	}}
}

// failsafeBreakerFor opens at the fifth failure in a row, since the default of one would
// suit nobody. It is inside failsafe-go's retry policy for HTTP, which makes three attempts.
func failsafeBreakerFor(open time.Duration) library {
	return library{fmt.Sprintf("failsafe-go, open for %.0f s", open.Seconds()), func(base http.RoundTripper) http.RoundTripper {
		breaker := circuitbreaker.NewBuilder[*http.Response]().
			HandleIf(func(resp *http.Response, err error) bool {
				return err != nil || resp.StatusCode >= http.StatusInternalServerError
			}).
			WithFailureThreshold(5).WithSuccessThreshold(1).WithDelay(open).Build()
		retries := failsafehttp.NewRetryPolicyBuilder().AbortOnErrors(circuitbreaker.ErrOpen).Build()
		return failsafehttp.NewRoundTripper(base, retries, breaker)
	}}
}

// A dependency is a service with two routes, which get half of the calls each.
type dependency struct {
	span        time.Duration // for which calls arrive
	outage      time.Duration // from outageStart
	silent      bool          // in an outage it never answers; otherwise it refuses connections
	brokenRoute bool          // one route always answers 500
	failShare   float64       // of requests, which get a 500
	slowShare   float64       // of requests, which take slowAnswer
}

func (d dependency) down(at time.Duration) bool {
	return at >= outageStart && at < outageStart+d.outage
}

func (d dependency) broken(path string) bool {
	return d.brokenRoute && strings.HasPrefix(path, "/v1/reports/")
}

// A serviceResult is how one client's calls fared. A call is good if the dependency and
// its route were up when it began.
type serviceResult struct {
	calls, requests int
	wasted          int           // requests to a dependency that was down, or a broken route
	good            int           // calls
	refused         int           // good calls that failed with nothing sent
	failed          int           // good calls that failed, refused or not
	recovery        time.Duration // from the end of the outage to the start of the last call that failed
	times           []time.Duration
	timesWhileDown  []time.Duration // of the calls that were not good
}

func percentile(times []time.Duration, p int) time.Duration {
	return slices.Sorted(slices.Values(times))[(len(times)-1)*p/100]
}

type sentKey struct{}

// run makes calls at random times, each in a goroutine of its own, as a server's handlers do.
func (d dependency) run(t *testing.T, client library, seed uint64) (r serviceResult) {
	defer sim.Repeatable(seed)()
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex // guards r
		start, random := time.Now(), newDice(seed)
		transport := client.wrap(tripperFunc(func(req *http.Request) (*http.Response, error) {
			req.Context().Value(sentKey{}).(*atomic.Bool).Store(true)
			down := d.down(time.Since(start))
			mu.Lock()
			r.requests++
			if down || d.broken(req.URL.Path) {
				r.wasted++
			}
			mu.Unlock()
			return d.answer(req, down, random)
		}))
		call := func(path string) {
			var sent atomic.Bool
			ctx, cancel := context.WithTimeout(context.WithValue(t.Context(), sentKey{}, &sent), callDeadline)
			defer cancel()
			began := time.Since(start)
			err := consume(transport.RoundTrip(httptest.NewRequestWithContext(ctx, http.MethodGet, "http://api.test"+path, nil)))
			mu.Lock()
			defer mu.Unlock()
			r.record(d, path, began, time.Since(start)-began, err, sent.Load())
		}
		var wg sync.WaitGroup
		for n, arrival := 0, newDice(^seed); time.Since(start) < d.span; n++ {
			time.Sleep(time.Duration(2 * arrival() * float64(time.Second/callsPerSecond)))
			path := fmt.Sprintf("/v1/%s/%d", []string{"users", "reports"}[int(2*arrival())], n)
			wg.Go(func() { call(path) })
		}
		wg.Wait()
		time.Sleep(time.Minute) // for the copies that lost
	})
	return r
}

func (d dependency) answer(req *http.Request, down bool, random func() float64) (*http.Response, error) {
	takes := usualAnswer
	switch {
	case down && d.silent:
		takes = time.Hour
	case down:
		time.Sleep(time.Millisecond)
		return nil, &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}
	case random() < d.slowShare:
		takes = slowAnswer
	}
	select {
	case <-req.Context().Done():
		return nil, req.Context().Err()
	case <-time.After(takes):
	}
	w := httptest.NewRecorder()
	if d.broken(req.URL.Path) || random() < d.failShare {
		w.WriteHeader(http.StatusInternalServerError)
	}
	return w.Result(), nil
}

func (r *serviceResult) record(d dependency, path string, began, took time.Duration, err error, sent bool) {
	r.calls++
	r.times = append(r.times, took)
	if d.down(began) || d.broken(path) {
		r.timesWhileDown = append(r.timesWhileDown, took)
		return
	}
	r.good++
	if err == nil {
		return
	}
	r.failed++
	if !sent {
		r.refused++
	}
	if d.outage > 0 {
		r.recovery = max(r.recovery, began-outageStart-d.outage)
	}
}

// outageOf leaves time afterwards for the slowest breaker to close.
func outageOf(length time.Duration, silent bool) dependency {
	return dependency{span: outageStart + length + 70*time.Second, outage: length, silent: silent}
}

func TestPeerBreakersOpenAndClose(t *testing.T) {
	for _, silent := range []bool{false, true} {
		d := outageOf(12*time.Second, silent)
		if plain := d.run(t, plainLibrary, 1); plain.wasted != len(plain.timesWhileDown) || plain.failed > 0 {
			t.Errorf("with no library, %d calls wasted %d requests, and %d good calls failed", len(plain.timesWhileDown), plain.wasted, plain.failed)
		}
		for _, client := range append([]library{maxWaitLibrary}, peerBreakers...) {
			r := d.run(t, client, 1)
			if r.wasted == 0 || r.wasted > len(r.timesWhileDown)/5 || r.refused != r.failed || r.recovery > time.Minute {
				t.Errorf("%s, silent %t: %d calls wasted %d requests; then %d failed and %d were refused, over %v",
					client.name, silent, len(r.timesWhileDown), r.wasted, r.failed, r.refused, r.recovery)
			}
		}
	}
}

func TestPeerBreakersCountStatuses(t *testing.T) {
	for _, client := range peerBreakers {
		if r := (dependency{span: 2 * time.Second, failShare: 1}).run(t, client, 1); r.refused < r.calls*9/10 {
			t.Errorf("%s refused %d of %d calls to a service that answers 500", client.name, r.refused, r.calls)
		}
	}
}

func TestPeerHedgesCutTheTail(t *testing.T) {
	d := dependency{span: 20 * time.Second, slowShare: 0.04}
	if p99 := percentile(d.run(t, plainLibrary, 1).times, 99); p99 != slowAnswer {
		t.Errorf("with no library the 99th percentile is %v", p99)
	}
	for _, client := range []library{hedgeAfterLibrary, failsafeHedgeLibrary} {
		if r := d.run(t, client, 1); percentile(r.times, 99) != hedgeDelay+usualAnswer || r.failed > 0 {
			t.Errorf("%s: the 99th percentile is %v, and %d calls failed", client.name, percentile(r.times, 99), r.failed)
		}
	}
}

// meanOf runs each dependency, and returns the mean of each count, and all of the times.
func meanOf(t *testing.T, client library, dependencies ...dependency) (mean serviceResult) {
	for i, d := range dependencies {
		r := d.run(t, client, *seedFlag+uint64(i))
		mean = serviceResult{
			calls: mean.calls + r.calls, requests: mean.requests + r.requests, wasted: mean.wasted + r.wasted,
			good: mean.good + r.good, refused: mean.refused + r.refused, failed: mean.failed + r.failed,
			recovery: mean.recovery + r.recovery,
			times:    append(mean.times, r.times...), timesWhileDown: append(mean.timesWhileDown, r.timesWhileDown...),
		}
	}
	for _, count := range []*int{&mean.calls, &mean.requests, &mean.wasted, &mean.good, &mean.refused, &mean.failed} {
		*count = (*count + len(dependencies)/2) / len(dependencies)
	}
	mean.recovery /= time.Duration(len(dependencies))
	return mean
}

func TestReportServices(t *testing.T) {
	needReportFlag(t)
	breakers := slices.Concat([]library{plainLibrary, maxWaitLibrary}, peerBreakers)
	ms := func(d time.Duration) string { return fmt.Sprint(d.Milliseconds(), " ms") }
	share := func(n, of int) string { return fmt.Sprintf("%.2f%%", 100*float64(n)/float64(of)) }

	// A breaker's recovery depends on where in its pause the outage ends, so the lengths vary.
	printHead("Outage", "Client", "Requests while down", "Time to recover", "Good calls refused", "p50 while down", "p99 while down")
	for _, kind := range []string{"dead", "silent"} {
		var outages []dependency
		for length := 10 * time.Second; length < 130*time.Second; length += 12300 * time.Millisecond {
			outages = append(outages, outageOf(length, kind == "silent"))
		}
		for _, client := range breakers {
			r := meanOf(t, client, outages...)
			printRow(kind, client.name, fmt.Sprint(r.wasted), fmt.Sprintf("%.1f s", r.recovery.Seconds()), fmt.Sprint(r.refused),
				ms(percentile(r.timesWhileDown, 50)), ms(percentile(r.timesWhileDown, 99)))
		}
	}

	fiveOf := func(d dependency) []dependency { return slices.Repeat([]dependency{d}, 5) }
	printHead("Trouble", "Client", "Requests to the broken route", "Good calls refused", "Good calls failed", "p99")
	for _, d := range []dependency{{span: 2 * time.Minute, brokenRoute: true}, {span: 2 * time.Minute, failShare: 0.1}} {
		for _, client := range breakers {
			r, trouble := meanOf(t, client, fiveOf(d)...), "10% fail"
			if d.brokenRoute {
				trouble = "a broken route"
			}
			printRow(trouble, client.name, fmt.Sprint(r.wasted), share(r.refused, r.good), share(r.failed, r.good), ms(percentile(r.times, 99)))
		}
	}

	printHead("Slow answers", "Client", "p99", "Extra requests")
	for _, slowShare := range []float64{0.04, 1} {
		for _, client := range []library{plainLibrary, hedgeAfterLibrary, failsafeHedgeLibrary} {
			r := meanOf(t, client, fiveOf(dependency{span: time.Minute, slowShare: slowShare})...)
			printRow(fmt.Sprintf("%.0f%%", 100*slowShare), client.name, ms(percentile(r.times, 99)), share(r.requests-r.calls, r.calls))
		}
	}
}
