package redislimit

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retry/retry"
)

// keepReceipts returns how long Redis remembers a charge: for as long as go-redis
// may send it again, and then for long enough to refund it.
func keepReceipts(o options) int64 { return micros(o.timeout + 15*time.Second) }

// owed is the receipts of requests that were not sent, and may have been charged.
type owed struct {
	sync.Mutex
	receipts []any
}

// maxOwed bounds them. In an outage only the first can have reached Redis.
const maxOwed = 1024

var refundPolicy = retry.Policy{
	MaxAttempts: retry.Unlimited, Max: time.Second, MaxElapsed: time.Minute,
	RetryIf: func(err error) bool { return !errors.Is(err, redis.ErrClosed) },
}

func (g quotaGate) Refund(ctx context.Context, receipt int64) {
	if receipt != 0 && g.quota.refund(ctx, g.options(), receipt) != nil {
		g.quota.refundLater(receipt)
	}
}

func (q *Quota) refund(ctx context.Context, o options, receipts ...any) error {
	_, err := q.link.run(ctx, o, func() []any { return append([]any{"refund", q.limit, keepReceipts(o)}, receipts...) })
	return err
}

// refundLater leaves the receipt to one goroutine, which lives while any is owed.
func (q *Quota) refundLater(receipt int64) {
	q.owed.Lock()
	defer q.owed.Unlock()
	if len(q.owed.receipts) == 0 {
		go q.repay(newOptions(nil, q.Timeout, nil)) // OnError has heard of the outage already
	}
	if len(q.owed.receipts) < maxOwed {
		q.owed.receipts = append(q.owed.receipts, receipt)
	}
}

func (q *Quota) repay(o options) {
	q.owed.Lock()
	defer q.owed.Unlock()
	for len(q.owed.receipts) > 0 {
		receipts := slices.Clone(q.owed.receipts)
		q.owed.Unlock()
		// Giving up leaves the charges, which errs towards refusing.
		_ = refundPolicy.Execute(context.Background(), func(ctx context.Context) error { return q.refund(ctx, o, receipts...) })
		q.owed.Lock()
		q.owed.receipts = q.owed.receipts[len(receipts):]
	}
}
