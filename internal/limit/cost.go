package limit

import (
	"slices"
	"sync"
)

// A Cost is the estimated cost of one call, in tokens. It remembers what the call's
// latest attempt paid to each [Weighted], so that this can be corrected.
type Cost struct {
	Estimate int

	mu       sync.Mutex // taken before any Weighted's
	payments Payments   // at most one for each Weighted
	settled  bool
}

// Tokens returns what each attempt pays. A nil Cost is 1.
func (c *Cost) Tokens() int {
	if c == nil {
		return 1
	}
	return c.Estimate
}

// record remembers a payment. An earlier attempt's payment to the same Weighted
// stands at the estimate. It does nothing to a nil Cost.
func (c *Cost) record(latest *Payment) {
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if i := slices.IndexFunc(c.payments, func(p *Payment) bool { return p.bucket == latest.bucket }); i >= 0 {
		c.payments[i].settle(c.Estimate)
		c.payments = slices.Delete(c.payments, i, i+1)
	}
	c.payments = append(c.payments, latest)
}

// Settle corrects the latest attempt's payments to actual, or to the estimate if
// actual is negative. Only its first call counts.
func (c *Cost) Settle(actual int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if actual < 0 {
		actual = c.Estimate
	}
	if !c.settled {
		c.settled = true
		c.payments.settle(actual)
	}
}

// Refund gives back what the latest attempt paid. It does nothing to a nil Cost.
func (c *Cost) Refund() {
	if c != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.payments.Refund()
	}
}

// Payments is what one attempt paid to the Weighteds on its way.
type Payments []*Payment

// Refund gives the tokens back, for an attempt that was throttled or never sent.
func (ps Payments) Refund() { ps.settle(0) }

func (ps Payments) settle(actual int) {
	for _, p := range ps {
		p.settle(actual)
	}
}
