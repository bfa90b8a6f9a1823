package redislimit_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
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
	"github.com/retry/retry/redislimit/internal/redistest"
)

// configure also restores the default Timeout, for which a negative one stands too.
func configure(l, fallback retry.RateLimiter, onError func(error)) {
	switch l := l.(type) {
	case *redislimit.Limiter:
		l.Fallback, l.Timeout, l.OnError = fallback, 0, onError
	case *redislimit.Quota:
		l.Fallback, l.Timeout, l.OnError = fallback, -1, onError
	}
}

// An outage breaks a server and returns what mends it.
type outage func(*testing.T, *redistest.Server) (mend func())

var outages = map[string]outage{
	"killed": func(t *testing.T, s *redistest.Server) func() { s.Kill(); return func() { s.Restart(t) } },
	"frozen": func(t *testing.T, s *redistest.Server) func() { return s.Freeze(t) },
}

// eachOutage tests a Limiter and a Quota that have room, on a client that would
// wait for ever.
func eachOutage(t *testing.T, test func(t *testing.T, c *client, l retry.RateLimiter, begin func() (mend func()))) {
	t.Parallel()
	for name, begin := range outages {
		for _, kind := range []string{"limiter", "quota"} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				t.Parallel()
				server := redistest.Start(t)
				c := connect(t, redis.Options{Addr: server.Addr, ReadTimeout: -1, MaxRetries: 1000})
				var l retry.RateLimiter = newLimiter(c, "k", 1, 1e6)
				if kind == "quota" {
					l = newQuota(c, "k", time.Hour, 1e6)
				}
				must(t, l.Wait(t.Context()))
				test(t, c, l, func() func() { return begin(t, server) })
			})
		}
	}
}

func TestOutageFailsClosed(t *testing.T) {
	eachOutage(t, func(t *testing.T, c *client, l retry.RateLimiter, begin func() func()) {
		var heard atomic.Int64
		configure(l, (*rate.Limiter)(nil), func(error) { heard.Add(1) })
		mend, began := begin(), time.Now()
		var wg sync.WaitGroup
		for i := range 200 {
			wg.Go(func() {
				err := []retry.RateLimiter{l, retry.MultiLimiters(l)}[i%2].Wait(t.Context())
				if !errors.Is(err, redislimit.ErrUnavailable) || errors.Is(err, context.DeadlineExceeded) ||
					!strings.Contains(err.Error(), "no answer in 500ms") {
					t.Errorf("got %v, want ErrUnavailable after the default Timeout", err)
				}
			})
		}
		wg.Wait()
		t.Logf("200 callers had their answer in %v, from %d calls", time.Since(began), c.calls.Load()-1)
		if heard.Load() == 0 {
			t.Error("OnError heard nothing")
		}
		mend()
		eventually(t, "Redis admits again", func() bool { return l.Wait(t.Context()) == nil })
	})
}

func TestOutageFallsBackAndReturns(t *testing.T) {
	eachOutage(t, func(t *testing.T, c *client, l retry.RateLimiter, begin func() func()) {
		var heard atomic.Int64
		configure(l, retry.NewQuota(time.Hour, 100), func(error) { heard.Add(1) })
		mend, began := begin(), time.Now()
		limittest.Admit(t, l, 1)
		first := time.Since(began)
		limittest.Admit(t, l, 49)
		limittest.Spend(t, retry.MultiLimiters(l), 50)
		took := time.Since(began)
		t.Logf("the first wait took %v, and the next 100 %v", first, took-first)
		if calls := c.calls.Load() - 1; calls > 1+int64(took/(250*time.Millisecond)) || heard.Load() == 0 {
			t.Errorf("in %v made %d calls, and OnError heard %d", took, calls, heard.Load())
		}
		eventually(t, "a probe has failed", func() bool {
			limittest.Spend(t, l, 0)
			return heard.Load() > 1
		})
		mend()
		began = time.Now()
		eventually(t, "Redis admits again", func() bool { return l.Wait(t.Context()) == nil })
		t.Logf("back on Redis after %v", time.Since(began))
	})
}

func TestOutageIsNoticedByImpatientCallers(t *testing.T) {
	eachOutage(t, func(t *testing.T, _ *client, l retry.RateLimiter, begin func() func()) {
		configure(l, rate.NewLimiter(rate.Inf, 0), nil)
		begin()
		eventually(t, "the fallback admits", func() bool {
			err := l.Wait(within(t, 50*time.Millisecond))
			if err != nil && !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("got %v, want the caller's own deadline", err)
			}
			return err == nil
		})
	})
}

func TestRequestThatDiscoversAnOutageKeepsTheGroupsPromises(t *testing.T) {
	c := start(t)
	must(t, c.Close())
	fallback, bucket := retry.NewQuota(time.Hour, 1), rate.NewLimiter(hourly, 2)
	unaware := func() retry.RateLimiter {
		q := newQuota(c, "k", time.Hour, 100)
		q.Fallback = fallback
		return retry.MultiLimiters(bucket, q)
	}
	limittest.Admit(t, unaware(), 1)
	if limittest.Spend(t, unaware(), 0); bucket.Tokens() < 1 {
		t.Error("the refused request took a token")
	}
}

func TestRefundOutlivesItsContext(t *testing.T) {
	q := newQuota(start(t), "k", time.Hour, 1)
	ctx, cancel := context.WithCancel(t.Context())
	receipt, err := limit.GateOf(q).Charge(ctx, limit.Request{})
	must(t, err)
	cancel()
	limit.GateOf(q).Refund(ctx, receipt)
	eventually(t, "there is room again", func() bool { return q.Wait(t.Context()) == nil })
	limittest.Spend(t, q, 0)
}

func TestErrorReplyIsAnOutage(t *testing.T) {
	for name, args := range map[string][]string{"NOAUTH": {"--requirepass", "test"}, "OOM": {"--maxmemory", "1"}} {
		c := connect(t, redis.Options{Addr: redistest.Start(t, args...).Addr})
		for _, l := range []retry.RateLimiter{newLimiter(c, "k", 1, 1), newQuota(c, "k", time.Hour, 1)} {
			var reply redis.Error
			if err := l.Wait(t.Context()); !errors.Is(err, redislimit.ErrUnavailable) || !errors.As(err, &reply) {
				t.Errorf("%s: got %v, want ErrUnavailable and Redis's reason", name, err)
			}
		}
	}
}

// hourlyPair returns a Limiter and a Quota that each admit n requests in an hour.
func hourlyPair(c redis.UniversalClient, key string, n int) []retry.RateLimiter {
	return []retry.RateLimiter{newLimiter(c, key, hourly, n), newQuota(c, key, time.Hour, n)}
}

func TestServerThatTakesNoWritesStaysOnTheFallback(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct{ begin, mend []any }{
		"READONLY":   {[]any{"REPLICAOF", "127.0.0.1"}, []any{"REPLICAOF", "NO", "ONE"}},
		"NOREPLICAS": {[]any{"CONFIG", "SET", "min-replicas-to-write", 1}, []any{"CONFIG", "SET", "min-replicas-to-write", 0}},
		"OOM":        {[]any{"CONFIG", "SET", "maxmemory", 1}, []any{"CONFIG", "SET", "maxmemory", 0}},
	} {
		t.Run(name, func(t *testing.T) {
			c := start(t)
			if name == "READONLY" {
				_, port, _ := strings.Cut(redistest.Start(t).Addr, ":")
				tt.begin = append(tt.begin, port)
			}
			for _, l := range hourlyPair(c, "k", 1000) {
				var heard atomic.Int64
				configure(l, limittest.Func(func(context.Context) error { return io.EOF }), func(error) { heard.Add(1) })
				must(t, c.Do(t.Context(), tt.begin...).Err())
				spending := c.spending.Load()
				eventually(t, "three calls have failed", func() bool {
					if err := l.Wait(t.Context()); !errors.Is(err, io.EOF) {
						t.Fatalf("got %v, want the Fallback's answer", err)
					}
					return heard.Load() >= 3
				})
				if n := c.spending.Load() - spending; n != 1 {
					t.Errorf("%T: %d callers waited for Redis, want only the first", l, n)
				}
				must(t, c.Do(t.Context(), tt.mend...).Err())
				eventually(t, "Redis admits again", func() bool { return l.Wait(t.Context()) == nil })
			}
		})
	}
}

func TestRingFailsClosed(t *testing.T) {
	t.Parallel()
	live, dying := redistest.Start(t), redistest.Start(t)
	ring := redis.NewRing(&redis.RingOptions{
		Addrs: map[string]string{"live": live.Addr, "dying": dying.Addr}, HeartbeatFrequency: 10 * time.Millisecond, DialerRetries: 1,
	})
	defer ring.Close()
	const keys = 10
	for key := range keys {
		limittest.Admit(t, retry.MultiLimiters(hourlyPair(ring, fmt.Sprint(key, "}{"), 5)...), 4)
	}
	dying.Kill()
	eventually(t, "the Ring has dropped the shard", func() bool { return ring.Len() == 1 })
	type wrapper struct{ *redis.Ring }
	kept, closed := 0, 0
	for key := range keys {
		for _, l := range hourlyPair(wrapper{ring}, fmt.Sprint(key, "}{"), 5) { // as in a process that starts now
			if err := l.Wait(t.Context()); errors.Is(err, redislimit.ErrUnavailable) {
				closed++
			} else if kept++; err != nil || l.Wait(within(t, time.Minute)) == nil {
				t.Errorf("key %d, %T: got %v, want exactly one more request admitted", key, l, err)
			}
		}
	}
	if kept == 0 || closed == 0 {
		t.Errorf("%d limits kept their count and %d failed closed, want some of each", kept, closed)
	}

	empty := redis.NewRing(&redis.RingOptions{})
	defer empty.Close()
	empty.SetAddrs(map[string]string{"live": live.Addr})
	if err := newQuota(empty, "k", time.Hour, 1).Wait(t.Context()); err == nil || !strings.Contains(err.Error(), "Addrs") {
		t.Errorf("a Ring with no Addrs gave %v", err)
	}
}

func TestSentinelFailover(t *testing.T) {
	t.Parallel()
	primary := redistest.Start(t)
	replica := connect(t, redis.Options{Addr: redistest.StartReplica(t, primary).Addr})
	sentinel := redistest.StartSentinel(t, "limits", primary)
	c := redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "limits", SentinelAddrs: []string{sentinel.Addr}})
	defer c.Close()
	limits := hourlyPair(c, "k", 5)
	limittest.Admit(t, retry.MultiLimiters(limits...), 3)
	eventually(t, "the replica has the charges", func() bool {
		return replica.HGet(t.Context(), "retry:v1:{quota:1h0m0s:k}", "used").Val() == "3"
	})
	for _, l := range limits {
		configure(l, limittest.Func(func(context.Context) error { return io.EOF }), nil)
	}

	primary.Kill()
	began := time.Now()
	for _, l := range limits {
		eventually(t, "the new primary admits", func() bool {
			err := l.Wait(t.Context())
			if err != nil && !errors.Is(err, io.EOF) {
				t.Fatalf("got %v, want the Fallback's answer", err)
			}
			return err == nil
		})
	}
	t.Logf("back on Redis after %v", time.Since(began))
	drain(t, newLimiter(replica, "k", hourly, 5), 1)
	limittest.Spend(t, newQuota(replica, "k", time.Hour, 5), 1)
}

func TestOutageLeavesNoGoroutines(t *testing.T) {
	server := redistest.Start(t)
	c := connect(t, redis.Options{Addr: server.Addr, ReadTimeout: -1})
	q := newQuota(c, "k", time.Hour, 1e6)
	must(t, q.Wait(t.Context()))
	q.Timeout = 5 * time.Millisecond
	server.Freeze(t)
	var wg sync.WaitGroup
	for range 100 {
		wg.Go(func() {
			for range 20 {
				_ = q.Wait(t.Context())
			}
		})
	}
	wg.Wait()
	ours := func() int {
		stacks := make([]byte, 16<<20)
		return strings.Count(string(stacks[:runtime.Stack(stacks, true)]), "created by github.com/retry/retry/redislimit.")
	}
	eventually(t, "only those with a connection, and the refunds, are left", func() bool { return ours() <= c.Options().PoolSize+2 })
	must(t, c.Close())
	eventually(t, "none is left", func() bool { return ours() == 0 })
}

func TestChargeThatNobodyWaitedForIsRefunded(t *testing.T) {
	t.Parallel()
	for name, timeout := range map[string]time.Duration{"timed out": 200 * time.Millisecond, "cancelled": patient} {
		t.Run(name, func(t *testing.T) {
			server := redistest.Start(t)
			c := connect(t, redis.Options{Addr: server.Addr, ContextTimeoutEnabled: true})
			must(t, newQuota(c, "k", time.Hour, 2).Wait(t.Context()))
			q := newQuota(c, "k", time.Hour, 2)
			q.Timeout = timeout
			thaw := server.Freeze(t)
			if err := q.Wait(within(t, time.Second)); err == nil {
				t.Fatal("a frozen Redis admitted")
			}
			time.Sleep(500 * time.Millisecond) // for the first refund to fail too
			thaw()
			eventually(t, "the refund is noted", func() bool {
				return c.ZCard(t.Context(), "retry:v1:{quota:1h0m0s:k}:receipts").Val() == 3
			})
			limittest.Spend(t, newQuota(c, "k", time.Hour, 2), 1)
		})
	}
}

// overtaken lets a charge reach Redis only once release is closed.
type overtaken struct {
	*client
	release, landed chan struct{}
}

func (c overtaken) EvalSha(ctx context.Context, sha string, keys []string, args ...any) *redis.Cmd {
	if args[0] == "charge" {
		<-c.release
		defer close(c.landed)
	}
	return c.client.EvalSha(context.WithoutCancel(ctx), sha, keys, args...)
}

func TestChargeThatArrivesAfterItsRefundIsIgnored(t *testing.T) {
	c := overtaken{start(t), make(chan struct{}), make(chan struct{})}
	q := newQuota(c, "k", time.Hour, 1)
	q.Timeout = 200 * time.Millisecond
	if err := q.Wait(t.Context()); !errors.Is(err, redislimit.ErrUnavailable) {
		t.Fatalf("got %v, want ErrUnavailable", err)
	}
	eventually(t, "the refund is noted", func() bool { return c.DBSize(t.Context()).Val() > 0 })
	close(c.release)
	<-c.landed
	limittest.Spend(t, newQuota(c.client, "k", time.Hour, 1), 1)
}

func TestResentScripts(t *testing.T) {
	c := start(t)
	loseReplies := func(during func()) {
		c.lose.Store(3) // go-redis sends a command four times
		if during(); c.lose.Load() != 0 {
			t.Fatal("the script was not sent again")
		}
	}
	l, q := newLimiter(c, "k", hourly, 6), newQuota(c, "k", time.Hour, 3)
	limittest.Admit(t, retry.MultiLimiters(l, q), 1)

	loseReplies(func() { limittest.Admit(t, l, 1) })
	drain(t, l, 1)

	steps := limit.GateOf(q)
	loseReplies(func() { limittest.Admit(t, q, 1) })
	loseReplies(func() { limittest.Admit(t, q, 1) }) // the last, which a second charge would refuse
	limittest.Spend(t, q, 0)

	roomier := newQuota(c, "k", time.Hour, 4)
	receipt, err := limit.GateOf(roomier).Charge(t.Context(), limit.Request{})
	must(t, err)
	loseReplies(func() { steps.Refund(t.Context(), receipt) })
	limittest.Spend(t, roomier, 1)
}

func TestScriptFlush(t *testing.T) {
	c := start(t)
	l, q := newLimiter(c, "k", hourly, 3), newQuota(c, "k", time.Hour, 3)
	limittest.Admit(t, retry.MultiLimiters(l, q), 1)
	must(t, c.ScriptFlush(t.Context()).Err())
	drain(t, l, 2)
	limittest.Spend(t, q, 2)
}

func TestRestartWithoutPersistenceForgetsTheCount(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	q := newQuota(connect(t, redis.Options{Addr: server.Addr}), "k", time.Hour, 3)
	limittest.Spend(t, q, 3)
	server.Kill()
	server.Restart(t)
	limittest.Spend(t, q, 3)
}
