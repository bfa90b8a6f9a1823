// Package replay gives each attempt its own reader of a request's body, without
// ever buffering it.
package replay

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"sync"
)

var errConsumed = errors.New("it was read, and has no GetBody")

// A Body is the body of one request across its attempts. For each, call Ready and then Take.
type Body struct {
	next    io.ReadCloser // for the next attempt, until that takes it
	getBody func() (io.ReadCloser, error)
	shared  *source // set if the request has no GetBody
}

// HasBody reports whether req has a body.
func HasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

// New takes over req's body. The caller must call Close.
func New(req *http.Request) Body {
	switch {
	case !HasBody(req):
		return Body{next: req.Body}
	case req.GetBody != nil:
		return Body{next: req.Body, getBody: req.GetBody}
	}
	s := &source{body: req.Body, users: 1}
	// Only the type itself: one that embeds it may have a Read that ReadAt would bypass.
	if f, ok := req.Body.(*os.File); ok {
		if info, err := f.Stat(); err == nil && info.Mode().IsRegular() {
			if offset, err := f.Seek(0, io.SeekCurrent); err == nil {
				s.file, s.offset = f, offset
				return Body{shared: s, getBody: s.open}
			}
		}
	}
	return Body{shared: s}
}

// Replayable reports whether Ready can still succeed.
func (b *Body) Replayable() bool {
	if b.shared == nil {
		return true
	}
	b.shared.mu.Lock()
	defer b.shared.mu.Unlock()
	return !b.shared.consumed
}

// Ready gets a reader for the next attempt, unless there is one or none is needed.
func (b *Body) Ready() (err error) {
	var next io.ReadCloser
	switch {
	case b.next != nil:
		return nil
	case b.shared != nil:
		next, err = b.shared.open()
	case b.getBody != nil:
		next, err = b.getBody()
	}
	if err != nil {
		return fmt.Errorf("retry: cannot send the request's body again: %w", err)
	}
	b.next = next
	return nil
}

// Take returns the Body and GetBody of the next attempt, which must close that Body.
func (b *Body) Take() (body io.ReadCloser, getBody func() (io.ReadCloser, error)) {
	body = b.next
	if body != http.NoBody { // which serves every attempt
		b.next = nil
	}
	return body, b.getBody
}

// Close says that there will be no more attempts. The caller's body is closed now,
// or when the last attempt is done with it: an upload can outlast RoundTrip.
func (b *Body) Close() {
	if b.next != nil {
		_ = b.next.Close()
	}
	if b.shared != nil {
		b.shared.release()
	}
}

// A source lends one body to several attempts: a regular file to any number, and a
// stream to the latest alone, for as long as nobody has read from it.
type source struct {
	body   io.ReadCloser
	file   io.ReaderAt // nil for a stream
	offset int64

	mu       sync.Mutex
	users    int
	latest   *loan
	consumed bool
	closed   sync.Once
}

func (s *source) open() (io.ReadCloser, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.consumed {
		return nil, errConsumed
	}
	s.users++
	s.latest = &loan{source: s}
	if s.file != nil {
		s.latest.section = io.NewSectionReader(s.file, s.offset, math.MaxInt64-s.offset)
	}
	return s.latest, nil
}

func (s *source) release() {
	s.mu.Lock()
	s.users--
	// A stream that was read has no further use, and its Read may be blocked.
	done := s.users == 0 || s.consumed && s.latest.returned
	s.mu.Unlock()
	if done {
		s.closed.Do(func() { _ = s.body.Close() })
	}
}

type loan struct {
	source   *source
	section  *io.SectionReader // nil for a stream
	returned bool              // guarded by source.mu
}

func (l *loan) Read(p []byte) (int, error) {
	if l.section != nil {
		return l.readSection(p)
	}
	s := l.source
	s.mu.Lock()
	allowed := s.latest == l && !l.returned
	s.consumed = s.consumed || allowed
	s.mu.Unlock()
	if !allowed {
		return 0, http.ErrBodyReadAfterClose
	}
	return s.body.Read(p)
}

// readSection returns the loan at the end of the file, because signers often
// leave the copy that they hashed unclosed.
func (l *loan) readSection(p []byte) (int, error) {
	n, err := l.section.Read(p)
	if err == io.EOF {
		_, _ = l.section.Seek(0, io.SeekEnd) // later reads do not touch the file
		_ = l.Close()
	}
	return n, err
}

func (l *loan) Close() error {
	l.source.mu.Lock()
	again := l.returned
	l.returned = true
	l.source.mu.Unlock()
	if !again {
		l.source.release()
	}
	return nil
}
