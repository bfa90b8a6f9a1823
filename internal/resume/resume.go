// Package resume reads the body of a GET to its end across broken connections, by
// asking for the rest with a Range (RFC 9110 §14). It never joins bytes of two versions:
// a server may ignore If-Range, so each part's validator and range are checked here.
package resume

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/retry/retry/internal/neterr"
	"github.com/retry/retry/internal/replay"
)

const (
	// MinProgress is how many more bytes must arrive for the count of attempts to
	// restart. It stops a server that gives a byte at a time from drawing a request for each.
	MinProgress = 256
	// minAge is how long before the response's Date a Last-Modified must lie to be a strong
	// validator. RFC 9110 §8.8.2.2 asks for a second if one clock gave both, which we cannot know.
	minAge = time.Minute
	// unknown is a length or an end that the server has not given.
	unknown = -1
)

// A Fetch sends a request for the rest of a body that broke with cause. progressed is
// whether MinProgress bytes have arrived since it was last true. An error ends the body.
type Fetch func(rest *http.Request, cause error, progressed bool) (*http.Response, error)

// A Reader is a response's body that resumes when it breaks. Call Start first. Close may
// be called during Read. Most GETs get one, so it is kept small.
type Reader struct {
	request *http.Request
	Extent
	progressAt int64 // next, when progress was last reported
	err        error // how part ended
	ended      bool  // part is the last, so err is how the whole body ended

	closed bool
	mu     sync.Mutex    // guards closed, and changes to part
	part   io.ReadCloser // the first response's body, or a laterPart
}

// A laterPart is the bytes to take from the answer to a request for the rest. Closing it
// also ends that request, or the wait for it.
type laterPart struct {
	io.Reader
	body   io.Closer
	cancel context.CancelFunc
}

func (p *laterPart) Close() error {
	defer p.cancel()
	return p.body.Close()
}

// An Extent is the bytes of one version of a representation that are still to be read.
type Extent struct {
	Validator string // the ETag, or else Last-Modified
	encoding  string

	// These are offsets in the whole representation.
	next  int64 // of the next byte to read
	end   int64 // after the last byte, or unknown
	total int64 // the representation's length, or unknown
}

// field returns all the lines of a header as one. name must be canonical.
func field(h http.Header, name string) string { return strings.Join(h[name], ",") }

// ExtentOf returns what resp's body holds. It reports false if that could not be resumed.
func ExtentOf(req *http.Request, resp *http.Response) (e Extent, ok bool) {
	plainGet := (req.Method == http.MethodGet || req.Method == "") && !replay.HasBody(req)
	// The offsets of bytes that net/http decompressed are not the server's, and a Range brings no trailers.
	if !plainGet || resp.Body == http.NoBody || resp.Uncompressed || len(resp.Trailer) > 0 {
		return e, false
	}
	if e.Validator, ok = validator(resp.Header); !ok {
		return e, false
	}
	e.encoding, e.end, e.total, ok = field(resp.Header, "Content-Encoding"), unknown, unknown, resp.StatusCode == http.StatusOK
	if resp.StatusCode == http.StatusPartialContent { // the caller's own Range
		e.next, e.end, e.total, ok = contentRange(resp)
	} else if resp.ContentLength > 0 {
		e.end, e.total = resp.ContentLength, resp.ContentLength
	}
	// Bytes that are compressed on the way can differ between responses with one
	// validator. Only a stored encoding has a length that is known in advance.
	return e, ok && (e.encoding == "" || e.total != unknown) && !strings.EqualFold(field(resp.Header, "Accept-Ranges"), "none")
}

// validator returns h's validator, and whether that is strong enough for If-Range. A date
// may stand in only for a missing tag: RFC 9110 §13.1.5.
func validator(h http.Header) (value string, strong bool) {
	if tag := field(h, "Etag"); tag != "" {
		return tag, !strings.HasPrefix(tag, "W/") && !strings.HasPrefix(tag, "w/")
	}
	if value = field(h, "Last-Modified"); value == "" {
		return "", false
	}
	modified, modifiedErr := http.ParseTime(value)
	date, dateErr := http.ParseTime(field(h, "Date"))
	return value, modifiedErr == nil && dateErr == nil && date.Sub(modified) >= minAge
}

// Start makes r a reader of body, which answers req and holds e. req must not change until
// r is closed.
func (r *Reader) Start(req *http.Request, body io.ReadCloser, e *Extent) {
	r.request, r.part, r.Extent, r.progressAt = req, body, *e, e.next
}

// Read is that of an [io.Reader]. It calls fetch when it needs another part.
func (r *Reader) Read(p []byte, fetch Fetch) (n int, _ error) {
	for !r.ended {
		if r.err != nil {
			r.err = r.nextPart(r.err, fetch)
			r.ended = r.err != nil
			continue
		}
		n, r.err = r.part.Read(p)
		r.next += int64(n)
		if n > 0 || r.err == nil {
			return n, nil
		}
	}
	return 0, r.err
}

// nextPart follows a part that ended with cause. It returns nil if there is another
// to read, and otherwise how the body ends.
func (r *Reader) nextPart(cause error, fetch Fetch) error {
	if _, resumed := r.part.(*laterPart); cause == io.EOF && !resumed { //nolint:errorlint // only a bare EOF is the end of a body
		return io.EOF
	}
	_ = r.swap(http.NoBody).Close()
	switch complete := r.next == r.end; {
	case complete && neterr.Broken(neterr.FromConnection(cause)):
		return io.EOF // nothing is missing
	case cause == io.EOF: //nolint:errorlint // as above
		cause = io.ErrUnexpectedEOF // the server gave less than we asked for
	case r.end != unknown && r.next >= r.end:
		return cause
	}

	progressed := r.next-r.progressAt >= MinProgress
	if progressed {
		r.progressAt = r.next
	}
	ctx, cancel := context.WithCancel(r.request.Context())
	_ = r.swap(&laterPart{body: http.NoBody, cancel: cancel}).Close() // so that Close ends the wait
	resp, err := fetch(r.requestForRest(ctx), cause, progressed)
	if err != nil {
		cancel()
		return err
	}
	length, ok := r.accept(resp)
	part := &laterPart{io.LimitReader(resp.Body, length), resp.Body, cancel}
	if !ok || r.swap(part) == part {
		_ = part.Close()
		return cause
	}
	return nil
}

func (r *Reader) requestForRest(ctx context.Context) *http.Request {
	rest := r.request.Clone(ctx)
	if rest.Header == nil {
		rest.Header = http.Header{}
	}
	last := "" // to the end
	if r.end != r.total {
		last = strconv.FormatInt(r.end-1, 10)
	}
	rest.Header.Set("Range", fmt.Sprintf("bytes=%d-%s", r.next, last))
	rest.Header.Set("If-Range", r.Validator)
	return rest
}

// accept returns how many bytes to take from resp, if it continues the same version at the next byte.
func (r *Reader) accept(resp *http.Response) (length int64, ok bool) {
	first, end, total, ok := contentRange(resp)
	version, _ := validator(resp.Header)
	if !ok || first != r.next || resp.Uncompressed || version != r.Validator || field(resp.Header, "Content-Encoding") != r.encoding {
		return 0, false
	}
	if r.end == unknown {
		r.end, r.total = total, total
	}
	return min(end, r.end) - first, r.end != unknown && (r.total == unknown || total == r.total)
}

// rangeSyntax is a Content-Range whose numbers fit an int64.
var rangeSyntax = regexp.MustCompile(`^(?i:bytes) (\d{1,18})-(\d{1,18})/(\d{1,18}|\*)$`)

// contentRange returns the offsets of the first byte of a 206 and after its last, and
// the whole length or unknown. ok is false unless resp has one range, which fits its length.
func contentRange(resp *http.Response) (first, end, total int64, ok bool) {
	match := rangeSyntax.FindStringSubmatch(field(resp.Header, "Content-Range"))
	if resp.StatusCode != http.StatusPartialContent || match == nil {
		return 0, 0, 0, false
	}
	first, _ = strconv.ParseInt(match[1], 10, 64)
	last, _ := strconv.ParseInt(match[2], 10, 64)
	total, err := strconv.ParseInt(match[3], 10, 64)
	if err != nil {
		total = unknown
	}
	end = last + 1
	return first, end, total, first < end && (total == unknown || end <= total) && (resp.ContentLength <= 0 || resp.ContentLength == end-first)
}

// swap makes part the current one, and returns the one that it replaces. After Close it
// changes nothing, and returns part.
func (r *Reader) swap(part io.ReadCloser) io.ReadCloser {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.closed {
		r.part, part = part, r.part
	}
	return part
}

// Close closes the current part, and asks for no more.
func (r *Reader) Close() error {
	r.mu.Lock()
	part, again := r.part, r.closed
	r.closed = true
	r.mu.Unlock()
	if again {
		return nil
	}
	return part.Close()
}
