// Package header reads what a response says about rate limits, in its headers and
// in its error code. It does no I/O, and treats whatever it cannot read as absent.
//
// What is particular to a vendor is a row in a table: dialect.go has the headers,
// and code.go the error codes.
package header

import (
	"cmp"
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
	// Throttled means that the server refused the request for its rate.
	Throttled bool
	// Final means that waiting will not help, as when an account has no credit.
	// Only ReadCode sets it, and then Throttled is false.
	Final bool
	// PartlyApplied means that some of the request took effect, even if it was
	// throttled, so a write must not be sent again. Only ReadCode sets it.
	PartlyApplied bool
	// Delay is the wait that the server asks for, as by Retry-After, or Absent.
	Delay time.Duration
	// Requests is the request quota with least remaining. If there is none, its
	// Remaining, Limit and Reset are Absent.
	Requests Quota
	// SpentFor is the time until every spent quota has reset, whether it counts
	// requests, tokens or bytes. It is Absent if no spent quota gives a reset.
	SpentFor time.Duration
}

// A Quota is a limit that the server announces.
type Quota struct {
	// Name is what the server calls the bucket, or "". It is part of a header's
	// value and may be as long, so keep a hash of it and not the string.
	Name             string
	Remaining, Limit float64       // whole numbers, or Absent
	Reset            time.Duration // from now, or Absent
	// Refills means that the quota comes back steadily and is full at Reset.
	// Otherwise the headers do not say how it comes back.
	Refills bool

	resetByClock bool // Reset was given as a point in time, so it is only as exact as Date
}

var noQuota = Quota{Remaining: Absent, Limit: Absent, Reset: Absent}

// Wait returns how long the server wants the refused request to wait, or Absent.
func (s *Signal) Wait() time.Duration {
	if s.Delay == Absent && s.Throttled {
		return s.SpentFor
	}
	return s.Delay
}

// Parse reads a response's status and headers. It calls now only for a point in
// time in a response that has no Date.
func Parse(status int, h http.Header, now func() time.Time) Signal {
	r := reader{Delay: Absent, Requests: noQuota, SpentFor: Absent, h: h, now: now}
	if MayAnnounce(h) {
		r.readDelay()
		// The quotas in a cached response are out of date.
		if r.age() == 0 {
			r.readIETF()
			r.readDialects()
		}
		if r.Requests.Remaining == 0 {
			r.SpentFor = max(r.SpentFor, r.Requests.Reset)
		}
	}
	switch status {
	case http.StatusTooManyRequests, StatusOverloaded:
		r.Throttled = true
	case http.StatusServiceUnavailable:
		r.Throttled = r.Delay != Absent
	case http.StatusForbidden:
		r.Throttled = (r.Delay != Absent || r.anySpent) && r.first(only429Headers...) == ""
	}
	return r.Signal
}

// ShouldRetry returns the server's own verdict on repeating the request, if it
// gave one. A "false" outranks a "true".
func ShouldRetry(h http.Header) (retry, stated bool) {
	for _, name := range verdictHeaders {
		switch strings.ToLower(h.Get(name)) {
		case "true":
			retry, stated = true, true
		case "false":
			return false, true
		}
	}
	return retry, stated
}

// A reader builds a Signal from one response's headers.
type reader struct {
	Signal
	h        http.Header
	now      func() time.Time
	anySpent bool // some quota has nothing left, whether or not it gives a reset
}

// addQuota adds the quota that has these values, unless remaining is unreadable.
func (r *reader) addQuota(kind quotaKind, name, remaining, limit, reset string) {
	q := Quota{Name: name, Remaining: count(remaining), Refills: kind == refillingRequests}
	if q.Remaining == Absent {
		return
	}
	q.Limit = cmp.Or(count(limit), Absent) // zero says nothing: Okta sends it for a concurrency limit
	q.Reset, q.resetByClock = r.reset(reset)
	r.anySpent = r.anySpent || q.Remaining == 0
	if kind != tokens && q.tighterThan(r.Requests) {
		r.Requests = q
	} else if kind == tokens && q.Remaining == 0 {
		r.SpentFor = max(r.SpentFor, q.Reset)
	}
}

// tighterThan reports whether q has less remaining than other. Between equals it prefers
// the later reset, unless they may be one quota stated twice: then it prefers the reset
// that needs no clock.
func (q Quota) tighterThan(other Quota) bool {
	limitsAgree := q.Limit == other.Limit || min(q.Limit, other.Limit) == Absent
	switch {
	case q.Remaining != other.Remaining:
		return other.Remaining == Absent || q.Remaining < other.Remaining
	case limitsAgree && q.resetByClock != other.resetByClock && min(q.Reset, other.Reset) != Absent:
		return other.resetByClock
	}
	return q.Reset > other.Reset
}
