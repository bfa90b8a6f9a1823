package retry_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// These are workloads in which pacing is apt to do harm, or to lose work or time.

const caseRTT = 40 * time.Millisecond

func caseAPI(answer paceAnswer) *paceAPI {
	api := newPaceAPI(answer)
	api.rtt, api.skewed = caseRTT, true
	return api
}

// caseUnharmed plays a workload with pacing and without. The calls that it returns must
// fare about as well with it.
func caseUnharmed(t *testing.T, play func(*testing.T, *retry.Transport) paceResults) {
	t.Helper()
	var on, off paceResults
	paceRun(t, "paced", func(t *testing.T) { on = play(t, &retry.Transport{}) })
	paceRun(t, "unpaced", func(t *testing.T) { off = play(t, &retry.Transport{DisablePacing: true}) })
	if on == nil || off == nil {
		return // -run chose only one of them
	}
	t.Logf("paced: %v; unpaced: %v", on, off)
	if on.lost() > off.lost()+len(on)/100 || on.quantile(0.5) > off.quantile(0.5)*5/4 || on.quantile(0.99) > 2*off.quantile(0.99)+time.Second {
		t.Error("pacing did harm")
	}
}

// caseNeighbours sends 20 calls a second for 90 s, of which every other one is troubled, and
// returns the rest. trouble answers the troubled ones.
func caseNeighbours(t *testing.T, rt *retry.Transport, trouble paceAnswer, troubled, healthy func(i int) (method, path string)) paceResults {
	rt.Transport = caseAPI(func(req *http.Request, now time.Duration) (int, []string) {
		if req.Header.Get("Troubled") != "" {
			return trouble(req, now)
		}
		return http.StatusOK, nil
	})
	return paceStream(20, 90*time.Second, func(i int) paceResult {
		method, path := healthy(i / 2)
		if i%2 == 0 {
			method, path = troubled(i / 2)
		}
		req := paceRequest(t.Context(), method, "https://api.example"+path)
		if i%2 == 0 {
			req.Header.Set("Troubled", "yes")
		}
		return paceVia(rt)(req)
	}).where(func(r paceResult) bool { return r.job%2 == 1 })
}

func caseAlways(status int, pairs ...string) paceAnswer {
	return func(*http.Request, time.Duration) (int, []string) { return status, pairs }
}

// caseBucket refuses with a bare status what is over a rate.
func caseBucket(perSecond float64, burst, status int) paceAnswer {
	tokens := rate.NewLimiter(rate.Limit(perSecond), burst)
	return func(*http.Request, time.Duration) (int, []string) { return paceIf(!tokens.Allow(), status), nil }
}

// caseAllowance gives the headers that announce an allowance.
func caseAllowance(prefix string, limit, remaining int, reset int64) []string {
	return []string{
		prefix + "Limit", strconv.Itoa(limit), prefix + "Remaining", strconv.Itoa(max(0, remaining)),
		prefix + "Reset", strconv.FormatInt(reset, 10), "Date", time.Now().UTC().Format(http.TimeFormat),
	}
}

func caseSecondsUp(d time.Duration) int64 { return int64(math.Ceil(d.Seconds())) }

func caseEpochUp(in time.Duration) int64 { return time.Now().Add(in + time.Second - 1).Unix() }

// caseWindow is a fixed window that opens with its first request, as express-rate-limit's
// does. reset says how it writes the time that is left.
func caseWindow(limit int, length time.Duration, reset func(time.Duration) int64) paceAnswer {
	var used int
	var end time.Duration
	return func(_ *http.Request, now time.Duration) (int, []string) {
		if now >= end {
			used, end = 0, now+length
		}
		used++
		pairs := caseAllowance("X-RateLimit-", limit, limit-used, reset(end-now))
		if used > limit {
			return http.StatusTooManyRequests, append(pairs, "Retry-After", fmt.Sprint(caseSecondsUp(end-now)))
		}
		return http.StatusOK, pairs
	}
}

func TestOneBadBackendSlowsNobody(t *testing.T) {
	for _, timeout := range []time.Duration{0, 10 * time.Second} {
		t.Run(fmt.Sprint("timeout ", timeout), func(t *testing.T) {
			caseUnharmed(t, func(t *testing.T, rt *retry.Transport) paceResults {
				r := rand.New(rand.NewPCG(1, 1))
				rt.Transport = caseAPI(func(_ *http.Request, now time.Duration) (int, []string) {
					if 5*time.Second <= now && now < 35*time.Second && r.IntN(4) == 0 {
						return http.StatusServiceUnavailable, []string{"Retry-After", "1"}
					}
					return http.StatusOK, nil
				})
				got := paceStream(50, 50*time.Second, paceItems(t, paceWithin(timeout, paceVia(rt))))
				if after := got.began(37*time.Second, time.Hour); after.quantile(1) > caseRTT {
					t.Errorf("once it had recovered: %v", after)
				}
				return got
			})
		})
	}
}

func TestLimitedWritesDoNotSlowReads(t *testing.T) {
	caseUnharmed(t, func(t *testing.T, rt *retry.Transport) paceResults {
		return caseNeighbours(t, rt, caseBucket(5, 5, http.StatusTooManyRequests),
			func(i int) (string, string) { return "POST", fmt.Sprint("/v1/items/", i) },
			func(i int) (string, string) { return "GET", fmt.Sprint("/v1/items/", i) })
	})
}

func TestRefusedEvictionsDoNotSlowOtherPods(t *testing.T) {
	const pods = "/api/v1/namespaces/default/pods/web-"
	caseUnharmed(t, func(t *testing.T, rt *retry.Transport) paceResults {
		return caseNeighbours(t, rt, caseAlways(http.StatusTooManyRequests, "Retry-After", "10"),
			func(i int) (string, string) { return "POST", fmt.Sprint(pods, i%3, "/eviction") },
			func(i int) (string, string) { return "GET", fmt.Sprint(pods, 3+i%50) })
	})
}

func TestOneRefusedKeyDoesNotSlowTheOthers(t *testing.T) {
	caseUnharmed(t, func(t *testing.T, rt *retry.Transport) paceResults {
		return caseNeighbours(t, rt, caseAlways(http.StatusTooManyRequests),
			func(i int) (string, string) { return "GET", fmt.Sprint("/geocode?q=a", i, "&key=spent") },
			func(i int) (string, string) { return "GET", fmt.Sprint("/geocode?q=b", i, "&key=k", i%20) })
	})
}

func TestEachChannelHasItsOwnAllowance(t *testing.T) {
	for _, workers := range []int{1, 4, 200} {
		t.Run(fmt.Sprint(workers, " workers"), func(t *testing.T) {
			caseUnharmed(t, func(t *testing.T, rt *retry.Transport) paceResults {
				rt.Transport = caseAPI(caseAlways(http.StatusOK,
					"X-RateLimit-Limit", "1", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset-After", "10", "X-RateLimit-Bucket", "abc"))
				got := pacePool(workers, 200, func(i int) paceResult {
					return paceVia(rt)(paceRequest(t.Context(), "POST", fmt.Sprint("https://api.example/channels/", 1000+i, "/messages")))
				})
				if got.quantile(1) > caseRTT {
					t.Errorf("a call waited: %v", got)
				}
				return got
			})
		})
	}
}

func TestSlowAnswersUnderAnAllowanceAreNotHeld(t *testing.T) {
	for _, c := range []struct {
		limit  int
		length time.Duration
	}{{20, time.Second}, {60, 3 * time.Second}, {200, 10 * time.Second}} {
		t.Run(fmt.Sprint(c.limit, " in ", c.length), func(t *testing.T) {
			caseUnharmed(t, func(t *testing.T, rt *retry.Transport) paceResults {
				api := caseAPI(caseWindow(c.limit, c.length, caseSecondsUp))
				api.work, rt.Transport = func() time.Duration { return 5 * time.Second }, api
				got := paceStream(8, time.Minute, paceItems(t, paceVia(rt)))
				if n := api.statuses[http.StatusTooManyRequests]; n > 0 {
					t.Errorf("%d refusals", n)
				}
				return got
			})
		})
	}
}

func TestCallsThatCannotWaitAreNotHeld(t *testing.T) {
	for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			caseUnharmed(t, func(t *testing.T, rt *retry.Transport) paceResults {
				rt.Transport, rt.Policy.MaxAttempts = caseAPI(caseBucket(20, 20, status)), 1
				return paceStream(100, 20*time.Second, paceItems(t, paceWithin(time.Second, paceVia(rt))))
			})
		})
	}
}

func TestEndlessRefusalFailsACallInAboutSeventySeconds(t *testing.T) {
	for entry, newSender := range paceEntries {
		paceRun(t, entry+"/alone", func(t *testing.T) {
			api := caseAPI(caseAlways(http.StatusTooManyRequests))
			got := pacePool(1, 1, paceItems(t, newSender(api, retry.Policy{})))[0]
			if t.Logf("%d attempts in %v", len(api.sent), got.took); got.status != http.StatusTooManyRequests || got.took < time.Minute || got.took > 90*time.Second || len(api.sent) > 20 {
				t.Errorf("got %d, %v", got.status, got.err)
			}
		})
		paceRun(t, entry+"/one a second", func(t *testing.T) {
			got := paceStream(1, 5*time.Minute, paceItems(t, newSender(caseAPI(caseAlways(http.StatusTooManyRequests)), retry.Policy{})))
			if t.Log(got); got[0].took < time.Minute || got.quantile(1) > 90*time.Second || got.began(2*time.Minute, time.Hour).quantile(1) > time.Second {
				t.Error("want the first to fail after about 70s, none later than that, and those after two minutes at once")
			}
		})
	}
}

func TestChangingSignatureIsPaced(t *testing.T) {
	for _, workers := range []int{1, 16, 500} {
		paceRun(t, fmt.Sprint(workers, " workers"), func(t *testing.T) {
			api := caseAPI(caseBucket(10, 10, http.StatusTooManyRequests))
			send := paceVia(paceDefault(api))
			got := pacePool(workers, 500, func(i int) paceResult {
				req := paceRequest(t.Context(), "POST", "https://dynamodb.example/")
				req.Header.Set("Authorization", fmt.Sprint("AWS4-HMAC-SHA256 Credential=a/b, Signature=", i))
				return send(req)
			})
			caseEfficient(t, api, got, workers, 49*time.Second)
		})
	}
}

// caseEfficient checks a batch against the time of a client that was told the limit.
func caseEfficient(t *testing.T, api *paceAPI, got paceResults, workers int, told time.Duration) {
	t.Helper()
	extra, slower := max(0, len(api.sent)-len(got)-workers), float64(got.span())/float64(told)
	t.Logf("%d lost, %.2f times the time, %d refusals beyond the first wave", got.lost(), slower, extra)
	if got.lost() > 0 || slower > 1.3 || extra > len(got)/5 {
		t.Error("want none lost, at most 1.3 times, and at most a fifth refused")
	}
}

// caseRefilling is a bucket that announces when it will be full again.
func caseRefilling(perSecond float64, burst int, announce func(remaining int, full, next time.Duration) []string) paceAnswer {
	tokens := rate.NewLimiter(rate.Limit(perSecond), burst)
	return func(*http.Request, time.Duration) (int, []string) {
		until := func(n int) time.Duration {
			return time.Duration((float64(n) - tokens.Tokens()) / perSecond * float64(time.Second))
		}
		if tokens.Allow() {
			return http.StatusOK, announce(int(tokens.Tokens()), until(burst), 0)
		}
		return http.StatusTooManyRequests, announce(0, until(burst), until(1))
	}
}

// caseThrottled is the library throttled.
func caseThrottled(perSecond float64, burst int) paceAnswer {
	return caseRefilling(perSecond, burst, func(remaining int, full, next time.Duration) []string {
		pairs := caseAllowance("X-RateLimit-", burst, remaining, caseSecondsUp(full))
		if next > 0 {
			pairs = append(pairs, "Retry-After", fmt.Sprint(caseSecondsUp(next)))
		}
		return pairs
	})
}

func caseHetzner() paceAnswer {
	return caseRefilling(1, 3600, func(remaining int, full, _ time.Duration) []string {
		return caseAllowance("RateLimit-", 3600, remaining, caseEpochUp(full))
	})
}

// caseHTTPRate is go-chi/httprate: a sliding counter, whose refusal asks for a whole window.
func caseHTTPRate(limit int, length time.Duration) paceAnswer {
	counts := map[time.Duration]float64{}
	return func(_ *http.Request, now time.Duration) (int, []string) {
		window, left := now/length, length-now%length
		used := int(math.Round(counts[window-1]*float64(left)/float64(length) + counts[window]))
		pairs := caseAllowance("X-RateLimit-", limit, limit-used-1, time.Now().Add(left).Unix())
		if used >= limit {
			return http.StatusTooManyRequests, append(pairs, "Retry-After", fmt.Sprint(length.Seconds()))
		}
		counts[window]++
		return http.StatusOK, pairs
	}
}

func TestAnnouncedLimitsLoseNoWorkOrTime(t *testing.T) {
	for name, c := range map[string]struct {
		newAnswer   func() paceAnswer
		perSecond   float64
		burst, jobs int
	}{
		"httprate, 10 a second":  {func() paceAnswer { return caseHTTPRate(10, time.Second) }, 10, 0, 600},
		"httprate, 100 a minute": {func() paceAnswer { return caseHTTPRate(100, time.Minute) }, 100.0 / 60, 0, 800},
		"throttled, 20 a minute": {func() paceAnswer { return caseThrottled(20.0/60, 6) }, 20.0 / 60, 6, 200},
		"throttled, 10 a second": {func() paceAnswer { return caseThrottled(10, 51) }, 10, 51, 600},
		"express, 15 a second":   {func() paceAnswer { return caseWindow(15, time.Second, caseEpochUp) }, 15, 0, 900},
		"Hetzner":                {caseHetzner, 1, 3600, 3900},
	} {
		for _, workers := range []int{16, 200} {
			paceRun(t, fmt.Sprint(name, "/", workers, " workers"), func(t *testing.T) {
				api := caseAPI(c.newAnswer())
				got := pacePool(workers, c.jobs, paceItems(t, paceVia(paceDefault(api))))
				caseEfficient(t, api, got, workers, time.Duration(float64(c.jobs-c.burst)/c.perSecond*float64(time.Second)))
			})
		}
	}
}

// caseSlots has five requests in flight at most, each of which takes 1 to 3 s.
func caseSlots(seed uint64) *paceAPI {
	r := rand.New(rand.NewPCG(seed, 1))
	var busyUntil [5]time.Duration
	var work time.Duration
	api := caseAPI(func(_ *http.Request, now time.Duration) (int, []string) {
		for slot, until := range busyUntil {
			if until <= now {
				work = time.Second + time.Duration(r.Int64N(int64(2*time.Second)))
				busyUntil[slot] = now + work
				return http.StatusOK, nil
			}
		}
		return http.StatusTooManyRequests, nil
	})
	api.work = func() time.Duration { return work }
	return api
}

func TestCapOnRequestsInFlightIsFound(t *testing.T) {
	for _, workers := range []int{16, 200} {
		paceDraws(t, 3, func(t *testing.T, seed uint64) {
			const jobs = 500
			api := caseSlots(seed)
			got := pacePool(workers, jobs, paceItems(t, paceVia(paceDefault(api))))
			caseEfficient(t, api, got, workers, jobs*(2*time.Second+caseRTT)/5)
		})
	}
}

// This is not seeded, because the refusals have to be taken in on several processors.
func TestCapIsFoundFromRefusalsThatComeTogether(t *testing.T) {
	for range 30 {
		synctest.Test(t, func(t *testing.T) {
			api := caseSlots(1)
			api.skewed = false
			rt := retry.Custom(api)
			time.AfterFunc(caseRTT+time.Microsecond, func() {
				if s := rt.Stats(); len(s.Paces) != 1 || s.Paces[0].MaxInFlight != 5 {
					t.Errorf("after the first wave: %v", s)
				}
			})
			pacePool(16, 16, paceItems(t, paceVia(rt)))
		})
	}
}

func TestLongRefusalIsNotHammered(t *testing.T) {
	const jobs, end = 12_000, 30 * time.Minute
	for name, patience := range map[string]time.Duration{"by default": 0, "with MaxRetryAfter": time.Hour} {
		paceRun(t, name, func(t *testing.T) {
			api := caseAPI(func(_ *http.Request, now time.Duration) (int, []string) {
				if now >= end {
					return http.StatusOK, nil
				}
				return http.StatusForbidden, caseAllowance("X-RateLimit-", 5000, 0, caseEpochUp(end-now))
			})
			got := pacePool(20, jobs, paceItems(t, paceVia(&retry.Transport{Transport: api, Policy: retry.Policy{MaxRetryAfter: patience}})))
			refused, busiest := api.between(0, end), 0
			for from := time.Duration(0); from < end; from += 10 * time.Second {
				busiest = max(busiest, api.between(from, from+10*time.Second))
			}
			t.Logf("%d refusals, at most %d in 10s; %v", refused, busiest, got)
			if busiest > 130 || refused > jobs || patience > 0 && (got.lost() > 0 || refused > 40) {
				t.Error("want about ten a second at most, and only probes from calls that may wait it out")
			}
		})
	}
}

func TestWhichAttemptsCount(t *testing.T) {
	for name, c := range map[string]struct {
		maxAttempts  int
		statuses     string // one for each attempt; the last repeats
		sent, status int
	}{
		"five failures":                       {0, "500", 5, 500},
		"refusals do not count":               {0, "429 429 429 500 429 500 429 500 429 500 200", 11, 200},
		"failures between refusals do":        {0, "429 500 429 500 429 500 429 500 429 500 200", 10, 500},
		"twenty in all":                       {0, "429", 20, 429},
		"a 503 counts when nothing is served": {0, "503", 5, 503},
		"MaxAttempts bounds refusals":         {5, "429", 5, 429},
	} {
		for entry, newSender := range paceEntries {
			paceRun(t, name+"/"+entry, func(t *testing.T) {
				statuses := strings.Fields(c.statuses)
				api := newPaceAPI(nil)
				api.answer = func(*http.Request, time.Duration) (int, []string) {
					status, _ := strconv.Atoi(statuses[min(len(api.sent), len(statuses)-1)])
					return status, nil
				}
				got := paceItems(t, newSender(api, retry.Policy{MaxAttempts: c.maxAttempts}))(0)
				// A refused call may run out of time just before it runs out of attempts.
				if n := len(api.sent); got.status != c.status || n > c.sent || n < c.sent && (c.sent != 20 || time.Since(api.start) < time.Minute) {
					t.Errorf("got %d after %d attempts and %v, want %d after %d", got.status, n, time.Since(api.start), c.status, c.sent)
				}
			})
		}
	}
}

func TestFirstCallEverOutlastsAMinutesWindow(t *testing.T) {
	for entry, newSender := range paceEntries {
		paceRun(t, entry, func(t *testing.T) {
			api := newPaceAPI(paceOutage(0, time.Minute, http.StatusTooManyRequests)())
			if got := pacePool(1, 1, paceItems(t, newSender(api, retry.Policy{}))); got.lost() > 0 || got.span() > 70*time.Second {
				t.Error(got)
			}
		})
	}
}

func TestA503DoesNotCountWhileOthersAreServed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		refusals := 0
		rt := paceDefault(newPaceAPI(func(req *http.Request, _ time.Duration) (int, []string) {
			if req.URL.String() != paceItem(10) || refusals == 7 {
				return http.StatusOK, nil
			}
			refusals++
			return http.StatusServiceUnavailable, nil
		}))
		if got := paceStream(5, 30*time.Second, paceItems(t, paceVia(rt))); got.lost() > 0 {
			t.Errorf("gave up after %d refusals", refusals)
		}
	})
}

func TestWaitingIsDecidedOnArrival(t *testing.T) {
	for entry, newSender := range paceEntries {
		paceRun(t, entry, func(t *testing.T) {
			api := newPaceAPI(caseBucket(10, 2, http.StatusTooManyRequests))
			send := newSender(api, retry.Policy{})
			var batch sync.WaitGroup
			defer batch.Wait()
			batch.Go(func() {
				if got := pacePool(100, 800, paceItems(t, send)); got.lost() > 0 {
					t.Errorf("with no deadline: %v", got)
				}
			})
			time.Sleep(30 * time.Second) // the queue is now some 10 s long
			once := retry.WithPolicy(t.Context(), retry.Policy{MaxAttempts: 1})
			call := func(send paceSender) paceResult {
				return pacePool(1, 1, func(int) paceResult { return send(paceRequest(once, "GET", paceItem(9999))) })[0]
			}
			if got := call(paceWithin(time.Minute, send)); got.took < 5*time.Second || got.status == 0 {
				t.Errorf("with time to wait its turn: %d, %v after %v", got.status, got.err, got.took)
			}
			if got := call(paceWithin(3*time.Second, send)); got.took > time.Second || got.status == 0 {
				t.Errorf("with no time for its turn: %d, %v after %v", got.status, got.err, got.took)
			}
		})
	}
}

func TestRetriesThatCannotWaitPayTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := caseAPI(caseBucket(20, 20, http.StatusTooManyRequests))
		got := paceStream(100, 20*time.Second, paceItems(t, paceWithin(2*time.Second, paceVia(paceDefault(api)))))
		unanswered := got.where(func(r paceResult) bool { return r.status == 0 })
		t.Logf("%d attempts, %d calls with no answer; %v", len(api.sent), len(unanswered), got)
		if len(api.sent) > len(got)*11/10 || len(got)-got.lost() < 380 || len(unanswered) > len(got)/100 {
			t.Error("want at most a tenth more attempts than calls, the limit's 400 served, and an answer for nearly all")
		}
	})
}

func TestBrokenResourceLeavesItsNeighboursTheirRetries(t *testing.T) {
	healthy := func(i int) string { return fmt.Sprint("/v1/items/", i) }
	for name, broken := range map[string]func(int) string{
		"URL":   func(int) string { return "/v1/items/broken" },
		"route": func(i int) string { return fmt.Sprint("/v1/broken/", i) },
		"tail":  func(i int) string { return fmt.Sprint("/v1/items/", i, "/broken") },
	} {
		for _, status := range []int{http.StatusInternalServerError, http.StatusServiceUnavailable} {
			t.Run(fmt.Sprint(name, "/", status), func(t *testing.T) {
				caseUnharmed(t, func(t *testing.T, rt *retry.Transport) paceResults {
					// One neighbour in five fails once, and the broken resource gets nine calls in ten.
					seen := map[string]bool{}
					rt.Transport = caseAPI(func(req *http.Request, _ time.Duration) (int, []string) {
						path := req.URL.Path
						stumbles := !seen[path] && len(seen)%5 == 4
						if strings.Contains(path, "broken") {
							return status, nil
						}
						seen[path] = true
						return paceIf(stumbles, status), nil
					})
					got := paceStream(40, 30*time.Second, func(i int) paceResult {
						path := broken(i)
						if i%10 == 0 {
							path = healthy(i)
						}
						return paceVia(rt)(paceRequest(t.Context(), "GET", "https://api.example"+path))
					}).where(func(r paceResult) bool { return r.job%10 == 0 })
					if got.lost() > 0 {
						t.Errorf("neighbours: %v", got)
					}
					return got
				})
			})
		}
	}
}

func TestEveryEntryFindsTheLimit(t *testing.T) {
	for entry, newSender := range paceEntries {
		for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
			t.Run(fmt.Sprint(entry, "/", status), func(t *testing.T) {
				for _, skewed := range []bool{true, false} {
					paceRun(t, fmt.Sprint("skewed ", skewed), func(t *testing.T) {
						api := caseAPI(caseBucket(20, 10, status))
						api.skewed = skewed
						got := pacePool(16, 610, paceItems(t, newSender(api, retry.Policy{})))
						caseEfficient(t, api, got, 16, 30*time.Second)
					})
				}
			})
		}
	}
}
