package header

import (
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/retry/retry/internal/clock"
)

// first returns the value of the first of the headers that has one, or "". The
// names are in canonical form.
func (r *reader) first(names ...string) string {
	for _, name := range names {
		if values := r.h[name]; len(values) > 0 {
			return strings.TrimSpace(values[0])
		}
	}
	return ""
}

// age returns how long the response has been in caches.
func (r *reader) age() time.Duration {
	return clock.Seconds(max(0, number(r.first("Age"))))
}

// serverNow returns the time by the server's clock, so that skew cancels out. A
// cached response keeps its first Date, so its age is added (RFC 9111 §4.2.3).
func (r *reader) serverNow() time.Time {
	if date, ok := timestamp(r.first("Date")); ok {
		return date.Add(r.age())
	}
	return r.now()
}

// readDelay reads the wait that delayHeaders ask for. Where a header is repeated, its
// longest value counts.
func (r *reader) readDelay() {
	for _, h := range delayHeaders {
		for _, value := range r.h[h.name] {
			wait, _ := r.wait(strings.TrimSpace(value), h.unit)
			r.Delay = max(r.Delay, wait)
		}
		if r.Delay > 0 {
			return
		}
	}
}

// wait reads a number of units, a Go duration or a timestamp as the time from now, or
// returns Absent. It also reports whether the value was a point in time.
func (r *reader) wait(value string, unit time.Duration) (_ time.Duration, byClock bool) {
	if value == "" { // each parser that fails would allocate an error
		return Absent, false
	}
	if n := number(value); n != Absent {
		return clock.Seconds(n * unit.Seconds()), false
	}
	if d := duration(value); d != Absent {
		return d, false
	}
	if t, ok := timestamp(value); ok {
		return max(0, t.Sub(r.serverNow())), true
	}
	return Absent, false
}

// reset is wait for a number of seconds, but also reads an epoch in milliseconds or
// seconds. A header's name does not tell which it is, but a number's size does.
func (r *reader) reset(value string) (_ time.Duration, byClock bool) {
	const year = 365 * 24 * 60 * 60 // no epoch is this small, even by a clock that was never set
	if n := number(value); n >= year {
		nowMilli := float64(r.serverNow().UnixMilli())
		for _, milli := range []float64{n, n * 1000} {
			if milli > nowMilli/2 {
				return clock.Seconds(max(0, milli-nowMilli) / 1000), true
			}
		}
	}
	return r.wait(value, time.Second)
}

// duration reads a length of time with its unit, such as "1m30s", or returns Absent.
func duration(value string) time.Duration {
	if d, err := time.ParseDuration(value); err == nil && d >= 0 {
		return d
	}
	return Absent
}

// number reads digits with an optional fraction, or returns Absent. ParseFloat alone
// would also take signs, exponents, NaN and hexadecimal.
func number(value string) float64 {
	if value == "" || strings.TrimLeft(value, "0123456789.") != "" {
		return Absent
	}
	n, err := strconv.ParseFloat(value, 64)
	if err != nil && n == 0 { // too many digits give +Inf, which callers saturate
		return Absent
	}
	return n
}

// count reads the whole number that begins a value such as "76;w=21600".
func count(value string) float64 {
	if end := strings.IndexAny(value, ",;"); end >= 0 {
		value = strings.TrimSpace(value[:end])
	}
	const largestExact = 1 << 53
	return min(math.Floor(number(value)), largestExact)
}

var layouts = []string{
	http.TimeFormat, time.RFC3339, "Monday, 02-Jan-06 15:04:05 GMT", time.ANSIC,
	// Not standard, but unambiguous and sent by real servers.
	"2006-01-02T15:04Z07:00", "Mon, 2 Jan 2006 15:04:05 GMT", "Mon, 2 Jan 2006 15:04:05 UTC", "Mon, 2 Jan 2006 15:04:05 -0700",
}

// timestamp reads a point in time in any of the layouts.
func timestamp(value string) (time.Time, bool) {
	for _, layout := range layouts {
		if t, err := time.Parse(layout, value); err == nil {
			return t, true
		}
	}
	return time.Time{}, false
}
