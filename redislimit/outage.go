package redislimit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

const (
	// probePause separates a failure from the next probe.
	probePause = 250 * time.Millisecond
	// trustFailureFor is how long a failure is believed. Only calls start probes, so without
	// it the first call after a quiet spell would miss a Redis that is long since back.
	trustFailureFor = 10 * time.Second
)

// A failure is a call to Redis that failed.
type failure struct {
	at  clock.Instant
	err error
}

// fail records and reports a failed call, and returns its error for the caller.
func (k *link) fail(o options, cause error) error {
	err := fmt.Errorf("%w: %w", ErrUnavailable, cause)
	k.failure.Store(&failure{clock.Now(), err})
	if o.onError != nil {
		o.onError(err)
	}
	return err
}

// usesFallback reports whether the fallback stands in for Redis now.
// While it does, Redis is probed in the background, where no caller waits for it.
func (k *link) usesFallback(o options) bool {
	f := k.failure.Load()
	if o.fallback == nil || f == nil {
		return false
	}
	age := clock.Now().Sub(f.at)
	if age > trustFailureFor+o.timeout {
		return false
	}
	if age > probePause && k.probing.CompareAndSwap(false, true) {
		go func() {
			defer k.probing.Store(false)
			if _, err := k.run(context.Background(), o, probeArgs); err == nil {
				k.failure.CompareAndSwap(f, nil)
			}
		}()
	}
	return true
}

// probeArgs make either script write, and spend nothing. A script that only read
// would succeed on a replica, or on a server that is out of memory or of replicas.
func probeArgs() []any { return []any{"probe"} }

// errFallBack tells the caller of ask to use the fallback.
var errFallBack = errors.New("redislimit: falling back")

// ask is run, unless the fallback should answer instead.
func (k *link) ask(ctx context.Context, o options, args func() []any) ([]int64, error) {
	if k.usesFallback(o) {
		return nil, errFallBack
	}
	reply, err := k.run(ctx, o, args)
	if o.fallsBackAfter(err) {
		return nil, errFallBack
	}
	return reply, err
}

// fallsBackAfter reports whether err is a failure of Redis for which the fallback stands in.
func (o options) fallsBackAfter(err error) bool {
	return o.fallback != nil && errors.Is(err, ErrUnavailable)
}

// waitFallback waits for the fallback, with all the promises of a MultiLimiter.
func (o options) waitFallback(ctx context.Context) error {
	return retry.MultiLimiters(o.fallback).Wait(ctx)
}

// checkFallback refuses if the fallback is sure to, and takes nothing from it.
func (o options) checkFallback(ctx context.Context, r limit.Request) error {
	plan := limit.Resolve(limit.GateOf(o.fallback), r.Key)
	defer plan.Release()
	return plan.Check(ctx, r)
}
