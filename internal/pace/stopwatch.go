package pace

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A stopwatch knows about how long the quickest of the recent answers took. It is safe for
// concurrent use.
type stopwatch struct {
	quickest atomic.Int64 // a time.Duration, or zero if nothing has been served
	lastSent atomic.Int64 // when the latest attempt that it timed was sent
}

const (
	// timingGap spaces the attempts that are timed, so that a busy caller rarely reads the clock.
	timingGap = 10 * time.Millisecond
	// One slow answer, such as a long poll, adds at most one part in slowestRise to quickest.
	slowestRise = 8
)

// served notes that the attempt that was sent at this instant has just succeeded.
func (w *stopwatch) served(sent clock.Instant) {
	if sent.Sub(clock.Instant(w.lastSent.Load())) < timingGap {
		return
	}
	w.lastSent.Store(int64(sent))
	took := int64(clock.Now().Sub(sent))
	before := cmp.Or(w.quickest.Load(), took)
	w.quickest.Store(min(took, before+before/slowestRise))
}

// tooSoon reports whether even a healthy service would not yet have answered the attempt
// that was sent at this instant.
func (w *stopwatch) tooSoon(sent clock.Instant) bool {
	return clock.Now().Sub(sent) < time.Duration(w.quickest.Load())
}
