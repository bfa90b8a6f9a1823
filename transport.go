package retry

import (
	"context"
	"net/http"
	"time"

	"github.com/retry/retry/internal/limit"
)

// A Transport is an [http.RoundTripper] that paces, limits and retries requests.
// The zero value is ready, and safe for concurrent use. Do not change or copy it
// after first use.
//
// A request that is neither idempotent by its method nor carries an Idempotency-Key
// is sent again only if the server throttled it, invited a retry, or provably did
// not process it. A body is sent again only through GetBody or from a regular
// *os.File, and is never buffered.
//
// On giving up, RoundTrip returns the last response with a nil error, unless the
// last attempt had none or the context has ended. Before a backoff, up to 256 KiB
// of a response move to memory; if that response is returned after all, a longer
// or stalled body ends in an error.
type Transport struct {
	// Transport makes each attempt; nil means [http.DefaultTransport]. A signer or
	// token source belongs here, where it runs after the waits.
	Transport http.RoundTripper
	// Limiter, if set, must admit every attempt. Its refusal is not retried.
	Limiter RateLimiter
	// Policy sets the attempts and the backoff. See also [WithPolicy].
	Policy Policy
	// AttemptTimeout, if positive, bounds the time from leaving the Limiter to the
	// response's headers. It never cuts a body.
	AttemptTimeout time.Duration
	// ShouldRetry, if set, replaces [Transient]. It may read up to 256 KiB of the
	// body, and the caller still gets all of it. It cannot make a request safe to repeat.
	ShouldRetry func(*http.Request, *http.Response, error) bool
	// Idempotent, if set, names further requests as safe to repeat.
	Idempotent func(*http.Request) bool
	// OnWait, if set, is told of each attempt that spent a millisecond or more
	// waiting for the pace, a slot or the Limiter.
	OnWait func(context.Context, time.Duration)
	// MaxInFlight, if positive, bounds the attempts under way for each key (see
	// [WithKey]). One counts until its body is closed or read to its end.
	MaxInFlight int
	// DisablePacing turns off all that a [Pacer] does, the retry budget included.
	// Each request still obeys its own Retry-After.
	DisablePacing bool

	pacer    Pacer
	implicit bool // set if a Client made this for want of one in its HTTP
	inFlight limit.Slots
}

// Default returns a Transport over [http.DefaultTransport] that obeys all the limiters.
func Default(limiters ...RateLimiter) *Transport { return Custom(nil, limiters...) }

// Custom returns a Transport over base that obeys all the limiters.
func Custom(base http.RoundTripper, limiters ...RateLimiter) *Transport {
	t := &Transport{Transport: base}
	if len(limiters) > 0 {
		t.Limiter = MultiLimiters(limiters...)
	}
	return t
}

// CloseIdleConnections closes those of the inner transport, if it can.
func (t *Transport) CloseIdleConnections() {
	if base, ok := t.base().(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

func (t *Transport) base() http.RoundTripper {
	if t.Transport == nil {
		return http.DefaultTransport
	}
	return t.Transport
}
