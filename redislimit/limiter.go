package redislimit

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"math"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

// A Limiter is a token bucket in Redis. All processes on its key together are given
// at most burst + rate × time turns. Processes that want more share them about evenly,
// and each serves its own waiters in order of arrival.
//
// It also carries holds: once a [retry.Transport] that uses it has confirmed a
// server's Retry-After, every process on the key waits that out. A request ignores
// a hold that would outlast its MaxRetryAfter or half the time to its deadline.
//
// A Limiter is safe for concurrent use. Do not copy it, or change it after first use.
type Limiter struct {
	// Fallback limits this process while Redis fails; give it this process's share.
	// If it is nil, Wait fails with [ErrUnavailable] instead.
	Fallback retry.RateLimiter
	// Timeout bounds the wait for an answer from Redis, whatever the client's own
	// options. It is 500ms unless positive.
	Timeout time.Duration
	// OnError, if set, is told of failed calls to Redis. It runs on other goroutines,
	// perhaps several at once, and must not block.
	OnError func(error)

	link *link
	line line
}

var (
	//go:embed limiter.lua
	limiterSource string
	limiterScript = redis.NewScript(limiterSource)
)

// NewLimiter returns the Limiter named key, of r requests a second and bursts of up
// to burst. Both must be positive and finite. [rate.Inf] leaves only the holds.
func NewLimiter(c redis.UniversalClient, key string, r rate.Limit, burst int) *Limiter {
	if r == rate.Inf {
		burst = math.MaxInt32
	}
	invalid := limit.ValidateBucket(float64(r), burst)
	if r > rate.Inf {
		invalid = errors.New("redislimit: the rate is +Inf; for no limit use rate.Inf")
	}
	return &Limiter{link: newLink(c, limiterScript, "limiter", key, invalid), line: line{rate: float64(r), burst: burst}}
}

// Wait blocks until the request's turn, which it reserves in one round trip shortly
// before it is due. If the turn would be past ctx's deadline it reserves nothing, and
// its error matches [context.DeadlineExceeded]. A wait that is cancelled leaves its
// turn to the next on this Limiter.
func (l *Limiter) Wait(ctx context.Context) error {
	if l == nil {
		return errUnmade
	}
	_, err := l.gate().Wait(ctx, limit.Request{MaxHold: limit.DefaultMaxHold})
	return err
}

func (l *Limiter) options() options { return newOptions(l.Fallback, l.Timeout, l.OnError) }

// limiterGate is a Limiter as a [limit.Gate].
type limiterGate struct {
	gate
	limiter *Limiter
}

func (l *Limiter) gate() limiterGate {
	return limiterGate{gate{link: cmp.Or(l.link, unmade), options: l.options}, l}
}

func (g limiterGate) Wait(ctx context.Context, r limit.Request) (*limit.Payment, error) {
	return nil, g.wait(r.Keyed(ctx), r.MaxHold)
}

// wait goes through the line until the request has a turn that no hold forbids.
func (g limiterGate) wait(ctx context.Context, maxHold time.Duration) error {
	o, line := g.options(), &g.limiter.line
	patience := func() time.Duration { return min(maxHold, clock.Left(ctx)/2) }
	ask := func() <-chan result {
		args := []any{"take", line.rate, line.burst, micros(clock.Left(ctx)), micros(patience())}
		return g.link.send(ctx, o, args, func() {})
	}
	for {
		if err := cmp.Or(limit.ContextError(ctx), g.link.invalid); err != nil {
			return err
		}
		if g.link.usesFallback(o) {
			return o.waitFallback(ctx)
		}
		detour, err := line.takeTurn(ctx, ask, patience, o.fallback != nil)
		if o.fallsBackAfter(err) {
			return o.waitFallback(ctx)
		}
		if detour == nil {
			return err
		}
		if detour.held { // holds that follow each other share one maxHold
			maxHold = patience() - detour.wait
		}
		_ = clock.Sleep(ctx, clock.Now().Add(detour.wait), nil) // the loop asks ctx
	}
}

func (g limiterGate) Hold(ctx context.Context, d time.Duration) {
	g.limiter.line.hold(d)
	// OnError hears of a failure, after which the others learn from the server.
	_, _ = g.link.ask(ctx, g.options(), func() []any { return []any{"hold", micros(d)} })
}

// KeepFor keeps the key for as long as its line has a spare turn to hand on.
func (g limiterGate) KeepFor(lastUsed clock.Instant) time.Duration {
	return max(g.gate.KeepFor(lastUsed), g.limiter.line.lastTurn().Sub(lastUsed))
}
