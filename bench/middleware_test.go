package bench

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-chi/chi/v5/middleware"
	"github.com/go-chi/httprate"
	"github.com/throttled/throttled/v2"
	"github.com/throttled/throttled/v2/store/memstore"

	"github.com/retry/retry/internal/sim"
)

// A middlewareLimit is a limit that real Go middleware enforces.
type middlewareLimit struct {
	name   string
	wrap   func(t *testing.T, next http.Handler) http.Handler
	told   sim.Client
	work   time.Duration // the mean time of an answer, which may be half as short or long again
	jobs   int
	atOnce bool // it also gets a batch in which each caller has one job
}

// httprateLimit is a sliding counter. Its reset is rounded down, and its Retry-After is
// always the whole window.
func httprateLimit(n int, window time.Duration) middlewareLimit {
	return middlewareLimit{
		name: fmt.Sprintf("httprate, %d in %v", n, window),
		wrap: func(_ *testing.T, next http.Handler) http.Handler {
			return httprate.NewRateLimiter(n, window).Handler(next)
		},
		told: toldTheRate(float64(n)/window.Seconds(), 1), jobs: max(1000, 30*n/int(window.Seconds())), atOnce: true,
	}
}

// throttledLimit is a bucket, whose reset is the time until it is full.
func throttledLimit(n int, period time.Duration, burst int) middlewareLimit {
	return middlewareLimit{
		name: fmt.Sprintf("throttled, %d in %v, burst %d", n, period, burst),
		wrap: func(t *testing.T, next http.Handler) http.Handler {
			store, err := memstore.NewCtx(1)
			if err != nil {
				t.Fatal(err)
			}
			limiter, err := throttled.NewGCRARateLimiterCtx(store, throttled.RateQuota{MaxRate: throttled.PerDuration(n, period), MaxBurst: burst})
			if err != nil {
				t.Fatal(err)
			}
			return (&throttled.HTTPRateLimiterCtx{RateLimiter: limiter}).RateLimit(next)
		},
		told: toldTheRate(float64(n)/period.Seconds(), burst), jobs: max(1000, 30*n/int(period.Seconds())), atOnce: true,
	}
}

// chiThrottle caps the requests in flight, and answers a bare 429.
func chiThrottle(slots int, work time.Duration) middlewareLimit {
	return middlewareLimit{
		name: fmt.Sprintf("chi Throttle, %d at a time, answers of %v to %v", slots, work/2, 3*work/2),
		wrap: func(_ *testing.T, next http.Handler) http.Handler { return middleware.Throttle(slots)(next) },
		told: toldTheSlots(slots), work: work, jobs: 200 * slots,
	}
}

var middlewareLimits = []middlewareLimit{
	httprateLimit(10, time.Second),
	httprateLimit(100, time.Second),
	httprateLimit(100, time.Minute),
	throttledLimit(10, time.Second, 50),
	throttledLimit(100, time.Second, 10),
	throttledLimit(20, time.Minute, 5),
	chiThrottle(5, 2*time.Second),
	chiThrottle(20, 200*time.Millisecond),
}

// run does the batch in virtual time, over a round trip of about 40 ms.
func (l middlewareLimit) run(t *testing.T, b batch, client sim.Client) (result batchResult) {
	restore := sim.Repeatable(*seedFlag)
	defer restore()
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		r := rand.New(rand.NewPCG(*seedFlag, 1))
		sleepAbout := func(d time.Duration, spread float64) {
			mu.Lock()
			factor := 1 - spread + 2*spread*r.Float64()
			mu.Unlock()
			time.Sleep(time.Duration(factor * float64(d)))
		}
		// A bubble begins on a whole second, where rounding a reset would lose nothing.
		sleepAbout(time.Second/2, 1)
		handler := l.wrap(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { sleepAbout(l.work, 0.5) }))
		result = b.run(client, tripperFunc(func(req *http.Request) (*http.Response, error) {
			const oneWay = 20 * time.Millisecond
			sleepAbout(oneWay, 0.2)
			w := httptest.NewRecorder()
			handler.ServeHTTP(w, req)
			resp := w.Result()
			resp.Header.Set("Date", time.Now().UTC().Format(http.TimeFormat))
			sleepAbout(oneWay, 0.2)
			return resp, nil
		}), "http://api.test")
		time.Sleep(time.Hour) // a bubble cannot end while a client's goroutine waits for a timer
	})
	return result
}

// TestMiddleware requires that no row loses work, and that five in six are near a client
// that was told the limit. It takes -seed.
func TestMiddleware(t *testing.T) {
	var rows []comparison
	for _, l := range middlewareLimits {
		var batches []batch
		for _, callers := range callerCounts {
			batches = append(batches, batch{l.jobs, callers})
		}
		if l.atOnce {
			batches = append(batches, batch{jobs: 200, callers: 200})
		}
		for _, b := range batches {
			rows = append(rows, comparison{l.name, l.run(t, b, ourLibrary.wrap), l.run(t, b, l.told)})
		}
	}
	wantNoLoss(t, rows)
	if near := printComparisons(rows); 6*near < 5*len(rows) {
		t.Errorf("%d of %d rows are near, want five in six", near, len(rows))
	}
}
