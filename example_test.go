package retry_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// flakyServer answers 503 that many times. Then it has one user, at /users/1.
func flakyServer(failures int32) *httptest.Server {
	var requests atomic.Int32
	return httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case requests.Add(1) <= failures:
			w.WriteHeader(http.StatusServiceUnavailable)
		case r.URL.Path == "/users/1":
			fmt.Fprint(w, `{"name": "Ada"}`)
		default:
			w.WriteHeader(http.StatusNotFound)
		}
	}))
}

func ExampleDo() {
	policy := retry.Policy{Base: 10 * time.Millisecond, Max: time.Second, MaxAttempts: 5}

	attempts := 0
	err := retry.Do(context.Background(), policy, func() error {
		if attempts++; attempts < 3 {
			return retry.Retryable(errors.New("busy")) // Do retries only marked errors
		}
		return nil
	})
	fmt.Println(attempts, err)
	// Output: 3 <nil>
}

func ExampleClient_FetchJSON() {
	server := flakyServer(2)
	defer server.Close()

	ctx := context.Background()
	client := retry.NewClient(5, 10) // 5 requests a second, in bursts of 10

	var user struct{ Name string }
	err := client.FetchJSON(ctx, server.URL+"/users/1", &user) // 503, 503, 200
	fmt.Println(user.Name, err)

	err = client.FetchJSON(ctx, server.URL+"/users/2", &user) // 404, not retried
	if status, ok := errors.AsType[*retry.StatusError](err); ok {
		fmt.Println(status.StatusCode)
	}
	// Output:
	// Ada <nil>
	// 404
}

func ExamplePolicy_Execute() {
	policy := retry.NewExponentialBackoffPolicy(retry.Config{MaxAttempts: 5, InitialDelay: 10 * time.Millisecond})

	attempts := 0
	err := policy.Execute(context.Background(), func(context.Context) error {
		if attempts++; attempts == 1 {
			return errors.New("timeout") // Execute retries unmarked errors
		}
		return retry.Unretryable(errors.New("card declined"))
	})
	fmt.Println(attempts, err, errors.Is(err, retry.ErrUnretryable))
	// Output: 2 card declined true
}

func ExampleConfig() {
	var settings struct {
		Retry retry.Config `json:"retry"` // a named field, not an embedded one
	}
	file := `{"retry": {"maxAttempts": 4, "initialDelay": "250ms", "maxDelay": "750ms"}}`
	if err := json.Unmarshal([]byte(file), &settings); err != nil {
		log.Fatal(err)
	}

	policy := retry.NewExponentialBackoffPolicy(settings.Retry)
	fmt.Println(policy.Delay(0), policy.Delay(1), policy.Delay(2))
	// Output: 250ms 500ms 750ms
}

func ExampleClient_FetchAll() {
	server := flakyServer(1)
	defer server.Close()
	urls := []string{server.URL + "/users/1", server.URL + "/users/2"}

	client := retry.NewClient(5, 10)
	for _, result := range client.FetchAll(context.Background(), urls, 8) { // 8 workers, one limiter
		if result.Err != nil {
			fmt.Println(result.Err)
			continue
		}
		fmt.Println(string(result.Body))
	}
	// Output:
	// {"name": "Ada"}
	// HTTP 404 Not Found
}

// A consumer survives transient errors, and stops after five in a row. Each message
// is a call of its own, so a success starts the count afresh.
func Example_consumer() {
	inbox := []string{"first", "", "second"}
	receive := func(context.Context) (message string, err error) {
		if len(inbox) == 0 {
			return "", retry.Unretryable(io.EOF)
		}
		if message, inbox = inbox[0], inbox[1:]; message == "" {
			return "", errors.New("broker unavailable")
		}
		return message, nil
	}

	policy := retry.Policy{Base: 200 * time.Millisecond, Max: 5 * time.Second, MaxAttempts: 5}
	for {
		message, err := retry.ExecuteValue(context.Background(), policy, receive)
		if err != nil {
			fmt.Println("stopped:", err)
			return
		}
		fmt.Println(message)
	}
	// Output:
	// first
	// second
	// stopped: EOF
}

// A connection that lasted for ResetAfter starts the backoff afresh: here the second
// wait would otherwise be 2ms.
func Example_reconnect() {
	policy := retry.Policy{
		Base:        time.Millisecond,
		Jitter:      retry.NoJitter,
		MaxAttempts: retry.Unlimited,
		ResetAfter:  20 * time.Millisecond,
		OnRetry:     func(_ context.Context, e retry.Event) { fmt.Println(e.Err, "- reconnecting in", e.Delay) },
	}

	connections := 0
	err := policy.Execute(context.Background(), func(context.Context) error {
		switch connections++; connections {
		case 1:
			return errors.New("refused")
		case 2:
			time.Sleep(20 * time.Millisecond) // serves for a while
			return errors.New("dropped")
		}
		return nil // a clean shutdown
	})
	fmt.Println(err)
	// Output:
	// refused - reconnecting in 1ms
	// dropped - reconnecting in 1ms
	// <nil>
}

func ExampleDefault() {
	server := flakyServer(0)
	defer server.Close()

	quota := retry.NewQuota(time.Hour, 36000)
	client := &http.Client{Transport: retry.Default(quota, rate.NewLimiter(99, 1))}

	for quota.Remaining() > 1 { // a busy hour
		_ = quota.Wait(context.Background())
	}
	for range 2 {
		resp, err := client.Get(server.URL + "/users/1")
		if errors.Is(err, retry.ErrQuotaExceeded) {
			wait, _ := retry.RetryAfter(err)
			fmt.Println("quota spent for", wait.Round(time.Hour))
			return
		} else if err != nil {
			fmt.Println(err)
			return
		}
		resp.Body.Close()
		fmt.Println(resp.Status)
	}
	// Output:
	// 200 OK
	// quota spent for 1h0m0s
}

// An SDK is a client library for one API.
type SDK struct{ client *http.Client }

// NewSDK lets its user choose the Policy, and logs each retry.
func NewSDK(policy retry.Policy, logger *slog.Logger) *SDK {
	if policy.OnRetry == nil {
		policy.OnRetry = func(ctx context.Context, e retry.Event) { logger.WarnContext(ctx, "retrying", "retry", e) }
	}
	return &SDK{&http.Client{Transport: &retry.Transport{Policy: policy}}}
}

// UserName fetches the name of the user at url.
func (s *SDK) UserName(ctx context.Context, url string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	resp, err := s.client.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if err := retry.CheckResponse(resp); err != nil {
		return "", err
	}
	var user struct{ Name string }
	err = json.NewDecoder(resp.Body).Decode(&user)
	return user.Name, err
}

// withoutTime keeps the examples' logs the same on every run.
func withoutTime(_ []string, a slog.Attr) slog.Attr {
	if a.Key == slog.TimeKey {
		return slog.Attr{}
	}
	return a
}

// An SDK holds a Transport, takes a Policy from its user, and logs retries.
func Example_sdk() {
	server := flakyServer(1)
	defer server.Close()

	logger := slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{ReplaceAttr: withoutTime}))
	sdk := NewSDK(retry.Policy{Base: 10 * time.Millisecond, Jitter: retry.NoJitter}, logger)
	fmt.Println(sdk.UserName(context.Background(), server.URL+"/users/1"))
	// Output:
	// level=WARN msg=retrying retry.attempt=1 retry.delay=10ms retry.error="HTTP 503 Service Unavailable"
	// Ada <nil>
}

// Workers that share a Pacer find a limit that nobody told them about.
func ExamplePacer() {
	capacity := rate.NewLimiter(200, 10) // known only to the database
	var written atomic.Int32
	write := func() error {
		if !capacity.Allow() {
			return retry.Throttled(errors.New("throughput exceeded"))
		}
		written.Add(1)
		return nil
	}

	policy := retry.Policy{Pacer: new(retry.Pacer), Base: 10 * time.Millisecond, MaxAttempts: retry.Unlimited}
	var workers sync.WaitGroup
	for range 4 {
		workers.Go(func() {
			for range 10 {
				if err := retry.Do(context.Background(), policy, write); err != nil {
					fmt.Println(err)
				}
			}
		})
	}
	workers.Wait()
	fmt.Println(written.Load(), "written")
	// Output: 40 written
}

func ExamplePerKey() {
	limiter := retry.PerKey(func(string) retry.RateLimiter { // under a Transport, the default key is the host
		return retry.MultiLimiters(rate.NewLimiter(10, 5), retry.NewQuota(time.Hour, 2))
	})

	for _, tenant := range []string{"acme", "acme", "acme", "globex"} {
		err := limiter.Wait(retry.WithKey(context.Background(), tenant))
		fmt.Println(tenant, "admitted:", err == nil)
	}
	// Output:
	// acme admitted: true
	// acme admitted: true
	// acme admitted: false
	// globex admitted: true
}

func ExampleNewWeighted() {
	limiter := retry.MultiLimiters(
		rate.NewLimiter(50.0/60, 50),       // 50 requests a minute
		retry.NewWeighted(2000.0/60, 2000), // and 2,000 tokens
	)

	for _, estimate := range []int{1200, 1200, 5000} {
		ctx, settle := retry.WithCost(context.Background(), estimate)
		if err := limiter.Wait(ctx); err != nil {
			fmt.Println(err)
			continue
		}
		fmt.Println("sent")
		settle(400) // the real cost; the refund lets the next call go at once
	}
	// Output:
	// sent
	// sent
	// retry: a cost of 5000 exceeds the burst of 2000, and can never be paid
}

func ExampleNewDailyQuota() {
	pacific, err := time.LoadLocation("America/Los_Angeles")
	if err != nil {
		log.Fatal(err)
	}
	quota := retry.NewDailyQuota(100, pacific)

	for err == nil {
		err = quota.Wait(context.Background())
	}
	if wait, ok := retry.RetryAfter(err); ok {
		fmt.Println("spent until", time.Now().Add(wait).In(pacific).Round(time.Minute).Format("15:04"))
	}
	// Output: spent until 00:00
}

func ExampleTransport_maxInFlight() {
	var active atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		if active.Add(1) > 2 {
			fmt.Println("overloaded")
		}
		time.Sleep(5 * time.Millisecond)
		active.Add(-1)
	}))
	defer server.Close()

	client := &http.Client{Transport: &retry.Transport{MaxInFlight: 2}} // for each host
	var served atomic.Int32
	var callers sync.WaitGroup
	for range 10 {
		callers.Go(func() {
			if resp, err := client.Get(server.URL); err == nil {
				resp.Body.Close() // frees the slot
				served.Add(1)
			}
		})
	}
	callers.Wait()
	fmt.Println(served.Load(), "served")
	// Output: 10 served
}

func ExampleWithPolicy() {
	server := flakyServer(2)
	defer server.Close()
	client := &retry.Client{Policy: retry.Policy{Base: 10 * time.Millisecond}}

	once := retry.WithPolicy(context.Background(), retry.Policy{MaxAttempts: 1})
	_, err := client.Get(once, server.URL+"/users/1")
	fmt.Println(err)

	body, err := client.Get(context.Background(), server.URL+"/users/1")
	fmt.Println(string(body), err)
	// Output:
	// retry: gave up after attempt 1 (no attempts left): HTTP 503 Service Unavailable
	// {"name": "Ada"} <nil>
}

func ExampleTransport_isThrottle() {
	var requests atomic.Int32 // a GraphQL API, which throttles with a 200
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests.Add(1) == 1 {
			fmt.Fprint(w, `{"errors": [{"extensions": {"code": "THROTTLED"}}]}`)
		} else {
			fmt.Fprint(w, `{"data": {"id": 7}}`)
		}
	}))
	defer api.Close()

	transport := &retry.Transport{IsThrottle: func(resp *http.Response) (time.Duration, bool) {
		var answer struct {
			Errors []struct{ Extensions struct{ Code string } }
		}
		err := json.NewDecoder(resp.Body).Decode(&answer) // the caller still gets the whole body
		return 0, err == nil && len(answer.Errors) > 0 && answer.Errors[0].Extensions.Code == "THROTTLED"
	}}
	client := &http.Client{Transport: transport}
	resp, err := client.Post(api.URL, "application/json", strings.NewReader(`{"query": "mutation { create { id } }"}`))
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	_, _ = io.Copy(os.Stdout, resp.Body)
	// Output: {"data": {"id": 7}}
}

// A request can opt out of being repeated.
func ExampleWithPolicy_once() {
	server := flakyServer(1)
	defer server.Close()

	once := retry.WithPolicy(context.Background(), retry.Policy{MaxAttempts: 1})
	req, err := http.NewRequestWithContext(once, http.MethodPut, server.URL+"/users/1", nil)
	if err != nil {
		log.Panic(err)
	}
	resp, err := (&http.Client{Transport: &retry.Transport{}}).Do(req)
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status)
	// Output: 503 Service Unavailable
}

func ExampleTransport_hedgeAfter() {
	var requests atomic.Int32 // the first request meets a backend that is stuck
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) == 1 {
			<-r.Context().Done()
		}
		fmt.Fprint(w, "answered by the second copy")
	}))
	defer api.Close()

	client := &http.Client{Transport: &retry.Transport{HedgeAfter: 50 * time.Millisecond}}
	resp, err := client.Get(api.URL)
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	_, _ = io.Copy(os.Stdout, resp.Body)
	// Output: answered by the second copy
}

// A download that breaks carries on by itself, and StallTimeout makes a silence a break.
func ExampleTransport_stallTimeout() {
	const file = "the first half, and the second"
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Etag", `"v1"`)
		if r.Header.Get("Range") != "" {
			http.ServeContent(w, r, "file.txt", time.Time{}, strings.NewReader(file))
			return
		}
		fmt.Fprint(w, file[:15])
		w.(http.Flusher).Flush()
		<-r.Context().Done() // and then it goes silent
	}))
	defer server.Close()

	client := &http.Client{Transport: &retry.Transport{StallTimeout: 200 * time.Millisecond}}
	resp, err := client.Get(server.URL)
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	if _, err := io.Copy(os.Stdout, resp.Body); err != nil { // asks for the rest when it has to
		log.Panic(err)
	}
	// Output: the first half, and the second
}
