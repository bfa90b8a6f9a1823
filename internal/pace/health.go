package pace

import (
	"cmp"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/trait"
)

// health is whether a scope's service works, and so how many retries it can bear. It is
// both the retry budget and the circuit breaker. Like a controller it has no lock or clock.
type health struct {
	spent        float64       // of the budget, in which a retry costs 1
	failingSince clock.Instant // the first failure since the last success, or zero
	failedAt     clock.Instant // the latest
	failedCalls  int           // since the last success
	servedSent   clock.Instant // when the latest attempt that succeeded was sent
	probedAt     clock.Instant
	probed       trait.Values  // of the breaker's latest probe
	allowed      time.Duration // by its caller, to that probe or else to the first failure
}

const (
	// reserve lets a few callers use all their attempts at once.
	reserve = 20
	// A success earns enough retries to lose no work if half of all attempts fail. Under a
	// limit it earns fewer, which are for the calls that cannot wait for the pace.
	earnedBySuccess, earnedUnderLimit = 1.5, 0.2
	// With no successes, a probe goes at this share of the time that the trouble has
	// lasted. That is all that an outage costs.
	probeShare = 0.125
	// The breaker turns calls away meanwhile, so its probes need not be nearly so many.
	breakerShare = 1
	// These bound the gaps between probes. A failing service gets half the longest.
	shortestProbe, longestProbe = 250 * time.Millisecond, 8 * time.Second
)

func (h *health) served(earned float64, sent clock.Instant) {
	*h = health{spent: max(0, h.spent-earned), servedSent: max(h.servedSent, sent), probedAt: h.probedAt}
}

// failed takes in a failure. allowed is the time that its caller's deadline left it, if
// that was the cause, and otherwise clock.Forever.
func (h *health) failed(retry bool, allowed time.Duration, sent, now clock.Instant) {
	if sent < h.servedSent {
		return // a slow failure from before the service came back
	}
	if h.failingSince == 0 {
		h.failingSince, h.probedAt, h.allowed = now, now, allowed
	}
	h.failedAt = now
	// Missed deadlines may be the callers' fault, so they count only towards the slower test in down.
	if !retry && (allowed == clock.Forever || h.failedCalls < reserve/3) {
		h.failedCalls++
	}
}

// down reports whether more calls have failed in a row than chance explains: as many as
// the reserve, or a third of that over a second or more. News that is too old does not count.
func (h *health) down(now clock.Instant) bool {
	if now.Sub(max(h.failedAt, h.probedAt)) > longestProbe {
		return false
	}
	return h.failedCalls >= reserve || h.failedCalls >= reserve/3 && now.Sub(h.failingSince) >= time.Second
}

// nextProbe returns when an attempt may go although the budget is spent or the service down.
// The gap is this share of the time that it has been failing.
func (h *health) nextProbe(share float64) clock.Instant {
	gap := share * float64(h.probedAt.Sub(cmp.Or(h.failingSince, h.probedAt)))
	return h.probedAt.Add(min(max(time.Duration(gap), shortestProbe), longestProbe/2))
}

// probe makes a call to a service that is down its probe, or else returns how long it is
// until the next. A call that has twice as long left as the last was allowed is a probe too,
// since that one may only have given up too soon.
func (h *health) probe(traits *trait.Values, left time.Duration, now clock.Instant) error {
	wait := h.nextProbe(breakerShare).Sub(now)
	if h.probed == *traits { // other requests come first, since they may have recovered
		wait += shortestProbe
	}
	if wait > 0 && left/2 <= h.allowed {
		return limit.Overloaded(wait)
	}
	h.probedAt, h.allowed, h.probed = now, left, *traits
	return nil
}

// opens returns when the next retry may go, or zero if the budget has room for it.
func (h *health) opens() clock.Instant {
	if h.spent+1 <= reserve {
		return 0
	}
	return h.nextProbe(probeShare)
}

// spend pays for a retry, from the budget or else as a probe.
func (h *health) spend(now clock.Instant) {
	if h.opens() == 0 {
		h.spent++
	} else {
		h.probedAt = now
	}
}
