package pace

import (
	"context"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/queue"
)

// A budget is the retries that a service can bear. Each costs 1.
type budget struct {
	spent   float64
	updated time.Duration
	since   time.Duration // of the first retry after the last success, or zero
	trickle time.Duration // what one retry takes to trickle in
	waiters queue.Queue
}

const (
	// reserve lets a few callers use all their attempts at once.
	reserve = 20
	// With no successes, a retry trickles in at an eighth of the time that the trouble
	// has lasted, within these bounds. That is all that an outage costs.
	trickleShare, minTrickle, maxTrickle = 8, 400 * time.Millisecond, 5 * time.Second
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
	b.spent, b.since = max(0, b.spent-earned), 0
	b.waiters.Wake()
}

func (b *budget) opens(now time.Duration) time.Duration {
	b.spent, b.updated = max(0, b.spent-(now-b.updated).Seconds()/seconds(b.trickle)), now
	if b.spent == 0 || b.since == 0 {
		b.since = now
	}
	b.trickle = min(max((now-b.since)/trickleShare, minTrickle), maxTrickle)
	return now + clock.Seconds(max(0, b.spent+1-reserve)*b.trickle.Seconds())
}

// awaitBudget makes a retry pay, unless the pace or the server already holds it to a limit.
func (p *Pacer) awaitBudget(ctx context.Context, c *Call, now, startBy time.Duration) (time.Duration, error) {
	free := func(now time.Duration) bool {
		s := p.scopeOf(c, now)
		return s.failing < healthy || s.rate.paced() && c.last >= s.rate.kind || c.last == Throttled && (c.told || s.quota.known)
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
	if !ok && !free(now) {
		return now, tooLong
	}
	if c.paid = !free(now); c.paid {
		b.spent++
	}
	return now, nil
}

// A call's last three attempts are spared while a service that used to work serves
// nothing. Each waits for a success, or until the trouble has lasted the next of these
// multiples of the backoff's Base. By default that is 0.4s, 1.3s and 4s after a failure,
// and after a bare refusal 1s, 10s and a minute, the usual windows of a rate limit.
var (
	spareFailed    = [sparedAttempts]float64{4, 13, 40}
	spareThrottled = [sparedAttempts]float64{10, 100, 600}
)

const sparedAttempts = 3

// spared reports whether c has failed twice, and is down to its last attempts.
func (c *Call) spared() bool { return c.failures >= 2 && c.Attempts-c.failures <= sparedAttempts }

func (p *Pacer) awaitRecovery(ctx context.Context, c *Call, now, startBy time.Duration) time.Duration {
	s := p.scopeOf(c, now)
	for s != nil && s.served == 0 {
		s = s.parent
	}
	if s == nil || s.servedAt > c.failedAt || c.told || !c.spared() {
		return now
	}
	spares, longest := spareFailed, c.Max
	if c.last == Throttled {
		spares, longest = spareThrottled, c.MaxWait
	}
	began, end := max(s.servedAt, c.firstFailedAt), now
	for _, spare := range spares {
		if end = clock.Add(began, min(longest, clock.Seconds(spare*c.Base.Seconds()))); end > c.failedAt {
			break
		}
	}
	until, _ := c.patience(ctx, now, startBy, c.MaxWait, nil)
	if s.recovery == nil {
		s.recovery = make(chan struct{})
	}
	recovery := s.recovery
	p.mu.Unlock()
	_ = clock.Sleep(ctx, min(end, now+(until-now)/2), recovery) // the caller asks ctx
	p.mu.Lock()
	woke := clock.Now()
	c.waited += woke - now
	return woke
}
