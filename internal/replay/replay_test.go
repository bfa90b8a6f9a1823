package replay

import (
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A stream is a body that cannot be rewound, and counts how often it is closed.
type stream struct {
	io.Reader
	closes int
}

func (s *stream) Close() error { s.closes++; return nil }

func open(t *testing.T, b *Body) io.ReadCloser {
	t.Helper()
	if err := b.Ready(); err != nil {
		t.Fatal(err)
	}
	body, _ := b.Take()
	return body
}

func wantContent(t *testing.T, r io.Reader, want string) {
	t.Helper()
	if got, err := io.ReadAll(r); string(got) != want || err != nil {
		t.Errorf("read %q, %v; want %q", got, err, want)
	}
}

func TestNoBodyStaysAsItIs(t *testing.T) {
	for _, none := range []io.ReadCloser{nil, http.NoBody} {
		b := New(&http.Request{Body: none})
		for range 2 {
			if got := open(t, &b); got != none || !b.Replayable() {
				t.Errorf("got %v for %v", got, none)
			}
		}
		b.Close()
	}
}

func TestGetBodyServesOnlyRetries(t *testing.T) {
	first, failure := &stream{Reader: strings.NewReader("first")}, error(nil)
	b := New(&http.Request{Body: first, GetBody: func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader("copy")), failure }})
	wantContent(t, open(t, &b), "first")
	wantContent(t, open(t, &b), "copy")
	failure = io.ErrClosedPipe
	if err := b.Ready(); !errors.Is(err, failure) {
		t.Errorf("got %v", err)
	}
	if b.Close(); first.closes != 0 {
		t.Error("closed a body that belongs to an attempt")
	}
}

func TestBodyThatNoAttemptTookIsClosed(t *testing.T) {
	for _, getBody := range []func() (io.ReadCloser, error){nil, func() (io.ReadCloser, error) { return http.NoBody, nil }} {
		body := new(stream)
		b := New(&http.Request{Body: body, GetBody: getBody})
		if b.Close(); body.closes != 1 {
			t.Errorf("closed %d times", body.closes)
		}
	}
}

func TestStreamGoesToTheLatestAttemptUntilItIsRead(t *testing.T) {
	body := &stream{Reader: strings.NewReader("data")}
	b := New(&http.Request{Body: body})
	earlier, latest := open(t, &b), open(t, &b)
	if _, err := earlier.Read(make([]byte, 1)); err == nil || !b.Replayable() {
		t.Error("an earlier attempt read the stream")
	}
	wantContent(t, latest, "data")
	if err := b.Ready(); err == nil || b.Replayable() {
		t.Error("a stream that was read is replayable")
	}
	if b.Close(); body.closes != 0 {
		t.Error("closed under an upload")
	}
	latest.Close()
	earlier.Close()
	if body.closes != 1 {
		t.Errorf("closed %d times", body.closes)
	}
}

func TestFileIsReadFromItsOffsetByEachAttempt(t *testing.T) {
	path := filepath.Join(t.TempDir(), "upload")
	if err := os.WriteFile(path, []byte("skip data"), 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	_, _ = file.Seek(5, io.SeekStart)
	b := New(&http.Request{Body: file})
	first, second := open(t, &b), open(t, &b)
	wantContent(t, second, "data")
	b.Close()
	wantContent(t, first, "data") // an upload can outlast RoundTrip
	if _, err := file.Stat(); !errors.Is(err, os.ErrClosed) {
		t.Error("the file is open after its last reader finished")
	}
}

func TestPipeIsAStream(t *testing.T) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	w.Close()
	b := New(&http.Request{Body: r})
	defer b.Close()
	wantContent(t, open(t, &b), "")
	if b.Replayable() {
		t.Error("a pipe is replayable")
	}
}
