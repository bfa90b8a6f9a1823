package wire

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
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

// A Body is a response's body, whose start may have been read ahead. Its end, or
// closing it, ends the attempt. Only Close may be called during another method.
type Body struct {
	attempt *Attempt
	source  io.ReadCloser
	stall   atomic.Pointer[watchdog] // times each read of source; may be nil

	ahead   []byte        // read from source, but not yet by the caller
	err     error         // what follows ahead, once source has ended
	pending chan chunk    // the result of a read of source that nobody has collected yet
	waited  time.Duration // for reads ahead

	inBackground atomic.Bool // a read ahead is under way
	closed       atomic.Bool
}

// A chunk is the result of one read.
type chunk struct {
	data []byte
	err  error
}

// adopt ties the attempt's end to resp's body.
func (a *Attempt) adopt(resp *http.Response) {
	b := &a.body
	b.attempt, b.source = a, resp.Body
	if resp.Body == nil || resp.Body == http.NoBody {
		resp.Body, b.source, b.err = http.NoBody, http.NoBody, io.EOF
		a.end()
	} else if w, ok := resp.Body.(io.Writer); ok && resp.StatusCode < http.StatusOK {
		resp.Body = upgraded{b, w} // it may be silent for as long as its two ends like
	} else {
		resp.Body = b
		b.stall.Store(a.newWatchdog(a.options.Stall, true))
	}
}

// Body returns the body of the response that Send returned.
func (a *Attempt) Body() *Body { return &a.body }

// NewBody returns the body of any response as a Body.
func NewBody(body io.ReadCloser) *Body {
	a := new(Attempt)
	a.adopt(&http.Response{StatusCode: http.StatusOK, Body: body})
	return &a.body
}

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
	stall := b.stall.Load()
	stall.start()
	n, err := b.source.Read(p)
	stalled := stall.pause()
	if err == nil {
		return n, nil
	}
	if stalled && err != io.EOF { //nolint:errorlint // only a bare EOF is the end of a body
		err = context.Cause(b.attempt)
	}
	b.attempt.end()
	return n, err
}

// Close frees the connection. What was read ahead stays readable.
func (b *Body) Close() error {
	defer b.attempt.end()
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

// readAhead reads until n bytes are ahead, the body ends or wait is over. A read that
// is still blocked then goes on in the background, so no byte is lost.
func (b *Body) readAhead(n int, wait time.Duration) {
	if wait <= 0 || len(b.ahead) >= n || b.err != nil {
		return
	}
	began, timer := time.Now(), time.NewTimer(wait)
	defer func() {
		timer.Stop()
		b.waited += time.Since(began)
	}()
	for len(b.ahead) < n && b.err == nil {
		if b.pending == nil {
			b.pending = make(chan chunk, 1)
			b.inBackground.Store(true)
			go b.readChunk(make([]byte, min(max(len(b.ahead), 4<<10), MaxKept+1-len(b.ahead))), b.pending)
		}
		select {
		case c := <-b.pending:
			b.collect(c)
		case <-timer.C:
			return
		}
	}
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
	b.readAhead(n, min(wait, MaxWait-b.waited))
	return bytes.Clone(b.ahead[:min(n, len(b.ahead))])
}

// Await waits for the first n bytes, even past MaxWait. It reports whether they have
// arrived, or else the whole of a shorter body.
func (b *Body) Await(n int, wait time.Duration) bool {
	b.readAhead(n, wait)
	return len(b.ahead) >= n || b.err == io.EOF //nolint:errorlint // only a bare EOF is the end of a body
}

// Park moves the body into memory and frees its connection. If it is longer than
// MaxKept, or slower than wait or what is left of MaxWait, it then ends in an error.
func (b *Body) Park(wait time.Duration) {
	b.readAhead(MaxKept+1, min(wait, MaxWait-b.waited))
	_ = b.Close()
	if b.err == nil {
		b.err, b.pending = errCutShort, nil
	}
}

// Peek returns a view of the body's first MaxKept bytes that consumes nothing. If
// bounded, its reads fail once MaxWait is used up.
func (b *Body) Peek(bounded bool) io.ReadCloser {
	offset := 0
	return io.NopCloser(readerFunc(func(p []byte) (int, error) {
		if offset > MaxKept {
			return 0, errPeekSize
		}
		if bounded {
			b.readAhead(offset+1, MaxWait-b.waited)
		} else {
			b.readAhead(offset+1, clock.Never)
		}
		n := copy(p, b.ahead[offset:])
		offset += n
		switch {
		case n > 0 || len(p) == 0:
			return n, nil
		case b.err != nil:
			return 0, b.err
		}
		return 0, errPeekTime
	}))
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// upgraded keeps the body of a 101 response writable.
type upgraded struct {
	*Body
	io.Writer
}

func (u upgraded) CloseWrite() error {
	if w, ok := u.Writer.(interface{ CloseWrite() error }); ok {
		return w.CloseWrite()
	}
	return fmt.Errorf("CloseWrite: %w", http.ErrNotSupported)
}
