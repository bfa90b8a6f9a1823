package retry

import (
	"context"
	"fmt"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/limit"
)

// A Weighted is a token bucket that charges each request the cost in its context
// (see [WithCost]), or 1 if there is none. Waiters are served in order. An attempt
// that the server throttles, or that is never sent, is refunded.
//
// A Weighted is safe for concurrent use.
type Weighted struct{ bucket weightedGate }

// NewWeighted returns a full bucket of burst tokens that refills at r a second.
// At [rate.Inf] it admits everything. Otherwise it refuses everything unless r and
// burst are both positive, which NaN is not.
func NewWeighted(r rate.Limit, burst int) *Weighted {
	return &Weighted{weightedGate{limit.Weighted{Rate: float64(r), Burst: burst}}}
}

// Wait blocks until the bucket can pay ctx's cost. A cost above the burst fails at
// once, with an error that matches [ErrUnretryable]. So does a wait that no refund
// could end before the deadline, with one that matches [context.DeadlineExceeded].
func (w *Weighted) Wait(ctx context.Context) error { return waitAll(ctx, w) }

// WithCost gives one call an estimated cost, which every [Weighted] on its way
// charges before each attempt. A negative estimate counts as 0.
//
// Call settle when the real cost is known: it refunds or charges the difference for
// the last attempt. Only its first call counts. If it is not called, or actual is
// negative, the estimate stands.
func WithCost(ctx context.Context, estimate int) (_ context.Context, settle func(actual int)) {
	s := settingsOf(ctx)
	s.cost = &limit.Cost{Estimate: max(estimate, 0)}
	return s.attach(ctx), s.cost.Settle
}

func (w *Weighted) gate() limit.Gate {
	if w.bucket.Rate >= float64(rate.Inf) {
		return limit.Open{}
	}
	return &w.bucket
}

// weightedGate adds to the bucket the refusals that are marked [Unretryable].
type weightedGate struct{ limit.Weighted }

func (g *weightedGate) Check(_ context.Context, r limit.Request) error {
	err := limit.ValidateBucket(g.Rate, g.Burst)
	if tokens := r.Cost.Tokens(); err == nil && tokens > g.Burst {
		err = fmt.Errorf("retry: a cost of %d exceeds the burst of %d, and can never be paid", tokens, g.Burst)
	}
	return Unretryable(err)
}
