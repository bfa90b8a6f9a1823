package redislimit

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"math"
	"math/rand/v2"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/calendar"
	"github.com/retry/retry/internal/limit"
)

// A Quota is a [retry.Quota] that is counted in Redis, for all processes on its key.
// The count is as durable as Redis is: a restart without persistence sets it to zero.
//
// A Quota is safe for concurrent use. Do not copy it, or change it after first use.
type Quota struct {
	// Fallback limits this process while Redis fails; what it admits is not counted
	// in Redis. If it is nil, Wait fails with [ErrUnavailable] instead.
	Fallback retry.RateLimiter
	// Timeout bounds the wait for an answer from Redis, whatever the client's own
	// options. It is 500ms unless positive.
	Timeout time.Duration
	// OnError, if set, is told of failed calls to Redis. It runs on other goroutines,
	// perhaps several at once, and must not block.
	OnError func(error)

	link     *link
	interval time.Duration
	limit    int
	days     *time.Location // set if the count restarts at midnight
	refunds  refundQueue
}

var (
	//go:embed quota.lua
	quotaSource string
	quotaScript = redis.NewScript(quotaSource)
)

const day = 24 * time.Hour

// NewQuota returns the Quota named key, of n requests in any span of d. Quotas that
// differ in d are counted apart. Unless d and n are positive it refuses everything.
func NewQuota(c redis.UniversalClient, key string, d time.Duration, n int) *Quota {
	return newQuota(c, "quota:"+d.String(), key, d, n, nil)
}

// NewDailyQuota returns the Quota named key, of n requests for each calendar day in
// loc, or in UTC if loc is nil.
func NewDailyQuota(c redis.UniversalClient, key string, n int, loc *time.Location) *Quota {
	return newQuota(c, "daily", key, day, n, cmp.Or(loc, time.UTC))
}

func newQuota(c redis.UniversalClient, kind, key string, d time.Duration, n int, days *time.Location) *Quota {
	q := &Quota{link: newLink(c, quotaScript, kind, key, limit.ValidateQuota(d, n)), interval: d, limit: n, days: days}
	q.link.keys = append(q.link.keys, q.link.keys[0]+":receipts")
	return q
}

// Wait spends one request, in one round trip. If none is left, its error matches
// [retry.ErrQuotaExceeded], and [retry.RetryAfter] says when there will be one.
func (q *Quota) Wait(ctx context.Context) error {
	if q == nil {
		return errUnmade
	}
	_, err := q.gate().Charge(ctx, limit.Request{})
	return err
}

func (q *Quota) options() options { return newOptions(q.Fallback, q.Timeout, q.OnError) }

// quotaGate is a Quota as a [limit.Gate].
type quotaGate struct {
	gate
	quota *Quota
}

func (q *Quota) gate() quotaGate {
	return quotaGate{gate{link: cmp.Or(q.link, unmade), options: q.options}, q}
}

func (g quotaGate) Check(ctx context.Context, r limit.Request) error {
	o := g.options()
	reply, err := g.link.ask(ctx, o, func() []any { return []any{"check", g.quota.limit} })
	switch {
	case errors.Is(err, errFallBack):
		return o.checkFallback(ctx, r)
	case err != nil:
		return err
	}
	return checkRoom(reply)
}

// Charge returns a receipt of zero if the fallback admitted the request.
func (g quotaGate) Charge(ctx context.Context, r limit.Request) (receipt int64, err error) {
	o := g.options()
	reply, err := g.link.ask(ctx, o, func() []any {
		receipt = 1 + rand.Int64N(math.MaxInt64)
		return append([]any{"charge", g.quota.limit, keepReceipts(o), receipt, micros(g.quota.interval)}, g.quota.dayBounds()...)
	})
	if err == nil {
		return receipt, checkRoom(reply)
	}
	if errors.Is(err, errFallBack) {
		err = o.waitFallback(r.Keyed(ctx))
	}
	if err != nil && receipt != 0 {
		g.quota.refundLater(receipt) // Redis may have charged it, or may yet
	}
	return 0, err
}

// dayBounds returns this time yesterday and the next three midnights, among which
// Redis finds the end of its own day: it has the clock, but no time zones.
func (q *Quota) dayBounds() (bounds []any) {
	if q.days == nil {
		return nil
	}
	for t := time.Now().Add(-day).In(q.days); len(bounds) < 4; t = calendar.NextDay(t) {
		bounds = append(bounds, t.UnixMicro())
	}
	return bounds
}

// checkRoom returns an error if quota.lua's reply says that the quota is spent.
func checkRoom(reply []int64) error {
	if reply[0] > 0 {
		return limit.Spent(duration(reply[0]))
	}
	return nil
}
