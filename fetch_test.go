package retry_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"iter"
	"math"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

var fetchMillion = flag.Bool("million", false, "run the tests that have a long form at full size, such as a million URLs")

const fetchLatency = 50 * time.Millisecond

// fetchAnswer answers after delay, unless req is cancelled first.
func fetchAnswer(req *http.Request, delay time.Duration, status int, retryAfter ...string) (*http.Response, error) {
	select {
	case <-time.After(delay):
		return &http.Response{StatusCode: status, Header: http.Header{"Retry-After": retryAfter}, Body: io.NopCloser(strings.NewReader("body"))}, nil
	case <-req.Context().Done():
		return nil, req.Context().Err()
	}
}

func fetchHealthy(req *http.Request) (*http.Response, error) {
	return fetchAnswer(req, fetchLatency, 200)
}

func fetchClient(base httpFunc) *retry.Client {
	return &retry.Client{HTTP: &http.Client{Transport: &retry.Transport{Transport: base}}}
}

// fetchTroubles returns the ways in which a host can be bad.
func fetchTroubles() map[string]httpFunc {
	var limiters sync.Map
	return map[string]httpFunc{
		"refusing": func(*http.Request) (*http.Response, error) {
			return nil, &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
		},
		"silent": func(req *http.Request) (*http.Response, error) { return fetchAnswer(req, time.Hour, 200) },
		"503":    func(req *http.Request) (*http.Response, error) { return fetchAnswer(req, fetchLatency, 503, "100") },
		"limited": func(req *http.Request) (*http.Response, error) {
			if l, _ := limiters.LoadOrStore(req.Host, rate.NewLimiter(1, 1)); !l.(*rate.Limiter).Allow() {
				return fetchAnswer(req, fetchLatency, 429)
			}
			return fetchHealthy(req)
		},
	}
}

// A fetchCrawl is a list of URLs in which the first host of each hundred is bad.
type fetchCrawl struct {
	hosts, each, workers int
	sorted               bool
}

func (c fetchCrawl) urls(withBad bool) iter.Seq[string] {
	return func(yield func(string) bool) {
		for i := range c.hosts * c.each {
			host, name := i%c.hosts, "good"
			if c.sorted {
				host = i / c.each
			}
			if host%100 == 0 {
				name = "bad"
			}
			if (withBad || name == "good") && !yield(fmt.Sprintf("http://%s%d.invalid/items/%d", name, host, i)) {
				return
			}
		}
	}
}

// run returns how long the good hosts took, beside the bad ones unless bad is nil. It calls
// sample now and then.
func (c fetchCrawl) run(t *testing.T, bad httpFunc, stall time.Duration, sample func()) (took time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		var wire inFlightGauge
		client := fetchClient(func(req *http.Request) (*http.Response, error) {
			defer wire.enter()()
			if strings.HasPrefix(req.Host, "bad") {
				return bad(req)
			}
			return fetchHealthy(req)
		})
		client.HTTP.Transport.(*retry.Transport).StallTimeout = stall
		start, left := time.Now(), (c.hosts-(c.hosts+99)/100)*c.each
		for r := range client.FetchEach(t.Context(), c.urls(bad != nil), c.workers) {
			if strings.Contains(r.URL, "bad") {
				continue
			}
			if left--; r.Err != nil || left == 0 {
				break
			}
			if left%20_000 == 0 {
				sample()
			}
		}
		took = time.Since(start)
		if left != 0 || wire.peak != c.workers {
			t.Errorf("%d URLs were not fetched, and %d were on the wire at once", left, wire.peak)
		}
	})
	return took
}

func (c fetchCrawl) compare(t *testing.T) {
	alone := c.run(t, nil, 0, func() {})
	for name, bad := range fetchTroubles() {
		var peak uint64
		// Only where it is needed, since synctest keeps a stopped timer in memory until it is due.
		stall := map[string]time.Duration{"silent": 10 * time.Second}[name]
		ratio := c.run(t, bad, stall, func() { peak = max(peak, fetchMemory()) }).Seconds() / alone.Seconds()
		t.Logf("%+v, %s: %.2f times %v, %d MiB", c, name, ratio, alone, peak>>20)
		if ratio > 1.5 || *fetchMillion && peak > 64<<20 {
			t.Errorf("%s hosts cost too much", name)
		}
	}
}

// fetchMemory returns the bytes of the heap, with its garbage, and of the stacks.
func fetchMemory() uint64 {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return m.HeapInuse + m.StackInuse
}

func TestFetchEachSparesHealthyHosts(t *testing.T) {
	for _, sorted := range []bool{false, true} {
		fetchCrawl{hosts: 100, each: 20, workers: 8, sorted: sorted}.compare(t)
	}
}

func TestFetchEachMillion(t *testing.T) {
	if !*fetchMillion {
		t.Skip("needs -million")
	}
	for _, sorted := range []bool{false, true} {
		t.Run(fmt.Sprint("sorted=", sorted), fetchCrawl{hosts: 1000, each: 1000, workers: 64, sorted: sorted}.compare)
	}
}

// fetchEndless is a list without end over that many hosts. It counts what was read.
func fetchEndless(hosts int, path string, read *int) iter.Seq[string] {
	return func(yield func(string) bool) {
		for yield(fmt.Sprintf("http://h%d.invalid/%s", *read%hosts, path)) {
			*read++
		}
	}
}

func fetchList(hosts, n int) (urls []string) {
	for i := range n {
		urls = append(urls, fmt.Sprintf("http://h%d.invalid/%d", i%hosts, i))
	}
	return urls
}

func TestFetchEachBounds(t *testing.T) {
	const workers = 4
	for name, c := range map[string]struct {
		hosts, pathBytes, calls, queued int
	}{
		"one host":   {1, 1, workers + 64, 65_532},
		"all differ": {math.MaxInt, 1, 2*workers + 512, 12_692},
		"long URLs":  {1, 8192 - len("http://h0.invalid/"), workers + 64, 1024},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
			time.AfterFunc(time.Minute, cancel)
			var sent atomic.Int32
			client := fetchClient(func(req *http.Request) (*http.Response, error) {
				sent.Add(1)
				return fetchAnswer(req, fetchLatency, 503, "100")
			})
			client.HTTP.Transport.(*retry.Transport).DisablePacing = true
			read := 0
			for range client.FetchEach(ctx, fetchEndless(c.hosts, strings.Repeat("x", c.pathBytes), &read), workers) {
				break
			}
			if int(sent.Load()) != c.calls || read < c.calls+c.queued || read > c.calls+c.queued+100 {
				t.Errorf("%s: read %d URLs, and called %d", name, read, sent.Load())
			}
		})
	}
}

func TestFetchEachPutsFailedHostsLast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := fetchClient(func(req *http.Request) (*http.Response, error) {
			if req.Host == "h0.invalid" {
				return fetchAnswer(req, 10*time.Second, 504)
			}
			return fetchAnswer(req, time.Second, 200)
		})
		client.Policy.MaxAttempts = 1
		start, took := time.Now(), time.Duration(0)
		for r := range client.FetchEach(t.Context(), slices.Values(fetchList(10, 200)), 2) {
			if r.Err == nil {
				took = time.Since(start)
			}
		}
		if took > 110*time.Second { // they take 90 s alone, and twice that with one worker
			t.Errorf("the healthy hosts took %v", took)
		}
	})
}

func TestFetchEachBackoffHoldsNoWorker(t *testing.T) {
	for _, wrapped := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			var refused atomic.Bool
			var rt http.RoundTripper = &retry.Transport{DisablePacing: true, Transport: httpFunc(func(req *http.Request) (*http.Response, error) {
				if !refused.Swap(true) {
					return fetchAnswer(req, 0, 429, "60")
				}
				return httpDrip(200, time.Second)(req)
			})}
			if wrapped {
				rt = httpWrap(rt)
			}
			var seconds []int
			start := time.Now()
			for r := range (&retry.Client{HTTP: &http.Client{Transport: rt}}).FetchEach(t.Context(), slices.Values(fetchList(1, 4)), 1) {
				if r.Err == nil {
					seconds = append(seconds, int(time.Since(start).Seconds()))
				}
			}
			if len(seconds) != 4 || !slices.Equal(seconds[:3], []int{1, 2, 3}) || seconds[3] < 61 {
				t.Errorf("wrapped %t: results came at %v s", wrapped, seconds)
			}
		})
	}
}

func TestFetchEachQueuesOutsideTimeouts(t *testing.T) {
	for name, c := range map[string]struct {
		base  httpFunc
		hosts int
	}{"many hosts": {fetchHealthy, 1000}, "one limited host": {fetchTroubles()["limited"], 1}} {
		synctest.Test(t, func(t *testing.T) {
			client := fetchClient(c.base)
			client.HTTP.Timeout = 30 * time.Second
			for _, r := range client.FetchAll(t.Context(), fetchList(c.hosts, 300+c.hosts), 2) {
				if r.Err != nil {
					t.Fatalf("%s: URL %d: %v", name, r.Index, r.Err)
				}
			}
		})
	}
}

func TestFetchEachKeepsToTheLimiterAfterAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, allowed := time.Now(), rate.NewLimiter(10.01, 1)
		var seen sync.Map
		client := clientNew(10, httpFunc(func(req *http.Request) (*http.Response, error) {
			if !allowed.Allow() {
				t.Errorf("over the limit at %v", time.Since(start))
			}
			if _, again := seen.LoadOrStore(req.URL.Path, true); !again && time.Since(start) < 2*time.Second {
				return fetchAnswer(req, 0, 503, "3") // these come back while every worker is stalled
			}
			return fetchAnswer(req, 10*time.Second-time.Since(start), 200)
		}), false)
		for _, r := range client.FetchAll(t.Context(), fetchList(100, 100), 4) {
			if r.Err != nil {
				t.Error(r.Err)
			}
		}
	})
}

func TestFetchEachWaitsForASlowLoop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const workers = 4
		var served atomic.Int32
		client := fetchClient(func(req *http.Request) (*http.Response, error) {
			served.Add(1)
			return fetchHealthy(req)
		})
		taken := 0
		for range client.FetchEach(t.Context(), slices.Values(fetchList(100, 300)), workers) {
			time.Sleep(time.Minute)
			// A worker is free just before its Result counts, so a few more can slip by.
			if taken++; int(served.Load())-taken > 4*workers {
				t.Fatalf("%d bodies for %d taken", served.Load(), taken)
			}
		}
		if taken != 300 {
			t.Errorf("got %d results", taken)
		}
	})
}

func TestFetchEachCallsDoNotWaitForTheLoop(t *testing.T) {
	for name, body := range map[string]func(context.Context, *retry.Client) error{
		"a slow loop": func(context.Context, *retry.Client) error {
			time.Sleep(10 * time.Second)
			return nil
		},
		"a loop that needs a slot": func(ctx context.Context, client *retry.Client) error {
			_, err := client.Get(ctx, "http://h0.invalid/detail")
			return err
		},
	} {
		loopRun(t, name, func(t *testing.T) {
			client := clientOver(&retry.Transport{Transport: httpFunc(fetchHealthy), MaxInFlight: 2})
			client.HTTP.Timeout = 30 * time.Second
			for r := range client.FetchEach(t.Context(), slices.Values(fetchList(1, 100)), 16) {
				if err := errors.Join(r.Err, body(t.Context(), client)); err != nil {
					t.Fatalf("URL %d: %v", r.Index, err)
				}
			}
		})
	}
}

// synctest fails each of these if a goroutine is left.
func TestFetchEachEnds(t *testing.T) {
	loopRun(t, "cancelled, with a blocked source", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(2*fetchLatency, cancel)
		unblock := make(chan struct{})
		defer close(unblock)
		var errs []error
		for r := range fetchClient(fetchHealthy).FetchEach(ctx, func(yield func(string) bool) {
			slices.Values(fetchList(1, 5))(yield)
			<-unblock
		}, 1) {
			errs = append(errs, r.Err)
		}
		if len(errs) != 5 || errs[0] != nil || !errors.Is(errs[4], context.Canceled) {
			t.Errorf("got %v", errs)
		}
	})
	loopRun(t, "a source that the loop feeds", func(t *testing.T) {
		links, pages := make(chan string, 1), 0
		defer close(links)
		links <- httpURL
		for range fetchClient(fetchHealthy).FetchEach(t.Context(), func(yield func(string) bool) {
			for link := range links {
				if !yield(link) {
					return
				}
			}
		}, 4) {
			if pages++; pages == 10 {
				break
			}
			links <- httpURL
		}
		if pages != 10 {
			t.Errorf("got %d pages", pages)
		}
	})
	for _, where := range []string{"source", "loop"} {
		loopRun(t, "a panic in the "+where, func(t *testing.T) {
			defer func() {
				if p := recover(); p != where {
					t.Errorf("recovered %v", p)
				}
			}()
			for range fetchClient(fetchHealthy).FetchEach(t.Context(), func(yield func(string) bool) {
				slices.Values(fetchList(3, 50))(yield)
				if where == "source" {
					panic("source")
				}
			}, 4) {
				panic("loop")
			}
		})
	}
	loopRun(t, "FetchAll, cancelled before it starts", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		urls := fetchList(3, 50)
		for i, r := range fetchClient(fetchHealthy).FetchAll(ctx, urls, 4) {
			if r.Index != i || r.URL != urls[i] || !errors.Is(r.Err, context.Canceled) {
				t.Errorf("result %d is %+v", i, r)
			}
		}
	})
}

func TestFetchEachResults(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", func(n int, w http.ResponseWriter, r *http.Request) {
		map[string]httpHandler{
			"/old":  httpStatus(302, "", "Location", "/new"),
			"/new":  httpStatus(200, "here", "Why", "moved"),
			"/gone": httpStatus(404, "", "Why", "gone"),
		}[r.URL.Path](n, w, r)
	})
	urls := []string{"", "http://[SECRET", "SECRET", "http:///SECRET", s.URL + "/old", s.URL + "/gone"}
	results := clientOver(s.base).FetchAll(t.Context(), urls, 1)
	for i, r := range results[:4] {
		if r.Index != i || r.Err == nil || strings.Contains(r.Err.Error(), "SECRET") || r.Header != nil || r.FinalURL != "" {
			t.Errorf("a bad URL gave %+v", r)
		}
	}
	if r := results[4]; r.URL != urls[4] || r.FinalURL != s.URL+"/new" || string(r.Body) != "here" || r.Header.Get("Why") != "moved" {
		t.Errorf("a redirect gave %+v", r)
	}
	if r := results[5]; r.FinalURL != urls[5] || clientStatus(r.Err).StatusCode != http.StatusNotFound || r.Header.Get("Why") != "gone" {
		t.Errorf("a 404 gave %+v", r)
	}
}

func BenchmarkFetchEach(b *testing.B) {
	for _, size := range [][2]int{{1, 10}, {1, 100_000}, {1000, 100_000}, {100_000, 100_000}} {
		b.Run(fmt.Sprintf("hosts=%d/urls=%d", size[0], size[1]), func(b *testing.B) {
			urls := fetchList(size[0], size[1])
			client := fetchClient(func(*http.Request) (*http.Response, error) {
				return &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody}, nil
			})
			for b.Loop() {
				for r := range client.FetchEach(b.Context(), slices.Values(urls), 16) {
					if r.Err != nil {
						b.Fatal(r.Err)
					}
				}
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*len(urls)), "ns/url")
		})
	}
}
