package sim

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"
)

// An attempt is one request as the server sees it.
type attempt struct {
	job  *job
	now  time.Duration // since the trial began
	work time.Duration // that serving it takes

	header    http.Header // of the response
	overLimit bool        // a limiter refused it
}

// A server returns the status for an attempt, and may set the response's headers.
type server func(*attempt) int

func always(status int) server { return func(*attempt) int { return status } }

// limited refuses with status what l does not admit, and announces each decision.
func limited(l limiter, status int, announcers ...announcer) server {
	return func(a *attempt) int {
		d := l.ask(a.now, a.work)
		for _, announce := range announcers {
			announce(d, a.header)
		}
		if d.admitted {
			return http.StatusOK
		}
		a.overLimit = true
		return status
	}
}

// either sends the attempts that match to one server, and the rest to another.
func either(matches func(*attempt) bool, matching, rest server) server {
	return func(a *attempt) int {
		if matches(a) {
			return matching(a)
		}
		return rest(a)
	}
}

// sparingBystanders serves every bystander, and leaves the other jobs to s.
func sparingBystanders(s server) server { return either(isBystander, always(http.StatusOK), s) }

func isBystander(a *attempt) bool { return a.job.bystander }

// noisy answers a random share of attempts with status, before s sees them.
func noisy(r *rand.Rand, share float64, status int, s server) server {
	return either(func(*attempt) bool { return r.Float64() < share }, always(status), s)
}

// dated adds a Date to every response of s.
func dated(s server) server {
	return func(a *attempt) int {
		a.header.Set("Date", time.Now().UTC().Format(http.TimeFormat))
		return s(a)
	}
}

// refuseAll answers every attempt with status and a Retry-After.
func refuseAll(status int, wait time.Duration) server {
	return func(a *attempt) int {
		a.header.Set("Retry-After", wholeSeconds(wait))
		return status
	}
}

// An announcer describes a limiter's decision in a response's headers.
type announcer func(decision, http.Header)

// retryAfter tells a refused request when there is room.
func retryAfter(d decision, h http.Header) {
	if !d.admitted {
		h.Set("Retry-After", wholeSeconds(d.reset))
	}
}

// constantRetryAfter tells every refused request the same wait.
func constantRetryAfter(wait time.Duration) announcer {
	return func(d decision, h http.Header) {
		d.reset = wait
		retryAfter(d, h)
	}
}

// xRateLimit gives the reset in seconds from now, rounded up.
func xRateLimit(limit int) announcer {
	return func(d decision, h http.Header) {
		h.Set("X-Ratelimit-Limit", strconv.Itoa(limit))
		h.Set("X-Ratelimit-Remaining", strconv.Itoa(d.remaining))
		h.Set("X-Ratelimit-Reset", wholeSeconds(d.reset))
	}
}

// gitHub is like xRateLimit, but its reset is an epoch.
func gitHub(limit int) announcer {
	return func(d decision, h http.Header) {
		xRateLimit(limit)(d, h)
		h.Set("X-Ratelimit-Reset", strconv.FormatInt(time.Now().Add(d.reset).Unix(), 10))
	}
}

func ietf(limit int, window time.Duration) announcer {
	return func(d decision, h http.Header) {
		h.Set("Ratelimit", fmt.Sprintf(`"api";r=%d;t=%s`, d.remaining, wholeSeconds(d.reset)))
		h.Set("Ratelimit-Policy", fmt.Sprintf(`"api";q=%d;w=%s`, limit, wholeSeconds(window)))
	}
}

// openAI gives the time until b is full, also when it refuses.
func openAI(b *bucket) announcer {
	return func(d decision, h http.Header) {
		h.Set("X-Ratelimit-Limit-Requests", strconv.Itoa(int(b.burst)))
		h.Set("X-Ratelimit-Remaining-Requests", strconv.Itoa(d.remaining))
		h.Set("X-Ratelimit-Reset-Requests", seconds(b.used/b.rate).Round(time.Millisecond).String())
	}
}

func wholeSeconds(d time.Duration) string { return strconv.Itoa(int(math.Ceil(d.Seconds()))) }
