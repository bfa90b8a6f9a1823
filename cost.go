package retry

import (
	"context"
	"sync"
)

// WithCost gives one call an estimated cost, which every [Weighted] on its way
// charges before each attempt. A negative estimate counts as 0.
//
// Call settle when the real cost is known: it refunds or charges the difference for
// the last attempt. Only its first call counts. If it is not called, or actual is
// negative, the estimate stands.
func WithCost(ctx context.Context, estimate int) (_ context.Context, settle func(actual int)) {
	s := settingsOf(ctx)
	s.cost = &cost{estimate: max(estimate, 0)}
	return s.attach(ctx), s.cost.settle
}

// A cost remembers the latest charge by each Weighted. A nil cost is 1.
type cost struct {
	estimate int
	mu       sync.Mutex
	charges  []*charge
	settled  bool
}

func (c *cost) tokens() int {
	if c == nil {
		return 1
	}
	return c.estimate
}

func (c *cost) record(latest *charge) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, earlier := range c.charges {
		if earlier.from == latest.from {
			earlier.settle(earlier.tokens)
			c.charges[i] = latest
			return
		}
	}
	c.charges = append(c.charges, latest)
}

func (c *cost) settle(actual int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if actual < 0 {
		actual = c.estimate
	}
	if !c.settled {
		c.settled = true
		c.settleCharges(actual)
	}
}

// refund gives back the last attempt, which the server throttled.
func (c *cost) refund() {
	if c != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.settleCharges(0)
	}
}

func (c *cost) settleCharges(actual int) {
	for _, latest := range c.charges {
		latest.settle(float64(actual))
	}
}
