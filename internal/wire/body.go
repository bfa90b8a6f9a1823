package wire

import (
	"bytes"
	"cmp"
	"context"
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

// A body is a response's body. Its end, or closing it, ends the attempt. Close may be
// called during Read.
type body struct {
	attempt *Attempt
	source  io.ReadCloser
	stall   *watchdog // times each read of source; may be nil
	preview *Preview  // nil unless somebody has looked ahead

	inBackground atomic.Bool // the Preview is reading source
	closed       atomic.Bool
}

// adopt ties the attempt's end to resp's body.
func (a *Attempt) adopt(resp *http.Response) {
	b := &a.body
	b.attempt, b.source = a, resp.Body
	if resp.Body == nil || resp.Body == http.NoBody {
		resp.Body, b.source = http.NoBody, http.NoBody
		a.end()
	} else if w, ok := resp.Body.(io.Writer); ok && resp.StatusCode < http.StatusOK {
		resp.Body = upgraded{b, w} // it may be silent for as long as its two ends like
	} else {
		resp.Body, b.stall = b, a.newWatchdog(a.options.Stall, silenceInBody)
	}
}

func (b *body) Read(p []byte) (int, error) {
	if b.preview != nil {
		return b.preview.Read(p)
	}
	return b.readSource(p)
}

func (b *body) readSource(p []byte) (int, error) {
	b.stall.start()
	n, err := b.source.Read(p)
	stalled := b.stall.pause()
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
func (b *body) Close() error {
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
func (b *body) interrupt() {
	if !b.closed.Swap(true) {
		go b.source.Close()
	}
}

// A Preview looks ahead in a body, and keeps what it reads for the body's own reader.
// It is not safe for concurrent use.
type Preview struct {
	body    *body
	ahead   []byte        // read from the source, but not yet by the caller
	err     error         // what follows ahead, once the source has ended
	pending chan chunk    // the result of a read of the source that nobody has collected yet
	waited  time.Duration // for reads ahead
}

// A chunk is the result of one read.
type chunk struct {
	data []byte
	err  error
}

// Preview returns that of the response that Send returned. Use it before the body is handed on.
func (a *Attempt) Preview() *Preview {
	if a.body.preview == nil {
		a.body.preview = &Preview{body: &a.body}
	}
	return a.body.preview
}

// NewPreview takes over the body of any response.
func NewPreview(body io.ReadCloser) *Preview {
	a := new(Attempt)
	a.adopt(&http.Response{StatusCode: http.StatusOK, Body: body})
	return a.Preview()
}

// Read consumes the body, beginning with what was read ahead.
func (v *Preview) Read(p []byte) (int, error) {
	if len(v.ahead) == 0 && v.pending != nil {
		v.collect(<-v.pending)
	}
	if len(v.ahead) > 0 {
		n := copy(p, v.ahead)
		v.ahead = v.ahead[n:]
		return n, nil
	}
	if v.err != nil {
		return 0, v.err
	}
	return v.body.readSource(p)
}

// readAhead reads until n bytes are ahead, the body ends or wait is over. A read that
// is still blocked then goes on in the background, so no byte is lost.
func (v *Preview) readAhead(n int, wait time.Duration) {
	if v.body.source == http.NoBody {
		v.err = io.EOF
	}
	if wait <= 0 || len(v.ahead) >= n || v.err != nil {
		return
	}
	began, limit := time.Now(), time.After(wait)
	defer func() { v.waited += time.Since(began) }()
	for len(v.ahead) < n && v.err == nil {
		if v.pending == nil {
			v.pending = make(chan chunk, 1)
			v.body.inBackground.Store(true)
			go v.readChunk(make([]byte, min(max(len(v.ahead), 4<<10), MaxKept+1-len(v.ahead))), v.pending)
		}
		select {
		case c := <-v.pending:
			v.collect(c)
		case <-limit:
			return
		}
	}
}

func (v *Preview) readChunk(buffer []byte, result chan<- chunk) {
	n, err := v.body.readSource(buffer)
	v.body.inBackground.Store(false)
	result <- chunk{buffer[:n], err}
}

func (v *Preview) collect(c chunk) {
	v.ahead, v.err, v.pending = append(v.ahead, c.data...), c.err, nil
}

// Start returns a copy of the first n bytes, or of as many as arrive within wait and
// what is left of MaxWait. It consumes nothing, and never cuts the body short.
func (v *Preview) Start(n int, wait time.Duration) []byte {
	v.readAhead(n, min(wait, MaxWait-v.waited))
	return bytes.Clone(v.ahead[:min(n, len(v.ahead))])
}

// Await waits for the first n bytes, even past MaxWait. It reports whether they have
// arrived, or else the whole of a shorter body.
func (v *Preview) Await(n int, wait time.Duration) bool {
	v.readAhead(n, wait)
	return len(v.ahead) >= n || v.err == io.EOF //nolint:errorlint // only a bare EOF is the end of a body
}

// Park moves the body into memory and frees its connection. If it is longer than
// MaxKept, or slower than wait or what is left of MaxWait, it then ends in an error.
func (v *Preview) Park(wait time.Duration) {
	v.readAhead(MaxKept+1, min(wait, MaxWait-v.waited))
	_ = v.body.Close()
	if v.err == nil {
		v.err, v.pending = errCutShort, nil
	}
}

// Peek returns a view of the body's first MaxKept bytes that consumes nothing. If
// bounded, its reads fail once MaxWait is used up. If not, it must not follow a read
// ahead that was bounded.
func (v *Preview) Peek(bounded bool) io.ReadCloser {
	offset := 0
	return io.NopCloser(readerFunc(func(p []byte) (int, error) {
		if offset > MaxKept {
			return 0, errPeekSize
		}
		if bounded {
			v.readAhead(offset+1, MaxWait-v.waited)
		} else if offset == len(v.ahead) && v.err == nil { // with no time to keep, it needs no goroutine
			n, err := v.body.readSource(p[:min(len(p), MaxKept+1-offset)])
			v.collect(chunk{p[:n], err})
		}
		n := copy(p, v.ahead[offset:])
		offset += n
		if n > 0 || len(p) == 0 || !bounded && v.err == nil {
			return n, nil
		}
		return 0, cmp.Or(v.err, errPeekTime)
	}))
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// upgraded keeps the body of a 101 response writable.
type upgraded struct {
	*body
	io.Writer
}

func (u upgraded) CloseWrite() error {
	if w, ok := u.Writer.(interface{ CloseWrite() error }); ok {
		return w.CloseWrite()
	}
	return fmt.Errorf("CloseWrite: %w", http.ErrNotSupported)
}
