package retry

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/neterr"
	"github.com/retry/retry/internal/wire"
)

var (
	// ErrUnretryable ends every retry loop that sees an error wrapping it.
	ErrUnretryable = limit.ErrUnretryable
	// ErrExhausted is matched, along with the last error, when a call has used up
	// its attempts, its time or the retry budget.
	ErrExhausted = errors.New("retry: gave up")
	// ErrQuotaExceeded is matched by a quota's refusal. It is never retried.
	ErrQuotaExceeded = limit.ErrQuotaExceeded
	// ErrOverloaded is matched when a [Pacer] would hold a call past Policy.MaxWait. It is
	// never retried, and [RetryAfter] says when to come back.
	ErrOverloaded = limit.ErrOverloaded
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

// A marked is an error with one of the marks above.
type marked struct {
	error
	after            time.Duration // or header.Absent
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
// [*StatusError] whose headers give one, a spent quota or [ErrOverloaded]. Of
// several it returns the longest.
func RetryAfter(err error) (time.Duration, bool) { //nolint:revive // named for the header
	if f := inspect(err); f.after != header.Absent {
		return f.after, true
	}
	return 0, false
}

// A StatusError is an HTTP response that was not a success. Its message gives the
// status alone, because headers and bodies can hold secrets.
type StatusError struct {
	StatusCode int
	Header     http.Header
	Body       []byte // at most the first 4 KiB

	transient bool  // a Transport found it so, for a reason that the fields above may not show
	gaveUp    error // why a Transport stopped retrying it, or nil
}

const statusBodyBytes = 4 << 10

func (e *StatusError) Error() string {
	return strings.TrimSpace(fmt.Sprintf("HTTP %d %s", e.StatusCode, http.StatusText(e.StatusCode)))
}

// Unwrap returns why a [Transport] gave up retrying the response, or nil if none did.
func (e *StatusError) Unwrap() error {
	if e == nil {
		return nil
	}
	return e.gaveUp
}

// CheckResponse returns nil for a status below 300. Otherwise it closes the body,
// having waited up to a second for its start, and returns a [*StatusError].
//
// If a [Transport] gave up retrying resp, the error also matches the reason, such as
// [ErrExhausted]. A loop around the Transport then does not multiply its attempts.
func CheckResponse(resp *http.Response) error {
	if resp == nil {
		return errors.New("retry: nil Response")
	}
	if resp.StatusCode < http.StatusMultipleChoices {
		return nil
	}
	status := takeStatus(resp)
	if n := noteOn(resp); n.retried {
		status.gaveUp = n.gaveUp.reason
	}
	return status
}

// takeStatus closes resp's body, and returns resp as an error.
func takeStatus(resp *http.Response) *StatusError {
	body := (&wire.Result{Resp: resp}).Body()
	body.Park(wire.MaxWait)
	return &StatusError{StatusCode: resp.StatusCode, Header: resp.Header, Body: body.Start(statusBodyBytes, 0), transient: noteOn(resp).transient}
}

// A failure is what an error's chain says about retrying.
type failure struct {
	final     bool          // it wraps ErrUnretryable, ErrQuotaExceeded or ErrOverloaded
	exhausted bool          // it wraps ErrExhausted, with no mark around that
	marked    bool          // it has a mark
	retryable bool          // it has a mark that no inner loop has already acted on
	throttled bool          // it is marked Throttled
	after     time.Duration // the longest wait that it asks for, or header.Absent
	status    *StatusError  // the last in the chain, or nil
	answer    verdict       // on status
}

func inspect(err error) failure {
	f := failure{after: header.Absent}
	f.visit(err, false, false)
	return f
}

// visit walks the chain itself, because errors.Is and errors.As could not tell which
// marks lie inside a loop that gave up. inMark and inLoop say what is around err.
//
//nolint:errorlint // it looks at one link at a time
func (f *failure) visit(err error, inMark, inLoop bool) {
	switch e := err.(type) {
	case *marked:
		f.marked, inMark = true, true
		f.retryable = f.retryable || !inLoop
		f.throttled, f.after = f.throttled || e.throttled, max(f.after, e.after)
	case *stopped:
		inLoop = true
	case *StatusError:
		if e != nil {
			f.status, f.answer = e, judgeStatus(e.StatusCode, e.Header, e.Body)
			f.after = max(f.after, f.answer.wait)
		}
	case limit.Overloaded:
		f.after = max(f.after, time.Duration(e))
	case limit.Spent:
		f.after = max(f.after, time.Duration(e))
	}
	f.exhausted = f.exhausted || !inMark && is(err, ErrExhausted)
	f.final = f.final || is(err, ErrUnretryable) || is(err, ErrQuotaExceeded) || is(err, ErrOverloaded)
	switch e := err.(type) {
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

// exhausted returns a reason for giving up that matches ErrExhausted.
func exhausted(why string) error { return neterr.Reword(ErrExhausted, why) }

// A stopped is a call's last error together with why it was not retried again.
type stopped struct {
	reason   error
	attempts int
	last     error
}

func (s *stopped) Error() string {
	return fmt.Sprintf("retry: gave up after attempt %d (%v): %v", s.attempts, s.reason, s.last)
}

func (s *stopped) Unwrap() []error { return []error{s.reason, s.last} }

// Timeout serves url.Error, which asks only the error directly inside it.
func (s *stopped) Timeout() bool { return neterr.Timeout(s) }
