// Package limittest is the conformance suite for quotas, wherever they keep their count.
package limittest

import (
	"context"
	"errors"
	"math"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// A Subject is an implementation. Every call of its constructors gives an unused quota.
type Subject struct {
	NewQuota      func(d time.Duration, n int) retry.RateLimiter
	NewDailyQuota func(n int, loc *time.Location) retry.RateLimiter
}

// Cases are the promises of a quota. They hold on a real clock, however slow the
// machine, and in a testing/synctest bubble.
var Cases = map[string]func(*testing.T, Subject){
	"admits exactly its limit":            admitsExactly,
	"refusal is typed and final":          refusalIsFinal,
	"window slides":                       windowSlides,
	"restarts at midnight":                restartsAtMidnight,
	"nil zone is UTC":                     nilZoneIsUTC,
	"settings that admit nothing":         admitsNothing,
	"largest settings":                    largestSettings,
	"ended context spends nothing":        endedContext,
	"spent quota burns no token":          burnsNoToken,
	"refusal by another spends nothing":   refusalByAnother,
	"charged on leaving":                  chargedOnLeaving,
	"refunded when a later quota refuses": refunded,
	"every HTTP attempt pays":             everyAttemptPays,
}

// Func is a function as a limiter.
type Func func(context.Context) error

// Wait calls f.
func (f Func) Wait(ctx context.Context) error { return f(ctx) }

// RoundTripper is a function as a transport.
type RoundTripper func(*http.Request) (*http.Response, error)

// RoundTrip calls f.
func (f RoundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// Admit fails t unless l admits n requests.
func Admit(t *testing.T, l retry.RateLimiter, n int) {
	t.Helper()
	for i := range n {
		if err := l.Wait(t.Context()); err != nil {
			t.Fatalf("request %d of %d: %v", i+1, n, err)
		}
	}
}

// Spend fails t unless q admits exactly n more requests, and returns the RetryAfter
// of the next.
func Spend(t *testing.T, q retry.RateLimiter, n int) time.Duration {
	t.Helper()
	Admit(t, q, n)
	return spent(t, q.Wait(t.Context()))
}

func spent(t *testing.T, err error) time.Duration {
	t.Helper()
	after, ok := retry.RetryAfter(err)
	if !errors.Is(err, retry.ErrQuotaExceeded) || !ok || after <= 0 {
		t.Fatalf("got %v, want a spent quota with a RetryAfter", err)
	}
	return after
}

// exhaust spends all of q, some of which may have come back meanwhile.
func exhaust(t *testing.T, q retry.RateLimiter) (after time.Duration) {
	t.Helper()
	for range 1000 {
		if err := q.Wait(t.Context()); err != nil {
			return spent(t, err)
		}
	}
	t.Fatal("the quota never refused")
	return 0
}

// tick allows for a remote clock that counts whole microseconds, and for its slew.
const tick = time.Millisecond

func admitsExactly(t *testing.T, s Subject) {
	for _, q := range []retry.RateLimiter{s.NewQuota(time.Hour, 100), s.NewDailyQuota(100, zoneWithMidnightIn(12*time.Hour))} {
		var admitted, refused atomic.Int32
		var wg sync.WaitGroup
		for range 300 {
			wg.Go(func() {
				if err := q.Wait(t.Context()); err == nil {
					admitted.Add(1)
				} else if errors.Is(err, retry.ErrQuotaExceeded) {
					refused.Add(1)
				}
			})
		}
		wg.Wait()
		if admitted.Load() != 100 || refused.Load() != 200 {
			t.Errorf("admitted %d and refused %d, want 100 and 200", admitted.Load(), refused.Load())
		}
	}
}

func refusalIsFinal(t *testing.T, s Subject) {
	q, start := s.NewQuota(time.Hour, 2), time.Now()
	if after := Spend(t, q, 2); after > time.Hour || after < time.Hour-time.Since(start)-tick {
		t.Errorf("RetryAfter is %v, want what is left of an hour", after)
	}
	calls := 0
	spent(t, retry.Policy{}.Execute(t.Context(), func(ctx context.Context) error {
		calls++
		return q.Wait(ctx)
	}))
	if calls != 1 {
		t.Errorf("Execute made %d calls, want 1", calls)
	}
}

// windowSlides spends most of the limit late in the first interval, so that a fixed
// window would admit nearly twice the limit across its edge.
func windowSlides(t *testing.T, s Subject) {
	const interval, n = 400 * time.Millisecond, 5
	q := s.NewQuota(interval, n)
	var asked, admitted []time.Time
	for mustAdmit := true; len(admitted) < 3*n; {
		start := time.Now()
		err := q.Wait(t.Context())
		switch {
		case err == nil:
			asked, admitted, mustAdmit = append(asked, start), append(admitted, time.Now()), false
			if len(admitted) == 1 {
				time.Sleep(interval * 3 / 4)
			}
		case mustAdmit:
			t.Fatalf("refused though RetryAfter has passed: %v", err)
		default:
			time.Sleep(spent(t, err) + tick)
			mustAdmit = true
		}
	}
	for i := n; i < len(admitted); i++ {
		if span := admitted[i].Sub(asked[i-n]); span < interval-tick {
			t.Errorf("%d requests in %v, want at most %d in %v", n+1, span, n, interval)
		}
	}
}

// zoneWithMidnightIn returns a zone whose day ends within the second before d from now.
func zoneWithMidnightIn(d time.Duration) *time.Location {
	return time.FixedZone("test", -int(time.Now().Add(d).Unix()%(24*60*60)))
}

// exhaustDay fails t unless q, once spent, asks to wait for the next midnight in loc.
func exhaustDay(t *testing.T, q retry.RateLimiter, loc *time.Location) time.Duration {
	t.Helper()
	start := time.Now()
	after := exhaust(t, q)
	earliest, latest := start.Add(after-tick).In(loc), time.Now().Add(after+tick).In(loc)
	if earliest.Day() == latest.Day() || after > 24*time.Hour {
		t.Fatalf("RetryAfter ends between %v and %v, want the next midnight", earliest, latest)
	}
	return after
}

func restartsAtMidnight(t *testing.T, s Subject) {
	loc := zoneWithMidnightIn(2 * time.Second)
	q := s.NewDailyQuota(3, loc)
	if after := exhaustDay(t, q, loc); after <= 2*time.Second { // else the machine stalled past midnight
		time.Sleep(after + tick)
		Admit(t, q, 3)
	}
	Spend(t, q, 0)
	exhaustDay(t, q, loc)
}

func nilZoneIsUTC(t *testing.T, s Subject) { exhaustDay(t, s.NewDailyQuota(1, nil), time.UTC) }

func admitsNothing(t *testing.T, s Subject) {
	for i, q := range []retry.RateLimiter{
		s.NewQuota(time.Hour, 0), s.NewQuota(time.Hour, -1), s.NewQuota(0, 1), s.NewQuota(-time.Hour, 1),
		s.NewDailyQuota(0, nil), s.NewDailyQuota(-1, nil),
	} {
		for _, l := range []retry.RateLimiter{q, retry.MultiLimiters(q)} {
			err := l.Wait(t.Context())
			if _, ok := retry.RetryAfter(err); ok || !errors.Is(err, retry.ErrQuotaExceeded) {
				t.Errorf("quota %d: got %v, want ErrQuotaExceeded with no RetryAfter", i, err)
			}
		}
	}
}

func largestSettings(t *testing.T, s Subject) {
	Admit(t, s.NewQuota(time.Hour, math.MaxInt), 3)
	Admit(t, s.NewQuota(time.Nanosecond, math.MaxInt), 3)
	if after := Spend(t, s.NewQuota(math.MaxInt64, 2), 2); after < 50*365*24*time.Hour {
		t.Errorf("RetryAfter is %v, want many decades", after)
	}
}

func endedContext(t *testing.T, s Subject) {
	q, cause := s.NewQuota(time.Hour, 1), errors.New("shutting down")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(cause)
	if err := q.Wait(ctx); !errors.Is(err, context.Canceled) || !errors.Is(err, cause) {
		t.Errorf("got %v, want Canceled and its cause", err)
	}
	Spend(t, q, 1)
}

// groupings returns q with other in each order and nesting.
func groupings(q, other retry.RateLimiter) []retry.RateLimiter {
	return []retry.RateLimiter{
		retry.MultiLimiters(q, other),
		retry.MultiLimiters(other, q),
		retry.MultiLimiters(retry.MultiLimiters(q), other),
		retry.MultiLimiters(other, retry.MultiLimiters(retry.MultiLimiters(q))),
		retry.MultiLimiters(other, retry.PerKey(func(string) retry.RateLimiter { return q })),
		retry.PerKey(func(string) retry.RateLimiter { return retry.MultiLimiters(q, other) }),
	}
}

func burnsNoToken(t *testing.T, s Subject) {
	q := s.NewQuota(time.Hour, 1)
	Spend(t, q, 1)
	bucket := rate.NewLimiter(rate.Every(time.Hour), 100)
	for _, group := range groupings(q, bucket) {
		Spend(t, group, 0)
	}
	if tokens := bucket.Tokens(); tokens != 100 {
		t.Errorf("the bucket has %v tokens, want 100", tokens)
	}
}

func refusalByAnother(t *testing.T, s Subject) {
	q, refusal := s.NewQuota(time.Hour, 1), errors.New("no")
	for i, group := range groupings(q, Func(func(context.Context) error { return refusal })) {
		if err := group.Wait(t.Context()); !errors.Is(err, refusal) {
			t.Errorf("group %d: got %v, want the other limiter's refusal", i, err)
		}
	}
	Spend(t, q, 1)
}

// overtake is a limiter during whose wait another request takes the last of q.
func overtake(t *testing.T, q retry.RateLimiter) retry.RateLimiter {
	return Func(func(context.Context) error {
		Admit(t, q, 1)
		return nil
	})
}

func chargedOnLeaving(t *testing.T, s Subject) {
	q := s.NewQuota(time.Hour, 1)
	Spend(t, retry.MultiLimiters(q, overtake(t, q)), 0)
}

func refunded(t *testing.T, s Subject) {
	for _, first := range []retry.RateLimiter{s.NewQuota(time.Hour, 3), s.NewDailyQuota(3, zoneWithMidnightIn(12*time.Hour))} {
		for range 2 { // with first unused, then used
			last := s.NewQuota(time.Hour, 1)
			Spend(t, retry.MultiLimiters(first, last, overtake(t, last)), 0)
			Admit(t, first, 1)
		}
		Spend(t, first, 1)
	}
}

func everyAttemptPays(t *testing.T, s Subject) {
	sent := 0
	transport := retry.Custom(RoundTripper(func(*http.Request) (*http.Response, error) {
		sent++
		return &http.Response{StatusCode: http.StatusInternalServerError, Body: http.NoBody}, nil
	}), s.NewQuota(time.Hour, 3))
	transport.Policy.Base = time.Millisecond
	client := &http.Client{Transport: transport}

	resp, err := client.Get("http://api.test/")
	if err != nil || resp.StatusCode != http.StatusInternalServerError {
		t.Fatalf("got %v, %v, want the last response", resp, err)
	}
	_ = resp.Body.Close()
	_, err = client.Get("http://api.test/")
	if spent(t, err); sent != 3 {
		t.Errorf("sent %d attempts, want 3", sent)
	}
}
