package bench

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/sim"
)

// A proxyLimit is a limit that nginx or HAProxy enforces, with no hint in its refusals.
type proxyLimit struct {
	name      string
	start     func(*testing.T) (url string)
	told      sim.Client
	perSecond int // that it lets through at best
}

// nginxRate is a bucket that refuses with 503.
func nginxRate(perSecond, burst int) proxyLimit {
	allowance := ""
	if burst > 0 {
		allowance = fmt.Sprintf("burst=%d nodelay", burst)
	}
	toldRate := float64(perSecond)
	if burst == 0 {
		toldRate *= 0.9 // nginx refuses a request that comes a millisecond early
	}
	return proxyLimit{
		name: fmt.Sprintf("nginx limit_req, %d a second, burst %d", perSecond, burst),
		start: func(t *testing.T) string {
			// It answers with empty_gif, because "return" would bypass limit_req.
			return startNginx(t, fmt.Sprintf("limit_req_zone $binary_remote_addr zone=api:1m rate=%dr/s;", perSecond),
				fmt.Sprintf("location / { limit_req zone=api %s; empty_gif; }", allowance))
		},
		told: toldTheRate(toldRate, max(burst, 1)), perSecond: perSecond,
	}
}

// nginxSlots caps the requests in flight to a backend that takes work over each, and refuses with 503.
func nginxSlots(slots int, work time.Duration) proxyLimit {
	return proxyLimit{
		name: fmt.Sprintf("nginx limit_conn, %d at a time, answers of %v", slots, work),
		start: func(t *testing.T) string {
			backend := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(work) }))
			t.Cleanup(backend.Close)
			return startNginx(t, "limit_conn_zone $binary_remote_addr zone=api:1m;",
				fmt.Sprintf("location / { limit_conn api %d; proxy_pass %s; }", slots, backend.URL))
		},
		told: toldTheSlots(slots), perSecond: slots * int(time.Second/work),
	}
}

// haproxyRate is a sliding counter that counts refusals too, and refuses with 429.
func haproxyRate(n int, window time.Duration) proxyLimit {
	perSecond := n / int(window.Seconds())
	return proxyLimit{
		name: fmt.Sprintf("HAProxy http_req_rate, %d in %v", n, window),
		start: func(t *testing.T) string {
			return startHAProxy(t, fmt.Sprintf(`stick-table type ip size 1k expire 1m store http_req_rate(%dms)
	http-request track-sc0 src
	http-request deny deny_status 429 if { sc_http_req_rate(0) gt %d }
	http-request return status 200`, window.Milliseconds(), n))
		},
		// At the very limit, one refusal would count towards the next for ever.
		told: toldTheRate(0.95*float64(perSecond), 1), perSecond: perSecond,
	}
}

// A proxyCase is one client's batch against a proxy of its own.
type proxyCase struct {
	limit  proxyLimit
	batch  batch
	client sim.Client
}

// runTogether runs the cases at the same time, since they mostly wait.
func runTogether(t *testing.T, cases ...proxyCase) []batchResult {
	t.Helper()
	var urls []string
	for _, c := range cases {
		urls = append(urls, c.limit.start(t))
	}
	results := make([]batchResult, len(cases))
	var wg sync.WaitGroup
	for i, c := range cases {
		pool := pooledTransport(t, c.batch.callers)
		wg.Go(func() { results[i] = c.batch.run(c.client, pool, urls[i]) })
	}
	wg.Wait()
	return results
}

// wantAllServed runs the cases, and requires only that nothing is lost, since times on
// real sockets depend on the machine. Run with -v for the figures.
func wantAllServed(t *testing.T, cases ...proxyCase) {
	t.Helper()
	for i, r := range runTogether(t, cases...) {
		t.Logf("%s, %d jobs on %d callers: %.1f s, %.1f%% extra attempts", cases[i].limit.name, r.jobs, r.callers, r.took.Seconds(), 100*r.extra())
		if len(r.lost) > 0 {
			t.Errorf("lost %d jobs, the first to: %v", len(r.lost), r.lost[0])
		}
	}
}

var (
	onAFewCallers = batch{jobs: 300, callers: 16}
	allAtOnce     = batch{jobs: 200, callers: 200}
)

func TestNginx(t *testing.T) {
	t.Parallel()
	withLimiter := func(base http.RoundTripper) http.RoundTripper { return retry.Custom(base, rate.NewLimiter(100, 1)) }
	cases := []proxyCase{
		{nginxRate(100, 10), onAFewCallers, withLimiter},
		{nginxRate(2000, 100), batch{jobs: 6000, callers: 16}, ourLibrary.wrap},
	}
	for _, limit := range []proxyLimit{nginxRate(100, 10), nginxRate(100, 0), nginxSlots(5, 50*time.Millisecond)} {
		cases = append(cases, proxyCase{limit, onAFewCallers, ourLibrary.wrap}, proxyCase{limit, allAtOnce, ourLibrary.wrap})
	}
	wantAllServed(t, cases...)
}

func TestHAProxy(t *testing.T) {
	t.Parallel()
	limit := haproxyRate(100, time.Second)
	wantAllServed(t, proxyCase{limit, onAFewCallers, ourLibrary.wrap}, proxyCase{limit, allAtOnce, ourLibrary.wrap})
}

// TestReportProxies gives each limit about 30 s of work from each number of callers.
func TestReportProxies(t *testing.T) {
	needReportFlag(t)
	var rows []comparison
	for _, limit := range []proxyLimit{
		nginxRate(50, 10), nginxRate(50, 0), nginxRate(500, 100), nginxSlots(5, 50*time.Millisecond),
		haproxyRate(50, time.Second), haproxyRate(200, 5*time.Second),
	} {
		t.Run(limit.name, func(t *testing.T) {
			var cases []proxyCase
			for _, callers := range callerCounts {
				// The bound keeps a lone caller of a slow backend from taking minutes.
				b := batch{min(30*limit.perSecond, 1000*callers), callers}
				cases = append(cases, proxyCase{limit, b, ourLibrary.wrap}, proxyCase{limit, b, limit.told})
			}
			for pair := range slices.Chunk(runTogether(t, cases...), 2) {
				rows = append(rows, comparison{limit.name, pair[0], pair[1]})
			}
		})
	}
	printComparisons(rows)
	wantNoLoss(t, rows)
}
