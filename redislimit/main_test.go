package redislimit_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"golang.org/x/time/rate"

	"github.com/retry/retry/redislimit"
	"github.com/retry/retry/redislimit/internal/redistest"
)

// patient is a Timeout that a healthy server meets on the busiest machine.
const patient = 30 * time.Second

// TestMain gives the examples, which cannot skip by themselves, a server.
func TestMain(m *testing.M) {
	logging.Disable()
	flag.Parse()
	if err := runWithServer(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runWithServer(m *testing.M) error {
	if redistest.IsWorker() {
		m.Run()
		return nil
	}
	dir, err := os.MkdirTemp("", "redislimit")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	server, err := redistest.Launch(dir)
	switch {
	case err == nil:
		defer server.Kill()
		err = os.Setenv("REDIS_ADDR", server.Addr)
	case errors.Is(err, redistest.ErrSkip):
		fmt.Println("skipping the examples:", err)
		err = flag.Set("test.skip", "^Example")
	}
	if err == nil {
		m.Run()
	}
	return err
}

// A client counts its script calls, and can lose their replies or set their clock.
type client struct {
	*redis.Client
	calls    atomic.Int64 // not counting those that only found the script missing
	spending atomic.Int64 // those of the calls that would take a turn or charge a quota
	lose     atomic.Int64 // how many more replies of scripts to lose
	now      atomic.Int64 // if set, what TIME says in scripts, in microseconds
}

func connect(t *testing.T, o redis.Options) *client {
	c := new(client)
	o.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		return &lossyConn{Conn: conn, lose: &c.lose}, err
	}
	c.Client = redis.NewClient(&o)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// start returns a client of a server of its own.
func start(t *testing.T) *client {
	t.Parallel()
	return connect(t, redis.Options{Addr: redistest.Start(t).Addr})
}

func (c *client) EvalSha(ctx context.Context, sha string, keys []string, args ...any) *redis.Cmd {
	c.calls.Add(1)
	if args[0] == "take" || args[0] == "charge" {
		c.spending.Add(1)
	}
	if c.now.Load() != 0 {
		cmd := redis.NewCmd(ctx)
		cmd.SetErr(redis.ErrNoScript)
		return cmd
	}
	return c.Client.EvalSha(ctx, sha, keys, args...)
}

func (c *client) Eval(ctx context.Context, script string, keys []string, args ...any) *redis.Cmd {
	if now := c.now.Load(); now != 0 {
		script = strings.Replace(script, "redis.call('TIME')", fmt.Sprintf("{'%d', '%d'}", now/1e6, now%1e6), 1)
	}
	return c.Client.Eval(ctx, script, keys, args...)
}

func (c *client) advance(d time.Duration) { c.now.Add(d.Microseconds()) }

type lossyConn struct {
	net.Conn
	lose   *atomic.Int64
	doomed bool
}

func (c *lossyConn) Write(p []byte) (int, error) {
	if c.doomed = c.lose.Load() > 0 && strings.Contains(string(p), "evalsha"); c.doomed {
		c.lose.Add(-1)
	}
	return c.Conn.Write(p)
}

func (c *lossyConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.doomed {
		_ = c.Close()
		return 0, io.EOF
	}
	return n, err
}

func newLimiter(c redis.UniversalClient, key string, r rate.Limit, burst int) *redislimit.Limiter {
	l := redislimit.NewLimiter(c, key, r, burst)
	l.Timeout = patient
	return l
}

func newQuota(c redis.UniversalClient, key string, d time.Duration, n int) *redislimit.Quota {
	q := redislimit.NewQuota(c, key, d, n)
	q.Timeout = patient
	return q
}

func newDailyQuota(c redis.UniversalClient, key string, n int, loc *time.Location) *redislimit.Quota {
	q := redislimit.NewDailyQuota(c, key, n, loc)
	q.Timeout = patient
	return q
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patient); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until", what)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
