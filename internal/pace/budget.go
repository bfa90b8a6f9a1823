package pace

import (
	"context"
	"math"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/queue"
)

// A budget is the retries that a service can bear. Each costs 1.
type budget struct {
	spent   float64
	updated time.Duration
	waiters queue.Queue
}

const (
	// reserve lets a few callers use all their attempts at once.
	reserve = 20
	// trickle, a second, is all that an outage costs, and finds its end within 0.4s.
	trickle = 2.5
	// A success earns a fifth of a retry. A retry that succeeds earns two, so the
	// waiting retries of a service that is back double with each round trip.
	earnedBySuccess, earnedByRetry = 0.2, 2
	// A scope that fails less often than this does not queue behind one that is down.
	healthy = 0.2
)

func (b *budget) earn(byRetry bool) {
	if b.spent == 0 {
		return
	}
	earned := earnedBySuccess
	if byRetry {
		earned = earnedByRetry
	}
	b.spent = max(0, b.spent-earned)
	b.waiters.Wake()
}

func (b *budget) opens(now time.Duration) time.Duration {
	b.spent, b.updated = max(0, b.spent-(now-b.updated).Seconds()*trickle), now
	return now + clock.Seconds(max(0, b.spent+1-reserve)/trickle)
}

// awaitBudget makes a retry pay, unless the pace already holds it to a limit.
func (p *Pacer) awaitBudget(ctx context.Context, c *Call, now, startBy time.Duration) (time.Duration, error) {
	free := func(now time.Duration) bool {
		s := p.scopeOf(c, now)
		return s.failing < healthy || c.last >= Busy && s.rate.paced() || c.last == Throttled && s.quota.known
	}
	if free(now) {
		return now, nil
	}
	b := &p.scopeOf(c, now).service().budget
	began := now
	until, tooLong := c.patience(ctx, now, startBy, c.MaxBudgetWait, errBudget)
	now, ok := b.waiters.Wait(ctx, &p.mu, now, until, func(now time.Duration) time.Duration {
		if free(now) {
			return now
		}
		return b.opens(now)
	})
	if c.MaxBudgetWait != clock.Never {
		c.MaxBudgetWait -= now - began
	}
	if !ok {
		return now, tooLong
	}
	if c.paid = !free(now); c.paid {
		b.spent++
	}
	return now, nil
}

// A call's last three attempts are spared while a service that used to work serves
// nothing. They wait for a success, or for the backoff's Base times a power of these.
// By default that is 1s, 10s and a minute after a bare refusal, the usual windows of
// a rate limit, and 0.3s, 0.9s and 2.7s after a failure.
const (
	sparedAttempts                      = 3
	spareThrottled, spareFailed         = 10, 3
	longestSpare                float64 = 600
)

func (p *Pacer) awaitRecovery(ctx context.Context, c *Call, now, startBy time.Duration) time.Duration {
	s := p.scopeOf(c, now)
	for s != nil && s.served == 0 {
		s = s.parent
	}
	power := float64(min(c.failures-1, c.failures+sparedAttempts+1-c.Attempts))
	if s == nil || s.servedAt > c.failedAt || power < 1 || c.told {
		return now
	}
	wait := min(c.Max, clock.Seconds(c.Base.Seconds()*math.Pow(spareFailed, power)))
	if c.last == Throttled {
		wait = clock.Seconds(c.Base.Seconds() * min(longestSpare, math.Pow(spareThrottled, power)))
	}
	until, _ := c.patience(ctx, now, startBy, c.MaxWait, nil)
	if s.recovery == nil {
		s.recovery = make(chan struct{})
	}
	recovery := s.recovery
	p.mu.Unlock()
	_ = clock.Sleep(ctx, min(clock.Add(c.failedAt, wait), now+(until-now)/2), recovery) // the caller asks ctx
	p.mu.Lock()
	woke := clock.Now()
	c.waited += woke - now
	return woke
}
