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

// A watchdog aborts an attempt when it has run for its limit without a pause. The
// methods of a nil watchdog do nothing.
type watchdog struct {
	attempt *Attempt
	limit   time.Duration
	silence bool // it times the server's silence, and not the whole attempt

	mu             sync.Mutex
	timer          *time.Timer
	stopped, fired bool
}

// newWatchdog returns nil unless limit is positive.
func (a *Attempt) newWatchdog(limit time.Duration, silence bool) *watchdog {
	if limit <= 0 {
		return nil
	}
	return &watchdog{attempt: a, limit: limit, silence: silence}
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
	readingBody := w == a.body.stall.Load()
	if w.stopped || w.silence && !readingBody && a.Delegated() {
		return
	}
	w.fired = true
	if w.silence {
		a.Abort(timeout("retry: attempt timed out: the server was silent for " + w.limit.String()))
	} else {
		a.Abort(timeout("retry: attempt timed out after " + w.limit.String()))
	}
	if readingBody {
		a.body.interrupt()
	}
}
