package retry

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strings"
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
	// MaxAttempts, if set, is a hard bound that includes the first, or is [Unlimited].
	// By default a call stops after 5, not counting those that a [Pacer] puts down to a
	// rate limit, and after 20 in all.
	MaxAttempts int
	// Multiplier grows each delay: at least 1, and 2 by default.
	Multiplier float64
	// Jitter spreads the delays, with [FullJitter] by default.
	Jitter Jitter
	// MaxElapsed, if set, is how long after the call began a retry may still start.
	MaxElapsed time.Duration
	// MaxRetryAfter is the longest wait that a server can impose, 2m by default.
	// A call that is asked to wait longer gives up at once. It does not bound the
	// wait in a [Pacer]'s queue; MaxWait does.
	MaxRetryAfter time.Duration
	// MaxWait, if set, is the longest that a [Pacer] may hold a call, in all. One that
	// would wait longer fails unsent with [ErrOverloaded]: at once, unless the queue moves
	// more slowly than expected. While a limit rests on only a few refusals, the call is sent instead.
	//
	// With MaxWait, a service that is down also holds calls, all but a probe now and then:
	// a circuit breaker. MaxWait does not bound backoffs or your own limiters, and without
	// a Pacer it does nothing.
	MaxWait time.Duration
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

// The kinds of Jitter. Zero is not one of them: it leaves the choice to the Policy that
// is being overridden, and in the end means FullJitter.
const (
	EqualJitter Jitter = iota + 1 // from half of the delay to all of it
	NoJitter                      // the delay exactly
	FullJitter                    // from zero to the delay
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
	defaultMultiplier = 2
)

// DefaultPolicy returns the zero Policy with its defaults filled in. Its MaxAttempts of
// 5 is therefore set, and a hard bound.
func DefaultPolicy() Policy {
	p := Policy{MaxAttempts: maxCounted, Jitter: FullJitter}
	p.fillDefaults()
	return p
}

// fillDefaults replaces zero and invalid delays. It leaves MaxAttempts, since an unset
// one has a meaning of its own.
func (p *Policy) fillDefaults() {
	if p.Base <= 0 {
		p.Base = defaultBase
	}
	if p.Max <= 0 {
		p.Max = max(defaultMax, p.Base)
	}
	if !(p.Multiplier >= 1 && p.Multiplier <= math.MaxFloat64) { // NaN fails both
		p.Multiplier = defaultMultiplier
	}
	if p.MaxRetryAfter <= 0 {
		p.MaxRetryAfter = limit.DefaultMaxHold
	}
}

// override replaces those of p's fields that are not zero in with.
func (p *Policy) override(with *Policy) {
	p.Base = cmp.Or(with.Base, p.Base)
	p.Max = cmp.Or(with.Max, p.Max)
	p.MaxAttempts = cmp.Or(with.MaxAttempts, p.MaxAttempts)
	p.Multiplier = cmp.Or(with.Multiplier, p.Multiplier)
	p.Jitter = cmp.Or(with.Jitter, p.Jitter)
	p.MaxElapsed = cmp.Or(with.MaxElapsed, p.MaxElapsed)
	p.MaxRetryAfter = cmp.Or(with.MaxRetryAfter, p.MaxRetryAfter)
	p.MaxWait = cmp.Or(with.MaxWait, p.MaxWait)
	p.Pacer = cmp.Or(with.Pacer, p.Pacer)
	if with.RetryIf != nil {
		p.RetryIf = with.RetryIf
	}
	if with.OnRetry != nil {
		p.OnRetry = with.OnRetry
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

// Config is the part of a [Policy] that belongs in a configuration file or the
// environment. Hold it in a named field: embedded, its UnmarshalJSON would take
// over the outer struct, and refuse that struct's other keys.
type Config struct {
	// MaxAttempts includes the first, and is 3 by default.
	MaxAttempts uint `env:"MAX_ATTEMPTS" json:"maxAttempts" yaml:"maxAttempts"`
	// InitialDelay is 100ms by default.
	InitialDelay time.Duration `env:"INITIAL_DELAY" json:"initialDelay" yaml:"initialDelay"`
	// MaxDelay is the larger of 5s and InitialDelay by default.
	MaxDelay time.Duration `env:"MAX_DELAY" json:"maxDelay" yaml:"maxDelay"`
	// Multiplier is 2 by default. Below 1, NaN and Inf are invalid.
	Multiplier float64 `env:"MULTIPLIER" json:"multiplier" yaml:"multiplier"`
	// UseJitter chooses [EqualJitter] over [NoJitter].
	UseJitter bool `env:"USE_JITTER" json:"useJitter" yaml:"useJitter"`
}

const defaultConfigAttempts = 3

// EnsureDefaults replaces zero and invalid values with their defaults.
func (c *Config) EnsureDefaults() {
	p := Policy{Base: c.InitialDelay, Max: c.MaxDelay, Multiplier: c.Multiplier}
	p.fillDefaults()
	c.InitialDelay, c.MaxDelay, c.Multiplier = p.Base, p.Max, p.Multiplier
	c.MaxAttempts = cmp.Or(c.MaxAttempts, defaultConfigAttempts)
}

// NewExponentialBackoffPolicy returns the Policy that c describes.
func NewExponentialBackoffPolicy(c Config) Policy {
	c.EnsureDefaults()
	p := Policy{
		Base:        c.InitialDelay,
		Max:         c.MaxDelay,
		MaxAttempts: int(min(c.MaxAttempts, math.MaxInt)),
		Multiplier:  c.Multiplier,
		Jitter:      NoJitter,
	}
	if c.UseJitter {
		p.Jitter = EqualJitter
	}
	return p
}

// UnmarshalJSON reads a delay as text ("250ms") or as nanoseconds. It refuses unknown
// keys, and a number so small that its unit must have been forgotten, unless
// [json.Marshal] wrote it.
func (c *Config) UnmarshalJSON(data []byte) error {
	config := struct {
		MaxAttempts  uint            `json:"maxAttempts"`
		InitialDelay json.RawMessage `json:"initialDelay"`
		MaxDelay     json.RawMessage `json:"maxDelay"`
		Multiplier   float64         `json:"multiplier"`
		UseJitter    bool            `json:"useJitter"`
	}{MaxAttempts: c.MaxAttempts, Multiplier: c.Multiplier, UseJitter: c.UseJitter}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&config); err != nil {
		return fmt.Errorf("retry: config: %w", plainJSONError(err))
	}
	// Whether data has every key in order, and how it is spaced, show who wrote it.
	least := time.Millisecond
	if marshalled, _ := json.Marshal(config); bytes.Equal(data, marshalled) {
		least = 0
	} else if bytes.Equal(bytes.Join(bytes.Fields(data), nil), marshalled) {
		least = leastIndentedDelay
	}
	next := Config{config.MaxAttempts, c.InitialDelay, c.MaxDelay, config.Multiplier, config.UseJitter}
	if err := parseDelay(config.InitialDelay, least, &next.InitialDelay); err != nil {
		return fmt.Errorf("retry: config: initialDelay: %w", err)
	}
	if err := parseDelay(config.MaxDelay, least, &next.MaxDelay); err != nil {
		return fmt.Errorf("retry: config: maxDelay: %w", err)
	}
	*c = next
	return nil
}

// leastIndentedDelay is the shortest bare number that is believed in what may come from
// either json.MarshalIndent or a person. No person means a first delay of so many milliseconds.
const leastIndentedDelay = 100 * time.Microsecond

// plainJSONError rewords a type error, which would spell out the struct that is decoded into.
func plainJSONError(err error) error {
	switch wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); {
	case !ok:
		return err
	case wrong.Field == "":
		return fmt.Errorf("want a JSON object, not %s", wrong.Value)
	default:
		return fmt.Errorf("%s: cannot read a JSON %s as %v", wrong.Field, wrong.Value, wrong.Type)
	}
}

// parseDelay sets d from raw, unless that is null. A positive number below least is
// likelier to mean milliseconds or seconds, and is refused.
func parseDelay(raw json.RawMessage, least time.Duration, d *time.Duration) (err error) {
	if raw == nil || string(raw) == "null" {
		return nil
	}
	var text string
	if json.Unmarshal(raw, &text) == nil {
		*d, err = time.ParseDuration(strings.TrimSpace(text))
	} else if err = json.Unmarshal(raw, d); err == nil && *d > 0 && *d < least {
		return fmt.Errorf(`%s needs a unit, as in "%[1]sms" or "%[1]ss"`, raw)
	}
	if err != nil {
		return fmt.Errorf(`%s is not a duration with a unit, such as "250ms" or "1.5s"`, raw)
	}
	return nil
}
