package retry

import (
	"context"
	"sync/atomic"

	"github.com/retry/retry/internal/limit"
)

// WithPolicy overrides, for the HTTP requests made with ctx, those fields of the
// [Client]'s and the [Transport]'s Policy that are not zero in p. [FullJitter] is
// zero, so it overrides nothing.
func WithPolicy(ctx context.Context, p Policy) context.Context {
	s := settingsOf(ctx)
	if s.policy != nil {
		p.inherit(s.policy)
	}
	s.policy = &p
	return s.attach(ctx)
}

// WithKey names the tenant, user or other party for whom calls with ctx are made.
// [PerKey], [Transport.MaxInFlight] and a [Pacer] keep their state apart by key.
// Under a Transport a request with no key, or an empty one, is keyed by its host.
func WithKey(ctx context.Context, key string) context.Context {
	s := settingsOf(ctx)
	s.key = key
	return s.attach(ctx)
}

// settings is all that a context carries for us, so that one look-up finds it.
type settings struct {
	policy *Policy
	key    string
	cost   *limit.Cost
	client *Client // set if the body is to be read as part of the attempt
	// gaveUp, set with client, tells it why a failed response is the last, which
	// RoundTrip cannot say in its results.
	gaveUp *atomic.Pointer[error]
}

type settingsKey struct{}

func settingsOf(ctx context.Context) settings {
	s, _ := ctx.Value(settingsKey{}).(settings)
	return s
}

func (s settings) attach(ctx context.Context) context.Context {
	return context.WithValue(ctx, settingsKey{}, s)
}
