package wire

import (
	"context"
	"sync"
	"time"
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
	limit time.Duration
	timer *time.Timer

	mu    sync.Mutex
	abort func(cause error) // nil once stopped, since the runtime may keep a stopped timer for long
}

// newWatchdog returns a running watchdog, or nil unless limit is positive.
func newWatchdog(limit time.Duration, message string, abort func(cause error)) *watchdog {
	if limit <= 0 {
		return nil
	}
	w := &watchdog{limit: limit, abort: abort}
	w.timer = time.AfterFunc(limit, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.abort != nil {
			w.abort(timeout(message + limit.String()))
		}
	})
	return w
}

// restart begins the limit afresh.
func (w *watchdog) restart() {
	if w != nil {
		w.timer.Reset(w.limit)
	}
}

// pause stops the clock until the next restart.
func (w *watchdog) pause() {
	if w != nil {
		w.timer.Stop()
	}
}

// stop is a pause for good. Once it returns, abort has either been called or never will be.
func (w *watchdog) stop() {
	if w != nil {
		w.timer.Stop()
		w.mu.Lock()
		defer w.mu.Unlock()
		w.abort = nil
	}
}
