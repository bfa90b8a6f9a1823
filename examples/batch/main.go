// Batch starts a rate-limited, flaky API on loopback, and fetches the same items
// from it with a plain client and with a retry.Transport that is told nothing. While
// the Transport runs, a line shows what its Stats say.
package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

const (
	workers   = 16
	perSecond = 100
	burst     = 10
	failEvery = 25
	latency   = 10 * time.Millisecond

	eraseLine = "\r\x1b[K"
)

func main() {
	info, err := os.Stdout.Stat()
	compare(os.Stdout, err == nil && info.Mode()&os.ModeCharDevice != 0, 400)
}

func compare(w io.Writer, terminal bool, items int) (plain, retrying outcome) {
	fmt.Fprintf(w, "The API admits %d requests a second, answers a bare 429 above that, and fails 1 in %d.\n", perSecond, failEvery)
	fmt.Fprintf(w, "%d workers fetch %d items. Neither client knows the limit.\n\n", workers, items)

	plain = run(&http.Client{}, items, new(atomic.Int64))
	fmt.Fprintln(w, "plain client   ", plain)

	transport := &retry.Transport{}
	var fetched atomic.Int64
	stop := showLive(w, terminal, func() string { return progress(fetched.Load(), items, transport.Stats()) })
	retrying = run(&http.Client{Transport: transport}, items, &fetched)
	stop()
	fmt.Fprintln(w, "retry.Transport", retrying)
	return plain, retrying
}

func progress(fetched int64, items int, stats retry.Stats) string {
	pace := "no limit found"
	if len(stats.Paces) > 0 {
		switch busiest := stats.Paces[0]; busiest.Reason {
		case "rate":
			pace = fmt.Sprintf("learned %.0f a second", busiest.Rate)
		case "concurrency":
			pace = fmt.Sprintf("learned %d at a time", busiest.MaxInFlight)
		default:
			pace = "held: " + busiest.Reason
		}
	}
	return fmt.Sprintf("  %3d of %d, %s, %d waiting, %d retries", fetched, items, pace, stats.Waiting, stats.Retries)
}

// showLive prints line until stop is called. A terminal gets one line that is redrawn and
// at last erased, and a pipe or file gets a new line each second.
func showLive(w io.Writer, terminal bool, line func() string) (stop func()) {
	every, before, after := time.Second, "", "\n"
	if terminal {
		every, before, after = 100*time.Millisecond, eraseLine, ""
	}
	done := make(chan struct{})
	var wg sync.WaitGroup
	wg.Go(func() {
		for tick := time.Tick(every); ; {
			select {
			case <-tick:
				fmt.Fprint(w, before, line(), after)
			case <-done:
				fmt.Fprint(w, before)
				return
			}
		}
	})
	return func() {
		close(done)
		wg.Wait()
	}
}

// An api counts what it is sent.
type api struct {
	limiter           *rate.Limiter
	admitted, refused atomic.Int64
}

func (a *api) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	time.Sleep(latency)
	switch {
	case !a.limiter.Allow():
		a.refused.Add(1)
		w.WriteHeader(http.StatusTooManyRequests)
	case a.admitted.Add(1)%failEvery == 0:
		w.WriteHeader(http.StatusInternalServerError)
	}
}

type outcome struct {
	fetched, lost, sent, refused int64
	took                         time.Duration
}

func (o outcome) String() string {
	return fmt.Sprintf("%3d fetched, %3d lost in %.1fs (%3d requests, %3d over the limit)",
		o.fetched, o.lost, o.took.Seconds(), o.sent, o.refused)
}

// run fetches the items from an API of its own, and counts them in fetched as it goes.
func run(client *http.Client, items int, fetched *atomic.Int64) outcome {
	api := &api{limiter: rate.NewLimiter(perSecond, burst)}
	server := httptest.NewServer(api)
	defer server.Close()

	start := time.Now()
	queue := make(chan int)
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for item := range queue {
				if fetch(client, fmt.Sprintf("%s/v1/items/%d", server.URL, item)) == nil {
					fetched.Add(1)
				}
			}
		})
	}
	for item := range items {
		queue <- item
	}
	close(queue)
	wg.Wait()

	return outcome{
		fetched: fetched.Load(),
		lost:    int64(items) - fetched.Load(),
		sent:    api.admitted.Load() + api.refused.Load(),
		refused: api.refused.Load(),
		took:    time.Since(start),
	}
}

func fetch(client *http.Client, url string) error {
	resp, err := client.Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	return retry.CheckResponse(resp)
}
