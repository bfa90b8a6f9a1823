package bench

import (
	"fmt"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/sim"
)

// This file sets our default client beside one that was told a real limiter's limit.

// callerCounts are the numbers of callers that meet each limit.
var callerCounts = []int{1, 16, 200}

// toldTheRate returns a client that keeps to a rate.
func toldTheRate(perSecond float64, burst int) sim.Client {
	return func(base http.RoundTripper) http.RoundTripper {
		limiter := rate.NewLimiter(rate.Limit(perSecond), burst)
		return untilServed(func(req *http.Request) (*http.Response, error) {
			if err := limiter.Wait(req.Context()); err != nil {
				return nil, err
			}
			return base.RoundTrip(req)
		})
	}
}

// toldTheSlots returns a client that has at most n requests in flight.
func toldTheSlots(n int) sim.Client {
	return func(base http.RoundTripper) http.RoundTripper {
		slots := make(chan struct{}, n)
		return untilServed(func(req *http.Request) (*http.Response, error) {
			slots <- struct{}{}
			defer func() { <-slots }()
			return base.RoundTrip(req)
		})
	}
}

// untilServed sends a request again while it is refused, which the network's timing can
// cause even within the limit. It gives up in the end, so that a wrong limit shows as loss.
func untilServed(send tripperFunc) tripperFunc {
	return func(req *http.Request) (*http.Response, error) {
		for range 50 {
			resp, err := send(req)
			if err != nil || resp.StatusCode == http.StatusOK {
				return resp, err
			}
			_ = consume(resp, nil) // which only repeats the status
		}
		return send(req)
	}
}

// A batch is a number of GETs for a number of callers to do.
type batch struct{ jobs, callers int }

// A batchResult is how one client did a batch.
type batchResult struct {
	batch
	lost     []error
	attempts int
	took     time.Duration
}

// run does the batch through client, which sends to the API at url over base.
func (b batch) run(client sim.Client, base http.RoundTripper, url string) batchResult {
	var attempts atomic.Int64
	c := &http.Client{Transport: client(tripperFunc(func(req *http.Request) (*http.Response, error) {
		attempts.Add(1)
		return base.RoundTrip(req)
	}))}
	start := time.Now()
	lost := doAll(b.jobs, b.callers, func(job int) error { return consume(c.Get(url + "/v1/items/" + strconv.Itoa(job))) })
	return batchResult{b, lost, int(attempts.Load()), time.Since(start)}
}

// extra returns the attempts beyond one for each job, as a share of the jobs. It leaves out
// one for each caller, since nothing can be learned before the first wave is answered.
func (r batchResult) extra() float64 {
	return float64(max(0, r.attempts-r.jobs-r.callers)) / float64(r.jobs)
}

// A comparison is one batch against one limit, done by both clients.
type comparison struct {
	limit      string
	ours, told batchResult
}

func (c comparison) timeRatio() float64 { return float64(c.ours.took) / float64(c.told.took) }

// near reports whether we did about as well as the client that was told.
func (c comparison) near() bool {
	return len(c.ours.lost) == 0 && c.timeRatio() <= 1.15 && c.ours.extra() <= 0.10
}

// printComparisons prints a table, and returns how many of its rows are near.
func printComparisons(rows []comparison) (near int) {
	printHead("Limit", "Callers", "Jobs", "Lost", "Time over told", "Extra attempts", "Told: time, extra", "Near")
	for _, c := range rows {
		verdict := "no"
		if c.near() {
			near, verdict = near+1, "yes"
		}
		printRow(c.limit, strconv.Itoa(c.ours.callers), strconv.Itoa(c.ours.jobs), strconv.Itoa(len(c.ours.lost)),
			fmt.Sprintf("%.2f", c.timeRatio()), fmt.Sprintf("%.1f%%", 100*c.ours.extra()),
			fmt.Sprintf("%.1f s, %.1f%%", c.told.took.Seconds(), 100*c.told.extra()), verdict)
	}
	fmt.Printf("\n%d of %d rows are near: no loss, within 1.15 of the time, and at most 10%% extra after the first wave.\n", near, len(rows))
	return near
}

// wantNoLoss fails the test if either client lost a job.
func wantNoLoss(t *testing.T, rows []comparison) {
	t.Helper()
	for _, c := range rows {
		if len(c.ours.lost)+len(c.told.lost) > 0 {
			t.Errorf("%s, %d callers: we lost %d of %d jobs, and the client that was told lost %d",
				c.limit, c.ours.callers, len(c.ours.lost), c.ours.jobs, len(c.told.lost))
		}
	}
}
