package retry

import (
	"context"
	"fmt"
	"math"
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
	taken     time.Duration // the instant of the latest admission
	queued    int           // waiters with no estimate, each sure to cost 1
	open      int           // estimates that are not yet settled
	unsettled float64       // their sum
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
// At [rate.Inf] it admits everything. Otherwise it refuses everything unless r and
// burst are both positive, which NaN is not.
func NewWeighted(r rate.Limit, burst int) *Weighted {
	return &Weighted{rate: float64(r), burst: burst}
}

// Wait blocks until the bucket can pay ctx's cost. A cost above the burst fails at
// once, with an error that matches [ErrUnretryable]. So does a wait that no refund
// could end before the deadline, with one that matches [context.DeadlineExceeded].
func (w *Weighted) Wait(ctx context.Context) error { return waitAll(ctx, w) }

func (w *Weighted) unlimited() bool { return w.rate >= float64(rate.Inf) }

func (w *Weighted) check(tokens int) error {
	if w.unlimited() {
		return nil
	}
	if err := limit.ValidateBucket(w.rate, w.burst); err != nil {
		return Unretryable(err)
	}
	if tokens > w.burst {
		return Unretryable(fmt.Errorf("retry: a cost of %d exceeds the burst of %d, and can never be paid", tokens, w.burst))
	}
	return nil
}

// refill pays off what time has earned, and returns when tokens more could be paid.
func (w *Weighted) refill(now time.Duration, tokens float64) time.Duration {
	if now > w.updated { // each synctest bubble sets the clock back
		w.owed = max(0, w.owed-(now-w.updated).Seconds()*w.rate)
	}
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
	if left := clock.Left(ctx); left != clock.Never {
		soonest := w.refill(now, float64(w.queued)+c.tokens-min(w.unsettled, w.owed)) - now
		if soonest > 0 && soonest >= left {
			return limit.ErrDeadline
		}
	}
	if !c.estimated {
		w.queued++
		defer func() { w.queued-- }()
	}
	now, ok := w.waiters.Wait(ctx, &w.mu, now, clock.Never, func(now time.Duration) time.Duration {
		return w.refill(now, c.tokens)
	})
	if !ok {
		return limit.ContextError(ctx)
	}
	c.number, w.taken = w.debit(c.tokens), now
	if c.estimated {
		w.open++
		w.unsettled += c.tokens
	}
	return nil
}

// debit takes tokens, and returns the number of that charge.
func (w *Weighted) debit(tokens float64) uint64 {
	for len(w.lows) > 0 && w.lows[len(w.lows)-1].owed >= w.owed {
		w.lows = w.lows[:len(w.lows)-1]
	}
	if len(w.lows) == maxLows {
		w.mergeLows()
	}
	w.charges++
	w.lows = append(w.lows, low{w.charges, w.owed})
	w.owed += tokens
	return w.charges
}

// mergeLows makes room by joining two lows, which errs towards refunding less. It
// picks the two that differ least in proportion, because only small lows cut refunds.
func (w *Weighted) mergeLows() {
	at, least := 0, math.Inf(1)
	for i := range len(w.lows) - 1 {
		if ratio := w.lows[i+1].owed / (w.lows[i].owed + 1); ratio < least {
			at, least = i, ratio
		}
	}
	w.lows[at+1].owed = min(w.lows[at].owed, w.lows[at+1].owed)
	w.lows = slices.Delete(w.lows, at, at+1)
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

func (w *Weighted) keepFor(used time.Duration) time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.owed > 0 {
		w.refill(clock.Now(), 0)
	}
	switch {
	case w.taken > used: // another key shares it
		return keepIdle
	case w.owed > 0:
		return clock.Never
	case w.open > 0: // it may yet be charged more, or never be settled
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
		w.open--
		w.unsettled -= c.tokens
	}
	w.refill(clock.Now(), 0)
	if actual > c.tokens {
		w.debit(actual - c.tokens)
	} else {
		w.credit(c.number, c.tokens-actual)
	}
}
