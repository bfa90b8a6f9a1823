// Package sim runs an HTTP client against simulated APIs, in the virtual time of
// testing/synctest. The root's tests use it, and bench/ runs the peers through it.
//
// A [Scenario] is a fixed case with a bar to meet. A [Family] draws cases at random, and
// says what share of them must go well. Both are played as a trial: one driver sends jobs
// over one network to a server that is built from the algorithms in limiter.go.
package sim

import (
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// A Client wraps the simulated server in the library under test.
type Client func(server http.RoundTripper) http.RoundTripper

// A job is one call that a user makes, and then how it went.
type job struct {
	method, path, credential, body string

	at    time.Duration // when it starts, if it is in a stream
	hold  time.Duration // for which the server keeps it once admitted, as a long poll
	class int           // lets a server tell jobs apart without parsing them

	mayFail   bool // its loss does not count as lost work
	bystander bool // the server means to serve it, so it should not have to wait

	served bool          // it ended in a 200
	took   time.Duration // from start to end, less its hold
}

func get(path string) *job { return &job{method: http.MethodGet, path: path, credential: "Bearer a"} }

// jobKey is the context key under which each attempt carries its *job to the server.
type jobKey struct{}

// IsBystander reports whether the server means to serve req, which is one of a trial's.
func IsBystander(req *http.Request) bool { return req.Context().Value(jobKey{}).(*job).bystander }

// do makes the call, and records how it went. A deadline of zero means none.
func (j *job) do(client http.RoundTripper, deadline time.Duration) {
	ctx := context.WithValue(context.Background(), jobKey{}, j)
	if deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, deadline)
		defer cancel()
	}
	var body io.Reader
	if j.body != "" {
		body = strings.NewReader(j.body)
	}
	req, err := http.NewRequestWithContext(ctx, j.method, "http://api.test"+j.path, body)
	if err != nil {
		panic(err) // the methods and paths are this package's own
	}
	req.Header.Set("Authorization", j.credential)
	began := time.Now()
	if resp, err := client.RoundTrip(req); err == nil {
		resp.Body.Close()
		j.served = resp.StatusCode == http.StatusOK
	}
	j.took = time.Since(began) - j.hold
}

// A trial is a server and a workload. Both have state, so it is run only once.
type trial struct {
	network *network

	batch   []*job // done in order by a pool of workers
	workers int
	stream  []*job // each started at its own time, however the others fare

	clients  int           // that share the jobs but know nothing of each other; zero means one
	deadline time.Duration // of each job, or zero

	batchTook, took time.Duration // until the batch had ended, and every job; set by run
}

// run does every job.
func (tr *trial) run(t *testing.T, client Client) {
	synctest.Test(t, func(*testing.T) {
		start := time.Now()
		tr.network.start = start
		clients := make([]http.RoundTripper, max(tr.clients, 1))
		for i := range clients {
			clients[i] = client(tr.network)
		}
		var pool, all sync.WaitGroup
		var taken atomic.Int64
		for worker := range tr.workers {
			pool.Go(func() {
				for n := int(taken.Add(1)); n <= len(tr.batch); n = int(taken.Add(1)) {
					tr.batch[n-1].do(clients[worker%len(clients)], tr.deadline)
				}
			})
			synctest.Wait() // so that workers start in the same order each time
		}
		all.Go(func() {
			pool.Wait()
			tr.batchTook = time.Since(start)
		})
		for i, j := range tr.stream {
			time.Sleep(j.at - time.Since(start))
			all.Go(func() { j.do(clients[i%len(clients)], tr.deadline) })
		}
		all.Wait()
		tr.took = time.Since(start)
		time.Sleep(time.Hour) // a bubble cannot end while a client's goroutine waits for a timer
	})
}

// A network carries requests to a server and back. It is an [http.RoundTripper].
type network struct {
	rtt time.Duration
	// spread is the share by which each way may be longer or shorter than half of rtt.
	// It lets requests overtake one another in both directions.
	spread float64
	// work, if set, draws the time that the server takes over a request that it admits.
	work  func() time.Duration
	start time.Time

	mu            sync.Mutex // guards the rest, and is held during calls to work and server
	rand          *rand.Rand
	server        server
	sent, refused []time.Duration // when attempts arrived: all, and those that got no 200
	overLimit     int             // attempts that a limiter refused
}

const (
	usualSpread = 0.2
	// tinySpread keeps latencies comparable. It only parts requests that leave together,
	// whose order would otherwise differ from run to run.
	tinySpread = 1e-4
)

func (n *network) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		defer req.Body.Close()
	}
	ctx := req.Context()
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	a := &attempt{job: ctx.Value(jobKey{}).(*job), header: http.Header{}}
	there, back := n.depart(a)
	time.Sleep(there) // a request that has left arrives, even if it is cancelled meanwhile
	status := n.arrive(a)
	if status == http.StatusOK {
		back += a.work
	}
	select {
	case <-time.After(back):
		return &http.Response{StatusCode: status, Header: a.header, Body: http.NoBody, Request: req}, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// depart draws the attempt's work, and returns how long each way takes.
func (n *network) depart(a *attempt) (there, back time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	oneWay := func() time.Duration { return scaled(n.rtt, (1-n.spread+2*n.spread*n.rand.Float64())/2) }
	there, back = oneWay(), oneWay()
	a.work = a.job.hold
	if n.work != nil {
		a.work += n.work()
	}
	return there, back
}

// arrive has the server answer the attempt, and returns its status.
func (n *network) arrive(a *attempt) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	a.now = time.Since(n.start)
	status := n.server(a)
	n.sent = append(n.sent, a.now)
	if status != http.StatusOK {
		n.refused = append(n.refused, a.now)
	}
	if a.overLimit {
		n.overLimit++
	}
	return status
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func scaled(d time.Duration, by float64) time.Duration { return time.Duration(float64(d) * by) }
