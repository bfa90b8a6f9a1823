package redislimit

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"math"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

// A Limiter is a token bucket in Redis. All processes on its key together are given
// at most burst + rate × time turns, in order of arrival.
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

	link      *link
	rate      float64
	burst     int
	heldUntil atomic.Int64 // by the latest reply, on the local clock
}

var (
	//go:embed limiter.lua
	limiterSource string
	limiterScript = redis.NewScript(limiterSource)
)

// What limiter.lua made of a request.
const (
	reserved = iota
	tooLate
	held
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
	return &Limiter{link: newLink(c, limiterScript, "limiter", key, invalid), rate: float64(r), burst: burst}
}

// Wait reserves a turn, in one round trip, and sleeps until it comes. If that would
// be past ctx's deadline it reserves nothing, and its error matches
// [context.DeadlineExceeded]. A wait that is cancelled forfeits its turn.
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

func (g limiterGate) wait(ctx context.Context, maxHold time.Duration) error {
	o := g.options()
	patience := func() time.Duration { return min(maxHold, clock.Left(ctx)/2) }
	for {
		reply, err := g.link.ask(ctx, o, func() []any {
			return []any{"take", g.limiter.rate, g.limiter.burst, micros(clock.Left(ctx)), micros(patience())}
		})
		if err != nil {
			return o.orFallback(ctx, err)
		}
		verdict, wait, hold := reply[0], duration(reply[1]), duration(reply[2])
		g.limiter.heldUntil.Store(int64(clock.Add(clock.Now(), hold)))
		if verdict == tooLate {
			return limit.ErrDeadline
		}
		if verdict == held {
			maxHold = patience() - wait
		}
		if clock.Sleep(ctx, clock.Add(clock.Now(), wait), nil) != nil {
			return limit.ContextError(ctx)
		}
		// Replies to later requests tell of a hold that began during the sleep.
		left := time.Duration(g.limiter.heldUntil.Load()) - clock.Now()
		if heldSince := hold == 0 && left > 0 && left <= patience(); verdict == reserved && !heldSince {
			return nil
		}
	}
}

func (g limiterGate) Hold(ctx context.Context, d time.Duration) {
	g.limiter.heldUntil.Store(int64(clock.Add(clock.Now(), d)))
	// OnError hears of a failure, after which the others learn from the server.
	_, _ = g.link.ask(ctx, g.options(), func() []any { return []any{"hold", micros(d)} })
}
