package sim

import (
	"math"
	"slices"
	"time"
)

// A limiter is a server's algorithm. Its times are measured from the start of the trial.
type limiter interface {
	// ask decides on a request that arrives at now and, if admitted, keeps the server busy for work.
	ask(now, work time.Duration) decision
}

// A decision is a limiter's answer, with what a server could announce about it.
type decision struct {
	admitted  bool
	remaining int
	reset     time.Duration // until there is room again, or until the limiter is as new
}

// A bucket holds burst requests, and refills at rate a second.
type bucket struct {
	rate, burst float64

	used    float64
	updated time.Duration
}

func (b *bucket) ask(now, _ time.Duration) decision {
	b.used, b.updated = max(0, b.used-(now-b.updated).Seconds()*b.rate), now
	const roundingError = 1e-9
	if b.used+1 > b.burst+roundingError {
		return decision{reset: seconds((b.used + 1 - b.burst) / b.rate)}
	}
	b.used++
	return decision{true, int(b.burst - b.used), seconds(b.used / b.rate)}
}

// A fixedWindow admits limit requests in each span of length. The first is shorter by phase.
type fixedWindow struct {
	limit         int
	length, phase time.Duration

	used int
	end  time.Duration
}

func (w *fixedWindow) ask(now, _ time.Duration) decision {
	now += w.phase
	if now >= w.end {
		w.used, w.end = 0, now.Truncate(w.length)+w.length
	}
	w.used++
	return decision{w.used <= w.limit, max(0, w.limit-w.used), w.end - now}
}

// A slidingLog admits limit requests in any span of length.
type slidingLog struct {
	limit          int
	length         time.Duration
	countsRefusals bool

	seen []time.Duration
}

func (l *slidingLog) ask(now, _ time.Duration) decision {
	for len(l.seen) > 0 && l.seen[0] <= now-l.length {
		l.seen = l.seen[1:]
	}
	admitted := len(l.seen) < l.limit
	if admitted || l.countsRefusals {
		l.seen = append(l.seen, now)
	}
	nextToMakeRoom := l.seen[max(0, len(l.seen)-l.limit)]
	return decision{admitted, max(0, l.limit-len(l.seen)), nextToMakeRoom + l.length - now}
}

// A slidingCounter estimates a slidingLog from two fixed windows: it weighs the previous
// one by how much of it still overlaps.
type slidingCounter struct {
	limit          int
	length         time.Duration
	countsRefusals bool

	previous, current float64
	start             time.Duration
}

func (c *slidingCounter) ask(now, _ time.Duration) decision {
	for ; now >= c.start+c.length; c.start += c.length {
		c.previous, c.current = c.current, 0
	}
	left := c.start + c.length - now
	used := int(math.Round(c.previous*float64(left)/float64(c.length) + c.current))
	admitted := used < c.limit
	if admitted || c.countsRefusals {
		c.current++
	}
	return decision{admitted, max(0, c.limit-used-1), left}
}

// A lockout refuses everything for length once its inner limiter has refused.
type lockout struct {
	inner  limiter
	length time.Duration

	until time.Duration
}

func (l *lockout) ask(now, work time.Duration) decision {
	if now >= l.until {
		if d := l.inner.ask(now, work); d.admitted {
			return d
		}
		l.until = now + l.length
	}
	return decision{reset: l.until - now}
}

// twoLimits is a limit on bursts in front of a longer one, which is the one announced.
type twoLimits struct{ short, long limiter }

func (t twoLimits) ask(now, work time.Duration) decision {
	if d := t.short.ask(now, work); !d.admitted {
		return d
	}
	return t.long.ask(now, work)
}

// slots admits limit requests at a time.
type slots struct {
	limit int

	busyUntil []time.Duration
}

func (s *slots) ask(now, work time.Duration) decision {
	s.busyUntil = slices.DeleteFunc(s.busyUntil, func(end time.Duration) bool { return end <= now })
	if len(s.busyUntil) >= s.limit {
		return decision{reset: time.Second}
	}
	s.busyUntil = append(s.busyUntil, now+work)
	return decision{admitted: true}
}
