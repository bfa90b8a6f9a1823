package retry_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"net/http"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/retry/retry"
)

func TestDefaultPolicy(t *testing.T) {
	want := retry.Policy{Base: 100 * time.Millisecond, Max: 5 * time.Second, MaxAttempts: 5, Multiplier: 2, Jitter: retry.FullJitter, MaxRetryAfter: 2 * time.Minute}
	if got := retry.DefaultPolicy(); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestDelay(t *testing.T) {
	const ms = time.Millisecond
	for name, tt := range map[string]struct {
		policy  retry.Policy
		attempt int
		want    time.Duration
	}{
		"first":               {retry.Policy{}, 0, 100 * ms},
		"doubles":             {retry.Policy{}, 3, 800 * ms},
		"capped":              {retry.Policy{}, 6, 5000 * ms},
		"negative attempt":    {retry.Policy{}, math.MinInt, 100 * ms},
		"huge attempt":        {retry.Policy{}, math.MaxInt, 5000 * ms},
		"negative durations":  {retry.Policy{Base: -1, Max: -1}, 1, 200 * ms},
		"Max follows Base":    {retry.Policy{Base: time.Minute}, 2, time.Minute},
		"Max below Base":      {retry.Policy{Base: time.Minute, Max: ms}, 0, ms},
		"constant":            {retry.Policy{Multiplier: 1}, math.MaxInt, 100 * ms},
		"inexact multiplier":  {retry.Policy{Multiplier: 1.15}, 1, 115 * ms},
		"multiplier below 1":  {retry.Policy{Multiplier: 0.5}, 1, 200 * ms},
		"NaN multiplier":      {retry.Policy{Multiplier: math.NaN()}, 1, 200 * ms},
		"infinite multiplier": {retry.Policy{Multiplier: math.Inf(1)}, 1, 200 * ms},
		"largest Max":         {retry.Policy{Max: math.MaxInt64}, 100, math.MaxInt64},
		"largest Base":        {retry.Policy{Base: math.MaxInt64}, 0, math.MaxInt64},
	} {
		tt.policy.Jitter = retry.NoJitter
		if got := tt.policy.Delay(tt.attempt); got != tt.want {
			t.Errorf("%s: got %v, want %v", name, got, tt.want)
		}
	}
}

func TestDelayStaysInBounds(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	anySize := func() time.Duration { return max(1, time.Duration(rng.Int64()>>rng.IntN(63))) }
	for range 20000 {
		p := retry.Policy{Base: anySize(), Max: anySize(), Multiplier: 1 + rng.ExpFloat64(), Jitter: retry.NoJitter}
		attempt := rng.IntN(1 << rng.IntN(12))
		exact := p.Delay(attempt)
		if exact <= 0 || exact > p.Max || p.Delay(attempt+1) < exact {
			t.Fatalf("%+v: Delay(%d) = %v, then %v", p, attempt, exact, p.Delay(attempt+1))
		}
		for jitter, least := range map[retry.Jitter]time.Duration{retry.FullJitter: 0, retry.EqualJitter: exact / 2, 99: 0} {
			p.Jitter = jitter
			if got := p.Delay(attempt); got < least || got > exact {
				t.Fatalf("%+v: Delay(%d) = %v, want %v to %v", p, attempt, got, least, exact)
			}
		}
	}
}

func TestDelayKeepsItsJitterAtMax(t *testing.T) {
	for jitter, want := range map[retry.Jitter]int{retry.FullJitter: 10, retry.EqualJitter: 5} {
		p := retry.Policy{Max: time.Second, Jitter: jitter}
		tenths := map[time.Duration]bool{}
		for range 1000 {
			tenths[min(p.Delay(1000)/(p.Max/10), 9)] = true
		}
		if len(tenths) != want {
			t.Errorf("jitter %d fell in %d tenths of Max, want %d", jitter, len(tenths), want)
		}
	}
}

func TestEventLogsOnlyTheErrorsMessage(t *testing.T) {
	status := &retry.StatusError{StatusCode: 503, Header: http.Header{"Set-Cookie": {"secret"}}}
	for err, message := range map[error]string{status: "HTTP 503 Service Unavailable", nil: ""} {
		var out bytes.Buffer
		slog.New(slog.NewJSONHandler(&out, nil)).Info("", "retry", retry.Event{Attempt: 2, Delay: 5, Err: err})
		if want := fmt.Sprintf(`"retry":{"attempt":2,"delay":5,"error":%q}`, message); !strings.Contains(out.String(), want) {
			t.Errorf("logged %s, want %s", &out, want)
		}
	}
}

func TestConfigDefaults(t *testing.T) {
	defaults := retry.Config{MaxAttempts: 3, InitialDelay: 100 * time.Millisecond, MaxDelay: 5 * time.Second, Multiplier: 2}
	valid := retry.Config{MaxAttempts: 1, InitialDelay: 1, MaxDelay: 2, Multiplier: 1, UseJitter: true}
	for _, tt := range []struct{ in, want retry.Config }{
		{retry.Config{}, defaults},
		{retry.Config{InitialDelay: -1, MaxDelay: -1, Multiplier: 0.9}, defaults},
		{retry.Config{Multiplier: math.NaN()}, defaults},
		{retry.Config{Multiplier: math.Inf(1)}, defaults},
		{retry.Config{InitialDelay: time.Minute}, retry.Config{MaxAttempts: 3, InitialDelay: time.Minute, MaxDelay: time.Minute, Multiplier: 2}},
		{valid, valid},
	} {
		got := tt.in
		if got.EnsureDefaults(); got != tt.want {
			t.Errorf("%+v became %+v, want %+v", tt.in, got, tt.want)
		}
	}
}

func TestNewExponentialBackoffPolicy(t *testing.T) {
	for config, want := range map[retry.Config]retry.Policy{
		{}: {Base: 100 * time.Millisecond, Max: 5 * time.Second, MaxAttempts: 3, Multiplier: 2, Jitter: retry.NoJitter},
		{MaxAttempts: math.MaxUint, InitialDelay: 7, MaxDelay: 9, Multiplier: 3, UseJitter: true}: {
			Base: 7, Max: 9, MaxAttempts: math.MaxInt, Multiplier: 3, Jitter: retry.EqualJitter,
		},
	} {
		if got := retry.NewExponentialBackoffPolicy(config); !reflect.DeepEqual(got, want) {
			t.Errorf("%+v gave %+v, want %+v", config, got, want)
		}
	}
}

var configAccepted = map[string]retry.Config{
	`{}`:   {},
	`null`: {},
	`{"maxAttempts": 4, "initialDelay": "250ms", "maxDelay": "1m30s", "multiplier": 1.5, "useJitter": true}`: {
		MaxAttempts: 4, InitialDelay: 250 * time.Millisecond, MaxDelay: 90 * time.Second, Multiplier: 1.5, UseJitter: true,
	},
	`{"initialDelay": 1000000, "maxDelay": 0}`:       {InitialDelay: time.Millisecond},
	`{"initialDelay": null, "maxAttempts": null}`:    {},
	`{"initialDelay": "500us", "maxDelay": "0"}`:     {InitialDelay: 500 * time.Microsecond},
	`{"InitialDelay": " 1.5s ", "MAXATTEMPTS": 2}`:   {InitialDelay: 1500 * time.Millisecond, MaxAttempts: 2},
	"\r\n{\r\n\t\"maxDelay\" :\t\"2\\u0073\"\r\n}\n": {MaxDelay: 2 * time.Second},
}

// configRefused gives what each message must say.
var configRefused = map[string]string{
	`{"initialDelay": 250}`:                 `initialDelay: 250 needs a unit, as in "250ms"`,
	`{"maxDelay": 999999}`:                  `maxDelay: 999999 needs a unit`,
	`{"maxDelay": 0.5}`:                     `maxDelay: 0.5 is not a duration with a unit`,
	`{"maxDelay": "30"}`:                    `maxDelay: "30" is not a duration with a unit`,
	`{"maxDelay": "5 seconds"}`:             `maxDelay: "5 seconds" is not a duration`,
	`{"maxDelay": "1,5s"}`:                  `maxDelay: "1,5s" is not a duration`,
	`{"maxDelay": "00:00:05"}`:              `maxDelay: "00:00:05" is not a duration`,
	`{"maxDelay": ""}`:                      `maxDelay: "" is not a duration`,
	`{"maxDelay": true}`:                    `maxDelay: true is not a duration`,
	`{"maxDelay": 99999999999999999999}`:    `maxDelay: 99999999999999999999 is not a duration`,
	`{"maxAttempts": 2, "max_delay": "1s"}`: `unknown field "max_delay"`,
	`{"maxAttempts": -1}`:                   `config: maxAttempts: cannot read a JSON number -1 as uint`,
	`{"maxAttempts": "3"}`:                  `config: maxAttempts: cannot read a JSON string as uint`,
	`{"useJitter": "yes"}`:                  `config: useJitter: cannot read a JSON string as bool`,
	`[]`:                                    `config: want a JSON object, not array`,
}

func TestConfigJSON(t *testing.T) {
	for text, want := range configAccepted {
		var got retry.Config
		if err := json.Unmarshal([]byte(text), &got); err != nil || got != want {
			t.Errorf("%s: got %+v, %v; want %+v", text, got, err, want)
		}
	}
	for text, want := range configRefused {
		if err := json.Unmarshal([]byte(text), new(retry.Config)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", text, err, want)
		}
	}
}

func TestConfigJSONInAnotherStruct(t *testing.T) {
	named := struct {
		Name  string
		Retry retry.Config
	}{Retry: retry.Config{MaxAttempts: 9, MaxDelay: time.Hour}}
	err := json.Unmarshal([]byte(`{"name": "a", "retry": {"initialDelay": "1s"}}`), &named)
	if want := (retry.Config{MaxAttempts: 9, InitialDelay: time.Second, MaxDelay: time.Hour}); err != nil || named.Retry != want {
		t.Errorf("named: got %+v, %v; want %+v", named.Retry, err, want)
	}

	var embedded struct {
		Name string
		retry.Config
	}
	if err := json.Unmarshal([]byte(`{"name": "a"}`), &embedded); err == nil {
		t.Error("embedded: the outer struct's field was lost without an error")
	}
}

func FuzzConfigJSON(f *testing.F) {
	for text := range configAccepted {
		f.Add([]byte(text))
	}
	for text := range configRefused {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		before := retry.Config{MaxAttempts: 7, MaxDelay: time.Hour}
		c := before
		if err := json.Unmarshal(data, &c); err != nil {
			if c != before {
				t.Fatalf("failed with %v, but changed the Config to %+v", err, c)
			}
			return
		}
		p := retry.NewExponentialBackoffPolicy(c)
		if d := p.Delay(len(data)); p.MaxAttempts < 1 || d < 0 || d > p.Max {
			t.Fatalf("%+v gave %+v and a delay of %v", c, p, d)
		}
	})
}

func TestConfigSurvivesJSON(t *testing.T) {
	for _, d := range []time.Duration{math.MinInt64, -1, 0, 1, 500 * time.Microsecond, time.Millisecond - 1, time.Millisecond, math.MaxInt64} {
		want := retry.Config{MaxAttempts: 4, InitialDelay: d, MaxDelay: d / 2, Multiplier: 1.5, UseJitter: true}
		var got retry.Config
		data, err := json.Marshal(want)
		if err := errors.Join(err, json.Unmarshal(data, &got)); err != nil || got != want {
			t.Errorf("%+v came back from %s as %+v, %v", want, data, got, err)
		}
	}
	// What the first release wrote stays as it was, so either can read the other's files.
	const stored = `{"maxAttempts":3,"initialDelay":100000000,"maxDelay":5000000000,"multiplier":2,"useJitter":false}`
	var c retry.Config
	c.EnsureDefaults()
	if data, err := json.Marshal(c); string(data) != stored {
		t.Errorf("wrote %s, %v", data, err)
	}
}

func TestConfigSurvivesIndentedJSON(t *testing.T) {
	for delay, believed := range map[time.Duration]bool{500 * time.Microsecond: true, 250: false, 30000: false} {
		want := retry.Config{InitialDelay: delay}
		var got retry.Config
		data, _ := json.MarshalIndent(want, "", "\t")
		if err := json.Unmarshal(data, &got); (err == nil) != believed || believed && got != want {
			t.Errorf("%s came back as %+v, %v", data, got, err)
		}
	}
}

func TestEmbeddedConfigIsWrittenWithTheOtherFields(t *testing.T) {
	data, err := json.Marshal(struct {
		Name string
		retry.Config
	}{Name: "a"})
	if !strings.HasPrefix(string(data), `{"Name":"a","maxAttempts":0,`) {
		t.Errorf("wrote %s, %v", data, err)
	}
}
