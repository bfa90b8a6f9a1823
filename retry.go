// Package retry retries failed calls, keeps them within rate limits, and finds an
// API's limit by itself.
//
// For HTTP, use a [Transport]; its zero value is ready. For any other call, use
// [Do], which retries only the errors marked [Retryable], or [Policy.Execute],
// which retries all but those marked [Unretryable].
package retry

import (
	"context"
	"errors"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/jitter"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/neterr"
	"github.com/retry/retry/internal/pace"
)

// Do calls fn, and retries only the errors marked by [Retryable], [After] or
// [Throttled]. [Policy.Execute] retries unmarked errors too; p.RetryIf, if set,
// decides them for both.
//
// An error that is not retried is returned as it is. Otherwise the result matches
// both the last error and the reason for giving up: [ErrExhausted], or ctx's error
// and its cause. A wait that would pass ctx's deadline is not begun.
//
// Loops do not multiply: an outer one retries an error that matches ErrExhausted
// only if it was marked again. An [Unlimited] outer loop is the exception: it
// judges such an error as if no inner loop had given up on it.
func Do(ctx context.Context, p Policy, fn func() error) error {
	return p.run(ctx, false, fn)
}

// Execute calls op, and retries every error but one marked [Unretryable]. [Do]
// retries only marked errors, and is otherwise the same.
func (p Policy) Execute(ctx context.Context, op func(context.Context) error) error {
	return p.run(ctx, true, func() error { return op(ctx) })
}

// DoValue retries only marked errors: it is [Do] for a function with a result. It
// returns what the last attempt returned.
func DoValue[T any](ctx context.Context, p Policy, fn func() (T, error)) (value T, err error) {
	err = Do(ctx, p, func() (err error) {
		value, err = fn()
		return err
	})
	return value, err
}

// ExecuteValue retries all but unretryable errors: it is [Policy.Execute] for a
// function with a result. It returns what the last attempt returned.
func ExecuteValue[T any](ctx context.Context, p Policy, op func(context.Context) (T, error)) (value T, err error) {
	err = p.Execute(ctx, func(ctx context.Context) (err error) {
		value, err = op(ctx)
		return err
	})
	return value, err
}

// run is Do and Execute. Most calls succeed at once, so it spares them the loop's state
// if nothing has to be done before the first attempt.
func (p *Policy) run(ctx context.Context, retryUnmarked bool, fn func() error) (err error) {
	if ctx.Err() != nil {
		return limit.ContextError(ctx)
	}
	if p.Pacer == nil && p.MaxElapsed <= 0 && p.ResetAfter <= 0 {
		if err = fn(); err == nil {
			return nil
		}
	}
	return p.loop(ctx, retryUnmarked, fn, err)
}

// loop is the loop of Do and Execute. err is the failure of the first attempt, or nil if
// that is still to be made. [call.run] takes the same steps for HTTP.
func (p *Policy) loop(ctx context.Context, retryUnmarked bool, fn func() error, err error) error {
	r := retrier{policy: *p}
	r.policy.fillDefaults()
	r.start()
	if p.Pacer != nil {
		r.pace.join(p.Pacer, &r.policy, settingsOf(ctx).key)
		defer r.pace.abandon() // in case fn panics
	}
	for ; ; err = nil {
		if refusal := r.pace.admit(ctx, r.startBy()); refusal != nil {
			return r.giveUp(refusal)
		}
		r.begin()
		if err == nil {
			err = fn()
		}
		v := r.judge(ctx, err, retryUnmarked)
		advice := r.pace.report(&v)
		if v.refund {
			settingsOf(ctx).cost.Refund()
		}
		if !v.retry {
			return err
		}
		delay, reason := r.next(ctx, &v, advice.Excused)
		if reason == nil {
			reason = r.backOff(ctx, clock.Now(), delay)
		}
		if reason != nil {
			return r.giveUp(reason)
		}
	}
}

// judge returns the verdict on an attempt of Do or Execute that returned err.
func (r *retrier) judge(ctx context.Context, err error, retryUnmarked bool) verdict {
	if err == nil {
		return success
	}
	f := inspect(err)
	v, complete := f.verdict(ctx, err)
	v.ranLong = r.policy.ResetAfter > 0 && clock.Now().Sub(r.began) >= r.policy.ResetAfter
	if complete {
		return v
	}
	switch {
	case r.mustStop(&f):
		v.retry = false
	case f.retryable, f.marked && r.policy.MaxAttempts == Unlimited:
		v.retry = true
	case r.policy.RetryIf != nil:
		v.retry = r.policy.RetryIf(err)
	default:
		v.retry = retryUnmarked
	}
	v.settle()
	if v.ranLong {
		v.outcome = pace.Served // it did its work for a long time before it failed
	}
	return v
}

const (
	// maxCounted and maxInAll bound the attempts of a call whose MaxAttempts is not set.
	// The first leaves out those that the Pacer excused, and the second does not.
	maxCounted = 5
	maxInAll   = 20
	// lateGap spaces the second half of maxInAll, so that they outlast a window of a minute.
	lateGap = 7 * time.Second
	// maxSpread bounds the jitter that is added to a wait that the server asked for.
	maxSpread = 2 * time.Second
)

// A retrier counts one call's attempts, and says when it may go again or why it may
// not. Nothing else does either. Call start, and then begin for each attempt.
type retrier struct {
	policy Policy // with its defaults filled in
	pace   pacing
	tally
	began     clock.Instant // when the latest attempt left, if ResetAfter is set
	last      error         // the latest failure
	backedOff bool          // a retry was begun, whether or not it was sent
}

// A tally is what a call has used since it began, or since its count was restarted.
type tally struct {
	attempts int
	excused  int           // the attempts that do not count towards maxCounted
	endsAt   clock.Instant // when MaxElapsed passes, or zero
}

func (r *retrier) start() {
	if r.policy.MaxElapsed > 0 {
		r.endsAt = clock.Now().Add(r.policy.MaxElapsed)
	}
}

// restart makes the latest attempt the call's first, because it got something done.
func (r *retrier) restart() {
	r.tally = tally{attempts: 1}
	r.start()
}

// startBy returns the instant by which the next attempt must leave, or zero for none.
func (r *retrier) startBy() clock.Instant {
	if r.attempts == 0 {
		return 0
	}
	return r.endsAt
}

// begin counts an attempt that is leaving.
func (r *retrier) begin() {
	r.pace.countAttempt()
	if r.attempts > 0 {
		r.pace.count(retries, 1)
	}
	r.attempts++
	if r.policy.ResetAfter > 0 {
		r.began = clock.Now()
	}
}

// mustStop reports whether a failure ends the call, whatever the user's hooks would say.
func (r *retrier) mustStop(f *failure) bool {
	return f.final || f.exhausted && r.policy.MaxAttempts != Unlimited
}

func (r *retrier) outOfAttempts() bool {
	if most := r.policy.MaxAttempts; most > 0 || most == Unlimited {
		return r.attempts == most
	}
	return r.attempts-r.excused >= maxCounted || r.attempts >= maxInAll
}

var (
	errNoAttempts = exhausted("no attempts left")
	errMaxElapsed = exhausted("MaxElapsed would pass")
	errNoTime     = neterr.Reword(context.DeadlineExceeded, "the wait would pass the deadline")
)

// next takes a verdict that asks for a retry. It returns the backoff, which is no less
// than the server asked for, or else the reason for giving up.
func (r *retrier) next(ctx context.Context, v *verdict, excused bool) (delay time.Duration, reason error) {
	if v.ranLong {
		r.restart()
	} else if excused {
		r.excused++
		if r.attempts >= maxInAll/2 {
			v.wait = max(v.wait, min(lateGap, r.policy.MaxRetryAfter))
		}
	}
	reason = ended(ctx)
	if !errors.Is(reason, v.err) { // one that only echoes ctx must not hide a real failure
		r.last = v.err
	}
	if reason != nil {
		return 0, reason
	}

	p := &r.policy
	delay = max(p.Delay(r.attempts-1), v.wait)
	untilDeadline, untilEnd := clock.Left(ctx), clock.Forever
	if r.endsAt != 0 {
		untilEnd = r.endsAt.Sub(clock.Now())
	}
	switch {
	case r.outOfAttempts():
		return 0, errNoAttempts
	case v.wait > p.MaxRetryAfter:
		return 0, exhausted("asked to wait " + v.wait.String() + ", past MaxRetryAfter")
	case delay > untilEnd:
		return 0, errMaxElapsed
	case delay >= untilDeadline && untilDeadline != clock.Forever:
		return 0, errNoTime
	}
	// Callers that were told the same wait should not all return together.
	if v.wait != header.Absent && p.Jitter != NoJitter {
		room := min(p.MaxRetryAfter-v.wait, (min(untilDeadline, untilEnd)-v.wait)/2)
		delay = max(delay, v.wait+jitter.UpTo(min(v.wait/5, maxSpread, room)))
	}
	return delay, nil
}

// backOff tells OnRetry, and sleeps until delay after the instant from. It returns the
// reason for giving up, if one arose meanwhile.
func (r *retrier) backOff(ctx context.Context, from clock.Instant, delay time.Duration) error {
	r.backedOff = true
	if r.policy.OnRetry != nil {
		r.policy.OnRetry(ctx, Event{Attempt: r.attempts, Delay: delay, Err: r.last})
	}
	r.pace.count(waiting, 1)
	defer r.pace.count(waiting, -1)
	if clock.Sleep(ctx, from.Add(delay), nil) != nil {
		return limit.ContextError(ctx)
	}
	if r.endsAt != 0 && clock.Now() > r.endsAt {
		return errMaxElapsed
	}
	return nil
}

// giveUp returns the error of a call that wanted another attempt, or its first, and
// could not have it. Every such call ends here.
func (r *retrier) giveUp(reason error) error {
	if !errors.Is(reason, context.Canceled) {
		r.pace.count(gaveUp, 1)
	}
	if errors.Is(reason, ErrOverloaded) {
		r.pace.count(overloaded, 1)
	}
	if r.last == nil {
		return reason
	}
	return &stopped{reason: reason, attempts: r.attempts, last: r.last}
}
