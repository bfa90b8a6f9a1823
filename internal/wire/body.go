package wire

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

const (
	// MaxKept bounds what is held in memory of a failed or inspected response.
	MaxKept = 256 << 10
	// MaxWait bounds the time spent waiting for those bytes, in all.
	MaxWait = time.Second
)

var (
	errCutShort = fmt.Errorf("retry: the rest of this failed response was discarded: %w", io.ErrUnexpectedEOF)
	errPeekSize = fmt.Errorf("retry: a hook may read at most %d KiB of a response", MaxKept>>10)
	errPeekTime = fmt.Errorf("retry: a hook may wait at most %v for a failed response", MaxWait)
)

// A Body is a response's body in which one can look ahead: what that reads is kept for
// Read. Its end, or closing it, ends its attempt. Only Close is safe for concurrent use.
type Body struct {
	source  io.ReadCloser
	attempt *Attempt  // nil if the request was sent without one
	stall   *watchdog // times each read of source; may be nil

	ahead   []byte        // read from the source, but not yet by the caller
	err     error         // what follows ahead, once the source has ended
	pending chan chunk    // the result of a read of the source that nobody has collected yet
	waited  time.Duration // for reads ahead

	inBackground atomic.Bool // a read ahead is under way
	closed       atomic.Bool
}

// A chunk is the result of one read.
type chunk struct {
	data []byte
	err  error
}

// Body returns the response's body, for looking ahead. Use it before the response is handed on.
func (r *Result) Body() *Body {
	if r.body == nil {
		r.wrap(nil)
	}
	return r.body
}

// View returns a copy of the response for a user's hook, whose body is a [Body.Peek]. That
// of a failure is bounded.
func (r *Result) View() *http.Response {
	view := *r.Resp
	view.Body = r.Body().Peek(view.StatusCode >= http.StatusBadRequest)
	return &view
}

// wrap makes the response's body a Body, which ends a unless that is nil.
func (r *Result) wrap(a *Attempt) {
	b := &Body{source: cmp.Or[io.ReadCloser](r.Resp.Body, http.NoBody), attempt: a}
	r.body = b
	switch w, writable := b.source.(io.Writer); {
	case b.source == http.NoBody:
		b.err = io.EOF
		a.end()
	case writable && r.Resp.StatusCode < http.StatusOK:
		r.Resp.Body = upgraded{b, w} // it may be silent for as long as its two ends like
	default:
		r.Resp.Body = b
		if a != nil && a.options.Stall > 0 {
			b.stall = newWatchdog(a.options.Stall, silent, func(cause error) { a.Abort(cause); b.interrupt() })
		}
	}
}

// Read consumes the body, beginning with what was read ahead.
func (b *Body) Read(p []byte) (int, error) {
	if len(b.ahead) == 0 && b.pending != nil {
		b.collect(<-b.pending)
	}
	if len(b.ahead) > 0 {
		n := copy(p, b.ahead)
		b.ahead = b.ahead[n:]
		return n, nil
	}
	if b.err != nil {
		return 0, b.err
	}
	return b.readSource(p)
}

func (b *Body) readSource(p []byte) (int, error) {
	b.stall.start()
	n, err := b.source.Read(p)
	b.stall.pause()
	if err != nil {
		b.end()
	}
	if err != nil && err != io.EOF && b.stall != nil { //nolint:errorlint // only a bare EOF is the end of a body
		err = cmp.Or(b.attempt.aborted(), err)
	}
	return n, err
}

// Close frees the connection. What was read ahead stays readable.
func (b *Body) Close() error {
	defer b.end()
	if b.inBackground.Load() {
		b.interrupt()
	}
	if b.closed.Swap(true) {
		return nil
	}
	return b.source.Close()
}

// interrupt closes source under a read that is blocked. It does not wait, since some
// bodies make Close wait for that read, which the attempt's end will then break off.
func (b *Body) interrupt() {
	if !b.closed.Swap(true) {
		go b.source.Close()
	}
}

func (b *Body) end() {
	b.stall.stop()
	b.attempt.end()
}

// Await reads until n bytes are ahead, the body ends or wait is over, even past MaxWait.
// It reports whether they have arrived, or else the whole of a shorter body. A read that
// is still blocked goes on in the background, so no byte is lost.
func (b *Body) Await(n int, wait time.Duration) bool {
	for began := time.Now(); wait > 0 && len(b.ahead) < n && b.err == nil; began = time.Now() {
		if b.pending == nil {
			b.pending = make(chan chunk, 1)
			b.inBackground.Store(true)
			go b.readChunk(make([]byte, min(max(len(b.ahead), 4<<10), MaxKept+1-len(b.ahead))), b.pending)
		}
		select {
		case c := <-b.pending:
			b.collect(c)
		case <-time.After(wait):
		}
		took := time.Since(began)
		b.waited, wait = b.waited+took, wait-took
	}
	return len(b.ahead) >= n || b.err == io.EOF //nolint:errorlint // only a bare EOF is the end of a body
}

func (b *Body) readChunk(buffer []byte, result chan<- chunk) {
	n, err := b.readSource(buffer)
	b.inBackground.Store(false)
	result <- chunk{buffer[:n], err}
}

func (b *Body) collect(c chunk) {
	b.ahead, b.err, b.pending = append(b.ahead, c.data...), c.err, nil
}

// Start returns a copy of the first n bytes, or of as many as arrive within wait and
// what is left of MaxWait. It consumes nothing, and never cuts the body short.
func (b *Body) Start(n int, wait time.Duration) []byte {
	b.Await(n, min(wait, MaxWait-b.waited))
	return bytes.Clone(b.ahead[:min(n, len(b.ahead))])
}

// Park moves the body into memory and frees its connection. If it is longer than
// MaxKept, or slower than wait or what is left of MaxWait, it then ends in an error.
func (b *Body) Park(wait time.Duration) {
	b.Await(MaxKept+1, min(wait, MaxWait-b.waited))
	_ = b.Close()
	b.err, b.pending = cmp.Or(b.err, errCutShort), nil
}

// Peek returns a view of the body's first MaxKept bytes that consumes nothing. If
// bounded, its reads fail once MaxWait is used up. If not, it must not follow a read
// ahead that was bounded.
func (b *Body) Peek(bounded bool) io.ReadCloser {
	offset := 0
	return io.NopCloser(readerFunc(func(p []byte) (int, error) {
		if offset > MaxKept {
			return 0, errPeekSize
		}
		if bounded {
			b.Await(offset+1, MaxWait-b.waited)
		} else if offset == len(b.ahead) && b.err == nil { // with no time to keep, it needs no goroutine
			n, err := b.readSource(p[:min(len(p), MaxKept+1-offset)])
			b.collect(chunk{p[:n], err})
		}
		n := copy(p, b.ahead[offset:])
		offset += n
		if n > 0 || len(p) == 0 || !bounded && b.err == nil {
			return n, nil
		}
		return 0, cmp.Or(b.err, errPeekTime)
	}))
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// upgraded keeps the body of a 101 response writable.
type upgraded struct {
	io.ReadCloser
	io.Writer
}

func (u upgraded) CloseWrite() error {
	if w, ok := u.Writer.(interface{ CloseWrite() error }); ok {
		return w.CloseWrite()
	}
	return fmt.Errorf("CloseWrite: %w", http.ErrNotSupported)
}
