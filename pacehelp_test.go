package retry_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/jitter"
	"github.com/retry/retry/internal/sim"
)

// paceRun runs test in virtual time, with seeded jitter.
func paceRun(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { paceDraws(t, 1, func(t *testing.T, _ uint64) { test(t) }) })
}

// paceDraws runs test in virtual time with each of n seeds, for a case that turns on chance.
func paceDraws(t *testing.T, n uint64, test func(t *testing.T, seed uint64)) {
	t.Helper()
	for seed := *simSeed; seed < *simSeed+n; seed++ {
		synctest.Test(t, func(t *testing.T) {
			t.Cleanup(sim.Repeatable(seed))
			test(t, seed)
		})
	}
}

const paceRTT = 10 * time.Millisecond

// A paceAnswer gives a status, and pairs of header names and values. Calls do not overlap.
type paceAnswer func(req *http.Request, now time.Duration) (int, []string)

// These stand in for a status when there is no response.
const (
	paceDead   = -1 // the connection is refused
	paceSilent = -2 // nothing comes until the request is cancelled
)

// paceIf returns status if troubled, and otherwise 200.
func paceIf(troubled bool, status int) int {
	if troubled {
		return status
	}
	return http.StatusOK
}

// A paceAPI is a server in virtual time, which records when each attempt came.
type paceAPI struct {
	answer paceAnswer
	rtt    time.Duration
	skewed bool                 // no two answers take quite the same time, so that the seed decides their order
	work   func() time.Duration // if set, what a 200 takes beyond rtt; it is called right after answer
	start  time.Time

	mu       sync.Mutex
	sent     []time.Duration
	statuses map[int]int // how often each was the answer
}

func newPaceAPI(answer paceAnswer) *paceAPI {
	return &paceAPI{answer: answer, rtt: paceRTT, start: time.Now(), statuses: map[int]int{}}
}

func (a *paceAPI) RoundTrip(req *http.Request) (*http.Response, error) {
	a.mu.Lock()
	now, takes := time.Since(a.start), a.rtt
	status, pairs := a.answer(req, now)
	a.sent = append(a.sent, now)
	a.statuses[status]++
	if a.skewed {
		takes -= jitter.UpTo(100 * time.Microsecond)
	}
	if status == http.StatusOK && a.work != nil {
		takes += a.work()
	} else if status == paceSilent {
		takes = 24 * time.Hour
	}
	a.mu.Unlock()
	select {
	case <-time.After(takes):
	case <-req.Context().Done():
		return nil, req.Context().Err()
	}
	if status == paceDead {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Err: syscall.ECONNREFUSED}
	}
	resp := &http.Response{StatusCode: status, Header: http.Header{}, Body: http.NoBody, Request: req}
	for pair := range slices.Chunk(pairs, 2) {
		resp.Header.Set(pair[0], pair[1])
	}
	return resp, nil
}

// between counts the attempts that came from one time up to another.
func (a *paceAPI) between(from, to time.Duration) int {
	a.mu.Lock()
	defer a.mu.Unlock()
	first, _ := slices.BinarySearch(a.sent, from)
	end, _ := slices.BinarySearch(a.sent, to)
	return end - first
}

// paceAlways answers at once, and keeps no record.
func paceAlways(status int) httpFunc {
	return func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: status, Header: http.Header{}, Body: http.NoBody}, nil
	}
}

func paceRequest(ctx context.Context, method, url string) *http.Request {
	req, err := http.NewRequestWithContext(ctx, method, url, nil)
	if err != nil {
		panic(err)
	}
	return req
}

// A paceResult is how one call went. Its times are filled in by paceStream and pacePool.
type paceResult struct {
	status   int // of the last response, or zero
	err      error
	job      int
	at, took time.Duration
}

func (r paceResult) overloaded() bool { return errors.Is(r.err, retry.ErrOverloaded) }

// A paceSender makes one call.
type paceSender func(*http.Request) paceResult

func paceVia(rt http.RoundTripper) paceSender {
	return func(req *http.Request) paceResult {
		resp, err := rt.RoundTrip(req)
		if err != nil {
			return paceResult{err: err}
		}
		resp.Body.Close()
		return paceResult{status: resp.StatusCode}
	}
}

// paceItems returns a job that gets an item of its own.
func paceItems(t *testing.T, send paceSender) func(int) paceResult {
	return func(i int) paceResult { return send(paceRequest(t.Context(), "GET", paceItem(i))) }
}

// paceWithin gives each call a deadline, unless timeout is zero.
func paceWithin(timeout time.Duration, send paceSender) paceSender {
	if timeout == 0 {
		return send
	}
	return func(req *http.Request) paceResult {
		ctx, cancel := context.WithTimeout(req.Context(), timeout)
		defer cancel()
		return send(req.WithContext(ctx))
	}
}

// paceEntries are the four ways into the library, each with a Pacer of its own.
var paceEntries = map[string]func(api http.RoundTripper, p retry.Policy) paceSender{
	"Transport": func(api http.RoundTripper, p retry.Policy) paceSender {
		return paceVia(&retry.Transport{Transport: api, Policy: p})
	},
	"Client": func(api http.RoundTripper, p retry.Policy) paceSender {
		client := &retry.Client{HTTP: &http.Client{Transport: api}, Policy: p}
		return func(req *http.Request) paceResult {
			_, err := client.Do(req.Context(), req)
			return paceResultOf(err)
		}
	},
	"Do": func(api http.RoundTripper, p retry.Policy) paceSender {
		p.Pacer = cmp.Or(p.Pacer, new(retry.Pacer))
		return func(req *http.Request) paceResult {
			return paceResultOf(retry.Do(req.Context(), p, func() error { return retry.Retryable(paceAttempt(api, req)) }))
		}
	},
	"Execute": func(api http.RoundTripper, p retry.Policy) paceSender {
		p.Pacer = cmp.Or(p.Pacer, new(retry.Pacer))
		return func(req *http.Request) paceResult {
			return paceResultOf(p.Execute(req.Context(), func(context.Context) error { return paceAttempt(api, req) }))
		}
	},
}

func paceAttempt(api http.RoundTripper, req *http.Request) error {
	resp, err := api.RoundTrip(req)
	if err != nil {
		return err
	}
	return retry.CheckResponse(resp)
}

func paceResultOf(err error) paceResult {
	if err == nil {
		return paceResult{status: http.StatusOK}
	}
	return paceResult{status: clientStatus(err).StatusCode, err: err}
}

// paceResults are in the order that the calls began.
type paceResults []paceResult

func (rs paceResults) record(start time.Time, i int, job func(int) paceResult) {
	at := time.Since(start)
	r := job(i)
	r.job, r.at, r.took = i, at, time.Since(start)-at
	rs[i] = r
}

// paceStream starts jobs at an even rate, however the others fare, and waits for them.
func paceStream(perSecond float64, length time.Duration, job func(int) paceResult) paceResults {
	start, rs := time.Now(), make(paceResults, int(perSecond*length.Seconds()))
	var calls sync.WaitGroup
	for i := range rs {
		calls.Go(func() { rs.record(start, i, job) })
		time.Sleep(time.Duration(float64(time.Second) / perSecond))
	}
	calls.Wait()
	return rs
}

// pacePool does jobs on a fixed number of workers.
func pacePool(workers, jobs int, job func(int) paceResult) paceResults {
	start, rs := time.Now(), make(paceResults, jobs)
	httpBatch(workers, jobs, func(i int) { rs.record(start, i-1, job) })
	return rs
}

func (rs paceResults) where(keep func(paceResult) bool) paceResults {
	return slices.DeleteFunc(slices.Clone(rs), func(r paceResult) bool { return !keep(r) })
}

// began keeps the calls that began from one time up to another.
func (rs paceResults) began(from, to time.Duration) paceResults {
	return rs.where(func(r paceResult) bool { return from <= r.at && r.at < to })
}

func (rs paceResults) lost() int {
	return len(rs.where(func(r paceResult) bool { return r.status != http.StatusOK }))
}

// quantile returns the time of a call, where rank 0 is the quickest and 1 the slowest.
func (rs paceResults) quantile(rank float64) time.Duration {
	sorted := slices.SortedFunc(slices.Values(rs), func(a, b paceResult) int { return cmp.Compare(a.took, b.took) })
	return sorted[int(rank*float64(len(rs)-1))].took
}

// span returns when the last call ended.
func (rs paceResults) span() (end time.Duration) {
	for _, r := range rs {
		end = max(end, r.at+r.took)
	}
	return end
}

func (rs paceResults) String() string {
	const ms = time.Millisecond
	return fmt.Sprintf("%d of %d lost, p50 %v, p99 %v, slowest %v, all done in %v",
		rs.lost(), len(rs), rs.quantile(0.5).Round(ms), rs.quantile(0.99).Round(ms), rs.quantile(1).Round(ms), rs.span().Round(ms))
}
