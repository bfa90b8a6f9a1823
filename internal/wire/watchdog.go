package wire

import (
	"context"
	"sync"
	"time"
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

	mu             sync.Mutex
	timer          *time.Timer
	stopped, fired bool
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
	if w.timer == nil {
		w.timer = time.AfterFunc(w.limit, w.fire)
	} else if !w.stopped {
		w.timer.Reset(w.limit)
	}
}

// pause stops the clock until the next start, and reports whether it came too late.
func (w *watchdog) pause() (fired bool) { return w.halt(false) }

// stop is a pause that lasts for good.
func (w *watchdog) stop() (fired bool) { return w.halt(true) }

func (w *watchdog) halt(forGood bool) (fired bool) {
	if w == nil {
		return false
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer.Stop()
	w.stopped = w.stopped || forGood
	return w.fired
}

func (w *watchdog) fire() {
	w.mu.Lock()
	defer w.mu.Unlock()
	a := w.attempt
	if w.stopped || w.times == silenceBeforeHeaders && a.Delegated() {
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
