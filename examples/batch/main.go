// Batch starts a rate-limited, flaky API on loopback, and fetches the same items
// from it with a plain client and with a retry.Transport that is told nothing.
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
)

func main() { compare(os.Stdout, 400) }

func compare(w io.Writer, items int) (plain, retrying outcome) {
	fmt.Fprintf(w, "The API admits %d requests a second, answers a bare 429 above that, and fails 1 in %d.\n", perSecond, failEvery)
	fmt.Fprintf(w, "%d workers fetch %d items. Neither client knows the limit.\n\n", workers, items)

	plain = run(&http.Client{}, items)
	fmt.Fprintln(w, "plain client   ", plain)

	retrying = run(&http.Client{Transport: &retry.Transport{}}, items)
	fmt.Fprintln(w, "retry.Transport", retrying)
	return plain, retrying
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

// run fetches the items from an API of its own.
func run(client *http.Client, items int) outcome {
	api := &api{limiter: rate.NewLimiter(perSecond, burst)}
	server := httptest.NewServer(api)
	defer server.Close()

	start := time.Now()
	queue := make(chan int)
	var fetched atomic.Int64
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
