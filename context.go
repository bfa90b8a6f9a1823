package retry

import (
	"cmp"
	"context"
	"net/http"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

// WithPolicy overrides, for the HTTP requests made with ctx, those fields of the
// [Client]'s and the [Transport]'s Policy that are not zero in p.
func WithPolicy(ctx context.Context, p Policy) context.Context {
	return settings{policy: &p}.over(settingsOf(ctx)).attach(ctx)
}

// WithKey names the tenant, user or other party for whom calls with ctx are made.
// [PerKey], [Transport.MaxInFlight] and a [Pacer] keep their state apart by key.
// Under a Transport a request with no key, or an empty one, is keyed by its host.
func WithKey(ctx context.Context, key string) context.Context {
	s := settingsOf(ctx)
	s.key = key
	return s.attach(ctx)
}

// settings is all that the user has put in a context, so that one look-up finds it.
type settings struct {
	policy *Policy
	key    string
	cost   *limit.Cost
}

type settingsKey struct{}

func settingsOf(ctx context.Context) settings {
	s, _ := ctx.Value(settingsKey{}).(settings)
	return s
}

func (s settings) attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, settingsKey{}, s)
}

// over returns s, with whatever it leaves unset taken from base.
func (s settings) over(base settings) settings {
	if s.policy != nil && base.policy != nil {
		merged := *base.policy
		merged.override(s.policy)
		s.policy = &merged
	}
	return settings{cmp.Or(s.policy, base.policy), cmp.Or(s.key, base.key), cmp.Or(s.cost, base.cost)}
}

// A note is what a Transport has found out about a response. RoundTrip and ShouldRetry
// have no place for that in their signatures, so it goes in the context of the
// response's Request. It holds for that one response, even if the context is used again.
type note struct {
	resp      *http.Response
	transient bool     // the failure may pass; of a 2xx, that IsThrottle named it
	gaveUp    *stopped // set if the Transport wanted to retry it, and could not
	retried   bool     // gaveUp is set, and the Transport's Policy did allow a retry
}

type noteKey struct{}

func (n note) attach(resp *http.Response) {
	n.resp = resp
	resp.Request = resp.Request.WithContext(context.WithValue(resp.Request.Context(), noteKey{}, n))
}

// noteOn returns resp's note, or the zero note if it has none.
func noteOn(resp *http.Response) note {
	if resp.Request != nil {
		if n, _ := resp.Request.Context().Value(noteKey{}).(note); n.resp == resp {
			return n
		}
	}
	return note{}
}

// ended returns why ctx is over, or nil. It reads the clock too, because
// http.Client's Timeout can cancel a request just before its context ends.
func ended(ctx context.Context) error {
	if ctx.Err() == nil {
		if clock.Left(ctx) > 0 {
			return nil
		}
		// The cause is known only once ctx's timer has run. A custom context may have none.
		const timerLag = 10 * time.Millisecond
		if clock.Sleep(ctx, clock.Now().Add(timerLag), nil) == nil {
			return context.DeadlineExceeded
		}
	}
	return limit.ContextError(ctx)
}
