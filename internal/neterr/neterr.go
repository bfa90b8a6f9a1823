// Package neterr says what the errors of net/http and the transports beneath it mean.
// Many of them have no exported type, and can be told only by their text.
package neterr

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
)

// permanentTexts occur in errors that the same request would meet again.
var permanentTexts = []string{
	"unsupported protocol scheme",
	"no Host in request URL",
	"net/http: invalid ", "http2: invalid ", "http3: invalid ", "http: invalid Host header",
	"http: nil Request.", "http3: nil Request.",
	"http: ContentLength=", "http: Request.ContentLength=", "request body larger than specified content length",
	"net/http: request canceled", // by Request.Cancel
	"net/http: can't write control character",
	"net/http: server response headers exceeded",
	"list larger than",                                                             // HTTP/2 headers, in either direction
	"connection not allowed by ruleset", "username/password authentication failed", // a SOCKS proxy
}

// unprocessedTexts begin the errors of a request that the server did not process.
// The transports resend such a request themselves when they can rewind its body.
var unprocessedTexts = []string{
	"http2: Transport received Server's graceful shutdown GOAWAY", "http2: Transport received GOAWAY from server",
	"http2: client conn not usable", "http2: client conn could not be established",
	"http2: server lowered stream limit to zero",
	"http3: server sent GOAWAY", "http3: server rejected request", "H3_REQUEST_REJECTED",
	"net/http: cannot rewind body after connection loss",
}

// droppedTexts begin the errors of a stream or connection that was lost in use.
var droppedTexts = []string{
	"stream error: ", "http2: server sent GOAWAY", "http2: client connection lost",
	"http: server closed idle connection", "H3_", "H3 error", "received a stateless reset",
}

// brokenErrnos are the system's codes for a refused or lost connection. Windows
// sockets do not use package syscall's names, so theirs are given by number:
// WSAECONNABORTED, WSAECONNRESET and WSAECONNREFUSED.
var brokenErrnos = []error{
	syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.EPIPE,
	syscall.Errno(10053), syscall.Errno(10054), syscall.Errno(10061),
}

// damagedRecord ends the text of the TLS alert for bytes that changed on the way.
const damagedRecord = "tls: bad record MAC"

// ErrDropped and ErrRefused end an HTTP/2 attempt that net/http was about to send
// again. The server may have processed the first, but not the second.
var (
	ErrDropped = errors.New("retry: the server dropped the HTTP/2 stream, and may have processed the request")
	ErrRefused = errors.New("retry: the server refused the HTTP/2 stream")
)

// Permanent reports whether a transport error is sure to happen again.
func Permanent(err error) bool {
	if dns, ok := errors.AsType[*net.DNSError](err); ok {
		return dns.IsNotFound
	}
	text := err.Error()
	return has[*tls.CertificateVerificationError](err) || has[tls.RecordHeaderError](err) || has[*net.AddrError](err) ||
		has[x509.UnknownAuthorityError](err) || has[x509.HostnameError](err) || has[x509.CertificateInvalidError](err) ||
		errors.Is(err, http.ErrSchemeMismatch) || anyLink(err, peerRejected) || anyLink(err, proxyRejected) ||
		slices.ContainsFunc(permanentTexts, func(t string) bool { return strings.Contains(text, t) })
}

// peerRejected recognises a TLS alert that objects to our certificate or settings.
func peerRejected(link error) bool {
	op, ok := link.(*net.OpError) //nolint:errorlint // one link
	return ok && op.Op == "remote error" &&
		!strings.HasSuffix(op.Error(), "internal error") && !strings.HasSuffix(op.Error(), damagedRecord)
}

// proxyRejected recognises a proxy's lasting refusal of CONNECT. net/http reports
// that as the status's reason phrase and nothing else.
func proxyRejected(link error) bool {
	text := link.Error()
	for status := http.StatusBadRequest; status <= http.StatusNetworkAuthenticationRequired; status++ {
		if text != "" && strings.EqualFold(text, http.StatusText(status)) {
			return status != http.StatusTooManyRequests && !FailedStatus(status)
		}
	}
	return false
}

// FailedStatus reports whether a status means trouble at the server that may pass.
func FailedStatus(status int) bool {
	switch status {
	case http.StatusRequestTimeout, http.StatusInternalServerError, http.StatusBadGateway,
		http.StatusServiceUnavailable, http.StatusGatewayTimeout,
		520, 521, 522, 523, 524: // Cloudflare's, for an origin that failed: its error-responses reference
		return true
	}
	return false
}

// Broken reports whether err tells of a timeout, or of a connection or stream that
// was refused or lost. An EOF counts only if it is known to come from a connection.
func Broken(err error) bool {
	if Timeout(err) || isEOF(err) && (has[*url.Error](err) || has[hangUp](err)) {
		return true
	}
	return anyLink(err, brokenLink) && !errors.Is(err, net.ErrClosed) && !errors.Is(err, context.Canceled) && !Permanent(err)
}

//nolint:errorlint // it looks at one link
func brokenLink(link error) bool {
	if op, ok := link.(*net.OpError); ok {
		return op.Op == "dial" || op.Op == "read" || op.Op == "write" || strings.HasSuffix(op.Error(), damagedRecord)
	}
	return link == ErrDropped || slices.Contains(brokenErrnos, link) || unprocessedLink(link) || begins(link, droppedTexts...)
}

// Unprocessed reports whether err itself says that the server did not process the request.
func Unprocessed(err error) bool {
	for link := err; link != nil; link = errors.Unwrap(link) {
		if unprocessedLink(link) {
			return true
		}
	}
	return false
}

func unprocessedLink(link error) bool {
	_, code, _ := strings.Cut(link.Error(), "; ")
	return link == ErrRefused || begins(link, unprocessedTexts...) || //nolint:errorlint // one link
		begins(link, "stream error: ") && strings.HasPrefix(code, "REFUSED_STREAM")
}

// Undialled reports whether err is a failure to look up or connect to a host.
func Undialled(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && (op.Op == "dial" || op.Op == "proxyconnect") || has[*net.DNSError](err)
}

// Timeout reports whether err is a timeout of any kind.
func Timeout(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || anyLink(err, func(link error) bool {
		netErr, ok := link.(net.Error) //nolint:errorlint // one link; errors.As would allocate at each retry
		return ok && netErr.Timeout()
	})
}

// FromConnection returns a transport's error in the form that users get: with no URL
// in its text, and marked so that Broken knows an EOF in it for a lost connection.
func FromConnection(err error) error {
	if isEOF(err) {
		return hangUp{WithoutURL(err)}
	}
	return WithoutURL(err)
}

// A hangUp is an EOF from a connection.
type hangUp struct{ error }

func (h hangUp) Unwrap() error { return h.error }

func isEOF(err error) bool { return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) }

// begins reports whether link's text starts with one of the prefixes. Matching only
// the start keeps out any text that a server chose.
func begins(link error, prefixes ...string) bool {
	text := strings.TrimPrefix(link.Error(), "http2: Transport: cannot retry err [")
	return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(text, prefix) })
}

// anyLink reports whether match accepts err or anything that it wraps. It visits the
// outermost first, and stops at the first match.
func anyLink(err error, match func(link error) bool) bool {
	if err == nil {
		return false
	}
	if match(err) {
		return true
	}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return slices.ContainsFunc(joined.Unwrap(), func(inner error) bool { return anyLink(inner, match) })
	}
	return anyLink(errors.Unwrap(err), match)
}

func has[T error](err error) bool {
	_, ok := errors.AsType[T](err)
	return ok
}
