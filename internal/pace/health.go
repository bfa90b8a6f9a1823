package pace

import (
	"time"

	"github.com/retry/retry/internal/clock"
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
	probeHad     time.Duration // until its caller's deadline, or zero if the breaker has sent no probe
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
	// These bound the gaps between probes. A failing service gets half the longest.
	shortestProbe, longestProbe = 250 * time.Millisecond, 8 * time.Second
)

func (h *health) served(earned float64, sent clock.Instant) {
	*h = health{spent: max(0, h.spent-earned), servedSent: max(h.servedSent, sent), probedAt: h.probedAt}
}

func (h *health) failed(retry bool, sent, now clock.Instant) {
	if sent < h.servedSent {
		return // a slow failure from before the service came back
	}
	if h.failingSince == 0 {
		h.failingSince, h.probedAt = now, now
	}
	h.failedAt = now
	h.failedCalls += int(one(!retry))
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
	gap := share * one(h.failingSince != 0) * float64(h.probedAt.Sub(h.failingSince))
	return h.probedAt.Add(min(max(time.Duration(gap), shortestProbe), longestProbe/2))
}

// outlastsProbe reports whether a call with this long left can wait twice as long as the last
// probe could. It is then a probe too, since that one may only have given up too soon.
func (h *health) outlastsProbe(left time.Duration) bool { return h.probeHad > 0 && left/2 > h.probeHad }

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
