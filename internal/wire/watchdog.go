package wire

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
)

// timeout is a net.Error, and matches what net/http's own timeouts match.
type timeout time.Duration

func (t timeout) Error() string {
	return "retry: attempt timed out after " + time.Duration(t).String()
}
func (timeout) Timeout() bool        { return true }
func (timeout) Temporary() bool      { return true }
func (timeout) Is(target error) bool { return target == context.DeadlineExceeded }

// A watchdog aborts an attempt unless it is fed or stopped within its limit.
type watchdog struct {
	limit time.Duration
	mu    sync.Mutex
	timer *time.Timer
}

func (a *Attempt) startWatchdog(limit time.Duration) *watchdog {
	return &watchdog{limit: limit, timer: time.AfterFunc(limit, func() { a.abort(timeout(limit)) })}
}

func (w *watchdog) feed() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer.Stop() {
		w.timer.Reset(w.limit)
	}
}

// pause lasts until the next feed.
func (w *watchdog) pause() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer.Stop() {
		w.timer.Reset(clock.Never)
	}
}

// disarm lasts for good.
func (w *watchdog) disarm() {
	w.mu.Lock()
	w.limit = clock.Never
	w.mu.Unlock()
	w.pause()
}

// stop reports whether it came too late.
func (w *watchdog) stop() (fired bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return !w.timer.Stop()
}

// progress feeds a watchdog at every read.
type progress struct {
	io.ReadCloser
	watchdog *watchdog
}

func (p progress) Read(b []byte) (int, error) {
	defer p.watchdog.feed()
	return p.ReadCloser.Read(b)
}

// upload is progress for a request's body, where a slow Read is not the server's fault.
type upload struct{ progress }

func (u upload) Read(b []byte) (int, error) {
	u.watchdog.pause()
	return u.progress.Read(b)
}
