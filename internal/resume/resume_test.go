package resume

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
)

// An unresumed is a Reader that must not ask for the rest.
type unresumed struct{ *Reader }

func (u unresumed) Read(p []byte) (int, error) { return u.Reader.Read(p, nil) }

func TestErrorAfterTheLastByte(t *testing.T) {
	checksum := errors.New("checksum mismatch")
	for cause, want := range map[error]error{io.ErrUnexpectedEOF: nil, checksum: checksum} {
		body := io.NopCloser(io.MultiReader(strings.NewReader("data"), iotest.ErrReader(cause)))
		req, r := new(http.Request), new(Reader)
		extent, _ := ExtentOf(req, &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Etag": {`"1"`}}, ContentLength: 4, Body: body})
		r.Start(req, body, &extent)
		if got, err := io.ReadAll(unresumed{r}); string(got) != "data" || !errors.Is(err, want) {
			t.Errorf("after %v: got %q, %v", cause, got, err)
		}
	}
}

func FuzzContentRange(f *testing.F) {
	for _, value := range []string{
		"bytes 0-9/10", "BYTES 5-5/*", "bytes */10", "bytes 9-0/10", "bytes 0-10/10", "bytes -1-9/10",
		"bytes 0-9223372036854775807/*", "bytes 0-4/10,bytes 5-9/10", "items 0-9/10", "",
	} {
		f.Add(value, int64(10))
		f.Add(value, int64(-1))
	}
	f.Fuzz(func(t *testing.T, value string, length int64) {
		first, end, total, ok := contentRange(&http.Response{
			StatusCode: http.StatusPartialContent, Header: http.Header{"Content-Range": {value}}, ContentLength: length,
		})
		if ok && (first < 0 || end <= first || total != unknown && total < end || length > 0 && length != end-first) {
			t.Errorf("%q with a length of %d gave %d to %d of %d", value, length, first, end, total)
		}
	})
}
