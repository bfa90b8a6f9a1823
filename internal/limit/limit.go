// Package limit takes a request through the limiters that a user has set.
//
// Wait alone cannot keep a group's promises: that a spent quota refuses before
// anything waits, and is charged only when the request leaves. So each limiter is
// seen as a [Gate], which has a method for each step, and a [Plan] takes each step
// through all of a request's gates before it begins the next.
//
// The redislimit module is versioned apart and depends on this package. Keep what
// it uses compatible: Gate, Open, Request, Register, GateOf, Plan and the errors.
package limit

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A Limiter is a retry.RateLimiter.
type Limiter interface{ Wait(context.Context) error }

// A Gate is a limiter as a [Plan] sees it. It is safe for concurrent use. An
// implementation embeds [Open], and overrides the steps in which it has a part.
type Gate interface {
	// Members returns the gates that a request with this key must pass in place of
	// this one, or nil if it must pass this one. The caller does not change the slice.
	Members(key string) []Gate
	// Check refuses a request that is sure to be refused later. It takes nothing.
	Check(context.Context, Request) error
	// Wait blocks until the request may go. Only a [Weighted] returns a Payment.
	Wait(context.Context, Request) (*Payment, error)
	// Charge counts a request that is about to leave, or refuses it. The receipt
	// means something only to this gate's Refund.
	Charge(context.Context, Request) (receipt int64, err error)
	// Refund undoes a Charge for a request that was not sent.
	Refund(ctx context.Context, receipt int64)
	// Hold asks every process that shares the limiter to wait for d.
	Hold(ctx context.Context, d time.Duration)
	// Release is called once by each Plan that has this gate, when it is done.
	Release()
	// KeepFor returns how long after the instant lastUsed a [PerKey] should keep the
	// key that owns this gate: clock.Forever while a new limiter would admit more than
	// this one. Use by other keys is no reason to keep it, since a limiter that they
	// share may never recover, and outlives this key anyway.
	KeepFor(lastUsed clock.Instant) time.Duration
}

// Open is the Gate that admits everything.
type Open struct{}

//revive:disable:exported Gate documents these methods.

func (Open) Members(string) []Gate                           { return nil }
func (Open) Check(context.Context, Request) error            { return nil }
func (Open) Wait(context.Context, Request) (*Payment, error) { return nil, nil } //nolint:nilnil // nothing was paid
func (Open) Charge(context.Context, Request) (int64, error)  { return 0, nil }
func (Open) Refund(context.Context, int64)                   {}
func (Open) Hold(context.Context, time.Duration)             {}
func (Open) Release()                                        {}
func (Open) KeepFor(clock.Instant) time.Duration             { return 0 }

//revive:enable:exported

// A Request is what gates know of the request that is passing them.
type Request struct {
	Key     string
	Cost    *Cost         // nil means a cost of 1
	MaxHold time.Duration // a hold that has longer to run is ignored
	// WithKey is retry.WithKey. It may be nil if the context already carries Key.
	WithKey func(context.Context, string) context.Context
}

// Keyed returns the context for a limiter's public Wait, which may reach a PerKey.
func (r Request) Keyed(ctx context.Context) context.Context {
	if r.WithKey == nil {
		return ctx
	}
	return r.WithKey(ctx, r.Key)
}

// adapters has a function for each registered type, which returns nil for any other.
var adapters []func(Limiter) Gate

// Register tells [GateOf] how to see a limiter of type L. Call it only from init.
//
// A method on L would show in its documentation. It would also be inherited by a
// user's type that embeds L, whose own Wait must not be bypassed.
func Register[L Limiter](gateOf func(L) Gate) {
	adapters = append(adapters, func(l Limiter) Gate {
		if l, ok := l.(L); ok {
			return gateOf(l)
		}
		return nil
	})
}

// GateOf returns l as a Gate. A nil limiter admits everything.
func GateOf(l Limiter) Gate {
	if IsNil(l) {
		return Open{}
	}
	for _, adapt := range adapters {
		if gate := adapt(l); gate != nil {
			return gate
		}
	}
	return opaque{limiter: l}
}

// opaque is the Gate of a limiter of which we know only its Wait.
type opaque struct {
	Open
	limiter Limiter
}

func (o opaque) Wait(ctx context.Context, r Request) (*Payment, error) {
	err := o.limiter.Wait(r.Keyed(ctx))
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		err = ContextError(ctx)
	} else if err != nil && strings.HasSuffix(err.Error(), "would exceed context deadline") {
		// It wraps a *rate.Limiter, which gives this error no type.
		err = fmt.Errorf("%w: %w", err, context.DeadlineExceeded)
	}
	return nil, err
}

func (opaque) KeepFor(clock.Instant) time.Duration { return keepUnknown }

// IsNil reports whether x is nil, or a nil pointer in an interface.
func IsNil(x any) bool {
	v := reflect.ValueOf(x)
	return !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil()
}

// ContextError returns an error that matches both the error and the cause of a
// context that has ended, or nil if it has not.
func ContextError(ctx context.Context) error {
	err := ctx.Err()
	if err == nil || errors.Is(err, context.Cause(ctx)) {
		return err
	}
	return fmt.Errorf("%w: %w", err, context.Cause(ctx))
}

// DefaultMaxHold is the default of Policy.MaxRetryAfter.
const DefaultMaxHold = 2 * time.Minute

// ErrUnretryable is retry.ErrUnretryable.
var ErrUnretryable = errors.New("retry: unretryable")

// ErrQuotaExceeded is retry.ErrQuotaExceeded.
var ErrQuotaExceeded = errors.New("retry: quota exceeded")

// ErrOverloaded is retry.ErrOverloaded.
var ErrOverloaded = errors.New("retry: overloaded")

// ErrDeadline refuses a wait that could not end before the context's deadline.
var ErrDeadline = fmt.Errorf("retry: rate limit wait would pass the deadline: %w", context.DeadlineExceeded)

// Spent is the error of a quota that has room again after this long.
type Spent time.Duration

func (s Spent) Error() string {
	return fmt.Sprintf("%v for another %v", ErrQuotaExceeded, time.Duration(s))
}

func (Spent) Unwrap() error { return ErrQuotaExceeded }

// Overloaded is the error of a call that would have to wait past its MaxWait. It is
// about how long the wait would be.
type Overloaded time.Duration

func (o Overloaded) Error() string {
	return fmt.Sprintf("%v: the call would be held for %v, past MaxWait", ErrOverloaded, time.Duration(o).Round(time.Millisecond))
}

func (Overloaded) Unwrap() error { return ErrOverloaded }

// ValidateQuota returns an error if a quota with these settings admits nothing.
func ValidateQuota(interval time.Duration, n int) error {
	if interval <= 0 || n <= 0 {
		return fmt.Errorf("%w: a limit of %d per %v admits nothing", ErrQuotaExceeded, n, interval)
	}
	return nil
}

// ValidateBucket returns an error if a token bucket with these settings admits nothing.
func ValidateBucket(perSecond float64, burst int) error {
	if perSecond > 0 && burst > 0 { // false for NaN
		return nil
	}
	return fmt.Errorf("retry: rate and burst must be positive, not %v and %d", perSecond, burst)
}
