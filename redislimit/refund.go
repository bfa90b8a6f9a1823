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

func (s *quotaSteps) Refund(ctx context.Context, receipt int64) {
	if receipt != 0 && s.refund(ctx, (*Quota)(s).options(), receipt) != nil {
		s.refundLater(receipt)
	}
}

func (s *quotaSteps) refund(ctx context.Context, o options, receipts ...any) error {
	_, err := s.link.run(ctx, o, func() []any { return append([]any{"refund", s.limit, keepReceipts(o)}, receipts...) })
	return err
}

// refundLater leaves the receipt to one goroutine, which lives while any is owed.
func (s *quotaSteps) refundLater(receipt int64) {
	s.owed.Lock()
	defer s.owed.Unlock()
	if len(s.owed.receipts) == 0 {
		go s.repay(newOptions(nil, s.Timeout, nil)) // OnError has heard of the outage already
	}
	if len(s.owed.receipts) < maxOwed {
		s.owed.receipts = append(s.owed.receipts, receipt)
	}
}

func (s *quotaSteps) repay(o options) {
	s.owed.Lock()
	defer s.owed.Unlock()
	for len(s.owed.receipts) > 0 {
		receipts := slices.Clone(s.owed.receipts)
		s.owed.Unlock()
		// Giving up leaves the charges, which errs towards refusing.
		_ = refundPolicy.Execute(context.Background(), func(ctx context.Context) error { return s.refund(ctx, o, receipts...) })
		s.owed.Lock()
		s.owed.receipts = s.owed.receipts[len(receipts):]
	}
}
