package sim

import (
	"fmt"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A server answers a request that arrives at now with a status, and may set headers.
type server func(req *http.Request, now time.Duration, h http.Header) int

func okOr(status int, ok bool) int {
	if ok {
		return http.StatusOK
	}
	return status
}

type bucket struct {
	burst, used float64
	updated     time.Duration
}

func (b *bucket) take(now time.Duration, rate float64) bool {
	b.used, b.updated = max(0, b.used-(now-b.updated).Seconds()*rate), now
	if b.used+1 > b.burst+1e-9 {
		return false
	}
	b.used++
	return true
}

// blind refuses with status and no headers, by a bucket whose rate may change.
func blind(status, burst int, rate func(now time.Duration) float64) server {
	b := bucket{burst: float64(burst)}
	return func(_ *http.Request, now time.Duration, _ http.Header) int {
		return okOr(status, b.take(now, rate(now)))
	}
}

// withRetryAfter adds that header to a server's refusals.
func withRetryAfter(seconds string, s server) server {
	return func(req *http.Request, now time.Duration, h http.Header) int {
		status := s(req, now, h)
		if status != http.StatusOK {
			h.Set("Retry-After", seconds)
		}
		return status
	}
}

func openAI(rate float64, burst int) server {
	b := bucket{burst: float64(burst)}
	return func(_ *http.Request, now time.Duration, h http.Header) int {
		ok := b.take(now, rate)
		h.Set("X-Ratelimit-Limit-Requests", strconv.Itoa(burst))
		h.Set("X-Ratelimit-Remaining-Requests", strconv.Itoa(int(b.burst-b.used)))
		h.Set("X-Ratelimit-Reset-Requests", clock.Seconds(b.used/rate).Round(time.Millisecond).String())
		return okOr(http.StatusTooManyRequests, ok)
	}
}

// A window admits limit requests in each fixed span of length.
type window struct {
	limit  int
	length time.Duration

	used int
	end  time.Duration
}

// serve refuses with status, and lets announce describe the window.
func (w window) serve(status int, announce func(w *window, ok bool, left time.Duration, h http.Header)) server {
	return func(_ *http.Request, now time.Duration, h http.Header) int {
		if now >= w.end {
			w.used, w.end = 0, now.Truncate(w.length)+w.length
		}
		ok := w.used < w.limit
		if ok {
			w.used++
		}
		announce(&w, ok, w.end-now, h)
		return okOr(status, ok)
	}
}

func silent(*window, bool, time.Duration, http.Header) {}

func retryAfter(_ *window, ok bool, left time.Duration, h http.Header) {
	if !ok {
		h.Set("Retry-After", wholeSeconds(left))
	}
}

func gitHub(w *window, _ bool, left time.Duration, h http.Header) {
	h.Set("Date", time.Now().UTC().Format(http.TimeFormat))
	h.Set("X-Ratelimit-Limit", strconv.Itoa(w.limit))
	h.Set("X-Ratelimit-Remaining", strconv.Itoa(w.limit-w.used))
	h.Set("X-Ratelimit-Reset", strconv.FormatInt(time.Now().Add(left).Unix(), 10))
}

func ietf(w *window, _ bool, left time.Duration, h http.Header) {
	h.Set("Ratelimit", fmt.Sprintf(`"api";r=%d;t=%s`, w.limit-w.used, wholeSeconds(left)))
	h.Set("Ratelimit-Policy", fmt.Sprintf(`"api";q=%d;w=%s`, w.limit, wholeSeconds(w.length)))
}

func wholeSeconds(d time.Duration) string { return strconv.Itoa(int(math.Ceil(d.Seconds()))) }

// concurrencyCap admits n requests at a time, each of which keeps it busy for work.
func concurrencyCap(n int, work time.Duration) server {
	var busyUntil []time.Duration
	return func(_ *http.Request, now time.Duration, _ http.Header) int {
		for len(busyUntil) > 0 && busyUntil[0] <= now {
			busyUntil = busyUntil[1:]
		}
		if len(busyUntil) == n {
			return http.StatusTooManyRequests
		}
		busyUntil = append(busyUntil, now+work)
		return http.StatusOK
	}
}
