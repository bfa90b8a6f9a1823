package retry_test

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// These tests are of a Pacer in front of the user's own limits. Attempts that are waiting
// for those have not reached the server, and must not be counted as if they had.

func TestOwnLimitUnderAnAnnouncedWindowIsNotSlowed(t *testing.T) {
	for _, workers := range []int{8, 200} {
		t.Run(fmt.Sprint(workers, " workers"), func(t *testing.T) {
			caseUnharmed(t, func(t *testing.T, rt *retry.Transport) paceResults {
				rt.Transport, rt.Limiter = caseAPI(caseWindow(100, 10*time.Second, caseSecondsUp)), rate.NewLimiter(9, 1)
				return pacePool(workers, 1000, paceItems(t, paceVia(rt)))
			})
		})
	}
}

func TestServersLimitIsFoundBehindOneThatIsTooGenerous(t *testing.T) {
	servers := map[string]struct {
		api       func() *paceAPI
		perSecond float64
	}{
		"bucket": {func() *paceAPI { return caseAPI(caseBucket(10, 10, http.StatusTooManyRequests)) }, 10},
		"window": {func() *paceAPI { return caseAPI(caseWindow(100, 10*time.Second, caseSecondsUp)) }, 10},
		"slots":  {func() *paceAPI { return caseSlots(1) }, 2.5},
	}
	limits := map[string]func(*retry.Transport){
		"Limiter":     func(rt *retry.Transport) { rt.Limiter = rate.NewLimiter(30, 1) },
		"MaxInFlight": func(rt *retry.Transport) { rt.MaxInFlight = 12 },
	}
	for serverName, server := range servers {
		for limitName, setLimit := range limits {
			paceRun(t, serverName+", "+limitName, func(t *testing.T) {
				const jobs = 1500
				api := server.api()
				rt := &retry.Transport{Transport: api}
				setLimit(rt)
				got := pacePool(200, jobs, paceItems(t, paceVia(rt)))
				if got.lost() > 0 || got.span().Seconds() > 1.25*jobs/server.perSecond || len(api.sent) > jobs*11/10 {
					t.Errorf("%v, with %d attempts", got, len(api.sent))
				}
			})
		}
	}
}

// A slowLimiter admits everything after a round trip, as one in Redis may.
type slowLimiter struct{ waits atomic.Int64 }

func (l *slowLimiter) Wait(context.Context) error {
	l.waits.Add(1)
	time.Sleep(time.Millisecond)
	return nil
}

func TestQueueForACapPaysTheLimiterAboutOnceForEachAttempt(t *testing.T) {
	paceRun(t, "five slots", func(t *testing.T) {
		api, limiter := caseSlots(1), new(slowLimiter)
		got := pacePool(200, 400, paceItems(t, paceVia(&retry.Transport{Transport: api, Limiter: limiter})))
		if waits := int(limiter.waits.Load()); got.lost() > 0 || waits > len(api.sent)*21/20 {
			t.Errorf("%v, with %d waits for %d attempts", got, waits, len(api.sent))
		}
	})
}
