package retry_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sim"
)

const maxWait = 50 * time.Millisecond

var maxWaitPolicy = retry.Policy{MaxWait: maxWait}

// maxWaitEach runs test under each way into the library, against a server of its own.
func maxWaitEach(t *testing.T, name string, newAnswer func() paceAnswer, test func(*testing.T, *paceAPI, paceSender)) {
	t.Helper()
	for entry, newSender := range paceEntries {
		paceRun(t, name+"/"+entry, func(t *testing.T) {
			api := newPaceAPI(newAnswer())
			api.skewed = true
			test(t, api, newSender(api, maxWaitPolicy))
		})
	}
}

// paceOutage answers with status for a while, and otherwise serves.
func paceOutage(from, to time.Duration, status int) func() paceAnswer {
	return func() paceAnswer {
		return func(_ *http.Request, now time.Duration) (int, []string) {
			return paceIf(from <= now && now < to, status), nil
		}
	}
}

// maxWaitOverload calls at four times the limit, of which the share least must be served.
func maxWaitOverload(t *testing.T, api *paceAPI, send paceSender, limit float64, length time.Duration, least float64) {
	t.Helper()
	got, allowed := paceStream(4*limit, length, paceItems(t, send)), limit*length.Seconds()
	served, sent := float64(len(got)-got.lost())/allowed, float64(len(api.sent))/allowed
	t.Logf("served %.2f of the limit, sent %.2f, p95 %v", served, sent, got.quantile(0.95))
	if served < least || sent > 1.2 || got.quantile(0.95) > 200*time.Millisecond {
		t.Errorf("want at least %v, at most 1.2, and at most 200ms", least)
	}
}

func TestMaxWaitShedsWhatIsOverTheLimit(t *testing.T) {
	for limit, length := range map[float64]time.Duration{2: 2 * time.Minute, 20: 30 * time.Second, 500: time.Duration(paceSize(3, 30)) * time.Second} {
		for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
			bucket := func() paceAnswer { return caseBucket(limit, max(2, int(limit/10)), status) }
			maxWaitEach(t, fmt.Sprint(limit, " a second, ", status), bucket, func(t *testing.T, api *paceAPI, send paceSender) {
				maxWaitOverload(t, api, send, limit, length, 0.9)
			})
		}
	}
}

func TestMaxWaitKeepsToACapThatIsOverfilledAtRandom(t *testing.T) {
	paceRun(t, "twice the limit", func(t *testing.T) {
		const calls = 1500 // the five slots serve 2.5 a second
		r, api := rand.New(rand.NewPCG(1, 1)), caseSlots(1)
		get := paceItems(t, paceEntries["Transport"](api, retry.Policy{MaxWait: 200 * time.Millisecond}))
		var all sync.WaitGroup
		for i := range calls {
			all.Go(func() { get(i) })
			time.Sleep(time.Duration(r.ExpFloat64() / 5 * float64(time.Second)))
		}
		all.Wait()
		if served, refused := api.statuses[http.StatusOK], api.statuses[http.StatusTooManyRequests]; served < calls*2/5 || refused > served/5 {
			t.Errorf("%d were served and %d refused", served, refused)
		}
	})
}

func TestMaxWaitShedsWhatIsOverAWindow(t *testing.T) {
	// A window of two is used less well: a turn that comes while nobody waits is lost.
	for limit, least := range map[int]float64{2: 0.65, 20: 0.9} {
		for name, answer := range map[string]paceAnswer{"fixed": caseWindow(limit, time.Second, caseSecondsUp), "sliding": caseHTTPRate(limit, time.Second)} {
			paceRun(t, fmt.Sprint(limit, " a second, ", name), func(t *testing.T) {
				api := caseAPI(answer)
				maxWaitOverload(t, api, paceEntries["Transport"](api, maxWaitPolicy), float64(limit), time.Minute, least)
			})
		}
	}
}

func TestMaxWaitBreaksTheCircuit(t *testing.T) {
	const from, to, timeout = 5 * time.Second, 45 * time.Second, 2 * time.Second
	for name, status := range map[string]int{"dead": paceDead, "silent": paceSilent, "500": 500, "503": 503} {
		for _, perSecond := range []float64{3, 30} {
			maxWaitEach(t, fmt.Sprint(name, ", ", perSecond, " a second"), paceOutage(from, to, status), func(t *testing.T, api *paceAPI, send paceSender) {
				got := paceStream(perSecond, to+12*time.Second, paceItems(t, paceWithin(timeout, send)))
				down := got.began(from+5*time.Second, to)
				quick := len(down.where(func(r paceResult) bool { return r.took <= maxWait }))
				probes := api.between(from+5*time.Second, to)
				failed := got.where(func(r paceResult) bool { return r.status != http.StatusOK })
				recovery := failed[len(failed)-1].at - to
				t.Logf("%d of %d failed at once, %d sent before and %d probes, the last failure began %v after the return",
					quick, len(down), api.between(from, from+5*time.Second), probes, recovery)
				if quick < len(down)*9/10 || probes > 25 || recovery > 7*time.Second {
					t.Error("want nine in ten, at most 25 probes, and at most 7s")
				}
			})
		}
	}
}

func TestMaxWaitRecoversFromALongOutage(t *testing.T) {
	const to = 15 * time.Minute
	for name, status := range map[string]int{"dead": paceDead, "silent": paceSilent, "503": 503} {
		paceRun(t, name, func(t *testing.T) {
			api := newPaceAPI(paceOutage(time.Second, to, status)())
			job := paceItems(t, paceWithin(2*time.Second, paceEntries["Transport"](api, maxWaitPolicy)))
			paceStream(2, to, job)
			if after := paceStream(50, 15*time.Second, job).began(7*time.Second, time.Hour); after.lost() > 0 {
				t.Errorf("from 7s after the return: %v", after)
			}
		})
	}
}

func TestMaxWaitSparesTheHealthy(t *testing.T) {
	type tag struct{}
	for name, request := range map[string]func(ctx context.Context, i int, broken bool) *http.Request{
		"route": func(ctx context.Context, i int, broken bool) *http.Request {
			return paceRequest(ctx, "GET", fmt.Sprintf("https://api.example/v1/%s/%d", map[bool]string{true: "reports", false: "items"}[broken], i))
		},
		"URL": func(ctx context.Context, i int, broken bool) *http.Request {
			return paceRequest(ctx, "GET", paceItem(map[bool]int{true: -1, false: i}[broken]))
		},
		"credential": func(ctx context.Context, i int, broken bool) *http.Request {
			req := paceRequest(ctx, "GET", paceItem(i))
			req.Header.Set("Authorization", fmt.Sprint(map[bool]int{true: -1, false: i % 7}[broken]))
			return req
		},
		"key": func(ctx context.Context, i int, broken bool) *http.Request {
			return paceRequest(retry.WithKey(ctx, fmt.Sprint(broken)), "GET", paceItem(i))
		},
	} {
		entries := []string{"Transport", "Client"}
		if name == "key" { // a function's calls differ in nothing else
			entries = append(entries, "Do", "Execute")
		}
		for _, entry := range entries {
			for _, status := range []int{500, 503, 429, paceSilent} {
				for _, share := range []float64{0.2, 0.9} {
					paceRun(t, fmt.Sprint(name, "/", entry, "/", status, " for ", share), func(t *testing.T) {
						api := newPaceAPI(func(req *http.Request, _ time.Duration) (int, []string) {
							return paceIf(req.Context().Value(tag{}) == true, status), nil
						})
						send := paceWithin(time.Second, paceEntries[entry](api, maxWaitPolicy))
						broken := func(i int) bool { return rand.New(rand.NewPCG(uint64(i), 1)).Float64() < share }
						got := paceStream(30, 10*time.Second, func(i int) paceResult {
							return send(request(context.WithValue(t.Context(), tag{}, broken(i)), i, broken(i)))
						})
						if healthy := got.where(func(r paceResult) bool { return !broken(r.job) }); healthy.lost() > 0 {
							t.Errorf("healthy calls: %v", healthy)
						}
						if shed := got.where(paceResult.overloaded); len(shed) < (got.lost())/3 {
							t.Errorf("only %d of %d broken calls were shed", len(shed), got.lost())
						}
					})
				}
			}
		}
	}
}

func TestMaxWaitShedsNothingForRandomFailures(t *testing.T) {
	for _, status := range []int{500, 503, 429, paceDead} {
		tenth := func() paceAnswer {
			r := rand.New(rand.NewPCG(1, 1))
			return func(*http.Request, time.Duration) (int, []string) { return paceIf(r.IntN(10) == 0, status), nil }
		}
		maxWaitEach(t, fmt.Sprint(status), tenth, func(t *testing.T, _ *paceAPI, send paceSender) {
			got := paceStream(50, time.Duration(paceSize(30, 600))*time.Second, paceItems(t, send))
			// Five failures in a row are bad luck, which may strike once.
			if shed := len(got.where(paceResult.overloaded)); shed > 0 || got.lost() > 1 {
				t.Errorf("%d were shed: %v", shed, got)
			}
		})
	}
}

func TestMaxWaitSendsOnlyProbesDuringALongRefusal(t *testing.T) {
	const end = 30 * time.Minute
	maxWaitEach(t, "429", func() paceAnswer { return paceClosedUntil(end) }, func(t *testing.T, api *paceAPI, send paceSender) {
		job := paceItems(t, send)
		got := slices.Concat(paceStream(50, 10*time.Second, job), paceStream(1, end-10*time.Second, job))
		t.Logf("%d sent for %d calls, %d in the first 10s", len(api.sent), len(got), api.between(0, 10*time.Second))
		if len(api.sent) > int(end/(7*time.Second)) || got.quantile(0.9) > maxWait+paceRTT {
			t.Errorf("want a probe every 7s at most, and the rest to fail at once: %v", got)
		}
		shed := got.began(time.Minute, 2*time.Minute).where(paceResult.overloaded)[0]
		if wait, _ := retry.RetryAfter(shed.err); (end - 10*time.Second - shed.at - wait).Abs() > 2*time.Second {
			t.Errorf("a call %v into the refusal was told to come back in %v", 10*time.Second+shed.at, wait)
		}
		if after := paceStream(50, 15*time.Second, job).began(7*time.Second, time.Hour); after.lost() > 0 {
			t.Errorf("from 7s after the end: %v", after)
		}
	})
}

func TestErrOverloadedEndsEveryLoop(t *testing.T) {
	maxWaitEach(t, "dead", paceOutage(0, time.Hour, paceDead), func(t *testing.T, api *paceAPI, send paceSender) {
		job := paceItems(t, send)
		paceStream(50, 5*time.Second, job)
		for job(0).took > 0 { // a probe was due
			continue
		}
		sent, start, runs := len(api.sent), time.Now(), 0
		call := func() error { runs++; return job(0).err }
		stubborn := retry.Policy{MaxAttempts: retry.Unlimited, RetryIf: func(error) bool { return true }}
		outer := &retry.Transport{
			Transport:   httpFunc(func(*http.Request) (*http.Response, error) { return nil, call() }),
			ShouldRetry: func(*http.Request, *http.Response, error) bool { return true },
		}
		for loop, err := range map[string]error{
			"Do":        retry.Do(t.Context(), stubborn, func() error { return retry.Retryable(call()) }),
			"Execute":   stubborn.Execute(t.Context(), func(context.Context) error { return fmt.Errorf("wrapped: %w", call()) }),
			"Transport": httpGet(t, outer, httpURL).err,
		} {
			if wait, ok := retry.RetryAfter(err); !errors.Is(err, retry.ErrOverloaded) || !ok || wait <= 0 || wait > 8*time.Second || retry.IsTransient(err) {
				t.Errorf("%s: got %v, with a RetryAfter of %v and IsTransient %v", loop, err, wait, retry.IsTransient(err))
			}
		}
		if runs != 3 || len(api.sent) != sent || time.Since(start) != 0 {
			t.Errorf("three loops made %d attempts and sent %d in %v", runs, len(api.sent)-sent, time.Since(start))
		}
	})
}

func TestShedRetryReturnsTheEarlierResponse(t *testing.T) {
	for _, status := range []int{http.StatusInternalServerError, http.StatusTooManyRequests} {
		maxWaitEach(t, fmt.Sprint(status), paceOutage(0, time.Hour, status), func(t *testing.T, api *paceAPI, send paceSender) {
			// All fifty are sent before any is answered.
			for _, r := range pacePool(50, 50, paceItems(t, send)) {
				if r.status != status {
					t.Fatalf("got %d, %v", r.status, r.err)
				}
			}
			if len(api.sent) > 60 {
				t.Errorf("%d attempts: the retries were not shed", len(api.sent))
			}
		})
	}
}

func TestMaxWaitBoundsAllOfACallsWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type held struct{}
		const longest = time.Second
		rt := &retry.Transport{
			Transport: paceBucket(20, http.StatusTooManyRequests),
			Policy:    retry.Policy{MaxWait: longest},
			OnWait:    func(ctx context.Context, d time.Duration) { *ctx.Value(held{}).(*time.Duration) += d },
		}
		waits := make([]time.Duration, 1600)
		paceStream(80, 20*time.Second, func(i int) paceResult {
			return paceVia(rt)(paceRequest(context.WithValue(t.Context(), held{}, &waits[i]), "GET", paceItem(i)))
		})
		if most := slices.Max(waits); most > longest || most < longest/2 {
			t.Errorf("the longest that a call was held is %v, want nearly %v", most, longest)
		}
	})
}

func TestMaxWaitOnRandomStreets(t *testing.T) {
	streets := sim.Families[slices.IndexFunc(sim.Families, func(f sim.Family) bool { return f.Name == "streets" })]
	var spared sim.Share
	var shedInAll, callsInAll int64
	for _, c := range streets.Cases(*simSeed, paceSize(21, streets.Draws), *simKind) {
		var shed, calls atomic.Int64
		client := func(server http.RoundTripper) http.RoundTripper {
			rt := &retry.Transport{Transport: server, Policy: maxWaitPolicy}
			return httpFunc(func(req *http.Request) (*http.Response, error) {
				resp, err := rt.RoundTrip(req)
				if sim.IsBystander(req) {
					calls.Add(1)
					if errors.Is(err, retry.ErrOverloaded) {
						shed.Add(1)
					}
				}
				return resp, err
			})
		}
		score := c.Play(t, client, func(http.RoundTripper) http.RoundTripper { return paceAlways(http.StatusOK) })
		spared.Of++
		if shed.Load() == 0 {
			spared.Count++
		} else {
			t.Logf("%d of %d bystanders were shed, and %.1f%% lost: %v", shed.Load(), calls.Load(), 100*score.Bystanders.Lost, c)
		}
		shedInAll, callsInAll = shedInAll+shed.Load(), callsInAll+calls.Load()
	}
	t.Logf("no bystander was shed in %v of streets; %d of %d were in all", spared, shedInAll, callsInAll)
	if spared.Fraction() < streets.MinUnharmed {
		t.Errorf("want at least %.0f%% of streets", 100*streets.MinUnharmed)
	}
}

func TestImpatientCallersDoNotBreakTheCircuit(t *testing.T) {
	maxWaitEach(t, "healthy", paceOutage(0, 0, 0), func(t *testing.T, _ *paceAPI, send paceSender) {
		patient, impatient := paceItems(t, send), paceItems(t, paceWithin(paceRTT/2, send))
		got := paceStream(100, 10*time.Second, func(i int) paceResult {
			if i%50 == 0 {
				return patient(i)
			}
			return impatient(i)
		})
		if shed := got.where(paceResult.overloaded); len(shed) > 0 {
			t.Errorf("%d calls were shed", len(shed))
		}
	})
}

func TestOneSlowAnswerDoesNotHideSilence(t *testing.T) {
	maxWaitEach(t, "silent", paceOutage(30*time.Second, time.Hour, paceSilent), func(t *testing.T, api *paceAPI, send paceSender) {
		paceStream(10, time.Second, paceItems(t, send))
		api.work = func() time.Duration { return 30 * time.Second }
		paceItems(t, send)(0)
		if late := paceStream(30, 10*time.Second, paceItems(t, paceWithin(time.Second, send))).began(5*time.Second, time.Hour); len(late.where(paceResult.overloaded)) < len(late)*9/10 {
			t.Errorf("too few were shed: %v", late)
		}
	})
}

func TestImpatientProbesDoNotKeepTheCircuitOpen(t *testing.T) {
	maxWaitEach(t, "dead", paceOutage(0, 10*time.Second, paceDead), func(t *testing.T, _ *paceAPI, send paceSender) {
		patient, impatient := paceItems(t, send), paceItems(t, paceWithin(paceRTT/2, send))
		got := paceStream(100, 25*time.Second, func(i int) paceResult {
			if i%97 == 96 {
				return patient(i)
			}
			return impatient(i)
		})
		if shed := got.began(17*time.Second, time.Hour).where(paceResult.overloaded); len(shed) > 0 {
			t.Errorf("%d calls were shed from 7s after the return", len(shed))
		}
	})
}
