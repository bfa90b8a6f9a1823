package header

import (
	"math"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A reader reads the values of one response's headers.
type reader struct {
	h    http.Header
	now  func() time.Time
	date time.Time
}

func (r *reader) get(canonicalName string) string {
	if values := r.h[canonicalName]; len(values) > 0 {
		return strings.TrimSpace(values[0])
	}
	return ""
}

type date struct {
	text string
	time time.Time
}

// lastDate spares parsing a Date, which stays the same for a second.
var lastDate atomic.Pointer[date]

// serverNow returns the time by the server's clock, so that skew cancels out.
func (r *reader) serverNow() time.Time {
	if r.date.IsZero() {
		text := r.get("Date")
		if last := lastDate.Load(); last != nil && last.text == text {
			r.date = last.time
		} else if t, ok := timestamp(text); ok {
			r.date = t
			lastDate.Store(&date{text, t})
		} else {
			r.date = r.now()
		}
	}
	return r.date
}

// until returns the time left until a timestamp, or Absent.
func (r *reader) until(value string) time.Duration {
	if t, ok := timestamp(value); ok {
		return max(0, t.Sub(r.serverNow()))
	}
	return Absent
}

func (r *reader) delay() time.Duration {
	delay := time.Duration(Absent)
	for _, h := range delayHeaders {
		for _, value := range r.h[h.name] {
			value = strings.TrimSpace(value)
			if n := number(value); n != Absent {
				delay = max(delay, clock.Seconds(n*h.unit.Seconds()))
			} else {
				delay = max(delay, r.until(value))
			}
		}
		if delay > 0 {
			break
		}
	}
	return delay
}

func (r *reader) quota(d *dialect, remaining float64) Quota {
	if remaining == Absent {
		return noQuota
	}
	q := Quota{Remaining: remaining, Limit: limit(r.get(d.limit)), Reset: Absent, Refills: d.refills}
	for _, name := range d.resets {
		if value := r.get(name); value != "" && q.Reset == Absent {
			q.Reset, q.absolute = r.reset(value)
		}
	}
	return q
}

// reset reads seconds from now, epoch seconds or milliseconds, a Go duration or a
// timestamp. A header's name does not tell which; a number's size does.
func (r *reader) reset(value string) (_ time.Duration, absolute bool) {
	n := number(value)
	if n == Absent {
		if d, err := time.ParseDuration(value); err == nil && d >= 0 {
			return d, false
		}
		return r.until(value), true
	}
	const year = 365 * 24 * 60 * 60
	if n < year { // spares parsing Date
		return clock.Seconds(n), false
	}
	epochMilli := float64(r.serverNow().UnixMilli())
	switch {
	case n > epochMilli/2:
	case n > epochMilli/2000:
		n *= 1000
	default:
		return clock.Seconds(n), false
	}
	return clock.Seconds(max(0, n-epochMilli) / 1000), true
}

// number reads digits with an optional fraction. ParseFloat alone would also take
// signs, exponents, NaN and hexadecimal.
func number(value string) float64 {
	whole, simple := int64(0), len(value) <= 15 // few enough digits to be exact
	for _, c := range []byte(value) {
		if c == '.' {
			simple = false
		} else if c < '0' || c > '9' {
			return Absent
		}
		whole = 10*whole + int64(c-'0')
	}
	if value == "" {
		return Absent
	}
	if simple {
		return float64(whole)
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

// limit is count, but zero says nothing: Okta sends it for a concurrency limit.
func limit(value string) float64 {
	if n := count(value); n > 0 {
		return n
	}
	return Absent
}

var layouts = []string{
	http.TimeFormat, time.RFC3339, "Monday, 02-Jan-06 15:04:05 GMT", time.ANSIC,
	// Not standard, but unambiguous and sent by real servers.
	"2006-01-02T15:04Z07:00", "Mon, 2 Jan 2006 15:04:05 GMT", "Mon, 2 Jan 2006 15:04:05 UTC", "Mon, 2 Jan 2006 15:04:05 -0700",
}

func timestamp(value string) (time.Time, bool) {
	if value == "" {
		return time.Time{}, false
	}
	for _, layout := range layouts {
		if t, err := time.Parse(layout, value); err == nil {
			return t, true
		}
	}
	return time.Time{}, false
}
