package redislimit_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/limit/limittest"
	"github.com/retry/retry/redislimit/internal/redistest"
)

// Releases run side by side during a deployment, on the same keys. So never edit
// this state: a change of format needs a new version in the key, and a way over.
const v1Now = 1800000000123456

var v1 = map[string]map[string]string{
	"retry:v1:{limiter:api}": {"tokens": "1", "at": "1800000000123456", "held": "1800003600123456"},
	"retry:v1:{quota:1h0m0s:api}": {
		"used": "3", "first": "1", "last": "2",
		"1": "1799999940123456 1800003540123456 2",
		"2": "1800000000123456 1800003600123456 1",
	},
}

func TestWritesVersion1(t *testing.T) {
	c := start(t)
	c.now.Store(v1Now - 60e6)
	q, l := newQuota(c, "api", time.Hour, 4), newLimiter(c, "api", hourly, 3)
	limittest.Admit(t, q, 2)
	c.now.Store(v1Now)
	receipt, err := limit.GateOf(q).Charge(t.Context(), limit.Request{})
	must(t, err)
	limittest.Admit(t, l, 2)
	hold(t, l, time.Hour)
	for key, want := range v1 {
		if got := c.HGetAll(t.Context(), key).Val(); !maps.Equal(got, want) {
			t.Errorf("%s is %v, want %v", key, got, want)
		}
	}
	limit.GateOf(q).Refund(t.Context(), receipt)
	got := c.ZRangeWithScores(t.Context(), "retry:v1:{quota:1h0m0s:api}:receipts", 0, -1).Val()
	if want := []redis.Z{{Score: v1Now, Member: fmt.Sprint(-receipt)}, {Score: v1Now, Member: fmt.Sprint(receipt)}}; !slices.Equal(got, want) {
		t.Errorf("the receipts are %v, want %v", got, want)
	}

	now := time.Now().UTC()
	c.now.Store(now.UnixMicro())
	limittest.Admit(t, newDailyQuota(c, "api", 2, nil), 2)
	batch := fmt.Sprint(now.UnixMicro(), now.Truncate(24*time.Hour).Add(24*time.Hour).UnixMicro(), 2)
	want := map[string]string{"used": "2", "first": "1", "last": "1", "1": batch}
	if got := c.HGetAll(t.Context(), "retry:v1:{daily:api}").Val(); !maps.Equal(got, want) {
		t.Errorf("the daily quota is %v, want %v", got, want)
	}
}

func TestReadsVersion1(t *testing.T) {
	c := start(t)
	for key, fields := range v1 {
		must(t, c.HSet(t.Context(), key, fields).Err())
	}
	c.now.Store(v1Now)
	if after := limittest.Spend(t, newQuota(c, "api", time.Hour, 4), 1); after != 59*time.Minute {
		t.Errorf("RetryAfter is %v, want 59m", after)
	}
	drain(t, newLimiter(c, "api", hourly, 3), 1)
}

func TestKeysExpireOnceTheyOweNothing(t *testing.T) {
	c := start(t)
	began := time.Now()
	drain(t, newLimiter(c, "k", hourly, 3), 3)
	hold(t, newLimiter(c, "k", hourly, 3), time.Second)
	hold(t, newLimiter(c, "held", 1, 1), time.Hour)
	limittest.Spend(t, newQuota(c, "k", time.Hour, 1), 1)
	untilMidnight := limittest.Spend(t, newDailyQuota(c, "k", 1, time.FixedZone("morning", (6-began.UTC().Hour())*3600)), 1)
	want := map[string]time.Duration{
		"retry:v1:{limiter:k}":               3 * time.Hour,
		"retry:v1:{limiter:held}":            time.Hour,
		"retry:v1:{quota:1h0m0s:k}":          time.Hour,
		"retry:v1:{quota:1h0m0s:k}:receipts": patient + 15*time.Second,
		"retry:v1:{daily:k}":                 untilMidnight,
		"retry:v1:{daily:k}:receipts":        patient + 15*time.Second,
	}
	if keys := c.Keys(t.Context(), "*").Val(); len(keys) != len(want) {
		t.Errorf("the keys are %q", keys)
	}
	for key, want := range want {
		if got := c.PTTL(t.Context(), key).Val(); (got - want).Abs() > time.Since(began)+5*time.Millisecond {
			t.Errorf("%s expires in %v, want %v", key, got, want)
		}
	}
}

func TestCluster(t *testing.T) {
	t.Parallel()
	addrs := redistest.StartCluster(t)
	c := redis.NewClusterClient(&redis.ClusterOptions{Addrs: addrs})
	defer c.Close()
	// All differ, so none may use another's allowance.
	for _, key := range []string{
		"", "{", "}", "{}", "}{", "{a}", "{a}b", "a", "a}", "a}:receipts", "a:receipts", ":", "a:b", "1h0m0s:a",
		"*", " \r\n", "\x00\xff", "ключ", strings.Repeat("k", 64<<10),
	} {
		drain(t, newLimiter(c, key, hourly, 2), 2)
		limittest.Spend(t, newQuota(c, key, time.Hour, 2), 2)
		limittest.Spend(t, newQuota(c, key, 2*time.Hour, 2), 2)
		limittest.Admit(t, newDailyQuota(c, key, 2, nil), 2)
	}
	for _, addr := range addrs {
		if connect(t, redis.Options{Addr: addr}).DBSize(t.Context()).Val() == 0 {
			t.Errorf("node %s has no keys", addr)
		}
	}
	conform(t, c)
}
