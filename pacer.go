package retry

import (
	"context"
	"errors"
	"math"
	"net/http"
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

// callPaced is call with the Policy's Pacer around each attempt.
func (p *Policy) callPaced(ctx context.Context, unmarked func(error) bool, attempt func(time.Duration) error) error {
	p.fillDefaults()
	call := p.pacing(settingsOf(ctx).key)
	pacer := &p.Pacer.state
	defer pacer.Abandon(&call) // in case attempt panics
	l := loop{policy: p, unmarked: unmarked}
	return l.run(ctx, func(startBy time.Duration) error {
		if err := pacer.Wait(ctx, &call, startBy); err != nil {
			return paceRefusal(ctx, err)
		}
		err := attempt(startBy)
		if outcome := outcomeOf(err); err == nil || ctx.Err() == nil {
			pacer.Done(&call, &outcome)
		}
		return err
	})
}

func (p *Policy) pacing(key string) pace.Call {
	c := pace.Call{Key: key, Attempts: p.MaxAttempts, Base: p.Base, Max: p.Max, MaxWait: p.MaxRetryAfter, MaxBudgetWait: p.Max}
	if p.MaxAttempts == Unlimited {
		c.Attempts, c.MaxBudgetWait = math.MaxInt, clock.Never
	}
	return c
}

func paceRefusal(ctx context.Context, err error) refusal {
	switch {
	case ctx.Err() != nil:
		return refusal{error: limit.ContextError(ctx)}
	case errors.Is(err, context.DeadlineExceeded):
		return refusal{error: err}
	}
	return refusal{ErrExhausted, err.Error()}
}

// outcomeOf says what a function's result means to a Pacer.
func outcomeOf(err error) pace.Outcome {
	if err == nil {
		return pace.Outcome{Kind: pace.Served}
	}
	f := inspect(err)
	o := pace.Outcome{Kind: pace.Failed}
	switch {
	case f.status != nil:
		signal := f.status.signal()
		o = responseOutcome(f.status.StatusCode, &signal)
	case errors.Is(err, ErrQuotaExceeded):
		return pace.Outcome{Kind: pace.Unknown}
	case f.final: // an answer, like a 404
		return pace.Outcome{Kind: pace.Served}
	}
	if f.throttled || f.retryable && f.after > 0 {
		o.Kind, o.Delay = pace.Throttled, max(f.after, 0)
	}
	return o
}

// responseOutcome says what a response means to a Pacer.
func responseOutcome(status int, s *header.Signal) pace.Outcome {
	o := pace.Outcome{Kind: pace.Served}
	switch {
	case s.Throttled:
		o.Kind, o.Delay = pace.Throttled, max(s.Wait(), 0)
	case status == http.StatusServiceUnavailable:
		o.Kind = pace.Busy
	case failedStatus(status):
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
