package retry_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// statsWatch reads stats from several goroutines until stop is called. No reading may
// contradict itself or the one before.
func statsWatch(t *testing.T, stats func() retry.Stats) (stop func()) {
	var stopped atomic.Bool
	var readers sync.WaitGroup
	for range 3 {
		readers.Go(func() {
			for last := stats(); !stopped.Load(); time.Sleep(5 * paceRTT) { // at the instants when answers come
				s := stats()
				if s.Attempts < last.Attempts || s.Retries < last.Retries || s.Throttled < last.Throttled || s.GaveUp < last.GaveUp ||
					s.Retries+s.Hedges > s.Attempts || s.Throttled > s.Attempts || s.Overloaded > s.GaveUp || s.Waiting < 0 {
					t.Errorf("read %v after %v", s, last)
				}
				last = s
			}
		})
	}
	return func() { stopped.Store(true); readers.Wait() }
}

func TestStatsAreExact(t *testing.T) {
	for entry, newSender := range paceEntries {
		for name, policy := range map[string]retry.Policy{"default": {}, "two attempts": {MaxAttempts: 2}, "MaxWait": maxWaitPolicy} {
			loopRun(t, entry+"/"+name, func(t *testing.T) {
				r, limit, reached := rand.New(rand.NewPCG(1, 1)), caseBucket(30, 5, http.StatusTooManyRequests), map[string]bool{}
				api := newPaceAPI(func(req *http.Request, now time.Duration) (int, []string) {
					reached[req.URL.Path] = true
					if r.IntN(5) == 0 || 4*time.Second < now && now < 6*time.Second {
						return []int{http.StatusBadGateway, paceDead}[r.IntN(2)], nil
					}
					return limit(req, now)
				})
				policy.Pacer = new(retry.Pacer)
				stop := statsWatch(t, policy.Pacer.Stats)
				got := paceStream(50, 8*time.Second, paceItems(t, newSender(api, policy)))
				stop()
				s := policy.Pacer.Stats()
				want := retry.Stats{
					Attempts: uint64(len(api.sent)), Retries: uint64(len(api.sent) - len(reached)),
					Throttled: uint64(api.statuses[http.StatusTooManyRequests]), GaveUp: uint64(got.lost()),
					Overloaded: uint64(len(got.where(paceResult.overloaded))), Paces: s.Paces,
				}
				if entry == "Transport" && s.Overloaded > want.Overloaded { // a shed retry returns its earlier response, and no error
					want.Overloaded = min(s.Overloaded, want.GaveUp)
				}
				if s.LogValue().String() != want.LogValue().String() || s.Retries == 0 || s.Throttled == 0 {
					t.Errorf("got %v, want %v", s.LogValue(), want.LogValue())
				}
			})
		}
	}
}

func TestTransportsThatShareAPacerCountApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := retry.Policy{Pacer: new(retry.Pacer)}
		api := newPaceAPI(caseBucket(10, 1, http.StatusTooManyRequests))
		busy, idle := &retry.Transport{Transport: api, Policy: policy}, &retry.Transport{Transport: paceAlways(200), Policy: policy}
		unpaced := &retry.Transport{Transport: paceAlways(429), Policy: policy, DisablePacing: true}
		pacePool(8, 50, paceItems(t, paceVia(busy)))
		httpGet(t, idle, httpURL)
		httpGet(t, unpaced, httpURL)
		sent := uint64(len(api.sent))
		if a, b, both := busy.Stats(), idle.Stats(), policy.Pacer.Stats(); a.Attempts != sent || b.Attempts != 1 || both.Attempts != sent+1 || len(b.Paces) != 1 {
			t.Errorf("%d and 1 were sent; got %v, and %v, and together %v", sent, a, b, both)
		}
		if s := unpaced.Stats(); s.String() != "5 attempts, 4 retries, 5 throttled, 1 gave up, 0 waiting" {
			t.Errorf("with DisablePacing: %v", s)
		}
	})
}

func TestStatsCountWhoeverIsWaiting(t *testing.T) {
	const callers = 15
	for name, c := range map[string]struct {
		rt      func() *retry.Transport
		waiting int
	}{
		"for the pace": {func() *retry.Transport { return retry.Custom(newPaceAPI(paceClosedUntil(time.Minute))) }, callers},
		"for a limiter": {func() *retry.Transport {
			return retry.Custom(paceAlways(200), rate.NewLimiter(rate.Every(time.Minute), 1))
		}, callers - 1},
		"for a slot": {func() *retry.Transport {
			return &retry.Transport{Transport: newPaceAPI(caseAlways(paceSilent)), MaxInFlight: 5}
		}, callers - 5},
		"in a backoff": {func() *retry.Transport {
			return &retry.Transport{Transport: newPaceAPI(paceClosedUntil(time.Minute)), DisablePacing: true}
		}, callers},
	} {
		loopRun(t, name, func(t *testing.T) {
			rt, ctx := c.rt(), limiterCancelIn(t.Context(), 30*time.Second)
			time.AfterFunc(29*time.Second, func() {
				if s := rt.Stats(); s.Waiting != c.waiting {
					t.Errorf("got %v, want %d waiting", s, c.waiting)
				}
			})
			paceStream(1, callers*time.Second, func(i int) paceResult { return paceVia(rt)(paceRequest(ctx, "GET", paceItem(i))) })
			if s := rt.Stats(); s.Waiting != 0 || s.GaveUp != 0 {
				t.Errorf("once all were cancelled: %v", s)
			}
		})
	}
}

func TestStatsSayWhatEachScopeIsHeldTo(t *testing.T) {
	const at = 30 * time.Second
	for reason, c := range map[string]struct {
		api   func() *paceAPI
		right func(p retry.Pace) bool
	}{
		"rate": {
			func() *paceAPI { return newPaceAPI(caseBucket(10, 5, http.StatusTooManyRequests)) },
			func(p retry.Pace) bool { return 8 < p.Rate && p.Rate < 13 && p.Waiting > 10 && p.Until.IsZero() },
		},
		"concurrency": {
			func() *paceAPI { return caseSlots(1) },
			func(p retry.Pace) bool { return 5 <= p.MaxInFlight && p.MaxInFlight <= 6 && p.Rate == 0 },
		},
		"refused": {
			func() *paceAPI { return newPaceAPI(paceOutage(0, time.Hour, http.StatusTooManyRequests)()) },
			func(p retry.Pace) bool { return 0 <= time.Until(p.Until) && time.Until(p.Until) <= 8*time.Second },
		},
		"allowance": {
			func() *paceAPI { return newPaceAPI(caseWindow(100, time.Minute, caseSecondsUp)) },
			func(p retry.Pace) bool { return (time.Until(p.Until)-at).Abs() <= 3*time.Second && p.Waiting > 10 },
		},
		"failing": {
			func() *paceAPI { return newPaceAPI(caseAlways(http.StatusBadGateway)) },
			func(p retry.Pace) bool { return 0 <= time.Until(p.Until) && time.Until(p.Until) <= 8*time.Second },
		},
	} {
		paceRun(t, reason, func(t *testing.T) {
			api := c.api()
			api.skewed = true
			rt, ctx := retry.Custom(api), limiterCancelIn(t.Context(), at+time.Second)
			time.AfterFunc(at+time.Millisecond, func() {
				if s := rt.Stats(); len(s.Paces) != 1 || s.Paces[0].Scope != "GET api.example /v1/items/*" || s.Paces[0].Reason != reason || !c.right(s.Paces[0]) {
					t.Errorf("at %v: %v", time.Now().Format(time.TimeOnly), s)
				}
			})
			pacePool(20, 1000, func(i int) paceResult { return paceVia(rt)(paceRequest(ctx, "GET", paceItem(i))) })
			time.Sleep(time.Hour)
			if s := rt.Stats(); len(s.Paces) > 0 {
				t.Errorf("an hour later: %v", s)
			}
		})
	}
}

// statsForms returns s in each way that it is likely to be printed.
func statsForms(s retry.Stats) string {
	var out strings.Builder
	fmt.Fprintf(&out, "%v %+v %#v\n", s, s, s)
	slog.New(slog.NewTextHandler(&out, nil)).Info("", "retry", s)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "retry", s)
	_ = json.NewEncoder(&out).Encode(s)
	return out.String()
}

func TestStatsHoldNoSecret(t *testing.T) {
	for _, secret := range []string{
		"bot123456:ABC-DEF1234ghIkl", "T0B1XyZsecretXyZ", "9f86d081884c7d65", "deadbeefdeadbeefdeadbeef", "123e4567-e89b-12d3-a456-426614174000",
		"eyJhbGciOi.eyJzdWIiOi.SflKxw", "sk_live_abcdefghijklmnopqrstuvwx", "ann@mail.example", "4242424242424242", "hunter2", "qzkxwvjhgtrplmnb",
	} {
		for _, status := range []int{http.StatusTooManyRequests, http.StatusBadGateway} {
			loopRun(t, fmt.Sprint(secret, "/", status), func(t *testing.T) {
				rt := retry.Custom(newPaceAPI(caseAlways(status, "X-RateLimit-Bucket", secret)))
				url := strings.ReplaceAll("https://$:$@api.example/v1/$/hooks/a/b/c/d/e/$?token=$&$#$", "$", strings.ReplaceAll(secret, "@", "%40"))
				got := pacePool(30, 30, func(int) paceResult {
					req := paceRequest(retry.WithKey(t.Context(), secret), "GET", url)
					req.Header = http.Header{"Authorization": {"Bearer " + secret}, "X-Api-Key": {secret}, "Cookie": {secret}}
					return paceVia(rt)(req)
				})
				s := rt.Stats()
				if text := statsForms(s) + fmt.Sprint(got[0].err); len(s.Paces) != 1 || s.Paces[0].Scope != "GET api.example /v1/*/hooks/a/b/c/d/*" || strings.Contains(text, secret) {
					t.Errorf("got %s", text)
				}
			})
		}
	}
}

func TestStatsAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := &retry.Transport{Transport: newPaceAPI(caseAlways(http.StatusTooManyRequests)), Policy: retry.Policy{MaxAttempts: 1}}
		long := strings.Repeat("a", 2000)
		pacePool(1500, 1500, func(i int) paceResult {
			return paceVia(rt)(paceRequest(t.Context(), long, fmt.Sprint("https://h", i/5, long, strings.Repeat("/abcdefghijklmno-abcdefghijkl", 50))))
		})
		if s := rt.Stats(); len(s.Paces) != 100 || len(s.String()) > 64<<10 {
			t.Errorf("300 scopes gave %d Paces, which print in %d bytes", len(s.Paces), len(s.String()))
		}
	})
}

func TestStatsPrintReadably(t *testing.T) {
	s := retry.Stats{Attempts: 120, Retries: 7, Hedges: 2, Throttled: 5, GaveUp: 3, Overloaded: 1, Waiting: 12, Paces: []retry.Pace{
		{Scope: "POST a.example /v1/*", Reason: "rate", Rate: 9.8765, Waiting: 8},
		{Scope: "GET b.example /", Reason: "concurrency", MaxInFlight: 5, Waiting: 4},
		{Scope: "GET c.example /", Reason: "refused", Until: time.Date(2000, 1, 1, 12, 30, 0, 0, time.UTC)},
	}}
	const (
		paced, capped, held = "POST a.example /v1/*: rate 9.88/s, 8 waiting", "GET b.example /: concurrency 5, 4 waiting", "GET c.example /: refused until 12:30:00, 0 waiting"
		printed             = "120 attempts, 7 retries, 5 throttled, 3 gave up, 12 waiting; " + paced + "; " + capped + "; " + held
		logged              = `level=INFO msg=api s.attempts=120 s.retries=7 s.hedges=2 s.throttled=5 s.gave_up=3 s.overloaded=1 s.waiting=12 ` +
			`s.paces.0="` + paced + `" s.paces.1="` + capped + `" s.paces.2="` + held + "\"\n"
	)
	if got := fmt.Sprint(s); got != printed {
		t.Errorf("printed %s", got)
	}
	var out strings.Builder
	slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{ReplaceAttr: withoutTime})).Info("api", "s", s)
	if out.String() != logged {
		t.Errorf("logged %s", out.String())
	}
}

func TestNoHedgeWhileItsScopeIsInTrouble(t *testing.T) {
	type copies struct{}
	for name, newTrouble := range map[string]func() paceAnswer{
		"paced":   func() paceAnswer { return caseBucket(5, 2, http.StatusTooManyRequests) },
		"refused": func() paceAnswer { return caseAlways(http.StatusTooManyRequests) },
		"failing": func() paceAnswer { return caseAlways(http.StatusBadGateway) },
		"silent":  func() paceAnswer { return caseAlways(paceSilent) },
	} {
		loopRun(t, name, func(t *testing.T) {
			// Every answer is slow enough for a copy, and the other host earns a budget for them.
			trouble, hedged := newTrouble(), map[string]int{}
			api := newPaceAPI(func(req *http.Request, now time.Duration) (int, []string) {
				if req.URL.Host == "api.example" {
					return trouble(req, now)
				}
				return http.StatusOK, nil
			})
			api.rtt = 100 * time.Millisecond
			var mu sync.Mutex // guards hedged
			rt := &retry.Transport{HedgeAfter: 50 * time.Millisecond, AttemptTimeout: time.Second, Policy: retry.Policy{MaxAttempts: 1}}
			rt.Transport = httpFunc(func(req *http.Request) (*http.Response, error) {
				if req.Context().Value(copies{}).(*atomic.Int32).Add(1) > 1 {
					mu.Lock()
					hedged[fmt.Sprint(req.URL.Host, " ", time.Since(api.start) > 3*time.Second)]++
					hedged["all"]++
					mu.Unlock()
				}
				return api.RoundTrip(req)
			})
			paceStream(20, 20*time.Second, func(i int) paceResult {
				url := []string{paceItem(i), httpURL}[i%2]
				return paceVia(rt)(paceRequest(context.WithValue(t.Context(), copies{}, new(atomic.Int32)), "GET", url))
			})
			synctest.Wait()
			if s := rt.Stats(); hedged["api.example true"] > 0 || hedged["api.invalid true"] == 0 || s.Hedges != uint64(hedged["all"]) || s.Attempts != uint64(len(api.sent)) {
				t.Errorf("copies by host, and by whether the trouble was known: %v; %d sent; %v", hedged, len(api.sent), s.LogValue())
			}
		})
	}
}
