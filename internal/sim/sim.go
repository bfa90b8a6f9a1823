// Package sim runs an HTTP client against a simulated API, in the virtual time of
// testing/synctest. The root's tests use it, and bench/ runs the peers through it.
package sim

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A Client wraps the simulated server in the library under test.
type Client func(server http.RoundTripper) http.RoundTripper

// A Result is how one run went.
type Result struct {
	Lost  float64 // the share of jobs that did not end in a 200
	Extra float64 // attempts beyond one a job, as a share of jobs
	Time  float64 // over the least that the server allows

	Sent, Refused []time.Duration // when each attempt reached the server
}

func (r Result) String() string {
	return fmt.Sprintf("%.3g%% / %.3g%% / %.3f", 100*r.Lost, 100*r.Extra, r.Time)
}

// Meets reports whether r is no worse than bar in any figure.
func (r Result) Meets(bar Result) bool {
	return r.Lost <= bar.Lost && r.Extra <= bar.Extra && r.Time <= bar.Time
}

// Median runs s with three seeds, and returns the median of each figure.
func (s Scenario) Median(t *testing.T, client Client) Result {
	var lost, extra, took []float64
	for range 3 {
		r := s.Run(t, client)
		lost, extra, took = append(lost, r.Lost), append(extra, r.Extra), append(took, r.Time)
		s.Seed++
	}
	middle := func(v []float64) float64 { slices.Sort(v); return v[1] }
	return Result{Lost: middle(lost), Extra: middle(extra), Time: middle(took)}
}

// Run runs s once. The seed fixes the network and the server, not the client's jitter.
func (s Scenario) Run(t *testing.T, client Client) (r Result) {
	synctest.Test(t, func(*testing.T) {
		net := &network{rtt: s.RTT, work: s.work, rand: rand.New(rand.NewPCG(s.Seed, 1)), start: time.Now()}
		net.server = s.server(net.rand)
		clients := make([]http.RoundTripper, max(s.clients, 1))
		for i := range clients {
			clients[i] = client(net)
		}
		var counted, lost, latency atomic.Int64
		s.drive(func(worker, job int) {
			began := time.Now()
			req, bystander := s.request(job)
			ok := s.do(clients[worker%len(clients)], req)
			if bystander || !s.bystanders {
				counted.Add(1)
				latency.Add(int64(time.Since(began)))
				if !ok {
					lost.Add(1)
				}
			}
		})
		r = Result{Sent: net.sent, Refused: net.refused, Time: float64(time.Since(net.start)) / float64(s.ideal)}
		r.Lost = float64(lost.Load()) / float64(counted.Load())
		r.Extra = float64(len(net.sent)-s.Jobs) / float64(s.Jobs)
		if s.bystanders {
			r.Time = float64(latency.Load()) / float64(counted.Load()) / float64(s.RTT)
		}
	})
	return r
}

// drive does every job, as it arrives or from a pool of workers.
func (s Scenario) drive(do func(worker, job int)) {
	var wg sync.WaitGroup
	defer wg.Wait()
	if s.arrivals > 0 {
		for job := range s.Jobs {
			wg.Go(func() { do(job, job) })
			time.Sleep(clock.Seconds(1 / s.arrivals))
		}
		return
	}
	var taken atomic.Int64
	for worker := range s.Workers {
		wg.Go(func() {
			for job := int(taken.Add(1)); job <= s.Jobs; job = int(taken.Add(1)) {
				do(worker, job-1)
			}
		})
	}
}

func (s Scenario) do(client http.RoundTripper, req *http.Request) bool {
	if s.deadline > 0 {
		ctx, cancel := context.WithTimeout(req.Context(), s.deadline)
		defer cancel()
		req = req.WithContext(ctx)
	}
	resp, err := client.RoundTrip(req)
	if err != nil {
		return false
	}
	defer resp.Body.Close()
	return resp.StatusCode == http.StatusOK
}

// A network carries requests to a server and back. Each way takes half the round
// trip, give or take 20%, so requests overtake one another in both directions.
type network struct {
	rtt   time.Duration
	work  time.Duration
	start time.Time

	mu            sync.Mutex
	rand          *rand.Rand
	server        server
	sent, refused []time.Duration
}

func (n *network) RoundTrip(req *http.Request) (*http.Response, error) {
	n.mu.Lock()
	there, back := n.leg(), n.leg()
	n.mu.Unlock()
	if err := clock.Sleep(req.Context(), clock.Now()+there, nil); err != nil {
		return nil, err
	}
	resp := &http.Response{Header: http.Header{}, Body: http.NoBody, Request: req}
	n.mu.Lock()
	now := time.Since(n.start)
	resp.StatusCode = n.server(req, now, resp.Header)
	if n.sent = append(n.sent, now); resp.StatusCode != http.StatusOK {
		n.refused = append(n.refused, now)
	} else {
		back += n.work
	}
	n.mu.Unlock()
	if err := clock.Sleep(req.Context(), clock.Now()+back, nil); err != nil {
		return nil, err
	}
	return resp, nil
}

func (n *network) leg() time.Duration {
	return time.Duration(float64(n.rtt) / 2 * (0.8 + 0.4*n.rand.Float64()))
}
