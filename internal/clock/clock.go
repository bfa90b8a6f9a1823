// Package clock is a monotonic clock whose instants are plain numbers: cheaper
// to read, store and compare than a time.Time. It follows testing/synctest.
package clock

import (
	"context"
	"math"
	"time"
)

// An Instant is a reading of the clock. The zero Instant is long past.
type Instant int64

const (
	// Never is later than every other instant.
	Never Instant = math.MaxInt64
	// Forever is longer than every other duration.
	Forever time.Duration = math.MaxInt64
)

// century keeps zero in the past even under synctest, whose clock starts in 2000.
const century = 100 * 365 * 24 * time.Hour

var origin = time.Now()

// Now returns the current instant.
func Now() Instant { return Instant(time.Since(origin) + century) }

// Add returns t+d, or Never if that overflows. t must not be negative.
func (t Instant) Add(d time.Duration) Instant {
	if d > Never.Sub(t) {
		return Never
	}
	return t + Instant(d)
}

// Sub returns the time from earlier to t.
func (t Instant) Sub(earlier Instant) time.Duration { return time.Duration(t - earlier) }

// Seconds converts s, saturating at Forever.
func Seconds(s float64) time.Duration {
	if ns := math.Round(s * 1e9); ns < float64(Forever) {
		return time.Duration(ns)
	}
	return Forever
}

// Left returns the time until ctx's deadline, or Forever if it has none.
func Left(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return time.Until(deadline)
	}
	return Forever
}

// Sleep blocks until the instant until, a signal on wake (which may be nil) or
// the end of ctx, and returns ctx.Err().
func Sleep(ctx context.Context, until Instant, wake <-chan struct{}) error {
	var due <-chan time.Time
	if until != Never {
		d := until.Sub(Now())
		if d <= 0 {
			return ctx.Err()
		}
		timer := time.NewTimer(d)
		defer timer.Stop()
		due = timer.C
	}
	select {
	case <-due:
	case <-wake:
	case <-ctx.Done():
	}
	return ctx.Err()
}
