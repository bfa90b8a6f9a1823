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

// A refundQueue is the receipts of requests that were not sent, and may have been charged.
type refundQueue struct {
	sync.Mutex
	receipts []any
}

// maxRefunds bounds a refundQueue. In an outage only the first can have reached Redis.
const maxRefunds = 1024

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

// refundLater leaves the receipt to one goroutine, which runs until the queue is empty.
func (q *Quota) refundLater(receipt int64) {
	q.refunds.Lock()
	defer q.refunds.Unlock()
	if len(q.refunds.receipts) == 0 {
		go q.sendRefunds(newOptions(nil, q.Timeout, nil)) // OnError has heard of the outage already
	}
	if len(q.refunds.receipts) < maxRefunds {
		q.refunds.receipts = append(q.refunds.receipts, receipt)
	}
}

// sendRefunds sends the queued refunds, and keeps trying through an outage.
func (q *Quota) sendRefunds(o options) {
	q.refunds.Lock()
	defer q.refunds.Unlock()
	for len(q.refunds.receipts) > 0 {
		receipts := slices.Clone(q.refunds.receipts)
		q.refunds.Unlock()
		// Giving up leaves the charges, which errs towards refusing.
		_ = refundPolicy.Execute(context.Background(), func(ctx context.Context) error { return q.refund(ctx, o, receipts...) })
		q.refunds.Lock()
		q.refunds.receipts = q.refunds.receipts[len(receipts):]
	}
}
