package limit

import (
	"context"
	"time"
)

// A Plan is the gates that one request must pass, with groups and keys resolved.
// Its owner calls Check, Wait and Charge in that order, stopping at the first
// error, and always calls Release. A Plan is not safe for concurrent use.
type Plan []passage

// Room is space for a usual Plan. Declared as a local variable it stays on the
// stack, so that room.Resolve allocates nothing.
type Room [4]passage

// A passage is one gate of a Plan, and what the request has taken from it.
type passage struct {
	gate    Gate
	payment *Payment // from Wait
	receipt int64    // from Charge
}

// Resolve returns the Plan for a request with this key to pass gate.
func (r *Room) Resolve(gate Gate, key string) Plan { return Plan(r[:0]).add(gate, key) }

func (p Plan) add(gate Gate, key string) Plan {
	members := gate.Members(key)
	if members == nil {
		return append(p, passage{gate: gate})
	}
	for _, member := range members {
		p = p.add(member, key)
	}
	return p
}

// Check refuses a request that is sure to be refused, before it waits for anything.
func (p Plan) Check(ctx context.Context, r Request) (err error) {
	for i := 0; i < len(p) && err == nil; i++ {
		err = p[i].gate.Check(ctx, r)
	}
	return err
}

// Wait waits for each gate in turn. If one refuses, it refunds the payments made.
// It may be called again after Payments().Refund().
func (p Plan) Wait(ctx context.Context, r Request) (err error) {
	for i := range p {
		if p[i].payment, err = p[i].gate.Wait(ctx, r); err != nil {
			p.Payments().Refund()
			return err
		}
	}
	return nil
}

// Charge counts the request in every quota. If one refuses, it refunds the others
// and the payments.
func (p Plan) Charge(ctx context.Context, r Request) (err error) {
	for i := range p {
		if p[i].receipt, err = p[i].gate.Charge(ctx, r); err != nil {
			for _, charged := range p[:i] {
				charged.gate.Refund(ctx, charged.receipt)
			}
			p.Payments().Refund()
			return err
		}
	}
	return nil
}

// Payments returns what Wait paid. The result stays valid after Release.
func (p Plan) Payments() (payments Payments) {
	for i := range p {
		if p[i].payment != nil {
			payments = append(payments, p[i].payment)
		}
	}
	return payments
}

// Hold passes a server's request to wait on to the limiters that other processes share.
func (p Plan) Hold(ctx context.Context, d time.Duration) {
	for i := range p {
		p[i].gate.Hold(ctx, d)
	}
}

// Release lets a [PerKey] drop the limiters that the Plan uses.
func (p Plan) Release() {
	for i := range p {
		p[i].gate.Release()
	}
}
