package retry_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
)

const hedgeAfter, hedgeFast, hedgeSlow = 50 * time.Millisecond, 20 * time.Millisecond, 900 * time.Millisecond

// hedgeIn answers after d, unless the request is cancelled first.
func hedgeIn(d time.Duration, answer httpHandler) httpHandler {
	return func(n int, w http.ResponseWriter, r *http.Request) {
		select {
		case <-time.After(d):
			answer(n, w, r)
		case <-r.Context().Done():
		}
	}
}

// hedgeRun returns the 99th percentile of the calls' times, and the attempts beyond one for each.
func hedgeRun(t *testing.T, workers, calls int, slow func(n int) bool) (p99 time.Duration, extra int) {
	var mu sync.Mutex // guards slow and times
	var times []time.Duration
	stub := &httpStub{handle: func(n int, w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		d := map[bool]time.Duration{false: hedgeFast, true: hedgeSlow}[slow(n)]
		mu.Unlock()
		hedgeIn(d, httpStatus(200, "ok"))(n, w, r)
	}}
	rt := &retry.Transport{Transport: stub, HedgeAfter: hedgeAfter}
	httpBatch(workers, calls, func(int) {
		start := time.Now()
		httpGet(t, rt, httpURL).want(t, 200, "ok")
		mu.Lock()
		defer mu.Unlock()
		times = append(times, time.Since(start))
	})
	slices.Sort(times)
	return times[calls*99/100], int(stub.hits.Load()) - calls
}

func TestHedgingCutsTheTail(t *testing.T) {
	for _, workers := range []int{1, 16, 1000} {
		synctest.Test(t, func(t *testing.T) {
			const calls = 3000
			rng := rand.New(rand.NewPCG(3, 3))
			p99, extra := hedgeRun(t, workers, calls, func(int) bool { return rng.IntN(100) < 4 })
			t.Logf("%d workers: 99th percentile %v, %.1f%% more attempts", workers, p99, 100*float64(extra)/calls)
			if p99 >= 120*time.Millisecond || extra > calls*6/100 {
				t.Fail()
			}
		})
	}
}

func TestHedgingAddsATenthAtMost(t *testing.T) {
	for _, c := range []struct{ workers, calls, fastFirst, most int }{
		{1, 100, 0, 10}, {16, 1000, 0, 100}, {1000, 1000, 0, 100},
		{16, 2500, 2000, 60}, // it has not saved up for a burst
	} {
		synctest.Test(t, func(t *testing.T) {
			_, extra := hedgeRun(t, c.workers, c.calls, func(n int) bool { return n > c.fastFirst })
			t.Logf("%+v: %d copies", c, extra)
			if extra > c.most || extra == 0 {
				t.Fail()
			}
		})
	}
}

func TestFirstGoodAnswerWins(t *testing.T) {
	const ms = time.Millisecond
	first, second, bad := httpStatus(200, "first"), httpStatus(200, "second"), httpStatus(503, "bad")
	for name, c := range map[string]struct {
		answers []httpHandler
		want    string
		took    time.Duration
	}{
		"no need":           {[]httpHandler{hedgeIn(49*ms, first)}, "first", 49 * ms},
		"the copy":          {[]httpHandler{hedgeIn(900*ms, first), hedgeIn(10*ms, second)}, "second", 60 * ms},
		"the original":      {[]httpHandler{hedgeIn(70*ms, first), hedgeIn(900*ms, second)}, "first", 70 * ms},
		"a 404 is good":     {[]httpHandler{hedgeIn(900*ms, first), httpStatus(404, "gone")}, "gone", 50 * ms},
		"a bad copy":        {[]httpHandler{hedgeIn(900*ms, first), bad}, "first", 900 * ms},
		"a bad original":    {[]httpHandler{hedgeIn(60*ms, bad), hedgeIn(50*ms, second)}, "second", 100 * ms},
		"both bad, a retry": {[]httpHandler{hedgeIn(60*ms, bad), bad, second}, "second", 61 * ms},
	} {
		loopRun(t, name, func(t *testing.T) {
			stub := &httpStub{handle: httpInTurn(c.answers...)}
			rt, start := httpTransport(stub), time.Now()
			rt.HedgeAfter, rt.Policy = hedgeAfter, retry.Policy{Base: ms, Jitter: retry.NoJitter}
			if got := httpGet(t, rt, httpURL); got.body != c.want || time.Since(start) != c.took {
				t.Errorf("got %+v after %v", got, time.Since(start))
			}
			httpCount(t, "sends", &stub.hits, len(c.answers))
		})
	}
}

func TestWhatIsHedged(t *testing.T) {
	for name, c := range map[string]struct {
		method, body string
		header       []string
		change       func(*retry.Transport)
		sends        int
	}{
		"HEAD":              {method: "HEAD", sends: 2},
		"PUT":               {method: "PUT", sends: 1},
		"DELETE":            {method: "DELETE", sends: 1},
		"a keyed POST":      {method: "POST", header: []string{"Idempotency-Key", "k"}, sends: 1},
		"a GET with a body": {body: "data", sends: 1},
		"an upgrade":        {header: []string{"Upgrade", "websocket"}, sends: 1},
		"within a quota":    {change: func(rt *retry.Transport) { rt.Limiter = retry.NewQuota(time.Hour, 2) }, sends: 2},
		"past a quota":      {change: func(rt *retry.Transport) { rt.Limiter = retry.NewQuota(time.Hour, 1) }, sends: 1},
		"with no slot":      {change: func(rt *retry.Transport) { rt.MaxInFlight = 1 }, sends: 1},
		"nested":            {change: func(rt *retry.Transport) { rt.Transport = httpTransport(rt.Transport) }, sends: 2},
	} {
		loopRun(t, name, func(t *testing.T) {
			stub := &httpStub{handle: hedgeIn(hedgeSlow, httpStatus(200, ""))}
			rt, start := &retry.Transport{Transport: stub, HedgeAfter: hedgeAfter}, time.Now()
			if c.change != nil {
				c.change(rt)
			}
			httpDo(rt, httpRequest(t, c.method, httpURL, httpPayload(c.body), c.header...)).want(t, 200, "")
			if took := time.Since(start); took != hedgeSlow {
				t.Errorf("took %v", took)
			}
			time.Sleep(time.Minute)
			httpCount(t, "sends", &stub.hits, c.sends)
		})
	}
}

func TestHedgingCancelsTheLoser(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		var cancelled atomic.Int32
		s := httpServe(t, proto, httpInTurn(func(n int, w http.ResponseWriter, r *http.Request) { httpHang(n, w, r); cancelled.Add(1) }, httpStatus(200, "ok")))
		httpGet(t, &retry.Transport{Transport: s.base, HedgeAfter: time.Millisecond}, s.URL).want(t, 200, "ok")
		httpEventually(t, "the loser is cancelled", func() bool { return cancelled.Load() == 1 })
	})
}

func TestHedgingClosesALoserThatAnswersAnyway(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		late := &httpBody{Reader: httpFiller{}}
		var sends atomic.Int32
		rt := &retry.Transport{HedgeAfter: hedgeAfter, MaxInFlight: 2, Transport: httpFunc(func(*http.Request) (*http.Response, error) {
			if sends.Add(1) == 1 {
				time.Sleep(hedgeSlow)
				return &http.Response{StatusCode: http.StatusOK, Body: late}, nil
			}
			return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(httpPayload("ok"))}, nil
		})}
		httpGet(t, rt, httpURL).want(t, 200, "ok")
		time.Sleep(hedgeSlow)
		httpCount(t, "closes", &late.closes, 1)
		for range rt.MaxInFlight { // a lost slot deadlocks the bubble
			if _, err := rt.RoundTrip(httpRequest(t, "GET", httpURL, nil)); err != nil {
				t.Error(err)
			}
		}
	})
}

func TestHedgedCopiesHaveHeadersOfTheirOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stub := &httpStub{handle: hedgeIn(hedgeSlow, httpStatus(200, ""))}
		rt := &retry.Transport{HedgeAfter: hedgeAfter, Transport: httpFunc(func(req *http.Request) (*http.Response, error) {
			req.Header.Add("Signature", "s") // against the rules for a RoundTripper, but common
			if n := len(req.Header["Signature"]); n != 1 {
				t.Errorf("a copy has %d signatures", n)
			}
			return stub.RoundTrip(req)
		})}
		httpGet(t, rt, httpURL).want(t, 200, "")
		httpCount(t, "sends", &stub.hits, 2)
	})
}

func TestHedgingPanicsInTheCaller(t *testing.T) {
	for name, rt := range map[string]*retry.Transport{
		"the transport": {Transport: &httpStub{handle: httpInTurn(httpHang, httpAbort)}},
		"the limiter": {Transport: &httpStub{handle: httpHang}, Limiter: retry.PerKey(func(string) retry.RateLimiter {
			waits := 0
			return limiterFunc(func(context.Context) error {
				if waits++; waits == 2 {
					panic(http.ErrAbortHandler)
				}
				return nil
			})
		})},
	} {
		loopRun(t, name, func(t *testing.T) {
			defer func() {
				if got := fmt.Sprint(recover()); got != http.ErrAbortHandler.Error() {
					t.Errorf("recovered %s", got)
				}
			}()
			rt.HedgeAfter = hedgeAfter
			// An attempt that was left running would deadlock the bubble.
			httpDo(rt, httpRequest(t, "GET", httpURL, nil).WithContext(context.Background()))
		})
	}
}
