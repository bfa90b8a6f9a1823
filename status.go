package retry

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/wire"
)

// A StatusError is an HTTP response that was not a success. Its message gives the
// status alone, because headers and bodies can hold secrets.
type StatusError struct {
	StatusCode int
	Header     http.Header
	Body       []byte // at most the first 4 KiB
}

const statusBodyBytes = 4 << 10

func (e *StatusError) Error() string {
	return strings.TrimSpace(fmt.Sprintf("HTTP %d %s", e.StatusCode, http.StatusText(e.StatusCode)))
}

func (e *StatusError) signal() header.Signal {
	return header.Parse(e.StatusCode, e.Header, time.Now)
}

// CheckResponse returns nil for a status below 300. Otherwise it closes the body,
// having waited up to a second for its start, and returns a [*StatusError].
func CheckResponse(resp *http.Response) error {
	if resp == nil {
		return errors.New("retry: nil Response")
	}
	if resp.StatusCode < http.StatusMultipleChoices {
		return nil
	}
	body := wire.BodyOf(resp)
	body.Park(wire.MaxStall)
	return &StatusError{StatusCode: resp.StatusCode, Header: resp.Header, Body: body.Start(statusBodyBytes, 0)}
}
