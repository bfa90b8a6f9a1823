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
	return p.call(ctx, never, func(time.Duration) error { return fn() })
}

// Execute calls op, and retries every error but one marked [Unretryable]. [Do]
// retries only marked errors, and is otherwise the same.
func (p Policy) Execute(ctx context.Context, op func(context.Context) error) error {
	return p.call(ctx, always, func(time.Duration) error { return op(ctx) })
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

func never(error) bool  { return false }
func always(error) bool { return true }

func (p *Policy) call(ctx context.Context, unmarked func(error) bool, attempt func(time.Duration) error) error {
	if p.Pacer != nil {
		return p.callPaced(ctx, unmarked, attempt)
	}
	l := loop{policy: p, unmarked: unmarked}
	return l.run(ctx, attempt)
}

// A loop is one call's way through its attempts. Everything that retries uses it.
// It holds no error: returning one would move all that it points to onto the heap.
type loop struct {
	policy     *Policy
	unmarked   func(error) bool    // decides an unmarked error if RetryIf does not
	allowed    func(error) bool    // if set, decides in place of marks, RetryIf and unmarked
	beforeWait func(time.Duration) // if set, runs during the start of each backoff

	failures int
	startBy  time.Duration // the instant that MaxElapsed ends, or zero
	began    time.Duration // of the current attempt, if ResetAfter is set
}

// A refusal is returned by an attempt that could not be started.
type refusal struct {
	error
	detail string
}

// run calls attempt until it succeeds or must not be repeated. A retry is given
// the instant by which it must start, if there is one.
func (l *loop) run(ctx context.Context, attempt func(startBy time.Duration) error) error {
	if ctx.Err() != nil {
		return limit.ContextError(ctx)
	}
	if l.policy.MaxElapsed > 0 || l.policy.ResetAfter > 0 {
		l.restart()
	}
	var previous error
	for startBy := time.Duration(0); ; startBy = l.startBy {
		err := attempt(startBy)
		if err == nil {
			return nil
		}
		if result := l.backOff(ctx, err, previous); result != nil {
			return result
		}
		previous = err
	}
}

func (l *loop) restart() {
	l.failures, l.began = 0, clock.Now()
	if l.policy.MaxElapsed > 0 {
		l.startBy = clock.Add(l.began, l.policy.MaxElapsed)
	}
}

// backOff waits for the retry of a failed attempt, or returns the call's result.
func (l *loop) backOff(ctx context.Context, err, previous error) error {
	if r, ok := err.(refusal); ok { //nolint:errorlint // never wrapped
		return l.stop(previous, r.error, r.detail)
	}
	p := l.policy
	p.fillDefaults()
	if p.ResetAfter > 0 && clock.Now()-l.began >= p.ResetAfter {
		l.restart()
	}
	l.failures++
	f := inspect(err)
	if f.throttled && l.allowed == nil {
		settingsOf(ctx).cost.Refund()
	}
	if reason := ended(ctx); reason != nil {
		if errors.Is(reason, err) { // it only echoes ctx, and must not hide a real failure
			err = previous
		}
		return l.stop(err, reason, "")
	}
	if !l.retries(err, &f) {
		return err
	}
	delay, end := l.delay(ctx, err, f.after)
	if end != nil {
		return end
	}
	wake := clock.Add(clock.Now(), delay)
	if l.beforeWait != nil {
		l.beforeWait(delay)
	}
	if p.OnRetry != nil {
		p.OnRetry(ctx, Event{Attempt: l.failures, Delay: delay, Err: err})
	}
	if clock.Sleep(ctx, wake, nil) != nil {
		return l.stop(err, limit.ContextError(ctx), "")
	}
	if l.startBy != 0 || p.ResetAfter > 0 {
		if l.began = clock.Now(); l.startBy != 0 && l.began > l.startBy {
			return l.stop(err, ErrExhausted, pastMaxElapsed)
		}
	}
	return nil
}

func (l *loop) retries(err error, f *failure) bool {
	unlimited := l.policy.MaxAttempts == Unlimited
	switch {
	case f.final, f.exhausted && !unlimited:
		return false
	case l.allowed != nil:
		return l.allowed(err)
	case f.retryable, f.marked && unlimited:
		return true
	case l.policy.RetryIf != nil:
		return l.policy.RetryIf(err)
	}
	return l.unmarked(err)
}

const pastMaxElapsed = "MaxElapsed would pass"

// delay returns the next backoff, which is no less than the server asked for, or
// the call's result if there is no room for one.
func (l *loop) delay(ctx context.Context, last error, asked time.Duration) (time.Duration, error) {
	p := l.policy
	delay := max(p.Delay(l.failures-1), asked)
	untilDeadline, untilStartBy := clock.Left(ctx), clock.Never
	if l.startBy != 0 {
		untilStartBy = l.startBy - clock.Now()
	}
	switch {
	case l.failures == p.MaxAttempts:
		return 0, l.stop(last, ErrExhausted, "no attempts left")
	case asked > p.MaxRetryAfter:
		return 0, l.stop(last, ErrExhausted, "asked to wait "+asked.String()+", past MaxRetryAfter")
	case delay > untilStartBy:
		return 0, l.stop(last, ErrExhausted, pastMaxElapsed)
	case delay >= untilDeadline && untilDeadline != clock.Never:
		return 0, l.stop(last, context.DeadlineExceeded, "the wait would pass the deadline")
	}
	if asked != header.Absent && p.Jitter != NoJitter {
		room := min(p.MaxRetryAfter-asked, (min(untilDeadline, untilStartBy)-asked)/2)
		delay = max(delay, asked+jitter.UpTo(min(asked/5, room)))
	}
	return delay, nil
}

func (l *loop) stop(last, reason error, detail string) error {
	if last == nil {
		return reason
	}
	return &stopped{reason: reason, detail: detail, attempts: l.failures, last: last}
}
