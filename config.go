package retry

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
)

// Config is the part of a [Policy] that belongs in a configuration file or the
// environment. Hold it in a named field: embedded, its UnmarshalJSON would take
// over the outer struct and refuse that struct's other keys.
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
	if c.MaxAttempts == 0 {
		c.MaxAttempts = defaultConfigAttempts
	}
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

// UnmarshalJSON reads a delay as text ("250ms") or as nanoseconds. It refuses
// unknown keys, and a number so small that its unit must have been forgotten.
func (c *Config) UnmarshalJSON(data []byte) error {
	type fields Config // without this method
	next := *c
	config := struct {
		*fields
		InitialDelay json.RawMessage `json:"initialDelay"`
		MaxDelay     json.RawMessage `json:"maxDelay"`
	}{fields: (*fields)(&next)}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&config); err != nil {
		return fmt.Errorf("retry: config: %w", plainJSONError(err))
	}
	if err := parseDelay(config.InitialDelay, &next.InitialDelay); err != nil {
		return fmt.Errorf("retry: config: initialDelay: %w", err)
	}
	if err := parseDelay(config.MaxDelay, &next.MaxDelay); err != nil {
		return fmt.Errorf("retry: config: maxDelay: %w", err)
	}
	*c = next
	return nil
}

// plainJSONError rewords a type error, which would name UnmarshalJSON's own types.
func plainJSONError(err error) error {
	var wrong *json.UnmarshalTypeError
	switch {
	case !errors.As(err, &wrong):
		return err
	case wrong.Field == "":
		return fmt.Errorf("want a JSON object, not %s", wrong.Value)
	}
	return fmt.Errorf("%s: cannot read a JSON %s as %v", strings.TrimPrefix(wrong.Field, "fields."), wrong.Value, wrong.Type)
}

func parseDelay(raw json.RawMessage, d *time.Duration) (err error) {
	if raw == nil || string(raw) == "null" {
		return nil
	}
	var text string
	if json.Unmarshal(raw, &text) == nil {
		*d, err = time.ParseDuration(strings.TrimSpace(text))
	} else if err = json.Unmarshal(raw, d); err == nil && *d > 0 && *d < time.Millisecond {
		return fmt.Errorf(`%s needs a unit, as in "%[1]sms" or "%[1]ss"`, raw)
	}
	if err != nil {
		return fmt.Errorf(`%s is not a duration with a unit, such as "250ms" or "1.5s"`, raw)
	}
	return nil
}
