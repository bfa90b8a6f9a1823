package retry_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sim"
)

func paceDefault(server http.RoundTripper) http.RoundTripper {
	return &retry.Transport{Transport: server}
}

// paceWant allows for the client's jitter, which has no seed. bench/ reports against the exact bars.
func paceWant(t *testing.T, got, bar sim.Result) {
	t.Helper()
	if loose := (sim.Result{Lost: 2 * bar.Lost, Extra: 1.5 * bar.Extra, Time: 1 + 2*(bar.Time-1)}); !got.Meets(loose) {
		t.Errorf("lost / extra / time = %v, want about %v", got, bar)
	}
}

func TestScenarios(t *testing.T) {
	t.Parallel()
	scenarios := sim.Required(sim.Standard)
	for _, name := range []string{"no-burst"} {
		scenarios = append(scenarios, sim.Named(name, sim.Standard))
	}
	for _, s := range scenarios {
		t.Run(s.Name, func(t *testing.T) {
			t.Parallel()
			if !s.Run(t, paceDefault).Meets(s.Bar) {
				paceWant(t, s.Median(t, paceDefault), s.Bar)
			}
		})
	}
}

func TestPaceCorrectsAGenerousLimiter(t *testing.T) {
	t.Parallel()
	client := func(server http.RoundTripper) http.RoundTripper { return retry.Custom(server, rate.NewLimiter(55, 1)) }
	paceWant(t, sim.Named("blind-429", sim.Standard).Median(t, client), sim.Result{Extra: 0.01, Time: 1.04})
}

func TestRandomLimitsLoseNothing(t *testing.T) {
	t.Parallel()
	for seed := range uint64(24) {
		p := sim.Draw(seed)
		p.Jobs = min(p.Jobs, 1500)
		p.Workers = min(p.Workers, int(20*p.Rate)) // a longer queue would pass MaxRetryAfter
		p.Burst = max(p.Burst, int(p.Rate*p.RTT.Seconds())+1)
		name := []string{"blind-429", "shifting", "retry-after", "github", "ietf", "openai"}[seed%6]
		if got := sim.Named(name, p).Median(t, paceDefault); got.Lost > 0 {
			t.Errorf("%s at %v: %v", name, p, got)
		}
	}
}

func TestLiftedLimitIsLeftWithinTenSeconds(t *testing.T) {
	t.Parallel()
	p := sim.Standard
	p.Jobs *= 2
	for _, p.Seed = range []uint64{0, 2, 4, 6} {
		sent := sim.Named("lifted", p).Run(t, paceDefault).Sent
		const span = 500 * time.Millisecond
		from, _ := slices.BinarySearch(sent, p.LiftedAt()+10*time.Second)
		to, _ := slices.BinarySearch(sent, p.LiftedAt()+10*time.Second+span)
		if full := p.Workers * int(span/p.RTT); to < len(sent) && to-from < full*9/10 {
			t.Errorf("seed %d: %d requests in %v, of a possible %d", p.Seed, to-from, span, full)
		}
	}
}

const paceRTT = 10 * time.Millisecond

// A paceAPI answers after paceRTT, with a status and pairs of header names and values.
type paceAPI struct {
	answer func(req *http.Request, now time.Duration) (int, []string)
	start  time.Time

	mu   sync.Mutex
	sent []time.Duration
}

func newPaceAPI(answer func(*http.Request, time.Duration) (int, []string)) *paceAPI {
	return &paceAPI{answer: answer, start: time.Now()}
}

func (a *paceAPI) RoundTrip(req *http.Request) (*http.Response, error) {
	a.mu.Lock()
	now := time.Since(a.start)
	a.sent = append(a.sent, now)
	status, pairs := a.answer(req, now)
	a.mu.Unlock()
	resp := &http.Response{StatusCode: status, Header: http.Header{}, Body: http.NoBody}
	for pair := range slices.Chunk(pairs, 2) {
		resp.Header.Set(pair[0], pair[1])
	}
	time.Sleep(paceRTT)
	return resp, nil
}

func (a *paceAPI) between(from, to time.Duration) (n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, at := range a.sent {
		if from <= at && at < to {
			n++
		}
	}
	return n
}

// paceClosedUntil refuses with a Retry-After until end.
func paceClosedUntil(end time.Duration) func(*http.Request, time.Duration) (int, []string) {
	return func(_ *http.Request, now time.Duration) (int, []string) {
		if now >= end {
			return http.StatusOK, nil
		}
		return http.StatusTooManyRequests, []string{"Retry-After", fmt.Sprint((end - now).Seconds())}
	}
}

// paceGet returns the status, or zero for an error, and the time taken.
func paceGet(ctx context.Context, rt http.RoundTripper, url, credential string) (int, time.Duration) {
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	req.Header.Set("Authorization", credential)
	began := time.Now()
	resp, err := rt.RoundTrip(req)
	if err != nil {
		return 0, time.Since(began)
	}
	resp.Body.Close()
	return resp.StatusCode, time.Since(began)
}

func paceItem(i int) string { return "https://api.example/v1/items/" + strconv.Itoa(i) }

// paceStart starts n requests, gap apart, that must succeed. It returns a wait for them.
func paceStart(t *testing.T, rt http.RoundTripper, n int, gap time.Duration) (wait func()) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() {
			if status, _ := paceGet(t.Context(), rt, paceItem(i), "a"); status != http.StatusOK {
				t.Errorf("request %d ended in %d", i, status)
			}
		})
		time.Sleep(gap)
	}
	return wg.Wait
}

func TestHoldCostsOneProbeAndEndsGently(t *testing.T) {
	t.Skip("it describes a rule that is being replaced")
	synctest.Test(t, func(t *testing.T) {
		const end = 110 * time.Second
		api := newPaceAPI(paceClosedUntil(end))
		paceStart(t, paceDefault(api), 200, 50*time.Millisecond)()
		if n := api.between(0, end); n != 2 {
			t.Errorf("%d attempts during the hold, want the first and one probe", n)
		}
		if n := api.between(end, end+5*paceRTT); n < 1 || n > 10 {
			t.Errorf("%d of 200 waiters left in the first five round trips", n)
		}
		if n := api.between(end+10*time.Second, time.Hour); n > 0 {
			t.Errorf("%d attempts were still waiting 10s after the hold", n)
		}
	})
}

func TestHoldThatProvedNarrowTakesTwoProbes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(func(req *http.Request, _ time.Duration) (int, []string) {
			if req.URL.RawQuery == "hot" {
				return http.StatusTooManyRequests, []string{"Retry-After", "30"}
			}
			return http.StatusOK, nil
		})
		rt := &retry.Transport{Transport: api, Policy: retry.Policy{MaxAttempts: 1}}
		for i := range 100 {
			url := paceItem(i)
			if i == 0 || i == 70 || i == 71 {
				url += "?hot"
			}
			if _, took := paceGet(t.Context(), rt, url, "a"); took != paceRTT {
				t.Errorf("request %d took %v", i, took)
			}
		}
	})
}

func TestHoldSparesBystanders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		closed := paceClosedUntil(30 * time.Second)
		api := newPaceAPI(func(req *http.Request, now time.Duration) (int, []string) {
			if req.URL.RawQuery == "bystander" {
				return http.StatusOK, nil
			}
			return closed(req, now)
		})
		rt := paceDefault(api)
		defer paceStart(t, rt, 5, 50*time.Millisecond)()
		for _, c := range []struct{ name, url, credential, key string }{
			{"host", "https://other.example/v1/items/1", "a", ""},
			{"credential", paceItem(1), "b", ""},
			{"key", paceItem(1), "a", "tenant"},
			{"route", "https://api.example/v1/users/1", "a", ""},
		} {
			if _, took := paceGet(retry.WithKey(t.Context(), c.key), rt, c.url+"?bystander", c.credential); took != paceRTT {
				t.Errorf("another %s took %v", c.name, took)
			}
		}
	})
}

func TestFirstAttemptGoesRatherThanFail(t *testing.T) {
	t.Skip("it describes a rule that is being replaced")
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(paceClosedUntil(time.Minute))
		rt := paceDefault(api)
		defer paceStart(t, rt, 3, 50*time.Millisecond)()
		for name, ctx := range map[string]context.Context{
			"deadline":      retry.WithPolicy(limiterTimeout(t.Context(), t, 100*time.Second), retry.Policy{MaxAttempts: 1}),
			"MaxRetryAfter": retry.WithPolicy(t.Context(), retry.Policy{MaxRetryAfter: 30 * time.Second}),
		} {
			before := api.between(0, time.Hour)
			status, took := paceGet(ctx, rt, paceItem(9), "a")
			if status != http.StatusTooManyRequests || took != paceRTT || api.between(0, time.Hour) != before+1 {
				t.Errorf("%s: got %d after %v, want the server's answer at once", name, status, took)
			}
		}
	})
}

func TestHoldReachesRequestsQueuedInALimiter(t *testing.T) {
	t.Skip("it describes a rule that is being replaced")
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(paceClosedUntil(30 * time.Second))
		paceStart(t, retry.Custom(api, rate.NewLimiter(5, 1)), 20, 0)()
		if n := api.between(0, 30*time.Second); n != 2 {
			t.Errorf("%d attempts during the hold, want the first and one probe", n)
		}
	})
}

func TestSpentQuotaRefusesBeforeAHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := retry.Custom(newPaceAPI(paceClosedUntil(time.Minute)), retry.NewQuota(time.Hour, 2))
		once := retry.WithPolicy(t.Context(), retry.Policy{MaxAttempts: 1})
		paceGet(once, rt, paceItem(0), "a")
		paceGet(once, rt, paceItem(1), "a")
		if status, took := paceGet(once, rt, paceItem(2), "a"); status != 0 || took != 0 {
			t.Errorf("got %d after %v, want an error at once", status, took)
		}
	})
}

func TestSpentAllowanceNeedsNoProbe(t *testing.T) {
	t.Skip("it describes a rule that is being replaced")
	for name, spent := range map[string][]string{
		"requests": {"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "20"},
		"tokens": {"X-RateLimit-Remaining-Tokens", "0", "X-RateLimit-Reset-Tokens", "20s",
			"X-RateLimit-Remaining-Requests", "50", "X-RateLimit-Reset-Requests", "1s"},
	} {
		loopRun(t, name, func(t *testing.T) {
			api := newPaceAPI(func(_ *http.Request, now time.Duration) (int, []string) {
				if now == 0 {
					return http.StatusOK, spent
				}
				return http.StatusOK, nil
			})
			paceStart(t, paceDefault(api), 10, 50*time.Millisecond)()
			if early, soon := api.between(0, 20*time.Second), api.between(0, 22*time.Second); early != 1 || soon != 10 {
				t.Errorf("%d attempts before the reset and %d by 2s after it, want 1 and 10", early, soon)
			}
		})
	}
}

func TestHealthyTrafficIsNeverSlowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(func(*http.Request, time.Duration) (int, []string) {
			return http.StatusOK, []string{"X-RateLimit-Remaining", "4000", "X-RateLimit-Reset", "3600"}
		})
		rt := paceDefault(api)
		for range 3 {
			paceStart(t, rt, 500, 0)()
		}
		if took := time.Since(api.start); took != 3*paceRTT {
			t.Errorf("three waves took %v", took)
		}
	})
}

func TestSpeedReturnsAfterLongRefusal(t *testing.T) {
	for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable, http.StatusBadGateway} {
		loopRun(t, strconv.Itoa(status), func(t *testing.T) {
			const from, to = time.Second, 10 * time.Minute
			api := newPaceAPI(func(_ *http.Request, now time.Duration) (int, []string) {
				if from <= now && now < to {
					return status, nil
				}
				return http.StatusOK, nil
			})
			rt := paceDefault(api)
			var workers sync.WaitGroup
			for worker := range 4 {
				workers.Go(func() {
					for i := worker; time.Since(api.start) < to+90*time.Second; i += 4 {
						paceGet(t.Context(), rt, paceItem(i), "a")
						time.Sleep(4 * paceRTT)
					}
				})
			}
			workers.Wait()
			// A call's last attempt may be spared for a minute.
			if n := api.between(to+89*time.Second, to+90*time.Second); n < 75 {
				t.Errorf("%d requests a second, of a possible 80, 90s after the end", n)
			}
		})
	}
}

// paceBatch makes jobs requests from a pool of workers, and returns the time taken.
func paceBatch(t *testing.T, rt http.RoundTripper, workers, jobs int, url func(int) string) time.Duration {
	t.Helper()
	start := time.Now()
	var taken, lost atomic.Int32
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for job := int(taken.Add(1)); job <= jobs; job = int(taken.Add(1)) {
				if status, _ := paceGet(t.Context(), rt, url(job), "a"); status != http.StatusOK {
					lost.Add(1)
				}
			}
		})
	}
	if wg.Wait(); lost.Load() > 0 {
		t.Errorf("lost %d of %d", lost.Load(), jobs)
	}
	return time.Since(start)
}

// paceBucket refuses with status, and those headers, above a rate.
func paceBucket(perSecond rate.Limit, status int, pairs ...string) *paceAPI {
	bucket := rate.NewLimiter(perSecond, 10)
	return newPaceAPI(func(*http.Request, time.Duration) (int, []string) {
		if bucket.Allow() {
			return http.StatusOK, nil
		}
		return status, pairs
	})
}

func TestBatchLosesNothing(t *testing.T) {
	loopRun(t, "only refusals give a quota", func(t *testing.T) {
		api := paceBucket(10, http.StatusTooManyRequests, "X-RateLimit-Remaining", "0", "Retry-After", "1")
		paceBatch(t, paceDefault(api), 100, 300, paceItem)
	})
	loopRun(t, "already queued in a limiter", func(t *testing.T) {
		paceBatch(t, retry.Custom(paceBucket(50, http.StatusServiceUnavailable), rate.NewLimiter(100, 1)), 1000, 1000, paceItem)
	})
	loopRun(t, "a queue longer than MaxRetryAfter", func(t *testing.T) {
		paceBatch(t, paceDefault(paceBucket(1, http.StatusTooManyRequests)), 300, 300, paceItem)
	})
	loopRun(t, "a tiny Base", func(t *testing.T) {
		rt := &retry.Transport{Transport: paceBucket(50, http.StatusTooManyRequests), Policy: retry.Policy{Base: time.Microsecond}}
		paceBatch(t, rt, 32, 500, paceItem)
	})
}

func TestRetriesQueueForABoundedTime(t *testing.T) {
	t.Skip("it describes a rule that is being replaced")
	const longest = 10 * time.Second
	for name, c := range map[string]struct {
		perSecond rate.Limit
		bound     time.Duration
	}{
		"while others are served": {1, 4 * longest},
		"while none is":           {0, longest},
	} {
		loopRun(t, name, func(t *testing.T) {
			rt := &retry.Transport{Transport: paceBucket(c.perSecond, http.StatusTooManyRequests), Policy: retry.Policy{MaxRetryAfter: longest}}
			took := make([]time.Duration, 300)
			var callers sync.WaitGroup
			for i := range took {
				callers.Go(func() { _, took[i] = paceGet(t.Context(), rt, paceItem(i), "a") })
			}
			callers.Wait()
			slices.Sort(took)
			if median := took[150]; median < c.bound || median > c.bound+time.Second || took[299] > 5*longest {
				t.Errorf("half took %v and the last %v, want about %v", median, took[299], c.bound)
			}
		})
	}
}

func TestOldOrAbsentQuotaSlowsNothing(t *testing.T) {
	loopRun(t, "absent", func(t *testing.T) {
		api := newPaceAPI(func(_ *http.Request, now time.Duration) (int, []string) {
			if now > 0 {
				return http.StatusOK, nil
			}
			return http.StatusOK, []string{"X-RateLimit-Remaining", "5", "X-RateLimit-Reset", "60"}
		})
		if took := paceBatch(t, paceDefault(api), 1, 100, paceItem); took != 100*paceRTT {
			t.Errorf("took %v", took)
		}
	})
	loopRun(t, "older than its window", func(t *testing.T) {
		api := newPaceAPI(func(*http.Request, time.Duration) (int, []string) {
			return http.StatusOK, []string{"X-RateLimit-Remaining", "5", "X-RateLimit-Reset", "1"}
		})
		slow := httpFunc(func(req *http.Request) (*http.Response, error) {
			defer time.Sleep(5 * time.Second)
			return api.RoundTrip(req)
		})
		if took := paceBatch(t, paceDefault(slow), 20, 100, paceItem); took != 5*(5*time.Second+paceRTT) {
			t.Errorf("took %v", took)
		}
	})
}

func TestBlipDoesNotTieRoutesTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := paceDefault(newPaceAPI(func(req *http.Request, now time.Duration) (int, []string) {
			if req.URL.Path == "/search" {
				return http.StatusOK, []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "60"}
			}
			if now == 0 {
				return http.StatusServiceUnavailable, nil
			}
			return http.StatusOK, nil
		}))
		route := func(i int) string { return "https://api.example/r" + strconv.Itoa(i%10) }
		paceBatch(t, rt, 10, 100, route)
		time.Sleep(time.Minute)
		paceGet(t.Context(), rt, "https://api.example/search", "a")
		if took := paceBatch(t, rt, 10, 100, route); took != 10*paceRTT {
			t.Errorf("the other routes took %v", took)
		}
	})
}

func TestSlowProbeCostsAtMostHalfADeadline(t *testing.T) {
	t.Skip("it describes a rule that is being replaced")
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(paceClosedUntil(30 * time.Second))
		rt := &retry.Transport{MaxInFlight: 100, Policy: retry.Policy{MaxAttempts: 1}}
		rt.Transport = httpFunc(func(req *http.Request) (*http.Response, error) {
			if req.URL.RawQuery == "slow" {
				time.Sleep(3 * time.Second)
			}
			return api.RoundTrip(req)
		})
		paceGet(t.Context(), rt, paceItem(0), "a")
		var probe sync.WaitGroup
		defer probe.Wait()
		probe.Go(func() { paceGet(t.Context(), rt, paceItem(1)+"?slow", "a") })
		synctest.Wait()
		status, took := paceGet(limiterTimeout(t.Context(), t, 900*time.Millisecond), rt, paceItem(2), "a")
		if status == 0 || took != 450*time.Millisecond+paceRTT {
			t.Errorf("got %d after %v", status, took)
		}
	})
}

func TestLongResetOutlastsIdleness(t *testing.T) {
	t.Skip("it describes a rule that is being replaced")
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(func(*http.Request, time.Duration) (int, []string) {
			return http.StatusOK, []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "3600"}
		})
		rt := &retry.Transport{Transport: api, Policy: retry.Policy{MaxRetryAfter: 2 * time.Hour}}
		paceGet(t.Context(), rt, paceItem(0), "a")
		time.Sleep(10 * time.Minute)
		if _, took := paceGet(t.Context(), rt, paceItem(1), "a"); took != 50*time.Minute+paceRTT {
			t.Errorf("took %v", took)
		}
	})
}

func TestToldRetryDoesNotQueueBehindAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		closed := paceClosedUntil(time.Minute + 2*time.Second)
		rt := paceDefault(newPaceAPI(func(req *http.Request, now time.Duration) (int, []string) {
			if req.Header.Get("Authorization") == "down" {
				return http.StatusInternalServerError, nil
			}
			return closed(req, now)
		}))
		stubborn := retry.WithPolicy(limiterCancelIn(t.Context(), 2*time.Minute), retry.Policy{MaxAttempts: retry.Unlimited})
		var others sync.WaitGroup
		defer others.Wait()
		for i := range 100 {
			others.Go(func() { paceGet(stubborn, rt, paceItem(i), "down") })
		}
		time.Sleep(time.Minute)
		if status, took := paceGet(t.Context(), rt, paceItem(0), "a"); status != http.StatusOK || took > 3*time.Second {
			t.Errorf("got %d after %v", status, took)
		}
	})
}

func TestAnyAnswerEndsAStall(t *testing.T) {
	for name, answer := range map[string]error{"plain": errLoop, "unretryable": retry.Unretryable(errLoop)} {
		loopRun(t, name, func(t *testing.T) {
			p, start := retry.Policy{Pacer: new(retry.Pacer), MaxAttempts: 1}, time.Now()
			for i := range 1000 {
				_ = retry.Do(t.Context(), p, func() error {
					if time.Sleep(paceRTT); i < 2 {
						return retry.After(time.Second, errLoop)
					}
					return answer
				})
			}
			if took := time.Since(start); took > 15*time.Second {
				t.Errorf("10s of calls took %v", took)
			}
		})
	}
}

func TestNoHeaderStallsAnAttemptPastMaxRetryAfter(t *testing.T) {
	t.Skip("it describes a rule that is being replaced")
	names := []string{"Retry-After", "Retry-After-Ms", "X-RateLimit-Remaining", "X-RateLimit-Reset", "X-RateLimit-Limit",
		"X-RateLimit-Remaining-Requests", "X-RateLimit-Reset-Requests", "X-RateLimit-Limit-Requests", "RateLimit"}
	values := []string{"0", "0", "1", "0.001", "9", "-1", "NaN", "1e308", "9223372037", "31536000", "999999h", "soon", `"a";r=0;t=999999999999999`}
	const longest = 10 * time.Second
	for seed := range uint64(60) {
		synctest.Test(t, func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			api := newPaceAPI(func(*http.Request, time.Duration) (int, []string) {
				var pairs []string
				for range r.IntN(12) {
					pairs = append(pairs, names[r.IntN(len(names))], values[r.IntN(len(values))])
				}
				return []int{200, 200, 403, 429, 503}[r.IntN(5)], pairs
			})
			rt := &retry.Transport{Transport: api, Policy: retry.Policy{MaxAttempts: 1, MaxRetryAfter: longest}}
			if seed%2 == 0 {
				rt.Limiter = rate.NewLimiter(rate.Inf, 1)
			}
			var workers sync.WaitGroup
			for range 4 {
				workers.Go(func() {
					for i := range 25 {
						if status, took := paceGet(t.Context(), rt, paceItem(i), "a"); status == 0 || took > longest+paceRTT {
							t.Errorf("seed %d: got %d after %v", seed, status, took)
						}
					}
				})
			}
			workers.Wait()
		})
	}
}

func TestRetriesWaitForTheBudgetOnlyWhenPacing(t *testing.T) {
	for _, disabled := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			api := newPaceAPI(func(*http.Request, time.Duration) (int, []string) { return http.StatusBadGateway, nil })
			rt := &retry.Transport{Transport: api, DisablePacing: disabled}
			var callers sync.WaitGroup
			for i := range 1000 {
				callers.Go(func() {
					if status, took := paceGet(t.Context(), rt, paceItem(i), "a"); status != http.StatusBadGateway || took > 7*time.Second {
						t.Errorf("got %d after %v", status, took)
					}
				})
			}
			callers.Wait()
			if n := len(api.sent); disabled && n != 5000 || !disabled && n > 1040 {
				t.Errorf("DisablePacing %v: %d attempts for 1000 requests", disabled, n)
			}
		})
	}
}

func TestUnlimitedCallsOutlastTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := retry.Policy{Pacer: new(retry.Pacer), MaxAttempts: retry.Unlimited}
		start := time.Now()
		var attempts atomic.Int32
		var callers sync.WaitGroup
		for range 200 {
			callers.Go(func() {
				err := p.Execute(t.Context(), func(context.Context) error {
					if attempts.Add(1); time.Since(start) < time.Minute {
						return errLoop
					}
					return nil
				})
				if err != nil {
					t.Error(err)
				}
			})
		}
		callers.Wait()
		if n, took := attempts.Load(), time.Since(start); n > 600 || took > 66*time.Second {
			t.Errorf("%d attempts in %v", n, took)
		}
	})
}

func TestPacerAroundAFunction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := retry.Policy{Pacer: new(retry.Pacer)}
		capacity, start := rate.NewLimiter(50, 10), time.Now()
		var refused atomic.Int32
		var workers sync.WaitGroup
		for range 16 {
			workers.Go(func() {
				for range 125 {
					err := retry.Do(retry.WithKey(t.Context(), "limited"), p, func() error {
						defer time.Sleep(paceRTT)
						if capacity.Allow() {
							return nil
						}
						refused.Add(1)
						return retry.Throttled(errLoop)
					})
					if err != nil {
						t.Error(err)
					}
				}
			})
		}
		time.Sleep(10 * time.Second)
		if err := retry.Do(t.Context(), p, func() error { return nil }); err != nil || time.Since(start) != 10*time.Second {
			t.Errorf("another key got %v after %v", err, time.Since(start)-10*time.Second)
		}
		workers.Wait()
		if n, took := refused.Load(), time.Since(start); n > 80 || took > 45*time.Second {
			t.Errorf("2000 calls at 50 a second took %v, with %d refused", took, n)
		}
	})
}

// paceCounted counts how often a waiter wakes to look at its context.
type paceCounted struct {
	context.Context
	looks *atomic.Int64
}

func (c paceCounted) Err() error {
	c.looks.Add(1)
	return c.Context.Err()
}

func TestWaitersDoNotPoll(t *testing.T) {
	t.Skip("it describes a rule that is being replaced")
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(paceClosedUntil(time.Minute))
		rt := paceDefault(api)
		defer paceStart(t, rt, 3, 50*time.Millisecond)()

		ctx, cancel := context.WithCancel(t.Context())
		var looks atomic.Int64
		var waiters sync.WaitGroup
		for i := range 10000 {
			waiters.Go(func() {
				req, _ := http.NewRequestWithContext(paceCounted{ctx, &looks}, http.MethodGet, paceItem(i), nil)
				req.Header.Set("Authorization", "a")
				if _, err := rt.RoundTrip(req); !errors.Is(err, context.Canceled) {
					t.Errorf("got %v", err)
				}
			})
		}
		synctest.Wait()
		before := looks.Load()
		time.Sleep(50 * time.Second)
		if n := looks.Load() - before; before < 10000 || n > 0 {
			t.Errorf("%d looks on arriving and %d while waiting", before, n)
		}
		cancel()
		waiters.Wait()
	})
}

var paceScopes = flag.Int("scopes", 70_000, "how many hosts, credentials and paths the pacer's memory test uses")

func TestPacerMemoryIsBounded(t *testing.T) {
	requests := *paceScopes // by default, twice what the table keeps
	for name, vary := range map[string]func(*http.Request, string){
		"hosts":       func(req *http.Request, s string) { req.URL.Host = s },
		"credentials": func(req *http.Request, s string) { req.Header["Authorization"] = []string{s} },
		"paths":       func(req *http.Request, s string) { req.URL.Path = "/p" + s },
	} {
		rt, req := paceDefault(benchStub{}), httpRequest(t, http.MethodGet, httpURL, nil)
		base, most := liveHeap(), int64(0)
		for i := range requests {
			vary(req, strconv.Itoa(i))
			if _, err := rt.RoundTrip(req); err != nil {
				t.Fatal(err)
			}
			if i%(requests/20) == 0 {
				most = max(most, liveHeap()-base)
			}
		}
		if t.Logf("%s: at most %.1f MiB", name, float64(most)/(1<<20)); most > 32<<20 {
			t.Errorf("%s passed 32 MiB", name)
		}
	}
}
