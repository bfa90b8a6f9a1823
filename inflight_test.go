package retry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

type inFlightGauge struct {
	mu        sync.Mutex
	now, peak int
}

func (g *inFlightGauge) enter() (leave func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.now++
	g.peak = max(g.peak, g.now)
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.now--
	}
}

func TestMaxInFlightBoundsStreams(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		const limit = 3
		var gauge inFlightGauge
		full := make(chan struct{})
		s := httpServe(t, proto, httpPartial(200, func(n int, _ http.ResponseWriter, _ *http.Request) {
			defer gauge.enter()()
			if n == limit {
				close(full)
			}
			<-full
			time.Sleep(time.Millisecond)
		}))
		rt := &retry.Transport{Transport: s.base, MaxInFlight: limit}
		var wg sync.WaitGroup
		for range 30 {
			wg.Go(func() { httpGet(t, rt, s.URL).want(t, 200, "start") })
		}
		wg.Wait()
		if gauge.peak > limit {
			t.Errorf("%d at once", gauge.peak)
		}
	})
}

func TestMaxInFlightIsPerKeyAndOffUnlessPositive(t *testing.T) {
	for limit, want := range map[int]time.Duration{-1: 1, 0: 1, 1: 4, 2: 2} {
		synctest.Test(t, func(t *testing.T) {
			rt := &retry.Transport{Transport: httpDrip(200, time.Second), MaxInFlight: limit}
			start := time.Now()
			var wg sync.WaitGroup
			for range 4 {
				wg.Go(func() { httpGet(t, rt, httpURL) })
				wg.Go(func() { httpGet(t, rt, "http://other.invalid") })
				wg.Go(func() {
					httpDo(rt, httpRequest(t, "GET", httpURL, nil).WithContext(retry.WithKey(t.Context(), "tenant")))
				})
			}
			wg.Wait()
			if took := time.Since(start); took != want*time.Second {
				t.Errorf("MaxInFlight %d took %v, want %v", limit, took, want*time.Second)
			}
		})
	}
}

func TestMaxInFlightIsNotHeldThroughBackoff(t *testing.T) {
	for _, fail := range []httpFunc{httpDrip(500, 0), func(*http.Request) (*http.Response, error) { return nil, io.EOF }} {
		synctest.Test(t, func(t *testing.T) {
			var sent []time.Duration
			start := time.Now()
			rt := httpTransport(httpFunc(func(req *http.Request) (*http.Response, error) {
				sent = append(sent, time.Since(start))
				return fail(req)
			}))
			rt.MaxInFlight, rt.Policy = 1, retry.Policy{MaxAttempts: 2, Base: time.Minute, Jitter: retry.NoJitter}
			var wg sync.WaitGroup
			for range 2 {
				wg.Go(func() { httpGet(t, rt, httpURL) })
			}
			wg.Wait()
			if !slices.Equal(sent, []time.Duration{0, 0, time.Minute, time.Minute}) {
				t.Errorf("sent at %v", sent)
			}
		})
	}
}

// errInFlightPanic is what the hooks of the property test panic with.
var errInFlightPanic = errors.New("panic in a hook")

// An inFlightWorld is a server and hooks that misbehave at random.
type inFlightWorld struct {
	t     *testing.T
	limit int

	mu   sync.Mutex
	rand *rand.Rand
	live map[string][]context.Context // attempts that have not ended, by host
}

type inFlightCaller struct{}

func (w *inFlightWorld) draw(n int) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.rand.IntN(n)
}

func (w *inFlightWorld) delay() time.Duration {
	return time.Duration(w.draw(4)) * 50 * time.Millisecond
}

func (w *inFlightWorld) maybePanic() {
	if w.draw(30) == 0 {
		panic(errInFlightPanic)
	}
}

func (w *inFlightWorld) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, host := req.Context(), req.URL.Host
	w.mu.Lock()
	w.live[host] = slices.DeleteFunc(append(w.live[host], ctx), func(c context.Context) bool {
		// A cancellation can free the slot just before it reaches the attempt's context.
		return c.Err() != nil || c.Value(inFlightCaller{}).(context.Context).Err() != nil
	})
	if n := len(w.live[host]); n > w.limit {
		w.t.Errorf("%d attempts at once, limit %d", n, w.limit)
	}
	w.mu.Unlock()
	select {
	case <-time.After(w.delay()):
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	w.maybePanic()
	switch w.draw(8) {
	case 0:
		return nil, io.EOF
	case 1:
		return &http.Response{StatusCode: http.StatusNoContent}, nil
	case 2:
		return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"1"}}, Body: io.NopCloser(strings.NewReader("busy"))}, nil
	case 3:
		return httpDrip(503, time.Hour)(req)
	}
	return httpDrip(200, w.delay())(req)
}

// call makes a request, and finishes with it in one of the ways that a caller can.
func (w *inFlightWorld) call(rt http.RoundTripper, url string) {
	defer func() {
		if r := recover(); r != nil && r != any(errInFlightPanic) {
			panic(r)
		}
	}()
	ctx, cancel := context.WithCancel(w.t.Context())
	w.t.Cleanup(cancel)
	if w.draw(4) == 0 {
		time.AfterFunc(w.delay(), cancel)
	}
	resp, err := rt.RoundTrip(httpRequest(w.t, "GET", url, nil).WithContext(context.WithValue(ctx, inFlightCaller{}, ctx)))
	if err != nil {
		return
	}
	time.Sleep(w.delay())
	switch w.draw(4) {
	case 0:
		cancel()
	case 1:
		_, _ = io.Copy(io.Discard, resp.Body)
	case 2:
		resp.Body.Close()
		fallthrough
	default:
		resp.Body.Close()
	}
}

func TestMaxInFlightOverRandomSchedules(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				w := &inFlightWorld{t: t, limit: 1 + int(seed%3), rand: rand.New(rand.NewPCG(seed, 0)), live: map[string][]context.Context{}}
				rt := &retry.Transport{
					Transport: w, MaxInFlight: w.limit, AttemptTimeout: 120 * time.Millisecond, DisablePacing: seed%2 == 0,
					Policy: retry.Policy{MaxElapsed: time.Duration(w.draw(2)) * time.Second, OnRetry: func(context.Context, retry.Event) { w.maybePanic() }},
					OnWait: func(context.Context, time.Duration) { w.maybePanic() },
					ShouldRetry: func(req *http.Request, resp *http.Response, err error) bool {
						w.maybePanic()
						return retry.Transient(req, resp, err)
					},
					Limiter: retry.MultiLimiters(rate.NewLimiter(50, 1), retry.NewQuota(time.Second, 15), limiterFunc(func(context.Context) error {
						w.maybePanic()
						return []error{nil, nil, nil, nil, io.ErrClosedPipe}[w.draw(5)]
					})),
				}
				urls := []string{httpURL, "http://other.invalid"}
				var wg sync.WaitGroup
				for i := range 12 {
					wg.Go(func() {
						for range 5 {
							w.call(rt, urls[i%2])
						}
					})
				}
				wg.Wait()

				// A slot that was lost deadlocks the bubble here; one that was freed twice lets an extra request in.
				rt.Transport, rt.Limiter, rt.ShouldRetry, rt.OnWait = httpDrip(200, time.Hour), nil, nil, nil
				for _, url := range urls {
					for range w.limit {
						if _, err := rt.RoundTrip(httpRequest(t, "GET", url, nil)); err != nil {
							t.Fatal(err)
						}
					}
					ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
					defer cancel()
					if _, err := rt.RoundTrip(httpRequest(t, "GET", url, nil).WithContext(ctx)); !errors.Is(err, context.DeadlineExceeded) {
						t.Errorf("a request past the limit gave %v", err)
					}
				}
			})
		})
	}
}
