package retry

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/queue"
)

// A Weighted is a token bucket that charges each request the cost in its context
// (see [WithCost]), or 1 if there is none. Waiters are served in order. An attempt
// that the server throttles, or that is never sent, is refunded.
//
// A Weighted is safe for concurrent use.
type Weighted struct {
	rate  float64
	burst int

	mu        sync.Mutex
	waiters   queue.Queue
	owed      float64 // how far the bucket is from full
	updated   time.Duration
	queued    float64 // what the waiters want
	unsettled float64 // estimates that may yet be refunded
	charges   uint64
	lows      []low
}

// A low is the least that was owed just before some charge. A refund for an earlier
// charge cannot exceed it: without those tokens the bucket would have overflowed
// then, as the server's did.
type low struct {
	charge uint64
	owed   float64
}

const maxLows = 64

// NewWeighted returns a full bucket of burst tokens that refills at r a second.
// Unless r and burst are both positive it refuses everything. [rate.Inf] admits
// everything.
func NewWeighted(r rate.Limit, burst int) *Weighted {
	return &Weighted{rate: float64(r), burst: burst}
}

// Wait blocks until the bucket can pay ctx's cost. It fails at once if that is more
// than the burst, or could not be paid before the deadline.
func (w *Weighted) Wait(ctx context.Context) error { return waitAll(ctx, w) }

func (w *Weighted) unlimited() bool { return w.rate >= float64(rate.Inf) }

func (w *Weighted) check(tokens int) error {
	if w.unlimited() {
		return nil
	}
	if err := limit.ValidateBucket(w.rate, w.burst); err != nil {
		return err
	}
	if tokens > w.burst {
		return fmt.Errorf("retry: a cost of %d exceeds the burst of %d, and can never be paid", tokens, w.burst)
	}
	return nil
}

// refill pays off what time has earned, and returns when tokens more could be paid.
func (w *Weighted) refill(now time.Duration, tokens float64) time.Duration {
	w.owed = max(0, w.owed-(now-w.updated).Seconds()*w.rate)
	w.updated = now
	return clock.Add(now, clock.Seconds(max(0, w.owed+tokens-float64(w.burst))/w.rate))
}

func (w *Weighted) take(ctx context.Context, c *cost) (*charge, error) {
	if w.unlimited() {
		return nil, nil //nolint:nilnil // there is nothing to settle
	}
	taken := &charge{from: w, tokens: float64(c.tokens()), estimated: c != nil}
	if err := w.await(ctx, taken); err != nil {
		return nil, err
	}
	c.record(taken)
	return taken, nil
}

func (w *Weighted) await(ctx context.Context, c *charge) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := clock.Now()
	if soonest := w.refill(now, w.queued+c.tokens-w.unsettled) - now; soonest > 0 && soonest >= clock.Left(ctx) {
		return limit.ErrDeadline
	}
	w.queued += c.tokens
	_, ok := w.waiters.Wait(ctx, &w.mu, now, clock.Never, func(now time.Duration) time.Duration {
		return w.refill(now, c.tokens)
	})
	w.queued -= c.tokens
	if !ok {
		return contextError(ctx)
	}
	c.number = w.debit(c.tokens)
	if c.estimated {
		w.unsettled += c.tokens
	}
	return nil
}

// debit takes tokens, and returns the number of that charge.
func (w *Weighted) debit(tokens float64) uint64 {
	for len(w.lows) > 0 && w.lows[len(w.lows)-1].owed >= w.owed {
		w.lows = w.lows[:len(w.lows)-1]
	}
	if len(w.lows) == maxLows { // merging two errs towards refunding less
		w.lows[1].owed = min(w.lows[0].owed, w.lows[1].owed)
		w.lows = slices.Delete(w.lows, 0, 1)
	}
	w.charges++
	w.lows = append(w.lows, low{w.charges, w.owed})
	w.owed += tokens
	return w.charges
}

// credit gives back what it can of tokens that the numbered charge took.
func (w *Weighted) credit(number uint64, tokens float64) {
	first := len(w.lows)
	tokens = min(tokens, w.owed)
	for ; first > 0 && w.lows[first-1].charge > number; first-- {
		tokens = min(tokens, w.lows[first-1].owed)
	}
	for i := first; i < len(w.lows); i++ {
		w.lows[i].owed -= tokens
	}
	w.owed -= tokens
	w.waiters.Wake()
}

func (w *Weighted) keepFor() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.owed > 0 {
		w.refill(clock.Now(), 0)
	}
	switch {
	case w.owed > 0 || w.waiters.Len() > 0:
		return clock.Never
	case w.unsettled > 0: // it may yet be charged more, or never be settled
		return keepOpaque
	}
	return keepIdle
}

// A charge is what one attempt took from a Weighted, whose mutex guards it.
type charge struct {
	from      *Weighted
	number    uint64
	tokens    float64
	estimated bool
	settled   bool
}

// settle corrects the charge to actual, unless it was settled before.
func (c *charge) settle(actual float64) {
	w := c.from
	w.mu.Lock()
	defer w.mu.Unlock()
	if c.settled {
		return
	}
	c.settled = true
	if c.estimated {
		w.unsettled -= c.tokens
	}
	w.refill(clock.Now(), 0)
	if actual > c.tokens {
		w.debit(actual - c.tokens)
	} else {
		w.credit(c.number, c.tokens-actual)
	}
}
