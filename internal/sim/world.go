package sim

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"
)

// A world is a server with one limit, and a batch whose every job draws on that limit.
type world struct {
	seed uint64

	algorithm string  // see newLimiter
	rate      float64 // a second, that the limit allows in the long run
	window    time.Duration
	burst     int    // of a bucket
	slots     int    // of a cap on requests in flight
	says      string // see newServer

	noise       float64 // the share of attempts that fail at random
	noiseStatus int

	rtt, work time.Duration // work is the mean time that the server takes over a request

	shape                  string // see job
	workers, clients, jobs int
}

var (
	algorithms = []string{"bucket", "fixed", "log", "counter", "counted", "lockout", "two", "slots", "noise"}
	// plainAlgorithms limit the rate, and do nothing else.
	plainAlgorithms = algorithms[:4]
)

func (w world) String() string {
	return fmt.Sprintf("%s/%s %s %.3g/s burst %d slots %d window %v rtt %v work %v workers %d clients %d jobs %d noise %.3f/%d",
		w.algorithm, w.says, w.shape, w.rate, w.burst, w.slots, w.window, w.rtt.Round(time.Millisecond), w.work.Round(time.Millisecond),
		w.workers, w.clients, w.jobs, w.noise, w.noiseStatus)
}

// drawWorld draws all but the algorithm. The order of the draws decides every seed's world.
func drawWorld(seed uint64, r *rand.Rand, algorithm string, maxRate float64) world {
	w := world{seed: seed, algorithm: algorithm, noiseStatus: http.StatusServiceUnavailable}
	w.rate = between(r, 0.5, maxRate)
	w.rtt = seconds(between(r, 0.005, 0.3))
	w.window = oneOf(r, time.Second, 10*time.Second, time.Minute)
	w.clients = oneOf(r, 1, 1, 1, 3)
	w.workers = int(between(r, 1, 300))
	w.says = oneOf(r, "429", "429", "503", "after", "after-const", "headers")
	w.work = oneOf(r, 0, 0, seconds(between(r, 0.05, 3)))
	w.setRate(w.rate)
	w.burst = max(2, int(w.rate*oneOf(r, 0.2, 1, 10)))
	w.noise = oneOf(r, 0, 0, 0, between(r, 0.002, 0.05))
	switch algorithm {
	case "slots":
		w.work, w.slots = seconds(between(r, 0.05, 3)), int(between(r, 2, 50))
		w.rate, w.says = float64(w.slots)/w.work.Seconds(), oneOf(r, "429", "503", "after")
	case "noise":
		w.noise, w.noiseStatus, w.says = between(r, 0.005, 0.15), oneOf(r, 429, 503, 500), "429"
		w.rate = w.unlimitedRate()
	case "two":
		w.window = max(w.window, 10*time.Second)
	}
	refusesForLong := algorithm == "lockout" || w.window > time.Second && algorithm != "bucket" && algorithm != "slots"
	if w.says == "503" && refusesForLong {
		w.says = "429" // a long run of bare 503s is an outage
	}
	if algorithm != "noise" { // enough workers to pass the limit
		w.workers = max(w.workers, int(math.Ceil(1.5*w.rate*(w.rtt+w.work).Seconds())))
	}
	w.workers = max(w.workers, w.clients)

	// The batch lasts three minutes or eight windows, unless that would be slow to simulate.
	wanted, affordable := int(w.rate*max(180, 8*w.window.Seconds())), max(4000, int(4*w.rate*w.window.Seconds()))
	w.jobs = max(min(wanted, affordable), 300, 4*w.workers)
	if algorithm == "noise" || algorithm == "slots" {
		w.jobs = max(min(w.jobs, 4000), 20*w.workers)
	}
	w.shape = oneOf(r, "items", "items", "one-url", "crawl", "signed", "routes", "resources")
	return w
}

// setRate sets the nearest rate at which a window admits a whole number of requests.
func (w *world) setRate(rate float64) {
	w.rate = max(1, math.Round(rate*w.window.Seconds())) / w.window.Seconds()
}

func (w world) perWindow() int { return int(math.Round(w.rate * w.window.Seconds())) }

// unlimitedRate is how many jobs the workers do each second when none is refused.
func (w world) unlimitedRate() float64 { return float64(w.workers) / (w.rtt + w.work).Seconds() }

// job returns the nth job, which looks as the world's shape says.
func (w world) job(n int) *job {
	j := get(fmt.Sprint("/v1/items/", n))
	switch w.shape {
	case "one-url":
		j.method, j.path = http.MethodPut, "/graphql"
	case "crawl":
		j.path = "/p" + strconv.FormatInt(int64(n), 36)
	case "signed":
		j.credential = fmt.Sprint("Signature ", n)
	case "routes":
		j.path = fmt.Sprint([]string{"/users/", "/orgs/", "/repos/"}[n%3], n)
	case "resources":
		j.path = fmt.Sprintf("/repos/r%d/issues/%d", n%20, n)
	}
	return j
}

// newLimiter returns the world's limiter, or nil if it has only noise.
func (w world) newLimiter(r *rand.Rand) limiter {
	n := w.perWindow()
	fixed := &fixedWindow{limit: n, length: w.window, phase: time.Duration(r.Int64N(int64(w.window)))}
	switch w.algorithm {
	case "bucket":
		return &bucket{rate: w.rate, burst: float64(w.burst)}
	case "fixed":
		return fixed
	case "log":
		return &slidingLog{limit: n, length: w.window}
	case "counter":
		return &slidingCounter{limit: n, length: w.window}
	case "counted":
		return oneOf[limiter](r, &slidingLog{limit: n, length: w.window, countsRefusals: true},
			&slidingCounter{limit: n, length: w.window, countsRefusals: true})
	case "lockout":
		return &lockout{inner: fixed, length: max(w.window, 10*time.Second)}
	case "two":
		return twoLimits{&bucket{rate: 4 * w.rate, burst: max(2, 4*w.rate)}, fixed}
	case "slots":
		return &slots{limit: w.slots}
	}
	return nil
}

// newServer returns a server with a new limiter, which says as much as the world's does.
func (w world) newServer(r *rand.Rand) server {
	l := w.newLimiter(r)
	if l == nil {
		return always(http.StatusOK)
	}
	switch w.says {
	case "503":
		return limited(l, http.StatusServiceUnavailable)
	case "after":
		return limited(l, http.StatusTooManyRequests, retryAfter)
	case "after-const":
		return limited(l, http.StatusTooManyRequests, constantRetryAfter(w.window))
	case "headers":
		size := w.perWindow()
		if w.algorithm == "bucket" {
			size = w.burst
		}
		return limited(l, http.StatusTooManyRequests, retryAfter, xRateLimit(size))
	}
	return limited(l, http.StatusTooManyRequests)
}

// newTrial returns the world's batch and network, with the server that newServer builds.
func (w world) newTrial(newServer func(*rand.Rand) server) *trial {
	r := newRand(w.seed, forWorldNetwork)
	tr := &trial{workers: w.workers, clients: w.clients, network: &network{
		rtt: w.rtt, spread: usualSpread, rand: r,
		// The factor is log-normal, with a mean of 1.
		work:   func() time.Duration { return scaled(w.work, math.Exp(0.5*r.NormFloat64()-0.125)) },
		server: dated(noisy(r, w.noise, w.noiseStatus, newServer(r))),
	}}
	for n := range w.jobs {
		tr.batch = append(tr.batch, w.job(n+1))
	}
	return tr
}

// lastAnswer is what a batch takes after its last request has left, allowing for slow work.
func (w world) lastAnswer() time.Duration { return w.rtt + 3*w.work }

// atTheLimit is how long it takes to send the batch at the world's rate.
func (w world) atTheLimit() time.Duration { return seconds(float64(w.jobs) / w.rate) }

func drawWorldCase(seed uint64) Case {
	w := drawWorld(seed, newRand(seed, forWorld), inTurn(seed, algorithms), 100)
	c := Case{
		about:    w.String(),
		shared:   w.clients > 1,
		Kinds:    []string{w.algorithm, "shape " + w.shape},
		newTrial: func() *trial { return w.newTrial(w.newServer) },
		told:     w.atTheLimit() + w.lastAnswer(),
	}
	if w.clients > 1 {
		c.Kinds = append(c.Kinds, "several clients")
	}
	if w.algorithm == "noise" {
		// A plain loop pays a round trip and a short backoff for each failure, and a few
		// longer ones at the end. Five failures in a row are bad luck, which may strike once.
		failures := float64(w.jobs) * w.noise / (1 - w.noise)
		c.told += seconds(failures*(w.rtt.Seconds()+0.06)/float64(w.workers) + 0.5)
		c.forgiven = 1
	} else {
		c.Kinds = append(c.Kinds, "says "+w.says)
	}
	return c
}
