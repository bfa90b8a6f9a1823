package retry

import (
	"cmp"
	"context"
	"log/slog"
	"math"
	"time"

	"github.com/retry/retry/internal/jitter"
	"github.com/retry/retry/internal/limit"
)

// A Policy says how often to retry and how long to wait in between. It is a value,
// safe to share. A zero or invalid field means its default.
type Policy struct {
	// Base is the first delay, 100ms by default. Max caps the delays, and is the
	// larger of 5s and Base by default.
	Base, Max time.Duration
	// MaxAttempts includes the first: 5 by default, or [Unlimited].
	MaxAttempts int
	// Multiplier grows each delay: at least 1, and 2 by default.
	Multiplier float64
	// Jitter spreads the delays, with [FullJitter] by default.
	Jitter Jitter
	// MaxElapsed, if set, is how long after the call began a retry may still start.
	MaxElapsed time.Duration
	// MaxRetryAfter is the longest wait that a server can impose, 2m by default.
	// A call that is asked to wait longer gives up at once. In a [Pacer]'s queue that is
	// moving, a call's retries may wait this long each, pooled.
	MaxRetryAfter time.Duration
	// ResetAfter, if set, is for reconnect loops: an attempt that ran this long
	// restarts the count, the delays and MaxElapsed. HTTP ignores it.
	ResetAfter time.Duration
	// RetryIf, if set, decides the errors that carry no mark. Under a [Transport] it
	// sees the [*StatusError] or transport error, and can only veto a retry.
	RetryIf func(error) bool
	// OnRetry, if set, is called before each backoff.
	OnRetry func(context.Context, Event)
	// Pacer, if set, paces these calls together with all others that share it.
	Pacer *Pacer
}

// Unlimited is the MaxAttempts that retries until something else ends the call.
const Unlimited = -1

// Jitter is a way to spread delays, so that callers who failed together do not
// return together.
type Jitter int

// The kinds of Jitter.
const (
	FullJitter  Jitter = iota // from zero to the delay
	EqualJitter               // from half of the delay to all of it
	NoJitter                  // the delay exactly
)

// An Event describes a failed attempt that is about to be retried.
type Event struct {
	Attempt int           // the attempt that failed, from 1
	Delay   time.Duration // the backoff before the next
	Err     error
}

// LogValue implements [slog.LogValuer].
func (e Event) LogValue() slog.Value {
	var message string // a handler would print every field of the error itself, headers included
	if e.Err != nil {
		message = e.Err.Error()
	}
	return slog.GroupValue(slog.Int("attempt", e.Attempt), slog.Duration("delay", e.Delay), slog.String("error", message))
}

const (
	defaultBase       = 100 * time.Millisecond
	defaultMax        = 5 * time.Second
	defaultAttempts   = 5
	defaultMultiplier = 2
)

// DefaultPolicy returns what the zero Policy means.
func DefaultPolicy() Policy {
	var p Policy
	p.fillDefaults()
	return p
}

func (p *Policy) fillDefaults() {
	if p.Base <= 0 {
		p.Base = defaultBase
	}
	if p.Max <= 0 {
		p.Max = max(defaultMax, p.Base)
	}
	if p.MaxAttempts <= 0 && p.MaxAttempts != Unlimited {
		p.MaxAttempts = defaultAttempts
	}
	if !(p.Multiplier >= 1 && p.Multiplier <= math.MaxFloat64) { // NaN fails both
		p.Multiplier = defaultMultiplier
	}
	if p.MaxRetryAfter <= 0 {
		p.MaxRetryAfter = limit.DefaultMaxHold
	}
}

// inherit fills p's zero fields from parent.
func (p *Policy) inherit(parent *Policy) {
	p.Base = cmp.Or(p.Base, parent.Base)
	p.Max = cmp.Or(p.Max, parent.Max)
	p.MaxAttempts = cmp.Or(p.MaxAttempts, parent.MaxAttempts)
	p.Multiplier = cmp.Or(p.Multiplier, parent.Multiplier)
	p.Jitter = cmp.Or(p.Jitter, parent.Jitter)
	p.MaxElapsed = cmp.Or(p.MaxElapsed, parent.MaxElapsed)
	p.MaxRetryAfter = cmp.Or(p.MaxRetryAfter, parent.MaxRetryAfter)
	p.Pacer = cmp.Or(p.Pacer, parent.Pacer)
	if p.RetryIf == nil {
		p.RetryIf = parent.RetryIf
	}
	if p.OnRetry == nil {
		p.OnRetry = parent.OnRetry
	}
}

// Delay returns the backoff after the given attempt, counted from 0: Base times
// Multiplier to that power, capped at Max, then jittered downwards.
func (p Policy) Delay(attempt int) time.Duration {
	p.fillDefaults()
	d := p.Max
	if grown := float64(p.Base) * math.Pow(p.Multiplier, float64(max(attempt, 0))); grown < float64(p.Max) {
		d = min(time.Duration(math.Round(grown)), p.Max)
	}
	switch p.Jitter {
	case NoJitter:
		return d
	case EqualJitter:
		return d - jitter.UpTo(d/2)
	default:
		return jitter.UpTo(d)
	}
}
