package sim

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"
)

// In a street, some classes of request are in trouble and the rest are bystanders. All
// arrive at random for 90 s, whatever happens to the others.
type street struct {
	seed uint64

	by      string // what sets the troubled requests apart: see job
	trouble string // what they get: see troubledServer
	classes int    // how many are in trouble, or how many backends there are

	healthyRate, troubledRate float64 // a second
	noise                     float64 // the share of bystanders' attempts that get a 500
	rtt, deadline             time.Duration
}

var partitions = []string{"method", "resource", "tail", "credential", "query", "urls", "backend"}

// Troubled classes are numbered from zero, and healthy ones from firstHealthy.
const firstHealthy, healthyClasses = 100, 30

func (s street) String() string {
	return fmt.Sprintf("by %s: %s, %d classes, %.1f/s beside %.1f/s healthy (%.0f%% 500s), rtt %v, deadline %v",
		s.by, s.trouble, s.classes, s.troubledRate, s.healthyRate, 100*s.noise, s.rtt.Round(time.Millisecond), s.deadline)
}

// drawStreet draws a street. The order of the draws decides every seed's street.
func drawStreet(seed uint64) street {
	r := newRand(seed, forStreet)
	s := street{seed: seed, by: inTurn(seed, partitions)}
	s.trouble = oneOf(r, "limit", "limit-after", "announced", "429", "503", "500")
	s.classes = oneOf(r, 1, 1, 3, 10)
	s.healthyRate, s.troubledRate = between(r, 5, 50), between(r, 1, 10)
	s.noise = oneOf(r, 0, 0, 0.05)
	s.rtt = seconds(between(r, 0.01, 0.2))
	s.deadline = oneOf(r, 0, 0, 2*time.Second, 10*time.Second)
	switch s.by {
	case "method", "tail":
		s.classes = 1
	case "backend": // one of 2 to 5 backends fails for 30 s, and any request may reach it
		s.classes, s.trouble, s.troubledRate = 2+r.IntN(4), oneOf(r, "503", "503-after", "500"), 0
	}
	return s
}

// job returns the nth job, which is of the given class.
func (s street) job(class, n int) *job {
	j := get(fmt.Sprint("/v1/items/", n))
	j.class, j.bystander, j.mayFail = class, class >= firstHealthy, true
	switch {
	case s.by == "method" && !j.bystander:
		j.method = http.MethodPut
	case s.by == "resource":
		j.path = fmt.Sprintf("/api/v10/channels/%d/messages", class)
	case s.by == "tail" && !j.bystander:
		j.path += "/export"
	case s.by == "credential":
		j.credential = fmt.Sprint("Bearer ", class)
	case s.by == "query":
		j.path = fmt.Sprintf("/geocode?q=%d&key=k%d", n, class)
	case s.by == "urls" && !j.bystander:
		j.path = fmt.Sprint("/v1/items/9000", class)
	}
	return j
}

// troubledServer returns the server of one troubled class.
func (s street) troubledServer(r *rand.Rand) server {
	switch s.trouble {
	case "429":
		return always(http.StatusTooManyRequests)
	case "500":
		return always(http.StatusInternalServerError)
	case "503":
		return always(http.StatusServiceUnavailable)
	case "503-after":
		return refuseAll(http.StatusServiceUnavailable, time.Second)
	}
	const length = 5 * time.Second
	allowed := max(1, int(length.Seconds()*s.troubledRate/float64(s.classes)/2)) // half of what the class asks
	window := &fixedWindow{limit: allowed, length: length, phase: time.Duration(r.Int64N(int64(length)))}
	announcers := map[string][]announcer{"limit-after": {retryAfter}, "announced": {retryAfter, xRateLimit(allowed)}}
	return limited(window, http.StatusTooManyRequests, announcers[s.trouble]...)
}

func (s street) newServer() server {
	r := newRand(s.seed, forStreetServer)
	healthy := noisy(r, s.noise, http.StatusInternalServerError, always(http.StatusOK))
	troubled := map[int]server{}
	return func(a *attempt) int {
		class := a.job.class
		if s.by == "backend" && a.now > 5*time.Second && a.now < 35*time.Second && r.IntN(s.classes) == 0 {
			class = 0
		}
		if class >= firstHealthy {
			return healthy(a)
		}
		if troubled[class] == nil {
			troubled[class] = s.troubledServer(r)
		}
		return troubled[class](a)
	}
}

func (s street) newTrial() *trial {
	net := &network{rtt: s.rtt, spread: tinySpread, rand: newRand(s.seed, forStreetNetwork), server: s.newServer()}
	tr := &trial{network: net, deadline: s.deadline}
	r, rate := newRand(s.seed, forArrivals), s.healthyRate+s.troubledRate
	for n, at := range arrivals(r, rate, 90*time.Second) {
		class := firstHealthy + r.IntN(healthyClasses)
		if r.Float64()*rate < s.troubledRate {
			class = r.IntN(s.classes)
		}
		j := s.job(class, n)
		j.at = at
		tr.stream = append(tr.stream, j)
	}
	return tr
}

func drawStreetCase(seed uint64) Case {
	s := drawStreet(seed)
	return Case{about: s.String(), Kinds: []string{"by " + s.by, "gets " + s.trouble}, newTrial: s.newTrial}
}
