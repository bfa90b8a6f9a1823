package limit

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/neterr"
	"github.com/retry/retry/internal/queue"
)

// A Weighted is the token bucket of a retry.Weighted. A request must pass Check before Wait.
type Weighted struct {
	Open
	Rate  float64 // tokens a second
	Burst int

	mu           sync.Mutex
	waiters      queue.Queue
	plainWaiters int // those with no Cost, each of which is sure to take one token

	missing    float64       // tokens that the bucket lacks to be full; above Burst if overdrawn
	refilledAt clock.Instant // the instant up to which missing allows for the refill
	lastPaidAt clock.Instant

	unsettled       int     // estimates that have been paid and not yet settled
	unsettledTokens float64 // their sum, which is the most that refunds could bring

	debits uint64 // how many there have been, which numbers them
	peaks  []peak // oldest first; each was fuller than all after it
}

// A peak is how near to full the bucket came, just before some debit.
//
// It bounds the refund of any earlier debit. Had those tokens never been taken, the
// bucket would have overflowed at the peak, as the server's bucket did. To refund
// them in full would let through more than the server accepts.
type peak struct {
	debit   uint64
	missing float64
}

// maxPeaks bounds a Weighted's memory.
const maxPeaks = 64

// Members implements [Gate]: at an infinite rate there is nothing to pass.
func (w *Weighted) Members(string) []Gate {
	if w.Rate >= float64(rate.Inf) {
		return []Gate{}
	}
	return nil
}

// Check implements [Gate]. It refuses a request that the bucket could never pay for.
func (w *Weighted) Check(_ context.Context, r Request) error {
	err := ValidateBucket(w.Rate, w.Burst)
	if tokens := r.Cost.Tokens(); err == nil && tokens > w.Burst {
		err = fmt.Errorf("retry: a cost of %d exceeds the burst of %d, and can never be paid", tokens, w.Burst)
	}
	if err != nil {
		return neterr.Reword(ErrUnretryable, err.Error())
	}
	return nil
}

// Wait implements [Gate]. Waiters are served in order of arrival.
func (w *Weighted) Wait(ctx context.Context, r Request) (*Payment, error) {
	p := &Payment{bucket: w, tokens: float64(r.Cost.Tokens()), estimated: r.Cost != nil}
	w.mu.Lock()
	defer w.mu.Unlock()
	now := clock.Now()
	w.refill(now)
	// Refuse only a wait that would be too long even if every estimate were refunded.
	shortestWait := w.timeUntil(float64(w.plainWaiters) + p.tokens - min(w.unsettledTokens, w.missing))
	if left := clock.Left(ctx); left != clock.Forever && shortestWait > 0 && shortestWait >= left {
		return nil, ErrDeadline
	}
	if !p.estimated {
		w.plainWaiters++
		defer func() { w.plainWaiters-- }()
	}
	now, ok := w.waiters.Wait(ctx, &w.mu, now, clock.Never, func(now clock.Instant) clock.Instant {
		w.refill(now)
		return now.Add(w.timeUntil(p.tokens))
	})
	if !ok {
		return nil, ContextError(ctx)
	}
	w.debit(p.tokens)
	p.debit, w.lastPaidAt = w.debits, now
	if p.estimated {
		w.unsettled++
		w.unsettledTokens += p.tokens
	}
	return p, nil
}

// refill adds the tokens earned up to now. It and the methods below need w.mu held.
func (w *Weighted) refill(now clock.Instant) {
	elapsed := max(0, now.Sub(w.refilledAt)) // each synctest bubble sets the clock back
	w.missing, w.refilledAt = max(0, w.missing-elapsed.Seconds()*w.Rate), now
}

// timeUntil returns how long after the latest refill the bucket has this many tokens.
func (w *Weighted) timeUntil(tokens float64) time.Duration {
	return clock.Seconds(max(0, w.missing+tokens-float64(w.Burst)) / w.Rate)
}

// debit takes tokens, and notes the peak that this ends.
func (w *Weighted) debit(tokens float64) {
	for len(w.peaks) > 0 && w.peaks[len(w.peaks)-1].missing >= w.missing {
		w.peaks = w.peaks[:len(w.peaks)-1]
	}
	if len(w.peaks) == maxPeaks {
		w.mergePeaks()
	}
	w.debits++
	w.peaks = append(w.peaks, peak{w.debits, w.missing})
	w.missing += tokens
}

// mergePeaks makes room by joining two neighbours, which errs towards refunding
// less. It picks the two that differ least in proportion, because only peaks near
// to full reduce a refund.
func (w *Weighted) mergePeaks() {
	at, least := 0, math.Inf(1)
	for i := range len(w.peaks) - 1 {
		if ratio := w.peaks[i+1].missing / (w.peaks[i].missing + 1); ratio < least {
			at, least = i, ratio
		}
	}
	w.peaks[at+1].missing = min(w.peaks[at].missing, w.peaks[at+1].missing)
	w.peaks = slices.Delete(w.peaks, at, at+1)
}

// credit gives back tokens of the numbered debit, as far as the peaks since allow.
func (w *Weighted) credit(debit uint64, tokens float64) {
	first := len(w.peaks)
	tokens = min(tokens, w.missing)
	for ; first > 0 && w.peaks[first-1].debit > debit; first-- {
		tokens = min(tokens, w.peaks[first-1].missing)
	}
	for i := first; i < len(w.peaks); i++ {
		w.peaks[i].missing -= tokens
	}
	w.missing -= tokens
	w.waiters.Wake()
}

// KeepFor implements [Gate].
func (w *Weighted) KeepFor(lastUsed clock.Instant) time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.refill(clock.Now())
	switch {
	case w.lastPaidAt > lastUsed: // another key shares it
	case w.missing > 0:
		return clock.Forever
	case w.unsettled > 0: // the real cost may prove higher, or never be told
		return keepUnknown
	}
	return 0
}

// A Payment is the tokens that one attempt took from a [Weighted].
type Payment struct {
	bucket    *Weighted
	debit     uint64 // its number in that bucket
	tokens    float64
	estimated bool // it came from a Cost
	settled   bool // guarded by bucket.mu
}

// settle corrects the payment to actual tokens, unless it was settled before.
func (p *Payment) settle(actual int) {
	w := p.bucket
	w.mu.Lock()
	defer w.mu.Unlock()
	if p.settled {
		return
	}
	p.settled = true
	if p.estimated {
		w.unsettled--
		w.unsettledTokens -= p.tokens
	}
	w.refill(clock.Now())
	if extra := float64(actual) - p.tokens; extra > 0 {
		w.debit(extra)
	} else {
		w.credit(p.debit, -extra)
	}
}
