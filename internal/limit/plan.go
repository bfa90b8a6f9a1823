package limit

import (
	"context"
	"time"
)

// A Plan is the gates that one request must pass, with groups and keys resolved.
// Its owner calls Check, Wait and Charge in that order, stopping at the first
// error, and always calls Release.
type Plan []Gate

// Resolve returns the Plan for a request with this key to pass gate.
func Resolve(gate Gate, key string) Plan {
	const usualLength = 4 // such a Plan stays on the caller's stack
	return make(Plan, 0, usualLength).add(gate, key)
}

func (p Plan) add(gate Gate, key string) Plan {
	members := gate.Members(key)
	if members == nil {
		return append(p, gate)
	}
	for _, member := range members {
		p = p.add(member, key)
	}
	return p
}

// Check refuses a request that is sure to be refused, before it waits for anything.
func (p Plan) Check(ctx context.Context, r Request) (err error) {
	for i := 0; i < len(p) && err == nil; i++ {
		err = p[i].Check(ctx, r)
	}
	return err
}

// Wait waits for each gate in turn. It returns what was paid, even with an error. The
// caller refunds that if the request is not sent.
func (p Plan) Wait(ctx context.Context, r Request) (paid Payments, _ error) {
	for _, gate := range p {
		payment, err := gate.Wait(ctx, r)
		if err != nil {
			return paid, err
		}
		if payment != nil {
			paid = append(paid, payment)
			r.Cost.record(payment)
		}
	}
	return paid, nil
}

// Charge counts the request in every quota. If one refuses, it refunds those before.
func (p Plan) Charge(ctx context.Context, r Request) error {
	if len(p) == 0 {
		return nil
	}
	receipt, err := p[0].Charge(ctx, r)
	if err != nil {
		return err
	}
	if err = p[1:].Charge(ctx, r); err != nil {
		p[0].Refund(ctx, receipt)
	}
	return err
}

// Hold passes a server's request to wait on to the limiters that other processes share.
func (p Plan) Hold(ctx context.Context, d time.Duration) {
	for _, gate := range p {
		gate.Hold(ctx, d)
	}
}

// Release lets a [PerKey] drop the limiters that the Plan uses.
func (p Plan) Release() {
	for _, gate := range p {
		gate.Release()
	}
}
