package bench

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/limit/limittest"
	"github.com/retry/retry/redislimit"
	"github.com/retry/retry/redislimit/internal/redistest"
)

const (
	redisOurs  = "redislimit.Limiter"
	redisPeer  = "redis_rate, polled"
	redisQuota = "redislimit.Quota"
	redisGroup = "redislimit.Quota under a Transport or MultiLimiter"
)

// redisLimiter returns the named contender, with a timeout that a busy machine meets.
func redisLimiter(c *redis.Client, name string, perSecond, burst int) retry.RateLimiter {
	limiter := redislimit.NewLimiter(c, name, rate.Limit(perSecond), burst)
	quota := redislimit.NewQuota(c, name, time.Hour, 3600*perSecond)
	limiter.Timeout, quota.Timeout = time.Minute, time.Minute
	return map[string]retry.RateLimiter{
		redisOurs: limiter, redisQuota: quota, redisGroup: retry.MultiLimiters(quota),
		// redis_rate has no Wait, so this sleeps for as long as it is told and asks again.
		redisPeer: limittest.Func(func(ctx context.Context) error {
			for {
				result, err := redis_rate.NewLimiter(c).Allow(ctx, name, redis_rate.Limit{Rate: perSecond, Burst: burst, Period: time.Second})
				if err != nil || result.Allowed > 0 {
					return err
				}
				time.Sleep(result.RetryAfter)
			}
		}),
	}[name]
}

// redisUsage returns the scripts that the server has run, and the CPU seconds it has used.
func redisUsage(t *testing.T, c *redis.Client) (scripts int, cpu float64) {
	info := c.InfoMap(t.Context(), "cpu", "commandstats")
	if err := info.Err(); err != nil {
		t.Fatal(err)
	}
	for _, command := range []string{"cmdstat_eval", "cmdstat_evalsha"} {
		var calls, rejected, failed int
		var ignored float64
		// A command that has not been run has no line, and counts as zero.
		_, _ = fmt.Sscanf(info.Item("Commandstats", command), "calls=%d,usec=%f,usec_per_call=%f,rejected_calls=%d,failed_calls=%d",
			&calls, &ignored, &ignored, &rejected, &failed)
		scripts += calls - failed
	}
	for _, field := range []string{"used_cpu_sys", "used_cpu_user"} {
		seconds, err := strconv.ParseFloat(info.Item("CPU", field), 64)
		if err != nil {
			t.Fatal(err)
		}
		cpu += seconds
	}
	return scripts, cpu
}

func startRedis(t *testing.T) *redis.Client {
	c := redis.NewClient(&redis.Options{Addr: redistest.Start(t).Addr})
	t.Cleanup(func() { _ = c.Close() })
	return c
}

type redisJob struct {
	Addr, Name       string
	PerSecond, Burst int
	Until            time.Time
}

type redisResult struct {
	InTime, Admitted, Failed int64
	LongestWait              time.Duration
}

// saturateRedis has eight goroutines ask for turns until the time is up.
func saturateRedis(j redisJob) (r redisResult) {
	c := redis.NewClient(&redis.Options{Addr: j.Addr})
	defer c.Close()
	l := redisLimiter(c, j.Name, j.PerSecond, j.Burst)
	var mu sync.Mutex
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			for asked := time.Now(); asked.Before(j.Until); asked = time.Now() {
				err := l.Wait(context.Background())
				mu.Lock()
				if err != nil {
					r.Failed++
				} else if r.Admitted++; time.Now().Before(j.Until) {
					r.InTime++
				}
				r.LongestWait = max(r.LongestWait, time.Since(asked))
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	return r
}

// TestRedisFleet runs three processes that all want more than the limit. It asserts
// what holds on any machine, and prints the rest. With -report it runs for longer.
func TestRedisFleet(t *testing.T) {
	if redistest.Worker(t, saturateRedis) {
		return
	}
	const burst = 5
	length, rates := 2*time.Second, []int{50}
	if *reportFlag {
		length, rates = 10*time.Second, []int{50, 1000}
	}
	printHead("Limiter", "Limit a second", "Redis calls per request", "Share of the limit", "Requests per process", "Longest wait")
	for _, perSecond := range rates {
		for _, name := range []string{redisOurs, redisPeer} {
			c := startRedis(t)
			var until time.Time
			fleet := redistest.Fleet[redisResult](t, 3, func() any {
				until = time.Now().Add(length)
				return redisJob{c.Options().Addr, name, perSecond, burst, until}
			})
			var all redisResult
			var each []int64
			for _, r := range fleet() {
				all = redisResult{all.InTime + r.InTime, all.Admitted + r.Admitted, all.Failed + r.Failed, max(all.LongestWait, r.LongestWait)}
				each = append(each, r.InTime)
			}
			slices.Sort(each)
			calls, _ := redisUsage(t, c)
			allowed := burst + float64(perSecond)*length.Seconds()
			if all.Failed > 0 || name == redisOurs && (float64(all.InTime) > allowed || int64(calls) != all.Admitted) {
				t.Errorf("%s: %+v in %d calls, want no more than %v in time and one call each", name, all, calls, allowed)
			}
			printRow(name, strconv.Itoa(perSecond), fmt.Sprintf("%.1f", float64(calls)/float64(all.Admitted)),
				fmt.Sprintf("%.1f%%", 100*float64(all.InTime)/allowed), fmt.Sprintf("%d, %d, %d", each[0], each[1], each[2]),
				all.LongestWait.Round(time.Millisecond).String())
		}
	}
}

// TestRedisCost times one caller who never has to wait, then has 32 load the server
// and reads its CPU time, network handling included.
func TestRedisCost(t *testing.T) {
	n := 1000
	if *reportFlag {
		n = 50000
	}
	printHead("Limiter", "Median latency", "99th percentile", "Redis calls per request", "Redis CPU per request")
	for _, name := range []string{redisOurs, redisPeer, redisQuota, redisGroup} {
		c := startRedis(t)
		l := redisLimiter(c, name, 1000, 1e6)
		latencies := make([]time.Duration, n/5)
		completeAll(t, len(latencies), 1, func(i int) error {
			start := time.Now()
			err := l.Wait(t.Context())
			latencies[i] = time.Since(start).Round(time.Microsecond)
			return err
		})
		slices.Sort(latencies)

		callsBefore, cpuBefore := redisUsage(t, c)
		completeAll(t, n, 32, func(int) error { return l.Wait(t.Context()) })
		calls, cpu := redisUsage(t, c)
		calls, cpu = calls-callsBefore, cpu-cpuBefore
		want := n
		if name == redisGroup {
			want = 2 * n // a check before the other limiters, and a charge after
		}
		if calls != want {
			t.Errorf("%s: %d requests made %d calls, want %d", name, n, calls, want)
		}
		printRow(name, latencies[len(latencies)/2].String(), latencies[len(latencies)*99/100].String(),
			strconv.Itoa(calls/n), fmt.Sprintf("%.0fµs", 1e6*cpu/float64(n)))
	}
}
