package redislimit_test

import (
	"crypto/rand"
	"errors"
	mathrand "math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	_ "time/tzdata"

	"github.com/redis/go-redis/v9"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/limit/limittest"
)

func conform(t *testing.T, c redis.UniversalClient) {
	subject := limittest.Subject{
		NewQuota:      func(d time.Duration, n int) retry.RateLimiter { return newQuota(c, rand.Text(), d, n) },
		NewDailyQuota: func(n int, loc *time.Location) retry.RateLimiter { return newDailyQuota(c, rand.Text(), n, loc) },
	}
	for name, run := range limittest.Cases {
		t.Run(name, func(t *testing.T) { run(t, subject) })
	}
}

func TestQuotaConforms(t *testing.T) { conform(t, start(t)) }

func TestQuotaAnswersAsTheLocalOneDoes(t *testing.T) {
	c := start(t)
	const interval, n = time.Hour, 20
	random := mathrand.New(mathrand.NewPCG(1, 2))
	pauses, answers := make([]time.Duration, 600), make([]error, 600)
	synctest.Test(t, func(t *testing.T) {
		local := retry.NewQuota(interval, n)
		for i := range pauses {
			scale := []time.Duration{time.Second, 5 * time.Second, time.Minute, 10 * time.Minute}[random.IntN(4)]
			pauses[i] = time.Duration(random.Int64N(int64(scale))).Truncate(time.Microsecond)
			time.Sleep(pauses[i])
			answers[i] = local.Wait(t.Context())
		}
	})
	c.now.Store(time.Now().UnixMicro())
	q := newQuota(c, "k", interval, n)
	for i, want := range answers {
		c.advance(pauses[i])
		if got := q.Wait(t.Context()); !errors.Is(got, want) {
			t.Fatalf("request %d: got %v, want %v", i, got, want)
		}
	}
}

func TestQuotaStateIsBounded(t *testing.T) {
	c := start(t)
	c.now.Store(time.Now().UnixMicro())
	q := newQuota(c, "k", time.Hour, 1e9)
	for range 2500 {
		c.advance(2 * time.Second)
		must(t, q.Wait(t.Context()))
	}
	const key = "retry:v1:{quota:1h0m0s:k}"
	fields, receipts := c.HLen(t.Context(), key).Val(), c.ZCard(t.Context(), key+":receipts").Val()
	if fields == 0 || fields > 1005 || receipts == 0 || receipts > 23 {
		t.Errorf("kept %d fields and %d receipts, want at most 1005 and those of 45s", fields, receipts)
	}
}

func TestLoweredLimitWaitsForEnoughToExpire(t *testing.T) {
	c := start(t)
	c.now.Store(time.Now().UnixMicro())
	for range 5 {
		must(t, newQuota(c, "k", time.Hour, 5).Wait(t.Context()))
		c.advance(time.Minute)
	}
	if after := limittest.Spend(t, newQuota(c, "k", time.Hour, 2), 0); after != 58*time.Minute {
		t.Errorf("RetryAfter is %v, want 58m", after)
	}
}

func TestRefundGoesToItsOwnBatchOnce(t *testing.T) {
	c := start(t)
	c.now.Store(time.Now().UnixMicro())
	q := newQuota(c, "k", time.Hour, 2)
	steps := limit.GateOf(q)
	receipt, err := steps.Charge(t.Context(), limit.Request{})
	must(t, err)
	c.advance(10 * time.Second)
	limittest.Spend(t, q, 1)
	steps.Refund(t.Context(), receipt)
	steps.Refund(t.Context(), receipt)
	if after := limittest.Spend(t, q, 1); after != time.Hour {
		t.Errorf("RetryAfter is %v, want the full hour of the later charge", after)
	}
}

func TestDailyQuotaFollowsTheClockOfRedis(t *testing.T) {
	c := start(t)
	loc, err := time.LoadLocation("America/Santiago")
	must(t, err)
	for _, skew := range []time.Duration{-23 * time.Hour, 0, 22 * time.Hour} {
		now := time.Now().Add(skew).In(loc)
		c.now.Store(now.UnixMicro())
		q := newDailyQuota(c, skew.String(), 2, loc)
		after := limittest.Spend(t, q, 2)
		if end := now.Add(after); end.Day() == now.Day() || end.Add(-time.Millisecond).Day() != now.Day() {
			t.Errorf("at %v the quota restarts at %v", now, end)
		}
		c.advance(after - time.Microsecond)
		limittest.Spend(t, q, 0)
		if c.advance(time.Microsecond); skew <= 0 {
			limittest.Spend(t, q, 2)
		}
	}
	c.now.Store(time.Now().AddDate(0, 0, 4).UnixMicro())
	if err := newDailyQuota(c, "far", 2, loc).Wait(t.Context()); err == nil || !strings.Contains(err.Error(), "clocks") {
		t.Errorf("got %v, want an error about the clocks", err)
	}
}
