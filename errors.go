package retry

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/limit"
)

var (
	// ErrUnretryable ends every retry loop that sees an error wrapping it.
	ErrUnretryable = errors.New("retry: unretryable")
	// ErrExhausted is matched, along with the last error, when a call has used up
	// its attempts, its time or the retry budget.
	ErrExhausted = errors.New("retry: gave up")
	// ErrQuotaExceeded is matched by a quota's refusal. It is never retried.
	ErrQuotaExceeded = limit.ErrQuotaExceeded
)

// Retryable marks err as worth retrying. Like every mark it keeps err's message
// and chain, and returns nil for nil.
func Retryable(err error) error { return mark(marked{error: err, after: header.Absent}) }

// Unretryable marks err as final, whatever other mark it has or gets.
func Unretryable(err error) error {
	return mark(marked{error: err, after: header.Absent, final: true})
}

// After marks err as worth retrying, but no sooner than d.
func After(d time.Duration, err error) error { return mark(marked{error: err, after: max(d, 0)}) }

// Throttled marks err as worth retrying, and tells a [Pacer] to slow down.
func Throttled(err error) error {
	return mark(marked{error: err, after: header.Absent, throttled: true})
}

type marked struct {
	error
	after            time.Duration
	final, throttled bool
}

func mark(m marked) error {
	if m.error == nil {
		return nil
	}
	return &m
}

func (m *marked) Unwrap() error        { return m.error }
func (m *marked) Is(target error) bool { return m.final && target == ErrUnretryable }

// RetryAfter returns the wait that err asks for, if it comes from [After], a
// [*StatusError] whose headers give one, or a spent quota. Of several it
// returns the longest.
func RetryAfter(err error) (time.Duration, bool) { //nolint:revive // named for the header
	if f := inspect(err); f.after != header.Absent {
		return f.after, true
	}
	return 0, false
}

// A failure is what an error's chain says about retrying.
type failure struct {
	final     bool // it wraps ErrUnretryable or ErrQuotaExceeded
	marked    bool
	retryable bool // it has a mark that no inner loop has already acted on
	exhausted bool // it wraps ErrExhausted, with no mark around that
	throttled bool
	after     time.Duration
	status    *StatusError
}

func inspect(err error) failure {
	f := failure{after: header.Absent}
	f.visit(err, false, false)
	return f
}

// visit walks the chain once, where errors.Is and errors.As would need seven passes
// and could not tell which marks lie inside a loop that gave up.
func (f *failure) visit(err error, inMark, inLoop bool) {
	switch e := err.(type) { //nolint:errorlint // this is the walk
	case *marked:
		f.marked, inMark = true, true
		f.retryable = f.retryable || !inLoop
		f.throttled, f.after = f.throttled || e.throttled, max(f.after, e.after)
	case *stopped:
		inLoop = true
	case *StatusError:
		if e != nil {
			signal := e.signal()
			f.status, f.throttled, f.after = e, f.throttled || signal.Throttled, max(f.after, signal.Wait())
		}
	case limit.Spent:
		f.after = max(f.after, time.Duration(e))
	}
	f.exhausted = f.exhausted || !inMark && is(err, ErrExhausted)
	f.final = f.final || is(err, ErrUnretryable) || is(err, ErrQuotaExceeded)
	switch e := err.(type) { //nolint:errorlint // this is the walk
	case interface{ Unwrap() error }:
		f.visit(e.Unwrap(), inMark, inLoop)
	case interface{ Unwrap() []error }:
		for _, inner := range e.Unwrap() {
			f.visit(inner, inMark, inLoop)
		}
	}
}

// is is errors.Is for one link of a chain.
func is(err, target error) bool {
	matcher, ok := err.(interface{ Is(error) bool })
	return err == target || ok && matcher.Is(target) //nolint:errorlint // one link
}

// stopped is a call's last error together with why it was not retried again.
type stopped struct {
	reason   error
	detail   string
	attempts int
	last     error
}

func (s *stopped) Error() string {
	why := s.detail
	if why == "" {
		why = s.reason.Error()
	}
	return fmt.Sprintf("retry: gave up after attempt %d (%s): %v", s.attempts, why, s.last)
}

func (s *stopped) Unwrap() []error { return []error{s.reason, s.last} }

// Timeout serves url.Error, which asks only the error directly inside it.
func (s *stopped) Timeout() bool { return isTimeout(s) }

// ended returns why ctx is over, or nil. It reads the clock too, because
// http.Client's Timeout can cancel a request just before its context ends.
func ended(ctx context.Context) error {
	if ctx.Err() == nil {
		if clock.Left(ctx) > 0 {
			return nil
		}
		// The cause is known only once ctx's timer has run. A custom context may have none.
		const timerLag = 10 * time.Millisecond
		if clock.Sleep(ctx, clock.Now()+timerLag, nil) == nil {
			return context.DeadlineExceeded
		}
	}
	return limit.ContextError(ctx)
}
