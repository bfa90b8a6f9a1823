package wire

import (
	"context"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
)

// silent begins the message of a stall, and the limit ends it.
const silent = "retry: attempt timed out: the server was silent for "

// A timeout is a net.Error, and matches what net/http's own timeouts match.
type timeout string

func (t timeout) Error() string      { return string(t) }
func (timeout) Timeout() bool        { return true }
func (timeout) Temporary() bool      { return true }
func (timeout) Is(target error) bool { return target == context.DeadlineExceeded }

// A watchdog aborts an attempt when it has run for its limit without a pause. The
// methods of a nil watchdog do nothing.
type watchdog struct {
	limit   time.Duration
	message string // of the timeout, which the limit completes

	mu    sync.Mutex
	abort func(cause error) // nil once stopped, since the runtime may keep a stopped timer for long
	dueAt clock.Instant     // when the limit ends, or clock.Never during a pause
	// timer is nil unless it is running. Moving it at each start and pause would slow a
	// fast body, so it is set again only when it runs out early.
	timer *time.Timer
}

// newWatchdog returns a paused watchdog, or nil unless limit is positive.
func newWatchdog(limit time.Duration, message string, abort func(cause error)) *watchdog {
	if limit <= 0 {
		return nil
	}
	return &watchdog{limit: limit, message: message, abort: abort}
}

// start begins the limit afresh.
func (w *watchdog) start() {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dueAt = clock.Now().Add(w.limit)
	if w.timer == nil && w.abort != nil {
		w.timer = time.AfterFunc(w.limit, w.fire)
	}
}

// pause stops the clock until the next start.
func (w *watchdog) pause() { w.halt(false) }

// stop is a pause for good. Once it returns, abort has either been called or never will be.
func (w *watchdog) stop() { w.halt(true) }

func (w *watchdog) halt(forGood bool) {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.dueAt = clock.Never
	if forGood {
		w.abort = nil
	}
	if forGood && w.timer != nil {
		w.timer.Stop()
	}
}

func (w *watchdog) fire() {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch left := w.dueAt.Sub(clock.Now()); {
	case w.dueAt == clock.Never || w.abort == nil:
		w.timer = nil
	case left > 0:
		w.timer.Reset(left)
	default:
		w.abort(timeout(w.message + w.limit.String()))
	}
}
