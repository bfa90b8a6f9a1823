package retry

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/retry/retry/internal/calendar"
	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

// A Quota admits at most Limit requests in any span of Interval, and refuses the
// rest without waiting. It may refuse for up to 0.1% of Interval longer than it
// must. If Limit or Interval is not positive it refuses everything.
//
// A Quota is safe for concurrent use. Do not change or copy it after first use.
type Quota struct {
	Interval time.Duration
	Limit    int

	days *time.Location // set if the count restarts at midnight

	mu      sync.Mutex
	batches []batch // oldest first
	used    int     // the sum of the batches' counts
}

// A batch is requests that were admitted close together, and that all expire when
// the last of them does. Counting batches bounds a Quota's memory whatever its Limit.
type batch struct {
	opened, expires clock.Instant // as Quota.now gives them
	count           int
}

// batchesPerInterval trades memory against how long a Quota may refuse needlessly.
const batchesPerInterval = 1000

// NewQuota returns a Quota of n requests in any span of d.
func NewQuota(d time.Duration, n int) *Quota { return &Quota{Interval: d, Limit: n} }

// NewDailyQuota returns a Quota of n requests for each calendar day in loc, or in
// UTC if loc is nil. If n is not positive it refuses everything.
func NewDailyQuota(n int, loc *time.Location) *Quota {
	return &Quota{Interval: 24 * time.Hour, Limit: n, days: cmp.Or(loc, time.UTC)}
}

// Wait spends one request. It never blocks: if none is left, its error matches
// [ErrQuotaExceeded], and [RetryAfter] says when there will be one.
func (q *Quota) Wait(ctx context.Context) error {
	if q == nil { // no limit, as in a MultiLimiter
		return nil
	}
	_, err := quotaGate{quota: q}.Charge(ctx, limit.Request{})
	return err
}

// Remaining returns how many requests q would admit now.
func (q *Quota) Remaining() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.checkRoom(q.now()) != nil {
		return 0
	}
	return q.Limit - q.used
}

// now returns the current instant, on the clock that q counts by.
func (q *Quota) now() clock.Instant {
	if q.days != nil { // midnight comes by the wall clock, even to a machine that slept
		return clock.Instant(time.Now().UnixNano())
	}
	return clock.Now()
}

// checkRoom drops the batches that have expired, and returns an error unless there
// is room for a request. The caller holds q.mu.
func (q *Quota) checkRoom(now clock.Instant) error {
	expired := 0
	for ; expired < len(q.batches) && q.batches[expired].expires <= now; expired++ {
		q.used -= q.batches[expired].count
	}
	q.batches = slices.Delete(q.batches, 0, expired) // unlike reslicing, this keeps the capacity
	switch {
	case q.used < q.Limit && q.Interval > 0:
		return nil
	case q.used == 0:
		return limit.ValidateQuota(q.Interval, q.Limit)
	}
	return limit.Spent(q.batches[0].expires.Sub(now))
}

// quotaGate is a Quota as a [limit.Gate]. Its receipts are the instants at which
// batches opened.
type quotaGate struct {
	limit.Open
	quota *Quota
}

func (g quotaGate) Check(context.Context, limit.Request) error {
	q := g.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.checkRoom(q.now())
}

func (g quotaGate) Charge(ctx context.Context, _ limit.Request) (receipt int64, err error) {
	if ctx.Err() != nil {
		return 0, limit.ContextError(ctx)
	}
	q := g.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	now := q.now()
	if err := q.checkRoom(now); err != nil {
		return 0, err
	}
	// A daily quota has one batch, which lasts until midnight.
	if n := len(q.batches); n == 0 || q.days == nil && now.Sub(q.batches[n-1].opened) > q.Interval/batchesPerInterval {
		q.batches = append(q.batches, batch{opened: now})
	}
	b := &q.batches[len(q.batches)-1]
	if q.days == nil {
		b.expires = now.Add(q.Interval)
	} else if b.count == 0 {
		b.expires = clock.Instant(calendar.NextDay(time.Unix(0, int64(now)).In(q.days)).UnixNano())
	}
	b.count++
	q.used++
	return int64(b.opened), nil
}

func (g quotaGate) Refund(_ context.Context, receipt int64) {
	q := g.quota
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.IndexFunc(q.batches, func(b batch) bool { return int64(b.opened) == receipt })
	if i < 0 { // it has expired
		return
	}
	q.used--
	q.batches[i].count--
	if q.batches[i].count == 0 {
		q.batches = slices.Delete(q.batches, i, i+1)
	}
}

func (g quotaGate) KeepFor(lastUsed clock.Instant) time.Duration {
	// After twice Interval, which covers rounding and the longest day, any use is another key's.
	if q := g.quota; q.Remaining() < q.Limit && clock.Now().Sub(lastUsed)/2 < q.Interval {
		return clock.Forever
	}
	return 0
}
