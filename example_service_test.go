package retry_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/retry/retry"
)

// With MaxWait, a handler fails at once while its dependency is refusing or down, and can
// tell its own caller when to come back.
func ExamplePolicy_maxWait() {
	dependency := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "1800")
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	defer dependency.Close()

	transport := &retry.Transport{Policy: retry.Policy{MaxWait: 50 * time.Millisecond}}
	client := &retry.Client{HTTP: &http.Client{Transport: transport}}

	handler := func(w http.ResponseWriter, req *http.Request) {
		body, err := client.Get(req.Context(), dependency.URL+"/v1/prices")
		switch {
		case errors.Is(err, retry.ErrOverloaded):
			wait, _ := retry.RetryAfter(err)
			w.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(wait.Seconds()))))
			w.WriteHeader(http.StatusServiceUnavailable)
		case err != nil:
			w.WriteHeader(http.StatusBadGateway)
		default:
			_, _ = w.Write(body)
		}
	}

	shed := 0
	for range 100 {
		w := httptest.NewRecorder()
		handler(w, httptest.NewRequest(http.MethodGet, "/", nil))
		if w.Code == http.StatusServiceUnavailable && w.Header().Get("Retry-After") != "" {
			shed++
		}
	}
	fmt.Println("most calls were shed:", shed > 50)
	fmt.Println("they were never sent:", transport.Stats().Attempts == uint64(100-shed))
	// Output:
	// most calls were shed: true
	// they were never sent: true
}

func ExampleTransport_Stats() {
	var requests atomic.Int64
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests.Add(1) == 1 {
			w.WriteHeader(http.StatusBadGateway)
		}
	}))
	defer server.Close()

	transport := &retry.Transport{}
	resp, err := (&http.Client{Transport: transport}).Get(server.URL) // 502, 200
	if err != nil {
		log.Panic(err)
	}
	resp.Body.Close()

	fmt.Println(transport.Stats())
	// Output: 2 attempts, 1 retries, 0 throttled, 0 gave up, 0 waiting
}

// A Pacer counts every call that shares it, those of Do and Execute too.
func ExamplePacer_Stats() {
	policy := retry.Policy{Base: time.Millisecond, MaxAttempts: 3, Pacer: new(retry.Pacer)}
	err := policy.Execute(context.Background(), func(context.Context) error { return errors.New("no connection") })

	stats := policy.Pacer.Stats()
	fmt.Println(errors.Is(err, retry.ErrExhausted), stats.Attempts, stats.Retries, stats.GaveUp)
	// Output: true 3 2 1
}
