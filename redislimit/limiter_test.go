package redislimit_test

import (
	"context"
	"errors"
	"math"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/limit/limittest"
	"github.com/retry/retry/redislimit"
)

var hourly = rate.Every(time.Hour)

// drain fails t unless an hourly limiter has exactly n turns left.
func drain(t *testing.T, l retry.RateLimiter, n int) {
	t.Helper()
	for i := range n {
		if err := l.Wait(within(t, time.Minute)); err != nil {
			t.Fatalf("turn %d of %d: %v", i+1, n, err)
		}
	}
	if err := l.Wait(within(t, time.Minute)); !errors.Is(err, limit.ErrDeadline) || !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("after %d turns got %v, want a refusal for the deadline", n, err)
	}
}

func tokens(t *testing.T, c *client, key string) float64 {
	t.Helper()
	n, err := c.HGet(t.Context(), "retry:v1:{limiter:"+key+"}", "tokens").Float64()
	if !errors.Is(err, redis.Nil) {
		must(t, err)
	}
	return n
}

func TestWaitIsOneRoundTrip(t *testing.T) {
	c := start(t)
	const perSecond, burst, n = 200, 5, 100
	l, began := retry.MultiLimiters(newLimiter(c, "k", perSecond, burst)), time.Now()
	var wg sync.WaitGroup
	for range n {
		wg.Go(func() {
			if err := l.Wait(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if took := time.Since(began); n > burst+perSecond*took.Seconds() || c.calls.Load() != n {
		t.Errorf("%d waits took %v and %d calls", n, took, c.calls.Load())
	}
}

func TestCancelledWaitsDoNotBlockTheFleet(t *testing.T) {
	c := start(t)
	l := newLimiter(c, "k", 10, 5)
	ctx, cancel := context.WithCancel(t.Context())
	var returned atomic.Int64
	var wg sync.WaitGroup
	for range 2000 {
		wg.Go(func() {
			_ = l.Wait(ctx)
			returned.Add(1)
		})
	}
	eventually(t, "all have arrived", func() bool { return returned.Load() > 5 && l.Waiting()+int(returned.Load()) > 1990 })
	cancel()
	wg.Wait()
	if got := tokens(t, c, "k"); got < -5 {
		t.Errorf("the bucket is at %v, want no more than half a second reserved", got)
	}
}

// crowded notes how many calls it has had at once.
type crowded struct {
	*client
	mu             sync.Mutex
	inFlight, peak int
}

func (c *crowded) add(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.inFlight += n
	c.peak = max(c.peak, c.inFlight)
}

func (c *crowded) EvalSha(ctx context.Context, sha string, keys []string, args ...any) *redis.Cmd {
	c.add(1)
	defer c.add(-1)
	return c.client.EvalSha(ctx, sha, keys, args...)
}

func TestCrowdQueuesOutsideTheClient(t *testing.T) {
	c := &crowded{client: start(t)}
	l := newLimiter(c, "k", hourly, 5000)
	var wg sync.WaitGroup
	for range 5000 {
		wg.Go(func() {
			if err := l.Wait(t.Context()); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if drain(t, l, 0); c.peak > 64 {
		t.Errorf("%d calls were in flight at once, want at most 64", c.peak)
	}
}

func TestTurnsAreInOrderOfArrival(t *testing.T) {
	c := start(t)
	c.now.Store(time.Now().UnixMicro())
	l := newLimiter(c, "k", hourly, 1)
	drain(t, l, 1)
	ctx, cancel := context.WithCancelCause(t.Context())
	errs := make(chan error)
	for ahead := 1; ahead <= 3; ahead++ {
		go func() { errs <- l.Wait(ctx) }()
		eventually(t, "it is waiting", func() bool { return l.Waiting() == ahead })
		// A newcomer's turn is behind all of those, and being refused leaves no trace.
		if err := l.Wait(within(t, time.Duration(ahead+1)*time.Hour-time.Minute)); !errors.Is(err, limit.ErrDeadline) {
			t.Fatalf("behind %d got %v, want a refusal", ahead, err)
		}
	}
	cause := errors.New("shutting down")
	cancel(cause)
	for range 3 {
		if err := <-errs; !errors.Is(err, context.Canceled) || !errors.Is(err, cause) {
			t.Errorf("got %v, want Canceled and its cause", err)
		}
	}
	if got := tokens(t, c, "k"); got != -1 {
		t.Errorf("the bucket is at %v, want only the first turn reserved", got)
	}
}

func TestBucketFollowsTheClockOfRedis(t *testing.T) {
	c := start(t)
	c.now.Store(time.Now().AddDate(5, 0, 0).UnixMicro())
	l := newLimiter(c, "k", hourly, 3)
	drain(t, l, 3)
	c.advance(2*time.Hour + time.Second)
	drain(t, l, 2)
	c.advance(1000 * time.Hour)
	drain(t, l, 3)
	c.advance(-10 * time.Hour)
	drain(t, l, 0)
}

func TestExtremeRates(t *testing.T) {
	c := start(t)
	limittest.Admit(t, newLimiter(c, "unlimited", rate.Inf, 0), 100)
	limittest.Admit(t, newLimiter(c, "fast", 1e300, 1), 100)
	limittest.Admit(t, newLimiter(c, "deep", 1, math.MaxInt), 100)
	drain(t, newLimiter(c, "slow", math.SmallestNonzeroFloat64, 2), 2)
}

func TestBadInputIsAnErrorEvenWithAFallback(t *testing.T) {
	c := start(t)
	long := strings.Repeat("k", 64<<10+1)
	for i, test := range []struct {
		l    retry.RateLimiter
		want string
	}{
		{newLimiter(nil, "k", 1, 1), "client is nil"},
		{newLimiter((*redis.Client)(nil), "k", 1, 1), "client is nil"},
		{newQuota(nil, "k", time.Hour, 1), "client is nil"},
		{newDailyQuota((*redis.ClusterClient)(nil), "k", 1, nil), "client is nil"},
		{newLimiter(c, "k", 0, 1), "must be positive"},
		{newLimiter(c, "k", -1, 1), "must be positive"},
		{newLimiter(c, "k", rate.Limit(math.NaN()), 1), "must be positive"},
		{newLimiter(c, "k", rate.Limit(math.Inf(-1)), 1), "must be positive"},
		{newLimiter(c, "k", rate.Limit(math.Inf(1)), 1), "use rate.Inf"},
		{newLimiter(c, "k", 1, 0), "must be positive"},
		{newLimiter(c, "k", 1, -1), "must be positive"},
		{newQuota(c, "k", 0, 1), "admits nothing"},
		{newLimiter(c, long, 1, 1), "65537 bytes"},
		{newQuota(c, long, time.Hour, 1), "65537 bytes"},
		{new(redislimit.Limiter), "constructor"},
		{new(redislimit.Quota), "constructor"},
	} {
		configure(test.l, rate.NewLimiter(rate.Inf, 0), nil)
		for _, l := range []retry.RateLimiter{test.l, retry.MultiLimiters(test.l)} {
			if err := l.Wait(t.Context()); err == nil || !strings.Contains(err.Error(), test.want) {
				t.Errorf("case %d: got %v, want %q", i, err, test.want)
			}
		}
	}
	if (*redislimit.Limiter)(nil).Wait(t.Context()) == nil || (*redislimit.Quota)(nil).Wait(t.Context()) == nil {
		t.Error("a nil pointer admitted")
	}
	if n := c.calls.Load(); n != 0 {
		t.Errorf("made %d calls", n)
	}
}

func hold(t *testing.T, l *redislimit.Limiter, d time.Duration) {
	limit.GateOf(l).Hold(t.Context(), d)
}

func TestConfirmedRetryAfterHoldsOtherClients(t *testing.T) {
	c := start(t)
	var refusals []time.Time
	throttled := retry.Custom(limittest.RoundTripper(func(*http.Request) (*http.Response, error) {
		refusals = append(refusals, time.Now())
		return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"100"}}, Body: http.NoBody}, nil
	}), newLimiter(c, "k", 1000, 10))
	throttled.Policy.MaxAttempts = 1
	heldFor := func() time.Duration {
		until, _ := c.HGet(t.Context(), "retry:v1:{limiter:k}", "held").Int64()
		return time.Until(time.UnixMicro(until))
	}
	for _, confirms := range []bool{false, true} {
		resp, err := (&http.Client{Transport: throttled}).Get("http://api.test/")
		must(t, err)
		must(t, resp.Body.Close())
		if got := heldFor(); got > 0 != confirms || got > 100*time.Second {
			t.Fatalf("after %d refusals the hold has %v left", len(refusals), got)
		}
	}

	other := connect(t, redis.Options{Addr: c.Options().Addr})
	healthy := &http.Client{Transport: retry.Custom(limittest.RoundTripper(func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	}), newLimiter(other, "k", 1000, 10))}
	get := func(ctx context.Context) error {
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://api.test/", nil)
		_, err := healthy.Do(req)
		return err
	}
	// Those that cannot wait go at once.
	must(t, get(within(t, patient)))
	must(t, get(retry.WithPolicy(t.Context(), retry.Policy{MaxRetryAfter: time.Second})))
	if n := other.calls.Load(); n != 2 {
		t.Errorf("2 requests made %d calls", n)
	}
	ctx, cancel := context.WithCancel(t.Context())
	time.AfterFunc(500*time.Millisecond, cancel)
	if err := get(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the request held until it is cancelled", err)
	}
}

func TestHoldEndsInAPacedRelease(t *testing.T) {
	c := start(t)
	const pause, n = time.Hour, 5
	began := time.Now().Truncate(time.Microsecond)
	c.now.Store(began.UnixMicro())
	l := newLimiter(c, "k", 10, 100)
	hold(t, l, pause)
	hold(t, l, time.Second) // a shorter one changes nothing
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	join := func(n int, wantRelease time.Duration) {
		calls := c.calls.Load() + int64(n)
		for range n {
			wg.Go(func() {
				if _, err := limit.GateOf(l).Wait(ctx, limit.Request{MaxHold: 2 * pause}); !errors.Is(err, context.Canceled) {
					t.Errorf("got %v, want the request held until it is cancelled", err)
				}
			})
		}
		eventually(t, "each has been told when to come back", func() bool { return c.calls.Load() == calls && l.Asking() == 0 })
		release, _ := c.HGet(t.Context(), "retry:v1:{limiter:k}", "release").Int64()
		if got := time.UnixMicro(release).Sub(began) - pause; got != wantRelease {
			t.Errorf("the next would come back %v after the hold, want %v", got, wantRelease)
		}
	}
	join(n, n*100*time.Millisecond)
	join(500, 2100*time.Millisecond) // these may all give up, so their places must not add up
	cancel()
	wg.Wait()
}

func TestHeldRequestGoesWhenTheHoldEnds(t *testing.T) {
	c := start(t)
	const pause = 300 * time.Millisecond
	began := time.Now()
	hold(t, newLimiter(c, "k", 1000, 10), pause)
	must(t, newLimiter(c, "k", 1000, 10).Wait(t.Context()))
	if took := time.Since(began); took < pause || c.calls.Load() > 3 {
		t.Errorf("took %v and %d calls, want at least %v and at most 3", took, c.calls.Load(), pause)
	}
}

func TestSleeperObeysAHoldThatBeganMeanwhile(t *testing.T) {
	c := start(t)
	c.now.Store(time.Now().UnixMicro())
	l := newLimiter(c, "k", 1, 1)
	began := time.Now()
	must(t, l.Wait(t.Context()))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- l.Wait(ctx) }()
	eventually(t, "the turn is reserved", func() bool { return tokens(t, c, "k") == -1 })
	hold(t, newLimiter(c, "k", 1, 1), 100*time.Second)
	go func() { _ = l.Wait(ctx) }() // asks shortly before the sleeper's turn, and hears of the hold
	eventually(t, "it has heard", func() bool { return c.calls.Load() >= 4 && l.Asking() == 0 })
	inTime := time.Since(began) < time.Second // else the sleeper may rightly have left
	eventually(t, "the sleeper wakes", func() bool {
		return len(done) > 0 || c.calls.Load() >= 5
	})
	if len(done) > 0 && inTime {
		t.Errorf("the sleeper left during the hold, with %v", <-done)
	}
}
