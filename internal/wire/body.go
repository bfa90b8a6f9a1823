package wire

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"sync/atomic"
	"time"
)

const (
	// MaxKept bounds what is held in memory of a failed or inspected response.
	MaxKept = 256 << 10
	// MaxStall bounds the wait for that much.
	MaxStall = time.Second
	// closeGrace is how long a cancelled read has to return before its body is closed
	// under it. Cancelling comes first because Go 1.27.1 can deadlock on such a Close.
	closeGrace = 100 * time.Millisecond
)

var (
	errCutShort = fmt.Errorf("retry: the rest of this failed response was discarded: %w", io.ErrUnexpectedEOF)
	errPeekSize = fmt.Errorf("retry: ShouldRetry may read at most %d KiB", MaxKept>>10)
	// ErrTooLarge is the failure of Load.
	ErrTooLarge = errors.New("retry: response body is larger than MaxBodyBytes")
)

// A Body is a response's body, whose start may have been read ahead. Its end, or
// closing it, ends the attempt.
type Body struct {
	attempt *Attempt
	source  io.ReadCloser
	ahead   []byte
	err     error // what follows ahead, once source has ended
	closed  atomic.Bool
}

// adopt ties the attempt's end to resp's body.
func (a *Attempt) adopt(resp *http.Response) {
	a.body.attempt, a.body.source = a, resp.Body
	if resp.Body == nil || resp.Body == http.NoBody {
		resp.Body, a.body.source, a.body.err = http.NoBody, http.NoBody, io.EOF
		a.End()
	} else if w, ok := resp.Body.(io.Writer); ok {
		resp.Body = upgraded{&a.body, w}
	} else {
		resp.Body = &a.body
	}
}

// Body returns the body of the response that Send returned.
func (a *Attempt) Body() *Body { return &a.body }

// BodyOf returns the body of any response as a Body.
func BodyOf(resp *http.Response) *Body {
	if b, ok := resp.Body.(*Body); ok {
		return b
	}
	a := new(Attempt)
	a.End() // there is no context to cancel
	a.adopt(&http.Response{Body: resp.Body})
	return &a.body
}

func (b *Body) Read(p []byte) (int, error) {
	if len(b.ahead) > 0 {
		n := copy(p, b.ahead)
		b.ahead = b.ahead[n:]
		return n, nil
	}
	if b.err != nil {
		return 0, b.err
	}
	n, err := b.source.Read(p)
	if err != nil {
		b.attempt.End()
	}
	return n, err
}

// Close frees the connection. What was read ahead stays readable.
func (b *Body) Close() error {
	if b.closed.Swap(true) {
		return nil
	}
	defer b.attempt.End()
	return b.source.Close()
}

// readAhead reads once from r, which yields source, to at most n bytes in all.
func (b *Body) readAhead(r io.Reader, n int) {
	if len(b.ahead) == cap(b.ahead) {
		b.ahead = slices.Grow(b.ahead, min(max(len(b.ahead), bytes.MinRead), n-len(b.ahead)))
	}
	got, err := r.Read(b.ahead[len(b.ahead):min(n, cap(b.ahead))])
	b.ahead, b.err = b.ahead[:len(b.ahead)+got], err
	if err != nil {
		_ = b.Close()
	}
}

// interruptAfter breaks off any read after wait, unless stop is called first.
func (b *Body) interruptAfter(wait time.Duration) (stop func()) {
	cancel := time.AfterFunc(wait, func() { b.attempt.abort(errCutShort) })
	closing := time.AfterFunc(wait+closeGrace, func() { _ = b.Close() })
	return func() {
		closing.Stop()
		if !cancel.Stop() && b.err != nil && !errors.Is(b.err, io.EOF) {
			b.err = errCutShort // not the caller's cancellation
		}
	}
}

// Start returns up to n bytes without consuming them. A body that has not given
// them within wait is cut short.
func (b *Body) Start(n int, wait time.Duration) []byte {
	if len(b.ahead) < n && b.err == nil {
		defer b.interruptAfter(wait)()
		for len(b.ahead) < n && b.err == nil {
			b.readAhead(b.source, n)
		}
	}
	return bytes.Clone(b.ahead[:min(n, len(b.ahead))])
}

// Park moves the body into memory, as far as MaxKept and wait allow, and frees its
// connection.
func (b *Body) Park(wait time.Duration) {
	b.Start(MaxKept+1, wait)
	if b.err == nil {
		b.err = errCutShort
	}
	_ = b.Close()
}

// Load reads the whole body into memory. A positive silence bounds each read.
func (b *Body) Load(size, maxBytes int64, silence time.Duration) (err error) {
	defer b.Close()
	r := b.source
	if silence > 0 {
		timer := b.attempt.startWatchdog(silence)
		r = progress{r, timer}
		defer func() {
			if timer.stop() && err != nil {
				err = timeout(silence)
			}
		}()
	}
	const trustedSize = 1 << 20 // a server's word on the length reserves no more than this
	if b.err == nil && size > 0 {
		b.ahead = make([]byte, 0, min(size, maxBytes, trustedSize)+1)
	}
	n := int(min(maxBytes, math.MaxInt-1)) + 1
	for b.err == nil && len(b.ahead) < n {
		b.readAhead(r, n)
	}
	switch {
	case len(b.ahead) == n:
		return fmt.Errorf("%w (%d)", ErrTooLarge, maxBytes)
	case b.err == io.EOF: //nolint:errorlint // only a bare EOF is the end of a body
		return nil
	}
	return b.err
}

// ReadAll is io.ReadAll, without the copy if body was loaded.
func ReadAll(body io.Reader) ([]byte, error) {
	if b, ok := body.(*Body); ok && b.err == io.EOF { //nolint:errorlint // as in Load
		return b.ahead, nil
	}
	return io.ReadAll(body)
}

// Peek returns a view of the body that consumes nothing. If bounded, a body that
// keeps it waiting for MaxStall in all is cut short.
func (b *Body) Peek(bounded bool) io.ReadCloser {
	return io.NopCloser(&peek{body: b, bounded: bounded})
}

type peek struct {
	body    *Body
	bounded bool
	offset  int
	waited  time.Duration
}

func (p *peek) Read(out []byte) (int, error) {
	b := p.body
	if p.offset == len(b.ahead) && b.err == nil {
		if p.offset > MaxKept {
			return 0, errPeekSize
		}
		p.readAhead()
	}
	if p.offset == len(b.ahead) {
		return 0, b.err
	}
	n := copy(out, b.ahead[p.offset:])
	p.offset += n
	return n, nil
}

func (p *peek) readAhead() {
	if p.bounded {
		defer p.body.interruptAfter(MaxStall - p.waited)()
	}
	start := time.Now()
	p.body.readAhead(p.body.source, MaxKept+1)
	p.waited += time.Since(start)
}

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
