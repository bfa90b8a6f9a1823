package wire

import (
	"context"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
)

// A timeout is a net.Error, and matches what net/http's own timeouts match.
type timeout string

func (t timeout) Error() string      { return string(t) }
func (timeout) Timeout() bool        { return true }
func (timeout) Temporary() bool      { return true }
func (timeout) Is(target error) bool { return target == context.DeadlineExceeded }

// A span is what a watchdog times.
type span uint8

const (
	untilHeaders span = iota
	silenceBeforeHeaders
	silenceInBody
)

// A watchdog aborts an attempt when it has run for its limit without a pause. The
// methods of a nil watchdog do nothing.
type watchdog struct {
	attempt *Attempt
	limit   time.Duration
	times   span

	mu    sync.Mutex
	dueAt clock.Instant // when the limit ends, or clock.Never during a pause
	// The timer is not moved by each start and pause, which would slow a fast body. When
	// it runs out early, it is set again.
	timer                    *time.Timer
	timerSet, stopped, fired bool
}

// newWatchdog returns nil unless limit is positive.
func (a *Attempt) newWatchdog(limit time.Duration, times span) *watchdog {
	if limit <= 0 {
		return nil
	}
	return &watchdog{attempt: a, limit: limit, times: times}
}

// start begins the limit afresh.
func (w *watchdog) start() {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dueAt = clock.Now().Add(w.limit)
	if !w.timerSet && !w.stopped {
		w.timer, w.timerSet = time.AfterFunc(w.limit, w.fire), true
	}
}

// pause stops the clock until the next start, and reports whether it came too late.
func (w *watchdog) pause() (fired bool) { return w.halt(false) }

// stop is a pause that lasts for good. It frees the timer.
func (w *watchdog) stop() (fired bool) { return w.halt(true) }

func (w *watchdog) halt(forGood bool) (fired bool) {
	if w == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dueAt, w.stopped = clock.Never, w.stopped || forGood
	if w.stopped && w.timerSet {
		w.timer.Stop()
		w.attempt = nil // the runtime may keep a stopped timer until it would have fired
	}
	return w.fired
}

func (w *watchdog) fire() {
	w.mu.Lock()
	defer w.mu.Unlock()
	a := w.attempt
	if w.stopped || w.dueAt == clock.Never || w.times == silenceBeforeHeaders && a.Delegated() {
		w.timerSet = false
		return
	}
	if left := w.dueAt.Sub(clock.Now()); left > 0 {
		w.timer.Reset(left)
		return
	}
	w.fired = true
	if w.times != untilHeaders {
		a.Abort(timeout("retry: attempt timed out: the server was silent for " + w.limit.String()))
	} else {
		a.Abort(timeout("retry: attempt timed out after " + w.limit.String()))
	}
	if w.times == silenceInBody {
		a.body.interrupt()
	}
}
