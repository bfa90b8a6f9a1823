package header

import (
	"encoding/json"
	"math"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/retry/retry/internal/clock"
)

type sample struct {
	Name    string
	Now     time.Time
	Status  int
	Headers map[string]string
	Expect  struct {
		Throttled        bool
		Delay            *float64 `json:"retry_after_s"`
		Reset            *float64 `json:"reset_in_s"`
		Remaining, Limit *float64
	}
}

func samples(t testing.TB) (all []sample) {
	data, err := os.ReadFile("testdata/samples.json")
	if err == nil {
		err = json.Unmarshal(data, &all)
	}
	if err != nil || len(all) == 0 {
		t.Fatalf("read %d samples: %v", len(all), err)
	}
	return all
}

func (s *sample) lines() (text string) {
	for name, value := range s.Headers {
		text += name + ": " + value + "\n"
	}
	return text
}

// fromLines reads "Name: value" lines.
func fromLines(text string) http.Header {
	h := http.Header{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(line, ":")
		h.Add(name, strings.TrimSpace(value))
	}
	return h
}

func noon() time.Time { return time.Date(2027, 1, 15, 12, 0, 0, 0, time.UTC) }

func TestSamples(t *testing.T) {
	count := func(n *float64) float64 {
		if n == nil {
			return Absent
		}
		return *n
	}
	duration := func(s *float64) time.Duration {
		if s == nil {
			return Absent
		}
		return clock.Seconds(*s)
	}
	for _, s := range samples(t) {
		got := Parse(s.Status, fromLines(s.lines()), func() time.Time { return s.Now })
		want := Signal{Throttled: s.Expect.Throttled, Delay: duration(s.Expect.Delay), Requests: got.Requests, SpentFor: got.SpentFor}
		want.Requests.Remaining, want.Requests.Limit, want.Requests.Reset = count(s.Expect.Remaining), count(s.Expect.Limit), duration(s.Expect.Reset)
		if got != want {
			t.Errorf("%s:\n got %+v\nwant %+v", s.Name, got, want)
		}
	}
}

func TestWait(t *testing.T) {
	const s = time.Second
	const spent = "X-RateLimit-Remaining: 0\nX-RateLimit-Reset: "
	for text, want := range map[string]time.Duration{
		"":                                  Absent,
		"Retry-After: 0":                    0,
		"Retry-After: .5":                   s / 2,
		"Retry-After: 1.2.3":                Absent,
		"Retry-After: +5":                   Absent,
		"Retry-After: 0x10":                 Absent,
		"Retry-After: Inf":                  Absent,
		"Retry-After: 9223372037":           clock.Forever,
		"Retry-After: 9\nRetry-After: 5":    9 * s,
		"Retry-After-Ms: 0\nRetry-After: 2": 2 * s,

		"Retry-After: Fri Feb  5 12:00:00 2027":        21 * 24 * time.Hour,
		"Retry-After: Fri, 5 Feb 2027 12:00:00 GMT":    21 * 24 * time.Hour,
		"Retry-After: Fri, 15 Jan 2027 12:00:30 UTC":   30 * s,
		"Retry-After: Fri, 15 Jan 2027 13:00:30 +0100": 30 * s,
		"Retry-After: Friday, 15-Jan-27 12:00:30 PST":  Absent,
		"Retry-After: Fri, 31 Dec 9999 23:59:59 GMT":   clock.Forever,

		"Retry-After: 1\nX-Retry-In: 39.5ms": 39500 * time.Microsecond,
		"Retry-After: 1\nX-Retry-In: -3ms":   s,
		"Retry-After: 1\nX-Retry-In: soon":   s,
		"Retry-After: 30s":                   30 * s,
		"Retry-After: 1e3":                   Absent,

		// A cached response's Date is as old as its Age. The client's own clock is not.
		"Retry-After: Fri, 15 Jan 2027 11:01:00 GMT\nDate: Fri, 15 Jan 2027 11:00:00 GMT\nAge: 50": 10 * s,
		"Retry-After: Fri, 15 Jan 2027 11:01:00 GMT\nDate: Fri, 15 Jan 2027 11:00:00 GMT\nAge: 90": 0,
		"Retry-After: Fri, 15 Jan 2027 12:01:00 GMT\nAge: 50":                                      60 * s,

		spent + "30":                 30 * s,
		spent + "30\nRetry-After: 2": 2 * s,
		spent + "30\nAge: 0":         30 * s,
		spent + "30\nAge: 1":         Absent,
		spent + "1m30s":              90 * s,
		spent + "-1s":                Absent,
		spent + "1800014300":         0,
		spent + "1800014400.25":      s / 4,
		spent + "40000000":           40000000 * s,

		spent + "946684830\nDate: Sat, 01 Jan 2000 00:00:00 GMT":                               30 * s,
		spent + "5\nRateLimit: day;r=0;t=900":                                                  900 * s,
		spent + "5\nX-RateLimit-Remaining-Tokens: 0\nX-RateLimit-Reset-Tokens: 1m":             60 * s,
		spent + "1800014405\nRateLimit: limit=9, remaining=0, reset=4":                         4 * s,
		spent + "1800018000\nX-RateLimit-Limit: 500\nRateLimit: limit=9, remaining=0, reset=4": time.Hour,
		"X-RateLimit-Remaining: 1\nX-RateLimit-Reset: 30":                                      Absent,
		"X-RateLimit-Remaining-Tokens: 1\nX-RateLimit-Reset-Tokens: 1m":                        Absent,
		"RateLimit: a;r=5;t=1\nRateLimit: \"b\\\";,\";r=0;t=7":                                 7 * s,
		"RateLimit: a;r=0;t=7\nRateLimit-Policy: \"A\";q=5;qu=\"concurrent-requests\"":         Absent,
		"RateLimit: a;r=0;t=7\nRateLimit-Policy: a;q=5;qu=\"content-bytes\"":                   7 * s,
		"RateLimit: a;r=1;t=7\nRateLimit-Policy: a;q=5;qu=\"content-bytes\"":                   Absent,
		"RateLimit: a;r=0;t=7\nRateLimit-Policy: " + strings.Repeat("x", maxIETFField+1):       Absent,
	} {
		signal := Parse(http.StatusTooManyRequests, fromLines(text), noon)
		if got := signal.Wait(); got != want {
			t.Errorf("%.100q: got %v, want %v", text, got, want)
		}
	}
}

func TestEveryDialectIsRead(t *testing.T) {
	for _, d := range dialects {
		for _, reset := range d.resets {
			s := Parse(http.StatusForbidden, http.Header{d.remaining: {"0"}, d.limit: {"9"}, reset: {"5"}}, noon)
			want := Quota{Limit: 9, Reset: 5 * time.Second, Refills: d.kind == refillingRequests}
			if d.kind == tokens {
				want = noQuota
			}
			if !s.Throttled || s.Wait() != 5*time.Second || s.Requests != want {
				t.Errorf("%s: got %+v", reset, s)
			}
		}
	}
}

func TestForbiddenFromAServerThatThrottlesOnlyWith429(t *testing.T) {
	h := fromLines("X-RateLimit-Bucket: abcd\nX-RateLimit-Remaining: 0\nX-RateLimit-Reset-After: 0.25")
	if s := Parse(http.StatusForbidden, h, noon); s.Throttled || s.Requests.Remaining != 0 {
		t.Errorf("403: got %+v, want a spent quota and no throttle", s)
	}
	if s := Parse(http.StatusTooManyRequests, h, noon); !s.Throttled {
		t.Errorf("429: got %+v, want a throttle", s)
	}
}

func TestQuotaName(t *testing.T) {
	for text, want := range map[string]string{
		"X-RateLimit-Remaining: 1":                             "",
		"X-RateLimit-Resource: core":                           "",
		"X-RateLimit-Remaining: 1\nX-RateLimit-Resource: core": "core",
		"X-RateLimit-Remaining: 1\nX-RateLimit-Bucket: abcd":   "abcd",
		"RateLimit-Remaining: 1\nRateLimit-Name: api":          "api",
		`RateLimit: "minute";r=40;t=20, "day";r=3;t=7200`:      "day",
	} {
		h := fromLines(text)
		var got string
		allocs := testing.AllocsPerRun(10, func() { got = Parse(http.StatusOK, h, noon).Requests.Name })
		if got != want || allocs != 0 {
			t.Errorf("%q: got %q with %v allocations, want %q with none", text, got, allocs, want)
		}
	}
}

func BenchmarkParse(b *testing.B) {
	const plain = "Date: Fri, 15 Jan 2027 12:00:00 GMT\nContent-Type: text/plain\nContent-Length: 2\nServer: nginx\n"
	for name, text := range map[string]string{
		"plain": plain,
		"quota": plain + "X-RateLimit-Limit: 60\nX-RateLimit-Remaining: 7\nX-RateLimit-Reset: 1800014430",
	} {
		b.Run(name, func(b *testing.B) {
			h := fromLines(text)
			for b.Loop() {
				Parse(http.StatusOK, h, noon)
			}
		})
	}
}

func TestShouldRetry(t *testing.T) {
	for text, want := range map[string][2]bool{
		"":                           {false, false},
		"X-Should-Retry: maybe":      {false, false},
		"X-Should-Retry: True":       {true, true},
		"Stripe-Should-Retry: false": {false, true},
		"X-Should-Retry: true\nStripe-Should-Retry: false": {false, true},
	} {
		if retry, stated := ShouldRetry(fromLines(text)); [2]bool{retry, stated} != want {
			t.Errorf("%q: got %v, %v; want %v", text, retry, stated, want)
		}
	}
}

func TestParseAllocatesNothing(t *testing.T) {
	h := fromLines("Date: Fri, 15 Jan 2027 12:00:00 GMT\nX-RateLimit-Limit: 60\nX-RateLimit-Remaining: 7\nX-RateLimit-Reset: 1800014430")
	if allocs := testing.AllocsPerRun(100, func() { Parse(http.StatusOK, h, noon) }); allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}

func wantSane(t *testing.T, s Signal) {
	t.Helper()
	q := s.Requests
	whole := func(n, least float64) bool { return n == Absent || n >= least && n <= 1<<53 && n == math.Floor(n) }
	if min(s.Delay, s.SpentFor, q.Reset, s.Wait()) < Absent || !whole(q.Remaining, 0) || !whole(q.Limit, 1) ||
		q.Remaining == Absent && q != noQuota || q.Remaining == 0 && s.SpentFor < q.Reset {
		t.Fatalf("got %+v", s)
	}
}

func FuzzParse(f *testing.F) {
	for _, s := range samples(f) {
		f.Add(s.Status, s.lines())
	}
	f.Fuzz(func(t *testing.T, status int, text string) {
		s := Parse(status, fromLines(text), noon)
		if wantSane(t, s); s.Throttled && status < http.StatusBadRequest {
			t.Fatalf("status %d is throttled", status)
		}
	})
}

// FuzzValues fixes the names, so that every mutation reaches a value's parser.
func FuzzValues(f *testing.F) {
	for _, s := range samples(f) {
		for _, value := range s.Headers {
			f.Add(value, s.Headers["Date"]+s.Headers["RateLimit-Policy"])
		}
	}
	f.Fuzz(func(t *testing.T, value, other string) {
		for _, h := range []http.Header{
			{"Retry-After": {value}, "Date": {other}},
			{"Retry-After-Ms": {value, other}},
			{"X-Ratelimit-Remaining": {"0"}, "X-Ratelimit-Reset": {value}, "Date": {other}},
			{"X-Ratelimit-Remaining": {value}, "X-Ratelimit-Limit": {other}},
			{ietfState: {value}, ietfPolicy: {other}},
		} {
			wantSane(t, Parse(http.StatusTooManyRequests, h, noon))
		}
	})
}
