package bench

import (
	"context"
	"encoding/json"
	"errors"
	"expvar"
	"fmt"
	"io"
	"log"
	"log/slog"
	"math"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"golang.org/x/oauth2"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// The code of docs/sdk.md.

// failingFirst answers its first n requests with 500 and the rest with 200.
func failingFirst(n int) *scriptedAPI { return &scriptedAPI{failures: int64(n)} }

type scriptedAPI struct {
	failures int64
	requests atomic.Int64
}

func (s *scriptedAPI) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		defer req.Body.Close()
	}
	w := httptest.NewRecorder()
	if s.requests.Add(1) <= s.failures {
		w.WriteHeader(http.StatusInternalServerError)
	}
	return w.Result(), nil
}

func newSDKClient(base http.RoundTripper, policy retry.Policy) *http.Client {
	return &http.Client{Transport: &retry.Transport{
		Transport:      base,
		Policy:         policy,
		AttemptTimeout: 30 * time.Second,
	}}
}

func Example_config() {
	var settings appSettings
	if err := json.Unmarshal([]byte(`{"retry": {"maxAttempts": 2, "initialDelay": "1ms"}}`), &settings); err != nil {
		log.Fatal(err)
	}
	base := failingFirst(10)

	client := newSDKClient(base, retry.NewExponentialBackoffPolicy(settings.Retry))

	fmt.Println(consume(client.Get(stubURL)), "after", base.requests.Load(), "attempts")
	// Output: status 500 after 2 attempts
}

// countingTokens never gives the same token twice.
type countingTokens struct{ issued int }

func (c *countingTokens) Token() (*oauth2.Token, error) {
	c.issued++
	return &oauth2.Token{AccessToken: "token-" + strconv.Itoa(c.issued)}, nil
}

func Example_oauth2() {
	tokens, api := &countingTokens{}, failingFirst(1)
	base := tripperFunc(func(req *http.Request) (*http.Response, error) {
		fmt.Println(req.Header.Get("Authorization"))
		return api.RoundTrip(req)
	})

	client := &http.Client{Transport: &retry.Transport{
		Transport: &oauth2.Transport{Source: tokens, Base: base},
	}}

	fmt.Println(consume(client.Get(stubURL)))
	// Output:
	// Bearer token-1
	// Bearer token-2
	// <nil>
}

// revokedTokens fails with its error, and counts how often it was asked.
type revokedTokens struct {
	err   error
	asked int
}

func (r *revokedTokens) Token() (*oauth2.Token, error) {
	r.asked++
	return nil, r.err
}

func TestSDKTokenErrorIsRetriedUnlessMarked(t *testing.T) {
	revoked := &oauth2.RetrieveError{ErrorCode: "invalid_grant"}
	for failure, want := range map[error]int{revoked: 5, retry.Unretryable(revoked): 1} {
		synctest.Test(t, func(t *testing.T) {
			tokens := &revokedTokens{err: failure}
			err := consume(newSDKClient(&oauth2.Transport{Source: tokens, Base: failingFirst(0)}, retry.Policy{}).Get(stubURL))
			if !errors.Is(err, revoked) || tokens.asked != want {
				t.Errorf("got %v after %d attempts, want %d", err, tokens.asked, want)
			}
		})
	}
}

func TestSDKTokenErrorRepeatsAPostOnlyIfItsBodyWasClosedUnread(t *testing.T) {
	for body, want := range map[io.Reader]int{strings.NewReader("order"): 5, http.NoBody: 1} {
		synctest.Test(t, func(t *testing.T) {
			tokens := &revokedTokens{err: errors.New("the token endpoint is down")}
			client := newSDKClient(&oauth2.Transport{Source: tokens, Base: failingFirst(0)}, retry.Policy{})
			if err := consume(client.Post(stubURL, "text/plain", body)); !errors.Is(err, tokens.err) || tokens.asked != want {
				t.Errorf("%T: got %v after %d attempts, want %d", body, err, tokens.asked, want)
			}
		})
	}
}

func Example_otelhttp() {
	spans := tracetest.NewSpanRecorder()
	provider := otelhttp.WithTracerProvider(trace.NewTracerProvider(trace.WithSpanProcessor(spans)))
	base := failingFirst(1)

	attempts := otelhttp.NewTransport(base, provider)
	calls := otelhttp.NewTransport(&retry.Transport{Transport: attempts}, provider)

	if err := consume((&http.Client{Transport: calls}).Get(stubURL)); err != nil {
		log.Fatal(err)
	}
	call := spans.Started()[0].SpanContext()
	for _, span := range spans.Ended() {
		fmt.Println("child of the call:", span.Parent().Equal(call), "status:", span.Status().Code)
	}
	// Output:
	// child of the call: true status: Error
	// child of the call: true status: Unset
	// child of the call: false status: Unset
}

func TestSDKLogsAndMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var logged strings.Builder
		logger := slog.New(slog.NewTextHandler(&logged, nil))
		var secondsWaited expvar.Float
		transport := retry.Custom(failingFirst(1), rate.NewLimiter(1, 1))
		transport.Policy = retry.Policy{Base: 250 * time.Millisecond, Jitter: retry.NoJitter}

		transport.Policy.OnRetry = func(ctx context.Context, e retry.Event) {
			logger.WarnContext(ctx, "retrying", "retry", e)
		}
		transport.OnWait = func(_ context.Context, d time.Duration) {
			secondsWaited.Add(d.Seconds())
		}

		if err := consume(transport.RoundTrip(stubGet())); err != nil {
			t.Fatal(err)
		}
		if want := "retry.attempt=1 retry.delay=250ms retry.error="; !strings.Contains(logged.String(), want) {
			t.Errorf("logged %q, want %q in it", &logged, want)
		}
		if retries := transport.Stats().Retries; retries != 1 || secondsWaited.Value() != 0.75 {
			t.Errorf("counted %d retries and %v s in the limiter, want 1 and 0.75", retries, &secondsWaited)
		}
	})
}

// This is why the manual counts retries with Stats, and not in OnRetry.
func TestSDKStatsCountWhatWasSentInAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const calls = 1000
		var backoffs atomic.Uint64
		api := failingFirst(math.MaxInt32)
		transport := &retry.Transport{Transport: api, Policy: retry.Policy{OnRetry: func(context.Context, retry.Event) { backoffs.Add(1) }}}
		doAll(calls, 100, func(int) error { return consume(transport.RoundTrip(stubGet())) })
		sent := uint64(api.requests.Load() - calls)
		if stats := transport.Stats(); stats.Retries != sent || backoffs.Load() <= sent {
			t.Errorf("%d retries were sent; Stats has %d, and OnRetry was called %d times", sent, stats.Retries, backoffs.Load())
		}
	})
}

func TestSDKInVirtualTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := retry.Policy{Base: time.Minute, Max: time.Hour, Jitter: retry.NoJitter}
		client := newSDKClient(failingFirst(2), policy) // a RoundTripper: 500, 500, 200
		start := time.Now()
		resp, err := client.Get("https://api.example/v1/items")
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		if took := time.Since(start); resp.StatusCode != http.StatusOK || took != 3*time.Minute {
			t.Errorf("got %s after %v", resp.Status, took)
		}
	})
}

// This is why the manual asks to turn off an SDK's own retries.
func TestAnotherLibrarysRetriesMultiplyOurs(t *testing.T) {
	for retryMax, want := range map[int]int64{2: 6, 0: 2} {
		synctest.Test(t, func(t *testing.T) {
			api := failingFirst(100)
			outer := quietRetryablehttp(&retry.Transport{Transport: api, Policy: retry.Policy{MaxAttempts: 2}})
			outer.RetryMax = retryMax
			if err := consume(outer.Get(stubURL)); err == nil || api.requests.Load() != want {
				t.Errorf("RetryMax %d: got %v after %d requests, want an error after %d", retryMax, err, api.requests.Load(), want)
			}
		})
	}
}
