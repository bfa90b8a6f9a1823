// Package header reads what a response says about rate limits. It is pure, and
// treats whatever it cannot read as absent.
package header

import (
	"math/bits"
	"net/http"
	"strings"
	"time"
)

// Absent is the value of a count or duration that the response does not give.
const Absent = -1

// StatusOverloaded is Anthropic's status for a service that is turning work away.
const StatusOverloaded = 529

// A Signal is what one response says.
type Signal struct {
	Throttled bool          // the server refused the request for its rate
	Delay     time.Duration // from Retry-After or one of its twins
	Requests  Quota         // the request quota with least remaining
	// SpentFor is the time until every spent quota, of requests or tokens, has reset.
	SpentFor time.Duration
}

// A Quota is a limit that the server announces.
type Quota struct {
	Remaining, Limit float64
	Reset            time.Duration
	Refills          bool // steadily, being full at Reset; otherwise all at once
	absolute         bool // Reset was a point in time, so it depends on clocks
}

var noQuota = Quota{Remaining: Absent, Limit: Absent, Reset: Absent}

// Wait returns how long the server wants the refused request to wait, or Absent.
func (s *Signal) Wait() time.Duration {
	if s.Delay == Absent && s.Throttled {
		return s.SpentFor
	}
	return s.Delay
}

// Parse reads a response. It calls now only for a point in time in a response
// that has no Date.
func Parse(status int, h http.Header, now func() time.Time) Signal {
	s := Signal{Delay: Absent, Requests: noQuota, SpentFor: Absent}
	r := reader{h: h, now: now}
	present := scan(h)
	if present&delayBit != 0 {
		s.Delay = r.delay()
	}
	spent := false
	if present &^= delayBit; present != 0 && number(r.get("Age")) <= 0 {
		if present&ietfBit != 0 {
			s.Requests = r.ietf()
		}
		for present &^= ietfBit; present != 0; present &= present - 1 {
			d := &dialects[bits.TrailingZeros32(present)]
			if remaining := count(r.get(d.remaining)); !d.tokens {
				s.Requests = tighter(s.Requests, r.quota(d, remaining))
			} else if remaining == 0 {
				spent, s.SpentFor = true, max(s.SpentFor, r.quota(d, 0).Reset)
			}
		}
		if s.Requests.Remaining == 0 {
			spent, s.SpentFor = true, max(s.SpentFor, s.Requests.Reset)
		}
	}
	switch status {
	case http.StatusTooManyRequests, StatusOverloaded:
		s.Throttled = true
	case http.StatusServiceUnavailable:
		s.Throttled = s.Delay != Absent
	case http.StatusForbidden:
		s.Throttled = s.Delay != Absent || spent
	}
	return s
}

// ShouldRetry returns the server's own verdict on repeating the request, if it gave one.
func ShouldRetry(h http.Header) (retry, stated bool) {
	for _, name := range []string{"X-Should-Retry", "Stripe-Should-Retry"} {
		switch strings.ToLower(h.Get(name)) {
		case "true":
			retry, stated = true, true
		case "false":
			return false, true
		}
	}
	return retry, stated
}

// tighter returns the quota with least remaining. Between equals it prefers the
// later reset, or the one that needs no clock if they may be one quota stated twice.
func tighter(a, b Quota) Quota {
	keepA := a.Reset >= b.Reset
	switch {
	case a.Remaining != b.Remaining:
		keepA = b.Remaining == Absent || a.Remaining != Absent && a.Remaining < b.Remaining
	case a.absolute != b.absolute && min(a.Reset, b.Reset) != Absent && (a.Limit == b.Limit || min(a.Limit, b.Limit) == Absent):
		keepA = b.absolute
	}
	if keepA {
		return a
	}
	return b
}
