package sim

import (
	"net/http"
	"testing"
	"time"
)

func bare(server http.RoundTripper) http.RoundTripper { return server }

type tripperFunc func(*http.Request) (*http.Response, error)

func (f tripperFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// delayed returns a client that holds each request for a time, and sends it once.
func delayed(by time.Duration) Client {
	return func(server http.RoundTripper) http.RoundTripper {
		return tripperFunc(func(req *http.Request) (*http.Response, error) {
			time.Sleep(by)
			return server.RoundTrip(req)
		})
	}
}

// Each limiter allows 10 in 10 s, and is asked five times a second for 100 s.
func TestLimitersAdmitTheirLimit(t *testing.T) {
	const window = 10 * time.Second
	fixed := func() limiter { return &fixedWindow{limit: 10, length: window} }
	for name, c := range map[string]struct {
		limiter
		want int
	}{
		"bucket":               {&bucket{rate: 1, burst: 10}, 109},
		"fixed":                {fixed(), 100},
		"log":                  {&slidingLog{limit: 10, length: window}, 100},
		"counter":              {&slidingCounter{limit: 10, length: window}, 100},
		"log with refusals":    {&slidingLog{limit: 10, length: window, countsRefusals: true}, 10},
		"counter and refusals": {&slidingCounter{limit: 10, length: window, countsRefusals: true}, 10},
		"lockout":              {&lockout{inner: fixed(), length: 18 * time.Second}, 50},
		"two":                  {twoLimits{&bucket{rate: 0.5, burst: 1}, fixed()}, 50},
		"slots":                {&slots{limit: 10}, 100},
	} {
		admitted := 0
		for now := time.Duration(0); now < 10*window; now += time.Second / 5 {
			if c.ask(now, window).admitted {
				admitted++
			}
		}
		if admitted != c.want {
			t.Errorf("%s admitted %d, want %d", name, admitted, c.want)
		}
	}
}

// Published figures name their seeds, so a seed must keep its case.
func TestSeedsKeepTheirCases(t *testing.T) {
	for i, want := range []string{
		"seed 1: fixed/429 resources 2.6/s burst 2 slots 0 window 10s rtt 6ms work 0s workers 43 clients 1 jobs 468 noise 0.000/503",
		"seed 1: by resource: 503, 10 classes, 7.3/s beside 17.2/s healthy (5% 500s), rtt 77ms, deadline 0s",
	} {
		if got := Families[i].Cases(1, 1, "")[0].String(); got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}

// A family that a bad client passes would test nothing.
func TestEveryFamilyFailsABadClient(t *testing.T) {
	for _, f := range Families {
		client := bare // which loses whatever is refused
		if f.Name == "streets" {
			client = delayed(time.Second)
		}
		var scores []Score
		for _, c := range f.Cases(1, 4, "") {
			scores = append(scores, c.Play(t, client, bare))
		}
		if summary := Summarize(scores); f.Shortfalls(summary) == nil {
			t.Errorf("%s passed with %v", f.Name, summary.Row())
		}
	}
}

func TestAClientThatKeepsToTheLimitIsGood(t *testing.T) {
	c := Families[0].Cases(1, 1, "")[0] // 26 in each window of 10 s
	told := func(server http.RoundTripper) http.RoundTripper {
		turns := time.Tick(10 * time.Second / 25)
		return tripperFunc(func(req *http.Request) (*http.Response, error) {
			<-turns
			return server.RoundTrip(req)
		})
	}
	if s := c.Play(t, told, bare); !s.Good() || s.Time < 1 || s.Harmed() {
		t.Errorf("got %v", s)
	}
}
