// Package limit is the protocol that our own limiters speak beyond Wait, in this
// module and in redislimit. It lets a group of limiters refuse before any of them
// waits, and charge quotas only when a request leaves.
package limit

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"
)

// A Limiter is a retry.RateLimiter.
type Limiter interface{ Wait(context.Context) error }

// A Quota never waits: it admits a request or refuses it.
type Quota interface {
	// Check refuses as Charge would, but spends nothing.
	Check(context.Context) error
	// Charge spends one request. The receipt means something only to Refund.
	Charge(context.Context) (receipt int64, err error)
	// Refund undoes a charge for a request that was not sent.
	Refund(ctx context.Context, receipt int64)
}

// A Holder shares a server's request to wait with other processes.
type Holder interface {
	// Hold asks everyone on this limiter to wait for d.
	Hold(ctx context.Context, d time.Duration)
	// WaitHeld is Wait, but ignores a hold that has more than maxHold to run.
	WaitHeld(ctx context.Context, maxHold time.Duration) error
}

// A Remote is the protocol of a limiter whose state is in another process.
type Remote struct {
	// Self is the limiter that users hold.
	Self Limiter
	// One of Quota and Holder is set.
	Quota  Quota
	Holder Holder
	// Fallback returns the local limiter, or nil, and whether it stands in for Self now.
	Fallback func() (_ Limiter, inUse bool)
}

// A Handle is embedded, under an unexported name, by a Remote's Self. It gives that
// limiter the protocol and no exported field or method.
type Handle struct{ r Remote }

// NewHandle returns the Handle for r.Self to embed.
func NewHandle(r Remote) Handle { return Handle{r} }

func (h *Handle) remote() *Remote { return &h.r }

// RemoteOf returns l's Remote, or nil. A user's type that embeds one of our
// limiters has none, so that its own Wait is not bypassed.
func RemoteOf(l Limiter) *Remote {
	if embedder, ok := l.(interface{ remote() *Remote }); ok && !IsNil(l) && embedder.remote().Self == l {
		return embedder.remote()
	}
	return nil
}

// IsNil also knows a nil pointer in an interface.
func IsNil(x any) bool {
	v := reflect.ValueOf(x)
	return !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil()
}

// ContextError matches both the error and the cause of a context that has ended.
func ContextError(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if cause == nil || errors.Is(err, cause) {
		return err
	}
	return fmt.Errorf("%w: %w", err, cause)
}

// DefaultMaxHold is the default of Policy.MaxRetryAfter.
const DefaultMaxHold = 2 * time.Minute

// ErrQuotaExceeded is retry.ErrQuotaExceeded.
var ErrQuotaExceeded = errors.New("retry: quota exceeded")

// ErrDeadline refuses a wait that could not end in time.
var ErrDeadline = fmt.Errorf("retry: rate limit wait would pass the deadline: %w", context.DeadlineExceeded)

// Spent is the refusal of a quota that has room again after this long.
type Spent time.Duration

func (s Spent) Error() string {
	return fmt.Sprintf("%v for another %v", ErrQuotaExceeded, time.Duration(s))
}

func (Spent) Unwrap() error { return ErrQuotaExceeded }

// ValidateQuota returns the refusal of a quota whose settings admit nothing.
func ValidateQuota(interval time.Duration, n int) error {
	if interval <= 0 || n <= 0 {
		return fmt.Errorf("%w: a limit of %d per %v admits nothing", ErrQuotaExceeded, n, interval)
	}
	return nil
}

// ValidateBucket returns the refusal of a token bucket whose settings admit nothing.
func ValidateBucket(perSecond float64, burst int) error {
	if perSecond > 0 && burst > 0 { // false for NaN
		return nil
	}
	return fmt.Errorf("retry: rate and burst must be positive, not %v and %d", perSecond, burst)
}
