package retry

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/wire"
)

// Transient is a [Transport]'s default ShouldRetry. It accepts 408, 429, 500, 502,
// 503, 504, 529, a 403 whose headers say throttled, and transport errors that are
// not known to be permanent. X-Should-Retry and Stripe-Should-Retry overrule an
// error status. Whether the request is safe to repeat is decided afterwards.
func Transient(_ *http.Request, resp *http.Response, err error) bool {
	if err != nil {
		return !inspect(err).final && !permanent(err)
	}
	return resp != nil && transientResponse(resp.StatusCode, resp.Header)
}

// IsTransient reports whether err is a timeout, a refused, reset or dropped
// connection, or a [*StatusError] that [Transient] accepts. It suits Policy.RetryIf.
func IsTransient(err error) bool {
	f := inspect(err)
	switch {
	case f.final:
		return false
	case f.status != nil:
		return transientResponse(f.status.StatusCode, f.status.Header)
	case isTimeout(err), errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return true
	}
	if op, ok := as[*net.OpError](err); ok { // also where the system has other names for those
		return slices.Contains([]string{"dial", "read", "write"}, op.Op) && !errors.Is(err, net.ErrClosed) &&
			!errors.Is(err, context.Canceled) && !permanent(err)
	}
	return slices.ContainsFunc(chain(err), wire.Dropped) || isEOF(err) && (has[*url.Error](err) || has[hangUp](err))
}

// A hangUp is an EOF from a connection. Any other EOF is not transient.
type hangUp struct{ error }

func (h hangUp) Unwrap() error { return h.error }

func isEOF(err error) bool { return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) }

func transientResponse(status int, h http.Header) bool {
	if status < http.StatusBadRequest {
		return false
	}
	if retry, stated := header.ShouldRetry(h); stated {
		return retry
	}
	return failedStatus(status) || header.Parse(status, h, time.Now).Throttled
}

// failedStatus reports whether a status means trouble at the server that may pass.
func failedStatus(status int) bool {
	switch status {
	case http.StatusRequestTimeout, http.StatusInternalServerError, http.StatusBadGateway,
		http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	return false
}

// unprocessed reports whether a response says that the request had no effect.
// A 503 does not, even with a Retry-After.
func unprocessed(resp *http.Response, signal *header.Signal) bool {
	invited, _ := header.ShouldRetry(resp.Header)
	return invited || signal.Throttled && resp.StatusCode != http.StatusServiceUnavailable
}

func idempotent(req *http.Request) bool {
	switch req.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete, "QUERY":
		return true
	}
	for _, name := range wire.IdempotencyKeys {
		// An entry with no values is net/http's way to say so without sending a key.
		if values, ok := req.Header[name]; ok && (len(values) == 0 || strings.TrimSpace(values[0]) != "") {
			return true
		}
	}
	return false
}

// permanentTexts identify the errors that net/http and crypto/tls give no type.
var permanentTexts = []string{
	"unsupported protocol scheme",
	"net/http: invalid ",
	"http: no Host in request URL",
	"http: nil Request.",
	"http: ContentLength=",
	"http: Request.ContentLength=",
	"http: invalid Host header",
	"http2: invalid ",
	"request body larger than specified content length",
	"net/http: request canceled", // by Request.Cancel
	"net/http: can't write control character",
	"net/http: server response headers exceeded",
	"list larger than", // HTTP/2 headers, in either direction
	"Proxy Authentication Required",
}

// permanent reports whether a transport error is sure to happen again.
func permanent(err error) bool {
	if dns, ok := as[*net.DNSError](err); ok {
		return dns.IsNotFound
	}
	if op, ok := as[*net.OpError](err); ok && op.Op == "remote error" { // a TLS alert
		return !strings.HasSuffix(op.Error(), "internal error")
	}
	text := err.Error()
	return has[*tls.CertificateVerificationError](err) || has[tls.RecordHeaderError](err) || has[*net.AddrError](err) ||
		has[x509.UnknownAuthorityError](err) || has[x509.HostnameError](err) || has[x509.CertificateInvalidError](err) ||
		errors.Is(err, http.ErrSchemeMismatch) ||
		slices.ContainsFunc(permanentTexts, func(t string) bool { return strings.Contains(text, t) })
}

func isTimeout(err error) bool {
	netErr, ok := as[net.Error](err)
	return ok && netErr.Timeout() || errors.Is(err, context.DeadlineExceeded)
}

// chain returns err and all that it wraps, outermost first.
func chain(err error) []error {
	switch e := err.(type) { //nolint:errorlint // this is the walk
	case nil:
		return nil
	case interface{ Unwrap() []error }:
		links := []error{err}
		for _, inner := range e.Unwrap() {
			links = append(links, chain(inner)...)
		}
		return links
	}
	return append([]error{err}, chain(errors.Unwrap(err))...)
}

func as[T error](err error) (target T, ok bool) {
	ok = errors.As(err, &target)
	return target, ok
}

func has[T error](err error) bool {
	_, ok := as[T](err)
	return ok
}
