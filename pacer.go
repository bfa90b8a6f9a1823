package retry

import (
	"context"
	"errors"
	"math"
	"net/http"
	"strings"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/pace"
)

// A Pacer is what the callers of one service learn together: how fast it lets them
// go, until when it asked them to wait, and how many retries it can bear. It does
// not slow healthy traffic, and may delay a first attempt but never fails one.
//
// A [Transport] has its own. Set Policy.Pacer to share one between Transports, or
// to pace [Do] and [Policy.Execute], which tell it of errors marked [Throttled] or
// [After] and keep its state apart by [WithKey].
//
// The zero value is ready, and safe for concurrent use. Its memory is bounded, and
// it needs no Close. Do not copy it after first use.
type Pacer struct{ state pace.Pacer }

// A pacing is one call's dealings with a Pacer. The zero value paces nothing. For each
// attempt the loop calls admit, then leave if the attempt queued elsewhere, and then
// report or abandon.
type pacing struct {
	pacer *pace.Pacer
	call  pace.Call
}

// An advice is what the Pacer makes of a verdict.
type advice struct {
	hold    time.Duration // for which everyone should wait, to be shared through the limiters
	excused bool          // the attempt does not count as one of the call's failures
}

// pace returns the pacing of a call under policy, made for key.
func (p *Pacer) pace(policy *Policy, key string) pacing {
	full := *policy
	full.fillDefaults()
	c := pace.Call{Key: key, Attempts: full.MaxAttempts, Base: full.Base, Max: full.Max, MaxWait: full.MaxRetryAfter, MaxBudgetWait: full.Max}
	if c.Attempts == Unlimited {
		c.Attempts, c.MaxBudgetWait = math.MaxInt, clock.Never
	} else if c.Attempts <= 0 {
		c.Attempts = maxCounted
	}
	return pacing{&p.state, c}
}

// paceRequest is pace for an HTTP request. queues is whether the loop will call leave.
func (p *Pacer) paceRequest(policy *Policy, key string, req *http.Request, queues bool) pacing {
	paced := p.pace(policy, key)
	paced.call.Queues = queues
	describe(&paced.call, req)
	return paced
}

// admit waits until the next attempt may go, or returns the reason for giving up. A
// retry must leave by the instant startBy, unless that is zero.
func (p *pacing) admit(ctx context.Context, startBy time.Duration) error {
	if p.pacer == nil {
		return nil
	}
	err := p.pacer.Wait(ctx, &p.call, startBy)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return limit.ContextError(ctx)
	case errors.Is(err, context.DeadlineExceeded):
		return err
	}
	return exhausted(err.Error())
}

// leave reports whether an attempt that has since waited for the user's limiters may
// still go. If not, the loop goes back to admit.
func (p *pacing) leave(ctx context.Context, startBy time.Duration) bool {
	return p.pacer == nil || p.pacer.Leave(ctx, &p.call, startBy)
}

// report tells the Pacer how the attempt went.
func (p *pacing) report(v *verdict) advice {
	if p.pacer == nil {
		return advice{}
	}
	outcome := outcomeOf(v)
	hold := p.pacer.Done(&p.call, &outcome)
	if v.ranLong { // what follows is a new call
		c := &p.call
		*c = pace.Call{Key: c.Key, Attempts: c.Attempts, Base: c.Base, Max: c.Max, MaxWait: c.MaxWait, MaxBudgetWait: c.MaxBudgetWait}
	}
	return advice{hold: hold}
}

// abandon ends an attempt that has no verdict. It does nothing if there is no such attempt.
func (p *pacing) abandon() {
	if p.pacer != nil {
		p.pacer.Abandon(&p.call)
	}
}

// mayHedge reports whether a second copy of the attempt under way would do no harm.
func (p *pacing) mayHedge() bool { return true }

// outcomeOf says what a verdict means to package pace.
func outcomeOf(v *verdict) pace.Outcome {
	var o pace.Outcome
	s := &v.signal
	switch {
	case v.outcome == unknown:
		return o
	case v.outcome == served, v.outcome == final:
		o.Kind = pace.Served
	case v.outcome == throttled, v.outcome == busy && s.Throttled:
		o.Kind, o.Delay = pace.Throttled, max(v.wait, 0)
	case v.outcome == busy:
		o.Kind = pace.Busy
	default:
		o.Kind = pace.Failed
	}
	switch q := &s.Requests; {
	case s.Throttled && s.Delay > 0 && (q.Remaining == 0 || s.SpentFor != header.Absent):
		o.Quota = pace.Quota{Reset: s.Delay} // Retry-After outranks a reset
	case s.SpentFor > 0 && (q.Remaining != 0 || s.SpentFor > q.Reset):
		o.Quota = pace.Quota{Reset: s.SpentFor} // tokens ran out
	case q.Remaining != header.Absent && q.Reset > 0:
		o.Quota = pace.Quota{Remaining: q.Remaining, Reset: q.Reset}
		if q.Refills && q.Limit > q.Remaining {
			o.Quota.Refill = (q.Limit - q.Remaining) / q.Reset.Seconds()
		}
	}
	return o
}

// credentialHeaders are where APIs take a credential, the commonest first.
var credentialHeaders = []string{"Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key", "Private-Token", "X-Auth-Token", "X-Shopify-Access-Token", "Ocp-Apim-Subscription-Key"}

// describe tells a pacer which requests are likely to share a limit with req.
func describe(c *pace.Call, req *http.Request) {
	c.Host, c.Route = req.URL.Host, routeOf(req.URL.Path)
	c.Path, c.Query = req.URL.Path, req.URL.RawQuery
	for _, name := range credentialHeaders {
		if values := req.Header[name]; len(values) > 0 {
			c.Credential = values[0]
			return
		}
	}
}

// routeOf returns the first segment of path that is not "api" or a version.
func routeOf(path string) string {
	for start, end := 0, 0; start < len(path); start = end + 1 {
		for end = start; end < len(path) && path[end] != '/'; { // segments are too short for strings.Cut to pay
			end++
		}
		if segment := path[start:end]; segment != "" && segment != "api" && !isVersion(segment) {
			return segment
		}
	}
	return ""
}

// isVersion accepts the likes of v1, V2, v1beta1, 2.0 and 2024-01.
func isVersion(segment string) bool {
	if len(segment) > 1 && (segment[0] == 'v' || segment[0] == 'V') {
		return '0' <= segment[1] && segment[1] <= '9'
	}
	return '0' <= segment[0] && segment[0] <= '9' && strings.Trim(segment, "0123456789.-") == ""
}
