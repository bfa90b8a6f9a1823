package bench

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	avast "github.com/avast/retry-go/v5"
	"github.com/cenkalti/backoff/v7"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// The code of docs/migrating.md, run beside the library that it replaces.

func TestMigratingFromRetryablehttp(t *testing.T) {
	// attempts returns when each was made against a server that always fails.
	attempts := func(wrap func(http.RoundTripper) *http.Client, method string) (at []time.Duration, gotResponse bool) {
		synctest.Test(t, func(t *testing.T) {
			api, start := failingFirst(100), time.Now()
			req, err := http.NewRequest(method, stubURL, strings.NewReader("body"))
			if err != nil {
				t.Fatal(err)
			}
			gotResponse = closeBody(wrap(tripperFunc(func(req *http.Request) (*http.Response, error) {
				at = append(at, time.Since(start))
				return api.RoundTrip(req)
			})).Do(req)) == nil
		})
		return at, gotResponse
	}
	before := func(base http.RoundTripper) *http.Client { return quietRetryablehttp(base).StandardClient() }
	after := func(base http.RoundTripper) *http.Client {
		client := &http.Client{Transport: &retry.Transport{
			Transport: base,
			Policy:    retry.Policy{Base: time.Second, Max: 30 * time.Second, Jitter: retry.NoJitter},
		}}
		return client
	}

	theirs, theirResponse := attempts(before, http.MethodPut)
	ours, ourResponse := attempts(after, http.MethodPut)
	if !slices.Equal(ours, theirs) {
		t.Errorf("our attempts came at %v, theirs at %v", ours, theirs)
	}
	if theirResponse || !ourResponse {
		t.Errorf("the last response was returned: by them %t, by us %t", theirResponse, ourResponse)
	}
	theirs, _ = attempts(before, http.MethodPost)
	ours, _ = attempts(after, http.MethodPost)
	if len(theirs) != peerAttempts || len(ours) != 1 {
		t.Errorf("a POST was sent %d times by them and %d by us", len(theirs), len(ours))
	}
}

func TestMigratingFromBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, failure := t.Context(), errors.New("failed")
		op := func(context.Context) (int, error) { return 0, failure }

		start := time.Now()
		_, theirs := backoff.Retry(ctx, func() (int, error) { return op(ctx) })
		theirTime := time.Since(start)

		policy := retry.Policy{
			Base:        500 * time.Millisecond,
			Multiplier:  1.5,
			Max:         time.Minute,
			Jitter:      retry.EqualJitter,
			MaxAttempts: retry.Unlimited,
			MaxElapsed:  15 * time.Minute,
		}
		value, err := retry.ExecuteValue(ctx, policy, op)

		if value != 0 || !errors.Is(theirs, failure) || !errors.Is(err, failure) || !errors.Is(err, retry.ErrExhausted) {
			t.Errorf("they gave %v, and we gave %d, %v", theirs, value, err)
		}
		for _, took := range []time.Duration{theirTime, time.Since(start) - theirTime} {
			if took < 13*time.Minute || took > 15*time.Minute {
				t.Errorf("gave up after %v, want within one delay of 15m", took)
			}
		}
	})
}

func TestMigratingFromAvast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, failure := t.Context(), errors.New("failed")
		var at []time.Time
		op := func(context.Context) error {
			at = append(at, time.Now())
			return failure
		}
		theirs := avast.New().Do(func() error { return op(ctx) })

		policy := retry.Policy{MaxAttempts: 10, Max: time.Minute, Jitter: retry.NoJitter}
		err := policy.Execute(ctx, op)

		if len(at) != 20 || !errors.Is(theirs, failure) || !errors.Is(err, failure) {
			t.Fatalf("after %d attempts in all, they gave %v and we gave %v", len(at), theirs, err)
		}
		for i := range 9 {
			if theirs, ours := at[i+1].Sub(at[i]), at[i+11].Sub(at[i+10]); theirs < ours || theirs > ours+100*time.Millisecond {
				t.Errorf("delay %d is %v for them and %v for us, want ours plus their jitter", i, theirs, ours)
			}
		}
		at = nil
		if err := retry.Do(ctx, policy, func() error { return op(ctx) }); !errors.Is(err, failure) || len(at) != 1 {
			t.Errorf("our Do gave %v after %d attempts, want an unmarked error to be returned at once", err, len(at))
		}
	})
}

func Example_fromHTTPThrottle() {
	transport := retry.Default(retry.NewQuota(time.Hour, 36000), rate.NewLimiter(99, 1))
	transport.Policy.MaxAttempts = 1
	transport.DisablePacing = true

	api := failingFirst(1)
	transport.Transport = api
	fmt.Println(consume(transport.RoundTrip(stubGet())), "after", api.requests.Load(), "attempt")
	// Output: status 500 after 1 attempt
}
