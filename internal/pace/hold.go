package pace

import "time"

// A hold is a pause that the server asked for. It may have meant only the refused
// item, so the next attempt goes as a probe while the rest wait: a success ends the
// hold, and a refusal confirms it.
type hold struct {
	until     time.Duration
	confirmed bool
	doubted   bool          // the last hold proved narrower, so this one takes two probes
	cause     time.Duration // when the first refused attempt was sent
	probeBy   time.Duration // until then, a probe is under way
	since     uint64        // the tickets up to this one were sent before the hold last began or ended
}

// A probe that is this slow, and slower than a few refusals, is probably being
// served. The next attempt then probes too.
const (
	minProbeWait    = time.Second
	probeRoundTrips = 4
)

func (h *hold) opens() time.Duration {
	if h.confirmed {
		return h.until
	}
	return min(h.probeBy, h.until)
}

func (h *hold) confirmedUntil() time.Duration {
	if h.confirmed {
		return h.until
	}
	return 0
}

func (h *hold) sending(t *ticket, rtt time.Duration) {
	if t.probe = t.sent < h.until && !h.confirmed; t.probe {
		h.probeBy = t.sent + max(minProbeWait, probeRoundTrips*rtt)
	}
}

// answered is called for every outcome. An attempt that was sent too late to have
// overtaken the refused one is as good as a probe.
func (h *hold) answered(t ticket, kind Kind, rtt time.Duration) {
	if t.probe {
		h.probeBy = 0
	}
	if kind == Served && h.until != 0 && (t.number > h.since || t.sent > h.cause+rtt/2) {
		*h = hold{since: t.number, doubted: t.sent < h.until}
	}
}

// refused reports whether this refusal confirms the hold, which one that is not
// conclusive cannot. latest is the scope's latest ticket.
func (h *hold) refused(t ticket, latest uint64, now, until time.Duration, conclusive bool) bool {
	switch {
	case now < h.until:
		h.until = max(h.until, until)
		if t.probe && conclusive && !h.confirmed {
			h.confirmed, h.doubted = !h.doubted, false
			return h.confirmed
		}
	case h.until != 0 || t.number >= h.since: // else a later attempt has been served
		*h = hold{until: until, doubted: h.doubted, cause: t.sent, since: latest}
	}
	return false
}
