package retry_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"runtime"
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
	"github.com/retry/retry/internal/sim"
)

func paceDefault(server http.RoundTripper) http.RoundTripper {
	return &retry.Transport{Transport: server}
}

func TestPaceCorrectsAGenerousLimiter(t *testing.T) {
	t.Cleanup(sim.Repeatable(1))
	client := func(server http.RoundTripper) http.RoundTripper { return retry.Custom(server, rate.NewLimiter(55, 1)) }
	if got, bar := sim.Named("blind-429", sim.Standard).Run(t, client), (sim.Result{Extra: 0.05, Time: 1.12}); !got.Meets(bar) {
		t.Errorf("lost / extra / time = %v, want at most %v", got, bar)
	}
}

func TestLiftedLimitIsLeftWithinTenSeconds(t *testing.T) {
	t.Cleanup(sim.Repeatable(1))
	p := sim.Standard
	p.Jobs *= 2
	for _, p.Seed = range []uint64{0, 2} {
		sent := sim.Named("lifted", p).Run(t, paceDefault).Sent
		const span = 500 * time.Millisecond
		from, _ := slices.BinarySearch(sent, p.LiftedAt()+10*time.Second)
		to, _ := slices.BinarySearch(sent, p.LiftedAt()+10*time.Second+span)
		if full := p.Workers * int(span/p.RTT); to < len(sent) && to-from < full*9/10 {
			t.Errorf("seed %d: %d requests in %v, of a possible %d", p.Seed, to-from, span, full)
		}
	}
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

func TestHoldCostsAFewProbesAndEndsGently(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const end = 110 * time.Second
		api := newPaceAPI(paceClosedUntil(end))
		paceStart(t, paceDefault(api), 200, 50*time.Millisecond)()
		if probes, held := api.between(0, 8*time.Second), api.between(8*time.Second, end); probes > 8 || held > 0 {
			t.Errorf("%d attempts until the end was confirmed, and %d after that; want at most 8, and none", probes, held)
		}
		if n := api.between(end, end+5*paceRTT); n < 1 || n > 10 {
			t.Errorf("%d of 200 waiters left in the first five round trips", n)
		}
		if n := api.between(end+15*time.Second, time.Hour); n > 0 {
			t.Errorf("%d attempts were still waiting 15s after the hold", n)
		}
	})
}

// Many servers always ask for a whole window, however soon they will accept.
func TestRetryAfterThatNamesNoFixedEndHoldsOnlyItsOwnCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const end = 20 * time.Second
		api := newPaceAPI(func(_ *http.Request, now time.Duration) (int, []string) {
			if now < end {
				return http.StatusTooManyRequests, []string{"Retry-After", "60"}
			}
			return http.StatusOK, nil
		})
		paceStart(t, paceDefault(api), 100, 50*time.Millisecond)()
		early, late := api.between(0, end/2), api.between(end/2, end)
		if late == 0 || late >= early || early+late > 15 {
			t.Errorf("%d probes in the first half of the refusal and %d in the second, want a few at growing gaps", early, late)
		}
		if api.between(end, end+9*time.Second) == 0 {
			t.Error("the end was not found within 9s")
		}
		if n := api.between(time.Minute, time.Hour); n < early+late {
			t.Errorf("%d calls were refused, but only %d waited out their minute", early+late, n)
		}
	})
}

func TestStrayRetryAfterHoldsNoOtherCall(t *testing.T) {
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

// paceHold has rt learn that paceItem's scope is closed, from a server that names a fixed
// end. It returns a wait for the calls that showed it.
func paceHold(t *testing.T, rt http.RoundTripper) (wait func()) {
	return paceStart(t, rt, 20, 300*time.Millisecond)
}

func TestFirstAttemptGoesRatherThanFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(paceClosedUntil(time.Minute))
		rt := paceDefault(api)
		defer paceHold(t, rt)()
		for name, ctx := range map[string]context.Context{
			"deadline":      limiterTimeout(t.Context(), t, 40*time.Second),
			"MaxRetryAfter": retry.WithPolicy(t.Context(), retry.Policy{MaxRetryAfter: 30 * time.Second}),
		} {
			before := api.between(0, time.Hour)
			status, took := paceGet(ctx, rt, paceItem(99), "a")
			if status != http.StatusTooManyRequests || took > 3*time.Second || api.between(0, time.Hour) != before+1 {
				t.Errorf("%s: got %d after %v, want the server's answer without waiting out the hold", name, status, took)
			}
		}
	})
}

func TestAskingAgainDoesNotEndAHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(paceClosedUntil(time.Minute))
		rt := paceDefault(api)
		defer paceHold(t, rt)()
		paceStart(t, rt, 200, 0)() // the first of these items have been refused already
		if n := api.between(0, time.Minute); n > 20 {
			t.Errorf("%d attempts during the hold, want a few probes", n)
		}
	})
}

func TestHoldReachesRequestsQueuedInALimiter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(paceClosedUntil(30 * time.Second))
		paceStart(t, retry.Custom(api, rate.NewLimiter(5, 1)), 100, 0)()
		if n := api.between(0, 30*time.Second); n > 10 {
			t.Errorf("%d of 100 were sent during the hold, want a few probes", n)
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
			// One answer binds only requests like its own.
			send := paceVia(paceDefault(api))
			paceStream(20, time.Second/2, func(int) paceResult { return send(paceRequest(t.Context(), "GET", paceItem(0))) })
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

func TestMovingQueueOutlastsMaxRetryAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := &retry.Transport{Transport: paceBucket(1, http.StatusTooManyRequests), Policy: retry.Policy{MaxRetryAfter: 10 * time.Second}}
		paceBatch(t, rt, 300, 300, paceItem)
	})
}

func TestClosedScopeGivesOneAttemptEachTenASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const end = 5 * time.Minute
		api := newPaceAPI(func(_ *http.Request, now time.Duration) (int, []string) {
			if now < end {
				return http.StatusTooManyRequests, nil
			}
			return http.StatusOK, nil
		})
		get := paceItems(t, paceVia(paceDefault(api)))
		if first := pacePool(50, 50, get); first.quantile(0) < time.Minute || first.quantile(1) > 85*time.Second {
			t.Errorf("the first calls gave up after %v to %v, want about 70s", first.quantile(0), first.quantile(1))
		}
		before := api.between(0, end)
		later := pacePool(50, 200, get)
		if n := api.between(0, end) - before; n != 200 || later.span() < 19*time.Second || later.span() > 21*time.Second {
			t.Errorf("200 later calls made %d attempts in %v, want 200 in 20s", n, later.span())
		}
		time.Sleep(end)
		if after := pacePool(50, 200, get); after.lost() > 0 || after.span() > 15*time.Second {
			t.Errorf("once it served again: %v", after)
		}
	})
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

func TestLongResetOutlastsIdleness(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(func(*http.Request, time.Duration) (int, []string) {
			return http.StatusOK, []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "3600"}
		})
		rt := &retry.Transport{Transport: api, Policy: retry.Policy{MaxRetryAfter: 2 * time.Hour}}
		paceGet(t.Context(), rt, paceItem(0), "a")
		time.Sleep(20 * time.Minute)
		if _, took := paceGet(t.Context(), rt, paceItem(0), "a"); (took - 40*time.Minute).Abs() > time.Second {
			t.Errorf("took %v, want the 40m that were left", took)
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

func TestNoHeaderStallsTheQueuePastMaxRetryAfter(t *testing.T) {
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
						// So many refusals make for a slow pace, but a header that was obeyed would cost a year.
						if status, took := paceGet(t.Context(), rt, paceItem(i), "a"); status == 0 || took > 10*time.Minute {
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
		if n, took := refused.Load(), time.Since(start); n > 16+100 || took > 45*time.Second {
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
	synctest.Test(t, func(t *testing.T) {
		api := newPaceAPI(paceClosedUntil(time.Minute))
		rt := paceDefault(api)
		defer paceHold(t, rt)()

		ctx, cancel := context.WithCancel(t.Context())
		var looks atomic.Int64
		var waiters sync.WaitGroup
		n := paceSize(5000, 100_000)
		for i := range n {
			waiters.Go(func() {
				req, _ := http.NewRequestWithContext(paceCounted{ctx, &looks}, http.MethodGet, paceItem(100+i), nil)
				req.Header.Set("Authorization", "a")
				if _, err := rt.RoundTrip(req); !errors.Is(err, context.Canceled) {
					t.Errorf("got %v", err)
				}
			})
		}
		synctest.Wait()
		before := looks.Load()
		time.Sleep(50 * time.Second)
		if since := looks.Load() - before; before < int64(n) || before > 10*int64(n) || since > 0 {
			t.Errorf("%d waiters made %d looks on arriving and %d while waiting", n, before, since)
		}
		cancel()
		waiters.Wait()
	})
}

// paceSize returns the full size of a test under -million, and otherwise the quick one.
func paceSize(quick, full int) int {
	if *fetchMillion {
		return full
	}
	return quick
}

func TestPacerMemoryIsBounded(t *testing.T) {
	// The quick number of hosts is more than a Pacer keeps scopes for.
	for name, c := range map[string]struct {
		quick int
		vary  func(*http.Request, string)
	}{
		"hosts":       {12_000, func(req *http.Request, s string) { req.URL.Host = s }},
		"credentials": {2000, func(req *http.Request, s string) { req.Header["Authorization"] = []string{s} }},
		"paths":       {2000, func(req *http.Request, s string) { req.URL.Path = "/p" + s }},
	} {
		for _, status := range []int{http.StatusOK, http.StatusTooManyRequests, http.StatusServiceUnavailable} {
			loopRun(t, fmt.Sprint(name, " ", status), func(t *testing.T) {
				rt := &retry.Transport{Transport: paceAlways(status), Policy: retry.Policy{MaxAttempts: 1}}
				req, requests := httpRequest(t, http.MethodGet, httpURL, nil), paceSize(c.quick, 1_000_000)
				base, most := liveHeap(), int64(0)
				for i := 1; i <= requests; i++ {
					c.vary(req, strconv.Itoa(i))
					if got := paceVia(rt)(req); got.status != status {
						t.Fatalf("got %d, %v", got.status, got.err)
					}
					if i%min(requests, 50_000) == 0 {
						most = max(most, liveHeap()-base)
					}
				}
				runtime.KeepAlive(rt)
				if t.Logf("at most %.1f MiB", float64(most)/(1<<20)); most > 32<<20 {
					t.Error("want under 32 MiB")
				}
			})
		}
	}
}

func TestHugeURLsCostNoMoreThanTheirStart(t *testing.T) {
	for name, tail := range map[string]string{"segments": strings.Repeat("/abc", 10_000), "query values": "/x?" + strings.Repeat("a=b&", 10_000)} {
		loopRun(t, name, func(t *testing.T) {
			rt := &retry.Transport{Transport: paceAlways(http.StatusTooManyRequests), Policy: retry.Policy{MaxAttempts: 1}}
			const calls = 100
			var requests []*http.Request
			for i := range calls {
				requests = append(requests, paceRequest(t.Context(), "GET", fmt.Sprint("https://api.example", tail, i)))
			}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			for _, req := range requests {
				paceVia(rt)(req)
			}
			runtime.ReadMemStats(&after)
			each, paces := (after.TotalAlloc-before.TotalAlloc)/calls, rt.Stats().Paces
			if t.Logf("%d bytes allocated for each call", each); each > 16<<10 {
				t.Errorf("want well under the URL's own %d", len(tail))
			}
			if len(paces) != 1 || len(paces[0].Scope) > 100 {
				t.Errorf("got %.200v, want one short scope", fmt.Sprint(paces))
			}
		})
	}
}

// A tenant that is refused is told apart from one that is not by the first 8 segments and
// the first 6 query values. The rest count as part of the last, up to 4 KiB.
func TestHowMuchOfAURLIsToldApart(t *testing.T) {
	for name, c := range map[string]struct {
		before string
		apart  bool
	}{
		"8th segment":        {strings.Repeat("/a", 7) + "/", true},
		"100th segment":      {strings.Repeat("/a", 99) + "/", true},
		"6th query value":    {"/?" + strings.Repeat("a=b&", 5) + "key=", true},
		"within 4 KiB":       {"/" + strings.Repeat("a", 4000), true},
		"path past 4 KiB":    {"/" + strings.Repeat("a", 4096), false},
		"a query past 4 KiB": {"/?" + strings.Repeat("a", 4096), false},
	} {
		loopRun(t, name, func(t *testing.T) {
			refused := "https://api.example" + c.before + "refused"
			rt := &retry.Transport{Policy: retry.Policy{MaxAttempts: 1}, Transport: newPaceAPI(func(req *http.Request, _ time.Duration) (int, []string) {
				return paceIf(req.URL.String() == refused, http.StatusTooManyRequests), nil
			})}
			for range 10 {
				paceGet(t.Context(), rt, refused, "a")
			}
			if _, took := paceGet(t.Context(), rt, "https://api.example"+c.before+"healthy", "a"); (took == paceRTT) != c.apart {
				t.Errorf("the other URL took %v", took)
			}
		})
	}
}
