package retry

import (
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
	used    int
}

// A batch is requests that were admitted close together and expire together, which
// bounds a Quota's memory whatever its Limit.
type batch struct {
	opened, expires time.Duration
	count           int
}

const batchesPerInterval = 1000

// NewQuota returns a Quota of n requests in any span of d.
func NewQuota(d time.Duration, n int) *Quota { return &Quota{Interval: d, Limit: n} }

// NewDailyQuota returns a Quota of n requests for each calendar day in loc, or in
// UTC if loc is nil. If n is not positive it refuses everything.
func NewDailyQuota(n int, loc *time.Location) *Quota {
	if loc == nil {
		loc = time.UTC
	}
	return &Quota{Interval: 24 * time.Hour, Limit: n, days: loc}
}

// Wait spends one request. It never blocks: if none is left, its error matches
// [ErrQuotaExceeded], and [RetryAfter] says when there will be one.
func (q *Quota) Wait(ctx context.Context) error {
	if q == nil { // no limit, as in a MultiLimiter
		return nil
	}
	_, err := (*quotaSteps)(q).Charge(ctx)
	return err
}

// Remaining returns how many requests q would admit now.
func (q *Quota) Remaining() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.refusal(q.now()) != nil {
		return 0
	}
	return q.Limit - q.used
}

func (q *Quota) now() time.Duration {
	if q.days != nil { // midnight comes by the wall clock, even to a machine that slept
		return time.Duration(time.Now().UnixNano())
	}
	return clock.Now()
}

// refusal drops what has expired, and returns nil if there is room.
func (q *Quota) refusal(now time.Duration) error {
	expired := 0
	for ; expired < len(q.batches) && q.batches[expired].expires <= now; expired++ {
		q.used -= q.batches[expired].count
	}
	q.batches = slices.Delete(q.batches, 0, expired) // reslicing would give up the room, and allocate later
	switch {
	case q.used < q.Limit && q.Interval > 0:
		return nil
	case q.used == 0:
		return limit.ValidateQuota(q.Interval, q.Limit)
	}
	return limit.Spent(q.batches[0].expires - now)
}

// quotaSteps is a Quota as a limit.Quota, whose methods users have no need to see.
type quotaSteps Quota

func (s *quotaSteps) Check(context.Context) error {
	q := (*Quota)(s)
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.refusal(q.now())
}

func (s *quotaSteps) Charge(ctx context.Context) (receipt int64, err error) {
	if ctx.Err() != nil {
		return 0, limit.ContextError(ctx)
	}
	q := (*Quota)(s)
	q.mu.Lock()
	defer q.mu.Unlock()
	now := q.now()
	if err := q.refusal(now); err != nil {
		return 0, err
	}
	if n := len(q.batches); n == 0 || q.days == nil && now-q.batches[n-1].opened > q.Interval/batchesPerInterval {
		q.batches = append(q.batches, batch{opened: now})
	}
	b := &q.batches[len(q.batches)-1]
	if q.days == nil {
		b.expires = clock.Add(now, q.Interval)
	} else if b.count == 0 {
		b.expires = time.Duration(calendar.NextDay(time.Unix(0, int64(now)).In(q.days)).UnixNano())
	}
	b.count++
	q.used++
	return int64(b.opened), nil
}

func (s *quotaSteps) Refund(_ context.Context, receipt int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := len(s.batches) - 1; i >= 0; i-- {
		if b := &s.batches[i]; int64(b.opened) == receipt {
			s.used--
			if b.count--; b.count == 0 {
				s.batches = slices.Delete(s.batches, i, i+1)
			}
			return
		}
	}
}
