package retry_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"testing"
	"time"

	"github.com/retry/retry"
)

// These tests are of what a Pacer leaves behind once the trouble is over.

func TestPaceEndsSoonAfterAnIncident(t *testing.T) {
	const from, to = 20 * time.Second, 50 * time.Second
	for refusedInTen, within := range map[int]time.Duration{10: 20 * time.Second, 8: 2 * time.Minute} {
		for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
			paceRun(t, fmt.Sprint(refusedInTen, " in ten get ", status), func(t *testing.T) {
				r := rand.New(rand.NewPCG(1, 1))
				api := newPaceAPI(func(_ *http.Request, now time.Duration) (int, []string) {
					return paceIf(from <= now && now < to && r.IntN(10) < refusedInTen, status), nil
				})
				api.skewed = true
				got := paceStream(10, 4*time.Minute, paceItems(t, paceVia(paceDefault(api))))
				late := got.where(func(r paceResult) bool { return r.at > to+within && r.took > time.Second })
				if len(late) > 0 {
					t.Errorf("%d calls were still held %v after the incident", len(late), within)
				}
			})
		}
	}
}

func TestBreakerDoesNotRestOnOldNews(t *testing.T) {
	paceRun(t, "burst", func(t *testing.T) {
		api := newPaceAPI(paceOutage(0, 10*time.Second, http.StatusInternalServerError)())
		job := paceItems(t, paceEntries["Transport"](api, maxWaitPolicy))
		if got := paceStream(20, 9*time.Second, job); len(got.where(paceResult.overloaded)) == 0 {
			t.Fatal("the breaker never opened")
		}
		time.Sleep(time.Minute)
		if got := pacePool(20, 20, job); got.lost() > 0 {
			t.Error(got)
		}
	})
}

func TestBrokenRouteDoesNotTakeEveryProbe(t *testing.T) {
	paceRun(t, "search", func(t *testing.T) {
		const back = 20 * time.Second
		api := newPaceAPI(func(req *http.Request, now time.Duration) (int, []string) {
			return paceIf(now < back || req.URL.Path == "/v1/search", http.StatusInternalServerError), nil
		})
		send := paceEntries["Transport"](api, maxWaitPolicy)
		got := paceStream(100, 40*time.Second, func(i int) paceResult {
			route := "search"
			if i%10 == 3 {
				route = []string{"users", "orders", "carts"}[i%3]
			}
			return send(httpRequest(t, "GET", "http://api.test/v1/"+route, nil))
		})
		shed := got.where(func(r paceResult) bool { return r.job%10 == 3 && r.at > back+7*time.Second && r.overloaded() })
		if len(shed) > 0 {
			t.Errorf("%d calls to healthy routes were shed", len(shed))
		}
	})
}

func TestAnotherHostsSuccessExcusesNo503(t *testing.T) {
	paceRun(t, "crawl", func(t *testing.T) {
		attempts := 0
		send := paceVia(&retry.Transport{Transport: newPaceAPI(func(req *http.Request, _ time.Duration) (int, []string) {
			dead := req.URL.Host == "dead.test"
			if dead {
				attempts++
			}
			return paceIf(dead, http.StatusServiceUnavailable), nil
		})})
		pacePool(2000, 2000, func(i int) paceResult {
			return send(httpRequest(t, "GET", fmt.Sprintf("http://h%d.test/", i), nil))
		})
		send(httpRequest(t, "GET", "http://dead.test/", nil))
		if attempts != 5 {
			t.Errorf("got %d attempts, want 5", attempts)
		}
	})
}

// Until the first slow answer, the 503s look like an outage, and the retries queue for the budget.
func TestRetriesLeaveTheBudgetOnceTheir503sAreALimit(t *testing.T) {
	paceRun(t, "three slots", func(t *testing.T) {
		slots := make(chan struct{}, 3)
		send := paceVia(paceDefault(&httpStub{handle: func(_ int, w http.ResponseWriter, _ *http.Request) {
			time.Sleep(5 * time.Millisecond)
			select {
			case slots <- struct{}{}:
				time.Sleep(time.Second)
				<-slots
			default:
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		}}))
		if got := pacePool(200, 400, func(int) paceResult { return send(httpRequest(t, "GET", httpURL, nil)) }); got.lost() > 0 {
			t.Error(got)
		}
	})
}

func TestOneRefusedBurstDoesNotShedLaterOnes(t *testing.T) {
	for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		paceRun(t, fmt.Sprint(status), func(t *testing.T) {
			api := caseAPI(paceOutage(40*time.Second, 42*time.Second, status)())
			job := paceItems(t, paceEntries["Transport"](api, retry.Policy{MaxWait: 200 * time.Millisecond}))
			var later paceResults
			for at := time.Duration(0); at < 2*time.Minute; at += 5 * time.Second {
				time.Sleep(at - time.Since(api.start))
				if got := pacePool(20, 20, job); at > 50*time.Second {
					later = append(later, got...)
				}
			}
			if later.lost() > 0 {
				t.Error(later)
			}
		})
	}
}

// recoveryBesidePoll returns a job that gets items from api, through a Transport that also
// has a long poll in flight until the test ends.
func recoveryBesidePoll(t *testing.T, api *paceAPI) func(int) paceResult {
	send := paceVia(paceDefault(httpFunc(func(req *http.Request) (*http.Response, error) {
		if req.URL.Path == "/watch" {
			<-req.Context().Done()
			return nil, context.Cause(req.Context())
		}
		return api.RoundTrip(req)
	})))
	go send(paceRequest(t.Context(), "GET", "https://api.example/watch"))
	time.Sleep(100 * time.Millisecond)
	return paceItems(t, send)
}

func TestPaceEndsSoonAfterAnOutageThatFollowedALimit(t *testing.T) {
	paceRun(t, "503", func(t *testing.T) {
		const limited, down, back = 40 * time.Second, 70 * time.Second, 110 * time.Second
		limit := caseBucket(3, 10, http.StatusServiceUnavailable)
		api := caseAPI(func(req *http.Request, now time.Duration) (int, []string) {
			if limited <= now && now < down {
				return limit(req, now)
			}
			return paceIf(down <= now && now < back, http.StatusServiceUnavailable), nil
		})
		got := paceStream(10, back+time.Minute, recoveryBesidePoll(t, api))
		if later := got.began(back+20*time.Second, time.Hour); later.lost() > 0 || later.quantile(1) > time.Second {
			t.Error(later)
		}
	})
}

// A long poll is in flight at every refusal, so a rate limit can pass for a cap that the poll fills.
func TestLongPollDoesNotSlowABatchUnderALimit(t *testing.T) {
	for _, workers := range []int{12, 150} {
		paceRun(t, fmt.Sprint(workers, " workers"), func(t *testing.T) {
			alone := pacePool(workers, 200, paceItems(t, paceVia(paceDefault(recoverySlowAPI(40)))))
			got := pacePool(workers, 200, recoveryBesidePoll(t, recoverySlowAPI(40)))
			if got.lost() > 0 || got.span() > alone.span()*5/4 {
				t.Errorf("%v; with no poll, %v", got, alone)
			}
		})
	}
}

func TestLongPollCostsNoWorkUnderASlowLimit(t *testing.T) {
	paceRun(t, "one in five seconds", func(t *testing.T) {
		if got := pacePool(12, 200, recoveryBesidePoll(t, recoverySlowAPI(0.2))); got.lost() > 0 {
			t.Error(got)
		}
	})
}

// recoverySlowAPI has a limit with no burst, and takes three seconds to serve.
func recoverySlowAPI(perSecond float64) *paceAPI {
	api := caseAPI(caseBucket(perSecond, 1, http.StatusTooManyRequests))
	api.work = func() time.Duration { return 3 * time.Second }
	return api
}

func TestLoneWorkerDoesNotKeepWaitingForALongPoll(t *testing.T) {
	paceRun(t, "ten in each second", func(t *testing.T) {
		used := map[time.Duration]int{}
		api := caseAPI(func(_ *http.Request, now time.Duration) (int, []string) {
			used[now/time.Second]++
			return paceIf(used[now/time.Second] > 10, http.StatusTooManyRequests), nil
		})
		got := pacePool(1, 150, recoveryBesidePoll(t, api))
		// One call may wait while a cap is tried. The rest need no more than the next window.
		if stalled := got.where(func(r paceResult) bool { return r.took > 2*time.Second }); got.lost() > 0 || len(stalled) > 1 {
			t.Errorf("%d calls stalled: %v", len(stalled), got)
		}
	})
}

// The poll may be an answer that is still to come, so the 503s get ten seconds to prove a cap.
// After that a retry waits five for the budget, as in any outage.
func TestLongPollDoesNotKeepCallsWaitingInAnOutage(t *testing.T) {
	paceRun(t, "503", func(t *testing.T) {
		api := caseAPI(caseAlways(http.StatusServiceUnavailable))
		got := pacePool(100, 100, recoveryBesidePoll(t, api))
		if got.span() > 15*time.Second || len(api.sent) > 2*len(got) {
			t.Errorf("%v, with %d attempts", got, len(api.sent))
		}
	})
}

// The limit is not being tested between batches, so that time must not count towards the measure.
func TestBatchesThatComeNowAndThenAllRunAtTheLimit(t *testing.T) {
	for _, c := range []struct {
		perSecond, between float64 // the limit, and the calls that go between batches
		workers, jobs      int
		pause              time.Duration
	}{
		{20, 0, 16, 200, time.Minute}, {100, 0, 64, 1000, 2 * time.Minute}, {2, 0, 4, 20, time.Minute},
		{20, 2, 16, 200, time.Minute}, {20, 8, 2, 200, 3 * time.Minute},
	} {
		paceRun(t, fmt.Sprint(c), func(t *testing.T) {
			get := paceItems(t, paceVia(paceDefault(caseAPI(caseBucket(c.perSecond, int(c.perSecond), http.StatusTooManyRequests)))))
			for batch := range 6 {
				job := func(i int) paceResult { return get(batch*10_000 + i) }
				if got := pacePool(c.workers, c.jobs, job); got.lost() > 0 || got.span().Seconds() > 1.15*float64(c.jobs)/c.perSecond {
					t.Errorf("batch %d: %v", batch, got)
				}
				if c.between == 0 {
					time.Sleep(c.pause)
				} else {
					paceStream(c.between, c.pause, func(i int) paceResult { return job(5000 + i) })
				}
			}
		})
	}
}

// A client that starts while others hold all of a limit is served nothing at first.
func TestCallersThatStartIntoBare503sWaitThemOutTogether(t *testing.T) {
	paceRun(t, "three seconds", func(t *testing.T) {
		api := caseAPI(paceOutage(0, 3*time.Second, http.StatusServiceUnavailable)())
		if got := pacePool(4, 40, paceItems(t, paceVia(paceDefault(api)))); got.lost() > 0 || got.span() > 10*time.Second {
			t.Error(got)
		}
	})
}

// The retries wait for the pace while the 503s may be a limit, and must not all leave when they prove an outage.
func TestOutageOf503sAddsLittleLoad(t *testing.T) {
	for _, from := range []time.Duration{0, time.Second} {
		paceRun(t, fmt.Sprint("from ", from), func(t *testing.T) {
			api := caseAPI(paceOutage(from, time.Hour, http.StatusServiceUnavailable)())
			job := paceItems(t, paceVia(paceDefault(api)))
			paceStream(10, from, job)
			got := pacePool(1000, 1000, job)
			if sent := api.between(from, time.Hour); sent > 1050 || got.span() > 20*time.Second {
				t.Errorf("%d attempts: %v", sent, got)
			}
		})
	}
}

func TestBatchesThatComeNowAndThenAllFillACap(t *testing.T) {
	paceRun(t, "five slots", func(t *testing.T) {
		const jobs, told = 100, 100 * 2 * time.Second / 5
		get := paceItems(t, paceVia(paceDefault(caseSlots(1))))
		for batch := range 10 {
			if got := pacePool(jobs, jobs, func(i int) paceResult { return get(batch*jobs + i) }); got.lost() > 0 || got.span() > told*5/4 {
				t.Errorf("batch %d: %v", batch, got)
			}
			time.Sleep(40 * time.Second)
		}
	})
}

func TestBatchThatEndedInRefusalsDoesNotSlowTheNext(t *testing.T) {
	paceRun(t, "one attempt each", func(t *testing.T) {
		get := paceItems(t, paceEntries["Transport"](caseAPI(caseBucket(10, 10, http.StatusTooManyRequests)), retry.Policy{MaxAttempts: 1}))
		for batch := range 6 {
			if got := pacePool(200, 200, func(i int) paceResult { return get(batch*200 + i) }); got.span() > 25*time.Second {
				t.Errorf("batch %d: %v", batch, got)
			}
			time.Sleep(time.Minute)
		}
	})
}

// Two calls use up their attempts, and so leave a long spell of refusals that no success has ended.
func TestCallsThatGaveUpDoNotCostLaterOnesTheirAttempts(t *testing.T) {
	paceRun(t, "lone worker", func(t *testing.T) {
		refusalsLeft := map[string]int{paceItem(50): 20, paceItem(51): 20, paceItem(60): 5}
		api := caseAPI(func(req *http.Request, _ time.Duration) (int, []string) {
			refusalsLeft[req.URL.String()]--
			return paceIf(refusalsLeft[req.URL.String()] >= 0, http.StatusTooManyRequests), nil
		})
		if got := pacePool(1, 70, paceItems(t, paceVia(paceDefault(api)))); got[60].status != http.StatusOK {
			t.Errorf("the later call got %d", got[60].status)
		}
	})
}
