package redislimit_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/redislimit"
)

func Example() {
	api := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer api.Close()

	rdb := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})
	defer rdb.Close()

	limiter := redislimit.NewLimiter(rdb, "maps-api", 50, 10) // for the whole fleet
	limiter.Fallback = rate.NewLimiter(5, 1)                  // this process's share
	limiter.OnError = func(err error) { slog.Warn("shared limit", "err", err) }

	quota := redislimit.NewQuota(rdb, "maps-api", time.Hour, 2) // no Fallback: fails closed
	quota.Timeout = 5 * time.Second

	client := &http.Client{Transport: retry.Default(limiter, quota)}

	for range 3 {
		resp, err := client.Get(api.URL)
		if err != nil {
			fmt.Println("quota exceeded:", errors.Is(err, retry.ErrQuotaExceeded))
			continue
		}
		resp.Body.Close()
		fmt.Println(resp.Status)
	}
	// Output:
	// 200 OK
	// 200 OK
	// quota exceeded: true
}

func ExampleNewDailyQuota() {
	rdb := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})
	defer rdb.Close()

	perTenant := retry.PerKey(func(tenant string) retry.RateLimiter {
		quota := redislimit.NewDailyQuota(rdb, "mail:"+tenant, 500, time.UTC)
		quota.Timeout = 5 * time.Second
		return quota
	})
	fmt.Println(perTenant.Wait(retry.WithKey(context.Background(), "acme")))
	// Output: <nil>
}
