package redislimit

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
)

// ErrUnavailable is matched by every error that comes from Redis failing or not
// answering in time.
var ErrUnavailable = errors.New("redislimit: Redis is unavailable")

var errUnmade = errors.New("redislimit: a Limiter or Quota must come from its constructor")

const (
	defaultTimeout = 500 * time.Millisecond
	maxKeyBytes    = 64 << 10
	// maxCalls bounds a link's calls in flight. The rest queue here, before their
	// timeout starts, so that a crowd of callers is not taken for a slow Redis.
	maxCalls = 64
	// longest bounds durations, so that instants in microseconds stay exact in Lua.
	longest = 100 * 365 * 24 * time.Hour
)

// unmade stands for the link of a Limiter or Quota that is a zero value.
var unmade = &link{invalid: errUnmade}

func init() {
	limit.Register(func(l *Limiter) limit.Gate { return l.gate() })
	limit.Register(func(q *Quota) limit.Gate { return q.gate() })
}

// A gate is what a Limiter and a Quota have in common as a [limit.Gate].
type gate struct {
	limit.Open
	link    *link
	options func() options // read at each use, since a group may be made before they are set
}

// Members puts the fallback in the gate's place while it is in use.
func (g gate) Members(string) []limit.Gate {
	if o := g.options(); g.link.usesFallback(o) {
		return []limit.Gate{limit.GateOf(o.fallback)}
	}
	return nil
}

func (g gate) KeepFor(lastUsed clock.Instant) time.Duration {
	return limit.GateOf(g.options().fallback).KeepFor(lastUsed)
}

// options are the fields that users set on a Limiter or a Quota.
type options struct {
	fallback retry.RateLimiter
	timeout  time.Duration
	onError  func(error)
}

func newOptions(fallback retry.RateLimiter, timeout time.Duration, onError func(error)) options {
	if limit.IsNil(fallback) { // a nil pointer would admit everything
		fallback = nil
	}
	if timeout <= 0 {
		timeout = defaultTimeout
	}
	return options{fallback, min(timeout, longest), onError}
}

// A link runs one script on one limit's keys.
type link struct {
	server  func() (redis.Scripter, error)
	script  *redis.Script
	keys    []string
	invalid error // if set, the answer to every call

	calls   chan struct{}           // has an element for each call of run in flight
	failure atomic.Pointer[failure] // the latest, until a probe succeeds
	probing atomic.Bool
}

// newLink names the limit's key. The braces make a cluster put any further key that
// starts with this one in the same slot; kind keeps the text that is hashed from
// being empty, whatever braces the caller's key has.
func newLink(c redis.UniversalClient, script *redis.Script, kind, key string, invalid error) *link {
	k := &link{
		script: script, keys: []string{"retry:v1:{" + kind + ":" + key + "}"},
		invalid: invalid, calls: make(chan struct{}, maxCalls),
	}
	switch {
	case limit.IsNil(c):
		k.invalid = errors.New("redislimit: the Redis client is nil")
	case len(key) > maxKeyBytes:
		k.invalid = fmt.Errorf("redislimit: the key has %d bytes, more than %d", len(key), maxKeyBytes)
	default:
		k.server = serverFor(c, k.keys[0])
	}
	return k
}

// run returns the script's reply, or an error within the timeout. It calls args just
// before sending, and not at all if nothing is sent.
func (k *link) run(ctx context.Context, o options, args func() []any) ([]int64, error) {
	if ctx.Err() != nil {
		return nil, limit.ContextError(ctx)
	}
	if k.invalid != nil {
		return nil, k.invalid
	}
	arrived := clock.Now()
	select {
	case k.calls <- struct{}{}:
	case <-ctx.Done():
		return nil, limit.ContextError(ctx)
	}
	if f := k.failure.Load(); f != nil && f.at > arrived { // a call ahead has paid the timeout
		<-k.calls
		return nil, f.err
	}
	select {
	case r := <-k.send(ctx, o, args(), func() { <-k.calls }):
		return r.reply, r.err
	case <-ctx.Done():
		return nil, limit.ContextError(ctx)
	}
}

type result struct {
	reply []int64
	err   error
}

// send runs the script. Within the timeout it calls finished, and gives the result.
//
// It uses a goroutine because go-redis does not interrupt a read when its context
// ends. The call outlives ctx, so that an outage is noticed even if every caller's
// deadline is shorter than the timeout.
func (k *link) send(ctx context.Context, o options, args []any, finished func()) <-chan result {
	done := make(chan result, 1)
	finish := func(reply []int64, err error) {
		if err != nil {
			err = k.fail(o, err)
		}
		finished()
		done <- result{reply, err}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), o.timeout)
	inTime := context.AfterFunc(ctx, func() { finish(nil, fmt.Errorf("no answer in %v", o.timeout)) })
	go func() {
		var reply []int64
		server, err := k.server()
		if err == nil {
			reply, err = k.script.Run(ctx, server, k.keys, args...).Int64Slice()
		}
		if clock.Left(ctx) <= 0 {
			<-ctx.Done() // err may be the context's, which would pass for the caller's own
		} else if inTime() {
			finish(reply, err)
		}
		cancel()
	}()
	return done
}

// micros rounds d up to the scripts' unit.
func micros(d time.Duration) int64 { return (min(d, longest) + time.Microsecond - 1).Microseconds() }

func duration(micros int64) time.Duration { return time.Duration(micros) * time.Microsecond }
