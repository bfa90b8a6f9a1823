package retry_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
)

var (
	errLoop      = errors.New("it broke")
	errLoopCause = errors.New("shutting down")
)

// loopRun runs a function in a bubble as a subtest.
func loopRun(t *testing.T, name string, f func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, f) })
}

// loopFail runs Execute around a function that always fails with err, and returns
// when each attempt began.
func loopFail(ctx context.Context, p retry.Policy, err error) (starts []time.Duration, _ error) {
	began := time.Now()
	result := p.Execute(ctx, func(context.Context) error {
		starts = append(starts, time.Since(began))
		return err
	})
	return starts, result
}

func loopWantIs(t *testing.T, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Errorf("error %q does not match %q", err, target)
		}
	}
}

func loopWantSeconds(t *testing.T, got []time.Duration, seconds ...time.Duration) {
	t.Helper()
	if !slices.EqualFunc(got, seconds, func(d, s time.Duration) bool { return d == s*time.Second }) {
		t.Errorf("got %v, want %d seconds", got, seconds)
	}
}

// loopListError cannot be compared with ==.
type loopListError []string

func (loopListError) Error() string { return "a list" }

// loopFinalError matches ErrUnretryable without wrapping it.
type loopFinalError struct{}

func (loopFinalError) Error() string        { return "final" }
func (loopFinalError) Is(target error) bool { return target == retry.ErrUnretryable }

func TestWhichErrorsAreRetried(t *testing.T) {
	const never, unmarked, always = "never", "unmarked", "always"
	for name, tt := range map[string]struct {
		err  error
		when string
	}{
		"plain":                     {errLoop, unmarked},
		"uncomparable":              {loopListError{}, unmarked},
		"own timeout":               {context.DeadlineExceeded, unmarked},
		"own cancellation":          {context.Canceled, unmarked},
		"status":                    {&retry.StatusError{StatusCode: 503}, unmarked},
		"Retryable":                 {retry.Retryable(errLoop), always},
		"After":                     {retry.After(time.Second, errLoop), always},
		"Throttled":                 {retry.Throttled(errLoop), always},
		"wrapped mark":              {fmt.Errorf("get: %w", retry.Retryable(errLoop)), always},
		"joined mark":               {errors.Join(errLoop, retry.Retryable(errLoop)), always},
		"Unretryable":               {retry.Unretryable(errLoop), never},
		"Unretryable inside":        {retry.Retryable(retry.Unretryable(errLoop)), never},
		"Unretryable outside":       {retry.Unretryable(retry.Throttled(errLoop)), never},
		"Unretryable joined":        {errors.Join(retry.Retryable(errLoop), retry.Unretryable(errLoop)), never},
		"wraps ErrUnretryable":      {fmt.Errorf("%w: no", retry.ErrUnretryable), never},
		"matches ErrUnretryable":    {retry.Retryable(loopFinalError{}), never},
		"quota":                     {retry.Retryable(retry.ErrQuotaExceeded), never},
		"wraps ErrExhausted":        {fmt.Errorf("get: %w", retry.ErrExhausted), never},
		"ErrExhausted, then a mark": {errors.Join(retry.ErrExhausted, retry.Retryable(errLoop)), never},
		"a mark, then ErrExhausted": {errors.Join(retry.Retryable(errLoop), retry.ErrExhausted), never},
		"ErrExhausted marked again": {retry.Retryable(retry.ErrExhausted), always},
	} {
		loopRun(t, name, func(t *testing.T) {
			check := func(how string, retriesUnmarked bool, call func(func() error) error) {
				calls, want := 0, 1
				if tt.when == always || tt.when == unmarked && retriesUnmarked {
					want = 5
				}
				err := call(func() error { calls++; return tt.err })
				if calls != want {
					t.Errorf("%s made %d attempts, want %d", how, calls, want)
				}
				if want > 1 {
					loopWantIs(t, err, retry.ErrExhausted)
				} else if err.Error() != tt.err.Error() {
					t.Errorf("%s changed the error to %q", how, err)
				}
			}
			for verdict, p := range map[string]retry.Policy{
				"":    {},
				"yes": {RetryIf: func(error) bool { return true }},
				"no":  {RetryIf: func(error) bool { return false }},
			} {
				check("Do "+verdict, verdict == "yes", func(fn func() error) error { return retry.Do(t.Context(), p, fn) })
				check("Execute "+verdict, verdict != "no", func(fn func() error) error {
					return p.Execute(t.Context(), func(context.Context) error { return fn() })
				})
			}
		})
	}
}

func TestMarks(t *testing.T) {
	for name, mark := range map[string]func(error) error{
		"Retryable": retry.Retryable, "Unretryable": retry.Unretryable, "Throttled": retry.Throttled,
		"After": func(err error) error { return retry.After(time.Second, err) },
	} {
		if err := mark(nil); err != nil {
			t.Errorf("%s(nil) = %v", name, err)
		}
		err := mark(errLoop)
		if err.Error() != errLoop.Error() || !errors.Is(err, errLoop) {
			t.Errorf("%s lost the message or the chain: %v", name, err)
		}
		if got := errors.Is(err, retry.ErrUnretryable); got != (name == "Unretryable") {
			t.Errorf("%s matches ErrUnretryable: %v", name, got)
		}
	}
}

func TestRetryAfterOfAnError(t *testing.T) {
	const none = -1
	status := func(code int, h http.Header) error { return &retry.StatusError{StatusCode: code, Header: h} }
	thirty := status(429, http.Header{"Retry-After": {"30"}})
	spent := http.Header{"X-Ratelimit-Remaining": {"0"}, "X-Ratelimit-Reset": {"7"}}
	for name, tt := range map[string]struct {
		err  error
		want time.Duration
	}{
		"nil":               {nil, none},
		"nil status":        {(*retry.StatusError)(nil), none},
		"no delay":          {retry.Throttled(status(429, nil)), none},
		"After":             {fmt.Errorf("get: %w", retry.Retryable(retry.After(time.Second, errLoop))), time.Second},
		"negative After":    {retry.After(-time.Second, errLoop), 0},
		"status":            {thirty, 30 * time.Second},
		"reset":             {status(403, spent), 7 * time.Second},
		"unthrottled reset": {status(404, spent), none},
		"longest of joined": {errors.Join(retry.After(time.Second, errLoop), thirty), 30 * time.Second},
		"longest of nested": {retry.After(time.Second, thirty), 30 * time.Second},
	} {
		if got, ok := retry.RetryAfter(tt.err); ok != (tt.want != none) || got != max(tt.want, 0) {
			t.Errorf("%s: got %v, %v; want %v", name, got, ok, tt.want)
		}
	}
}

func TestLoopSchedule(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var delays []time.Duration
		began := time.Now()
		p := retry.Policy{Base: time.Second, Jitter: retry.NoJitter, OnRetry: func(ctx context.Context, e retry.Event) {
			if delays = append(delays, e.Delay); e.Attempt != len(delays) || !errors.Is(e.Err, errLoop) || ctx != t.Context() {
				t.Errorf("event %d is %+v", len(delays), e)
			}
			time.Sleep(time.Millisecond) // counts towards the backoff
		}}
		starts, err := loopFail(t.Context(), p, errLoop)
		loopWantSeconds(t, starts, 0, 1, 3, 7, 12)
		loopWantSeconds(t, delays, 1, 2, 4, 5)
		loopWantSeconds(t, []time.Duration{time.Since(began)}, 12)
		loopWantIs(t, err, errLoop, retry.ErrExhausted)
		if want := "retry: gave up after attempt 5 (no attempts left): it broke"; err.Error() != want {
			t.Errorf("got %q, want %q", err, want)
		}
	})
}

func TestLoopMaxAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for maxAttempts, want := range map[int]int{0: 5, -2: 5, 1: 1, 2: 2, retry.Unlimited: 500} {
			calls := 0
			err := retry.Do(t.Context(), retry.Policy{MaxAttempts: maxAttempts}, func() error {
				if calls++; calls == 500 {
					return nil
				}
				return retry.Retryable(errLoop)
			})
			if calls != want || (err == nil) != (want == 500) {
				t.Errorf("MaxAttempts %d: %d attempts and %v, want %d", maxAttempts, calls, err, want)
			}
		}
	})
}

func TestLoopKeepsOnlyTheLastResult(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		results := []error{retry.Retryable(errLoopCause), retry.Retryable(errLoop), nil}
		for maxAttempts, want := range map[int]error{2: errLoop, 3: nil} {
			p, calls := retry.Policy{MaxAttempts: maxAttempts}, 0
			fn := func() (int, error) { calls++; return calls, results[calls-1] }
			check := func(value int, err error) {
				t.Helper()
				if calls = 0; value != maxAttempts || !errors.Is(err, want) || errors.Is(err, errLoopCause) {
					t.Errorf("got %d, %v; want %d, %v", value, err, maxAttempts, want)
				}
			}
			check(retry.DoValue(t.Context(), p, fn))
			check(retry.ExecuteValue(t.Context(), p, func(context.Context) (int, error) { return fn() }))
		}
	})
}

type loopPastDeadline struct{ context.Context }

func (loopPastDeadline) Deadline() (time.Time, bool) { return time.Unix(0, 0), true }

func TestLoopContext(t *testing.T) {
	p := retry.Policy{Base: 2 * time.Second, Jitter: retry.NoJitter}
	cancelIn := func(t *testing.T, d time.Duration) context.Context {
		ctx, cancel := context.WithCancelCause(t.Context())
		time.AfterFunc(d, func() { cancel(errLoopCause) })
		synctest.Wait()
		return ctx
	}
	loopRun(t, "ended before the call", func(t *testing.T) {
		starts, err := loopFail(cancelIn(t, 0), p, errLoop)
		loopWantSeconds(t, starts)
		loopWantIs(t, err, context.Canceled, errLoopCause)
	})
	loopRun(t, "ends in a backoff", func(t *testing.T) {
		began := time.Now()
		starts, err := loopFail(cancelIn(t, 3*time.Second), p, errLoop)
		loopWantSeconds(t, append(starts, time.Since(began)), 0, 2, 3)
		loopWantIs(t, err, context.Canceled, errLoopCause, errLoop)
		if errors.Is(err, retry.ErrExhausted) {
			t.Errorf("%q matches ErrExhausted", err)
		}
	})
	for name, echo := range map[string]func(context.Context) error{
		"error":         context.Context.Err,
		"cause":         context.Cause,
		"wrapped error": func(ctx context.Context) error { return fmt.Errorf("dial: %w", ctx.Err()) },
		"marked error":  func(ctx context.Context) error { return retry.Retryable(ctx.Err()) },
	} {
		loopRun(t, "an attempt returns the context's "+name, func(t *testing.T) {
			var last error
			calls := 0
			err := p.Execute(cancelIn(t, 3*time.Second), func(ctx context.Context) error {
				if calls++; calls == 1 {
					return errLoop
				}
				<-ctx.Done()
				last = echo(ctx)
				return last
			})
			loopWantIs(t, err, context.Canceled, errLoopCause, last)
			if errors.Unwrap(last) == nil { // it adds nothing, so it must not hide the real failure
				loopWantIs(t, err, errLoop)
			}
		})
	}
	loopRun(t, "a late success counts", func(t *testing.T) {
		if err := p.Execute(cancelIn(t, time.Second), func(ctx context.Context) error { <-ctx.Done(); return nil }); err != nil {
			t.Error(err)
		}
	})
	loopRun(t, "a wait past the deadline is not begun", func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 6*time.Second)
		defer cancel()
		p, events, began := p, 0, time.Now()
		p.OnRetry = func(context.Context, retry.Event) { events++ }
		starts, err := loopFail(ctx, p, errLoop)
		loopWantSeconds(t, append(starts, time.Since(began)), 0, 2, 2)
		loopWantIs(t, err, context.DeadlineExceeded, errLoop)
		if timeout := (&url.Error{Err: err}).Timeout(); !timeout || events != 1 {
			t.Errorf("Timeout is %v after %d events, want true after 1", timeout, events)
		}
	})
	loopRun(t, "a deadline that never ends its context", func(t *testing.T) {
		starts, err := loopFail(loopPastDeadline{t.Context()}, p, errLoop)
		loopWantSeconds(t, starts, 0)
		loopWantIs(t, err, context.DeadlineExceeded, errLoop)
	})
	loopRun(t, "the deadline's cause", func(t *testing.T) {
		for range 50 { // the attempt and the context end at the same instant, in either order
			ctx, cancel := context.WithTimeoutCause(t.Context(), time.Second, errLoopCause)
			err := p.Execute(ctx, func(context.Context) error { time.Sleep(time.Second); return errLoop })
			cancel()
			loopWantIs(t, err, context.DeadlineExceeded, errLoopCause, errLoop)
		}
	})
}

func TestLoopMaxElapsed(t *testing.T) {
	p := retry.Policy{Base: time.Second, Jitter: retry.NoJitter, MaxAttempts: retry.Unlimited, MaxElapsed: 7 * time.Second}
	loopRun(t, "gives up without waiting", func(t *testing.T) {
		began := time.Now()
		starts, err := loopFail(t.Context(), p, errLoop)
		loopWantSeconds(t, append(starts, time.Since(began)), 0, 1, 3, 7, 7)
		loopWantIs(t, err, retry.ErrExhausted, errLoop)
	})
	loopRun(t, "slow OnRetry", func(t *testing.T) {
		p := p
		p.OnRetry = func(context.Context, retry.Event) { time.Sleep(time.Minute) }
		starts, err := loopFail(t.Context(), p, errLoop)
		loopWantSeconds(t, starts, 0)
		loopWantIs(t, err, retry.ErrExhausted, errLoop)
	})
	loopRun(t, "does not cut an attempt", func(t *testing.T) {
		if err := p.Execute(t.Context(), func(ctx context.Context) error { time.Sleep(time.Hour); return ctx.Err() }); err != nil {
			t.Error(err)
		}
	})
	loopRun(t, "negative or huge", func(t *testing.T) {
		for _, d := range []time.Duration{-1, math.MaxInt64} {
			if starts, _ := loopFail(t.Context(), retry.Policy{MaxElapsed: d}, errLoop); len(starts) != 5 {
				t.Errorf("MaxElapsed %v: %d attempts, want 5", d, len(starts))
			}
		}
	})
}

func TestLoopResetAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var delays []time.Duration
		p := retry.Policy{
			Base: 10 * time.Second, Max: time.Hour, Jitter: retry.NoJitter, MaxAttempts: 3,
			ResetAfter: 10 * time.Second, MaxElapsed: time.Minute,
			OnRetry: func(_ context.Context, e retry.Event) { delays = append(delays, e.Delay) },
		}
		lasts := []time.Duration{0, 0, time.Hour, 0, 10 * time.Second, 9 * time.Second, 0}
		err := p.Execute(t.Context(), func(context.Context) error { time.Sleep(lasts[len(delays)]); return errLoop })
		loopWantSeconds(t, delays, 10, 20, 10, 20, 10, 20)
		loopWantIs(t, err, retry.ErrExhausted, errLoop)
	})
}

func TestLoopServerDelay(t *testing.T) {
	loopRun(t, "is a floor that jitter raises by at most a fifth", func(t *testing.T) {
		starts, _ := loopFail(t.Context(), retry.Policy{MaxAttempts: 300}, retry.After(10*time.Second, errLoop))
		least, most := time.Hour, time.Duration(0)
		for i := range len(starts) - 1 {
			least, most = min(least, starts[i+1]-starts[i]), max(most, starts[i+1]-starts[i])
		}
		if least < 10*time.Second || most > 12*time.Second || most-least < time.Second {
			t.Errorf("waits ran from %v to %v, want 10s to 12s", least, most)
		}
	})
	loopRun(t, "does not shorten the backoff", func(t *testing.T) {
		starts, _ := loopFail(t.Context(), retry.Policy{Base: time.Second, Jitter: retry.NoJitter}, retry.After(3*time.Second, errLoop))
		loopWantSeconds(t, starts, 0, 3, 6, 10, 15)
	})
	loopRun(t, "at MaxRetryAfter", func(t *testing.T) {
		starts, _ := loopFail(t.Context(), retry.Policy{MaxAttempts: 3}, retry.After(2*time.Minute, errLoop))
		loopWantSeconds(t, starts, 0, 120, 240)
	})
	loopRun(t, "the longest possible", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Hour, cancel)
		starts, err := loopFail(ctx, retry.Policy{MaxRetryAfter: math.MaxInt64}, retry.After(math.MaxInt64, errLoop))
		loopWantSeconds(t, starts, 0)
		loopWantIs(t, err, context.Canceled, errLoop)
	})

	const givesUp, backsOff = -1, 1
	for value, want := range map[string]time.Duration{
		"3": 3, "3.0": 3, "Fri, 15 Jan 2027 12:00:30 GMT": 30,
		"0": backsOff, "-5": backsOff, "soon": backsOff, "NaN": backsOff, "1e3": backsOff, "Fri, 15 Jan 2027 11:00:00 GMT": backsOff,
		"121": givesUp, "9223372037": givesUp, "31536000": givesUp, strings.Repeat("9", 400): givesUp, "Sat, 15 Jan 2028 12:00:00 GMT": givesUp,
	} {
		loopRun(t, fmt.Sprintf("Retry-After %.30s", value), func(t *testing.T) {
			status := &retry.StatusError{StatusCode: 503, Header: http.Header{"Retry-After": {value}, "Date": {"Fri, 15 Jan 2027 12:00:00 GMT"}}}
			began := time.Now()
			starts, err := loopFail(t.Context(), retry.Policy{Base: time.Second, Jitter: retry.NoJitter, MaxAttempts: 2}, status)
			loopWantIs(t, err, retry.ErrExhausted, status)
			if want != givesUp {
				loopWantSeconds(t, starts, 0, want)
				return
			}
			loopWantSeconds(t, append(starts, time.Since(began)), 0, 0)
			if d, _ := retry.RetryAfter(err); d <= 2*time.Minute {
				t.Errorf("RetryAfter = %v, want the server's delay", d)
			}
		})
	}
}

func TestNestedLoops(t *testing.T) {
	do := func(p retry.Policy, fn func() error) error { return retry.Do(context.Background(), p, fn) }
	execute := func(p retry.Policy, fn func() error) error {
		return p.Execute(context.Background(), func(context.Context) error { return fn() })
	}
	wrap := func(err error) error { return fmt.Errorf("inner: %w", err) }
	unlimited := retry.Policy{MaxAttempts: retry.Unlimited}
	const succeedsAt = 100
	for name, tt := range map[string]struct {
		outer   func(retry.Policy, func() error) error
		policy  retry.Policy
		between func(error) error
		err     error
		want    int
	}{
		"Do":                     {do, retry.Policy{}, wrap, retry.Retryable(errLoop), 5},
		"Execute":                {execute, retry.Policy{}, wrap, errLoop, 5},
		"RetryIf":                {do, retry.Policy{RetryIf: func(error) bool { return true }}, wrap, errLoop, 5},
		"marked again":           {do, retry.Policy{}, retry.Retryable, errLoop, 25},
		"Unlimited Execute":      {execute, unlimited, wrap, errLoop, succeedsAt},
		"Unlimited Do":           {do, unlimited, wrap, retry.Retryable(errLoop), succeedsAt},
		"Unlimited Do, unmarked": {do, unlimited, wrap, errLoop, 5},
	} {
		loopRun(t, name, func(t *testing.T) {
			calls := 0
			err := tt.outer(tt.policy, func() error {
				err := execute(retry.Policy{}, func() error {
					if calls++; calls == succeedsAt {
						return nil
					}
					return tt.err
				})
				if err != nil {
					return tt.between(err)
				}
				return nil
			})
			if calls != tt.want {
				t.Errorf("%d attempts, want %d; error %v", calls, tt.want, err)
			}
		})
	}
	loopRun(t, "the inner loop ran out of time", func(t *testing.T) {
		calls := 0
		inner := func() error {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			return retry.Do(ctx, retry.Policy{}, func() error { calls++; return retry.After(time.Second, errLoop) })
		}
		loopWantIs(t, do(retry.Policy{}, inner), context.DeadlineExceeded)
		if calls != 1 {
			t.Errorf("Do made %d attempts, want 1", calls)
		}
		calls = 0
		loopWantIs(t, execute(retry.Policy{}, inner), retry.ErrExhausted)
		if calls != 5 {
			t.Errorf("Execute made %d attempts, want 5: to it that is an attempt's own timeout", calls)
		}
	})
}

func TestWithPolicyMergesFieldByField(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var delays []time.Duration
		transport := &retry.Transport{
			Transport: loopDown{}, DisablePacing: true,
			Policy: retry.Policy{Base: time.Hour, Max: time.Hour, MaxAttempts: 9, Jitter: retry.NoJitter},
		}
		ctx := retry.WithPolicy(t.Context(), retry.Policy{
			Base: time.Minute, MaxAttempts: 4,
			OnRetry: func(_ context.Context, e retry.Event) { delays = append(delays, e.Delay) },
		})
		ctx = retry.WithPolicy(retry.WithKey(ctx, "a"), retry.Policy{Base: time.Second, Multiplier: 3})
		loopWantIs(t, benchGet(t, transport)(ctx), retry.ErrExhausted, errLoop)
		loopWantSeconds(t, delays, 1, 3, 9)
	})
}

type loopDown struct{}

func (loopDown) RoundTrip(*http.Request) (*http.Response, error) { return nil, errLoop }

func TestLoopKeepsEveryBound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(2, 2))
		some := func(d time.Duration) time.Duration { return 1 + time.Duration(rng.Int64N(int64(d))) }
		for range 2000 {
			p := retry.Policy{
				Base: some(time.Second), Max: some(3 * time.Second), MaxAttempts: 1 + rng.IntN(8), Jitter: retry.Jitter(rng.IntN(3)),
				MaxElapsed: some(20 * time.Second), MaxRetryAfter: some(10 * time.Second),
			}
			asked, timeout := some(4*time.Second)*time.Duration(rng.IntN(2)), some(20*time.Second)
			ctx, cancel := context.WithTimeout(t.Context(), timeout)
			began := time.Now()
			starts, err := loopFail(ctx, p, retry.After(asked, errLoop))
			cancel()
			last := starts[len(starts)-1]
			ok := len(starts) <= p.MaxAttempts && last <= p.MaxElapsed && last < timeout && time.Since(began) == last &&
				errors.Is(err, errLoop) && errors.Is(err, retry.ErrExhausted) != errors.Is(err, context.DeadlineExceeded)
			for i := range len(starts) - 1 {
				wait := starts[i+1] - starts[i]
				ok = ok && wait >= asked && wait <= max(p.Max, min(asked+asked/5, p.MaxRetryAfter))
			}
			if !ok {
				t.Fatalf("%+v, asked %v, timeout %v: attempts at %v, error %v", p, asked, timeout, starts, err)
			}
		}
	})
}

func TestFirstSuccessAllocatesNothing(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	defer cancel()
	p := retry.Policy{MaxElapsed: time.Hour, OnRetry: func(context.Context, retry.Event) {}}
	busy, sparse, daily := retry.NewQuota(time.Hour, math.MaxInt), retry.NewQuota(1, math.MaxInt), retry.NewDailyQuota(math.MaxInt, nil)
	group := retry.MultiLimiters(busy, retry.PerKey(func(string) retry.RateLimiter { return daily }))
	for name, call := range map[string]func() error{
		"Do":      func() (err error) { return retry.Do(ctx, p, func() error { return err }) },
		"Execute": func() (err error) { return p.Execute(ctx, func(context.Context) error { return err }) },
		"DoValue": func() (err error) {
			_, err = retry.DoValue(ctx, p, func() (int, error) { return 1, err })
			return err
		},
		"ExecuteValue": func() (err error) {
			_, err = retry.ExecuteValue(ctx, p, func(context.Context) (int, error) { return 1, err })
			return err
		},
		"Quota":        func() error { return busy.Wait(ctx) },
		"sparse Quota": func() error { return sparse.Wait(ctx) },
		"daily Quota":  func() error { return daily.Wait(ctx) },
		"MultiLimiter": func() error { return group.Wait(ctx) },
	} {
		var err error
		if allocs := testing.AllocsPerRun(100, func() { err = call() }); allocs != 0 || err != nil {
			t.Errorf("%s: %v allocations, error %v", name, allocs, err)
		}
	}
}

func TestWithPolicyOverridesWithFullJitter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shortest := time.Hour
		rt := httpTransport(loopDown{})
		rt.Policy = retry.Policy{Base: time.Second, Multiplier: 1, MaxAttempts: 100, Jitter: retry.NoJitter}
		rt.Policy.OnRetry = func(_ context.Context, e retry.Event) { shortest = min(shortest, e.Delay) }
		_ = benchGet(t, rt)(retry.WithPolicy(t.Context(), retry.Policy{Jitter: retry.FullJitter}))
		if shortest >= time.Second/2 {
			t.Errorf("the shortest delay was %v", shortest)
		}
	})
}
