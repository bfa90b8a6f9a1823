package bench

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/caarlos0/env/v11"
	"go.yaml.in/yaml/v4"

	"github.com/retry/retry"
)

type appSettings struct {
	Endpoint string       `env:"ENDPOINT" json:"endpoint" yaml:"endpoint"`
	Retry    retry.Config `envPrefix:"RETRY_" json:"retry" yaml:"retry"`
}

// loadEnv reads NAME=value lines as the environment.
func loadEnv(text []byte, into any) error {
	return env.ParseWithOptions(into, env.Options{Environment: env.ToMap(strings.Split(string(text), "\n"))})
}

func TestLoadersReadEveryField(t *testing.T) {
	want := appSettings{"api", retry.Config{
		MaxAttempts: 4, InitialDelay: 250 * time.Millisecond, MaxDelay: 90 * time.Second, Multiplier: 1.5, UseJitter: true,
	}}
	for _, c := range []struct {
		load func([]byte, any) error
		text string
	}{
		{loadEnv, "ENDPOINT=api\nRETRY_MAX_ATTEMPTS=4\nRETRY_INITIAL_DELAY=250ms\nRETRY_MAX_DELAY=1m30s\nRETRY_MULTIPLIER=1.5\nRETRY_USE_JITTER=true"},
		{json.Unmarshal, `{"endpoint": "api", "retry": {"maxAttempts": 4, "initialDelay": "250ms", "maxDelay": "1m30s", "multiplier": 1.5, "useJitter": true}}`},
		{yaml.Unmarshal, `{endpoint: api, retry: {maxAttempts: 4, initialDelay: 250ms, maxDelay: 1m30s, multiplier: 1.5, useJitter: true}}`},
	} {
		var got appSettings
		if err := c.load([]byte(c.text), &got); err != nil || got != want {
			t.Errorf("%s\ngave %+v, %v", c.text, got, err)
		}
	}
}

// TestLoadersOnTypedValues is the table in docs/sdk.md.
func TestLoadersOnTypedValues(t *testing.T) {
	const refused, ms = -1, time.Millisecond
	for _, c := range []struct {
		load func([]byte, any) error
		text string
		want time.Duration // InitialDelay
	}{
		{loadEnv, `INITIAL_DELAY=0.25s`, 250 * ms},
		{loadEnv, `INITIAL_DELAY=250`, refused},
		{loadEnv, `INITIAL_DELAY=0.25`, refused},
		{loadEnv, `INITIAL_DELAY=250 ms`, refused},
		{loadEnv, `INITIAL_DELAY=250000000`, refused},
		{loadEnv, `INITIAL_DELAY=0`, 100 * ms},
		{loadEnv, `INITIAL_DELAY=-1s`, 100 * ms},
		{loadEnv, `MAX_ATTEMPTS=-1`, refused},
		{loadEnv, `INITIALDELAY=1s`, 100 * ms},

		{json.Unmarshal, `{"initialDelay": "0.25s"}`, 250 * ms},
		{json.Unmarshal, `{"initialDelay": 250}`, refused},
		{json.Unmarshal, `{"initialDelay": "250"}`, refused},
		{json.Unmarshal, `{"initialDelay": 0.25}`, refused},
		{json.Unmarshal, `{"initialDelay": "250 ms"}`, refused},
		{json.Unmarshal, `{"initialDelay": 250000000}`, 250 * ms},
		{json.Unmarshal, `{"initialDelay": 0}`, 100 * ms},
		{json.Unmarshal, `{"initialDelay": "-1s"}`, 100 * ms},
		{json.Unmarshal, `{"maxAttempts": -1}`, refused},
		{json.Unmarshal, `{"initial_delay": "1s"}`, refused},

		{yaml.Unmarshal, `initialDelay: 0.25s`, 250 * ms},
		{yaml.Unmarshal, `initialDelay: 250`, refused},
		{yaml.Unmarshal, `initialDelay: "250"`, refused},
		{yaml.Unmarshal, `initialDelay: 0.25`, refused},
		{yaml.Unmarshal, `initialDelay: 250 ms`, refused},
		{yaml.Unmarshal, `initialDelay: 250000000`, refused},
		{yaml.Unmarshal, `initialDelay: 0`, 100 * ms},
		{yaml.Unmarshal, `initialDelay: -1s`, 100 * ms},
		{yaml.Unmarshal, `maxAttempts: -1`, refused},
		{yaml.Unmarshal, `initial_delay: 1s`, 100 * ms},
		{loadStrictYAML, `initial_delay: 1s`, refused},
	} {
		var config retry.Config
		err := c.load([]byte(c.text), &config)
		got := retry.NewExponentialBackoffPolicy(config).Base
		if err != nil {
			got = refused
		}
		if got != c.want {
			t.Errorf("%s gave %v, %v; want %v", c.text, got, err, c.want)
		}
	}
}

func loadStrictYAML(text []byte, into any) error {
	decoder := yaml.NewDecoder(strings.NewReader(string(text)))
	decoder.KnownFields(true)
	return decoder.Decode(into)
}
