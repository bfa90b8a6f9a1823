package pace

import (
	"time"

	"github.com/retry/retry/internal/clock"
)

// A run is the latest stretch of accepted attempts.
type run struct {
	from, to time.Duration
	accepted float64
	first    bool // it began before pacing did, and nobody counted
}

// In a stall the server refuses even the slower attempts, as a fixed window does
// until it ends. Attempts then go one at a time.
type stall uint8

const (
	flowing  stall = iota
	guessing       // for how long
	told           // the server said
)

const (
	// A large window that says when it ends is cheap to overrun, at a few refusals.
	// It is spent a quarter faster than it renews, or as fast as wastes 0.5% of it.
	largeWindow, windowHaste, windowWaste = 100, 1.25, 0.005
	// Its rate is kept for a whole window, up to about a minute.
	windowCycles = 10
)

// accepted takes in an attempt that was not refused, of total in the scope. If that ends
// a stall, the run and the stall together were one window, which gives the rate.
func (r *rate) accepted(t ticket, total int, rtt, now time.Duration) {
	if t.number <= r.cut {
		return
	}
	if r.served = true; r.stall == flowing {
		return
	}
	allowance, end, before := max(r.run.accepted, 1), t.sent, r.limit
	if r.run.first {
		allowance = float64(total)
	}
	if r.stall == guessing && allowance > 3 { // it ended some time after the last refusal
		end -= (end - r.mark.sent) * 2 / 3
	}
	window := seconds(end - r.run.from)
	base := allowance / window
	if r.stall == told && r.run.first { // others may have spent most of that window
		r.floor = min(r.base, leastGuess)
	} else if r.stall == told {
		r.floor = r.lowest()
	}
	if r.stall == told && allowance >= largeWindow {
		base = max(base*windowHaste, windowWaste*allowance/seconds(rtt))
	}
	cycles := minCycles
	switch length := inCycles(base*window, window); {
	case base < r.floor:
	case r.stall == told:
		cycles = max(cycles, min(length, windowCycles))
	case !r.run.first: // it may have been an incident, and no window
		cycles = max(cycles, min(length, 1))
	}
	r.set(max(base, r.floor), cycles, now)
	if r.run.first { // a count over the scope's whole life may be far too high
		r.limit = min(before, r.base)
	}
	r.measured, r.mark, r.missed = r.base, t, 0
	r.run, r.stall = run{from: t.sent, to: t.sent, accepted: 1}, flowing
	r.next = t.sent + clock.Seconds(1/r.limit)
}
