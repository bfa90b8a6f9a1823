package retry

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/limit"
)

// A plan is the limiters that one request must pass, with groups and keys resolved.
// The request goes through check, wait and charge, and then releases the plan.
type plan []step

// planRoom is how many steps fit on the stack.
const planRoom = 4

// A step has one of its first four fields set.
type step struct {
	pinned   *keyedLimiter
	quota    limit.Quota
	weighted *Weighted
	other    RateLimiter
	receipt  int64   // from quota
	charged  *charge // by weighted
}

func (p plan) add(l RateLimiter, key string) plan {
	if limit.IsNil(l) {
		return p
	}
	switch l := l.(type) {
	case *MultiLimiter:
		for _, member := range l.limiters {
			p = p.add(member, key)
		}
		return p
	case *perKey:
		entry := l.pin(key)
		return append(p, step{pinned: entry}).add(entry.limiter, key)
	case *Quota:
		return append(p, step{quota: (*quotaSteps)(l)})
	case *Weighted:
		return append(p, step{weighted: l})
	}
	if remote := limit.RemoteOf(l); remote != nil {
		if fallback, inUse := remote.Fallback(); inUse {
			return p.add(fallback, key)
		}
		if remote.Quota != nil {
			return append(p, step{quota: remote.Quota})
		}
	}
	return append(p, step{other: l})
}

// check refuses what is bound to be refused, before anything waits.
func (p plan) check(ctx context.Context, c *cost) (err error) {
	for i := 0; i < len(p) && err == nil; i++ {
		if s := &p[i]; s.quota != nil {
			err = s.quota.Check(ctx)
		} else if s.weighted != nil {
			err = s.weighted.check(c.tokens())
		}
	}
	return err
}

func (p plan) wait(ctx context.Context, set *settings, key string, maxHold time.Duration) (err error) {
	for i := 0; i < len(p) && err == nil; i++ {
		if s := &p[i]; s.weighted != nil {
			s.charged, err = s.weighted.take(ctx, set.cost)
		} else if s.other != nil {
			err = waitOther(ctx, s.other, set, key, maxHold)
		}
	}
	if err != nil {
		p.refundTokens()
	}
	return err
}

func waitOther(ctx context.Context, l RateLimiter, set *settings, key string, maxHold time.Duration) (err error) {
	if _, plain := l.(*rate.Limiter); !plain && key != set.key {
		ctx = WithKey(ctx, key) // it may wrap a PerKey
	}
	if remote := limit.RemoteOf(l); remote != nil {
		err = remote.Holder.WaitHeld(ctx, maxHold)
	} else {
		err = l.Wait(ctx)
	}
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return limit.ContextError(ctx)
	case strings.HasSuffix(err.Error(), "would exceed context deadline"): // x/time gives it no type
		return fmt.Errorf("%w: %w", err, context.DeadlineExceeded)
	}
	return err
}

// charge spends one request of every quota, or of none.
func (p plan) charge(ctx context.Context) (err error) {
	for i := range p {
		if p[i].quota == nil {
			continue
		}
		if p[i].receipt, err = p[i].quota.Charge(ctx); err != nil {
			for _, s := range p[:i] {
				if s.quota != nil {
					s.quota.Refund(ctx, s.receipt)
				}
			}
			p.refundTokens()
			return err
		}
	}
	return nil
}

// refundTokens undoes wait for a request that will not be sent, where it can.
func (p plan) refundTokens() {
	for _, c := range p.charges() {
		c.settle(0)
	}
}

// charges returns what wait took that can be refunded.
func (p plan) charges() (charges []*charge) {
	for i := range p {
		if c := p[i].charged; c != nil {
			charges = append(charges, c)
		}
	}
	return charges
}

// hold passes a server's request to wait on to the limiters that other processes share.
func (p plan) hold(ctx context.Context, d time.Duration) {
	for i := range p {
		if remote := limit.RemoteOf(p[i].other); remote != nil {
			remote.Holder.Hold(ctx, d)
		}
	}
}

func (p plan) release() {
	for i := range p {
		if entry := p[i].pinned; entry != nil {
			entry.unpin()
		}
	}
}
