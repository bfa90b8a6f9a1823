package bench

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
)

// nginxConfig answers with empty_gif, because "return" would bypass limit_req.
const nginxConfig = `
daemon off;
master_process off;
pid nginx.pid;
error_log stderr crit;
events { worker_connections 1000; }
http {
	access_log off;
	client_body_temp_path tmp;
	proxy_temp_path tmp;
	fastcgi_temp_path tmp;
	uwsgi_temp_path tmp;
	scgi_temp_path tmp;
	limit_req_zone $binary_remote_addr zone=api:1m rate=%dr/s;
	server {
		listen %s;
		location / { limit_req zone=api %s; empty_gif; }
	}
}
`

func findNginx(t *testing.T) string {
	t.Helper()
	for _, name := range []string{"nginx", "/usr/sbin/nginx"} { // sbin is not on every PATH
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	const missing = "nginx is not installed (on Debian: apt-get install nginx-light)"
	if os.Getenv("RETRY_REQUIRE_SERVERS") == "1" {
		t.Fatal(missing)
	}
	t.Skip(missing)
	return ""
}

// startNginx returns the URL of an nginx that answers 503, with no hint, above its limit.
func startNginx(t *testing.T, perSecond, burst int) string {
	t.Helper()
	nginx, prefix := findNginx(t), t.TempDir()
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	addr := free.Addr().String()
	free.Close()

	allowance := ""
	if burst > 0 {
		allowance = fmt.Sprintf("burst=%d nodelay", burst)
	}
	config := filepath.Join(prefix, "nginx.conf")
	if err := os.WriteFile(config, fmt.Appendf(nil, nginxConfig, perSecond, addr, allowance), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), nginx, "-p", prefix, "-c", config, "-e", "stderr")
	cmd.Stderr = t.Output()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has killed it by then

	patient := retry.Policy{MaxAttempts: retry.Unlimited, Max: 100 * time.Millisecond, MaxElapsed: time.Minute}
	err = patient.Execute(t.Context(), func(context.Context) error {
		conn, err := net.Dial("tcp", addr)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	if err != nil {
		t.Fatal("nginx did not start: ", err)
	}
	return "http://" + addr
}

// TestNginx requires only that nothing is lost. Run it with -v for the figures.
func TestNginx(t *testing.T) {
	for _, c := range []struct {
		name          string
		rate, burst   int
		jobs, workers int
		told          bool // the client is given the rate
		alone         bool // so busy that it would disturb the others' timers
	}{
		{name: "5000-a-second", rate: 5000, burst: 100, jobs: 25000, workers: 16, alone: true},
		{name: "workers", rate: 50, burst: 10, jobs: 1000, workers: 16},
		{name: "workers-no-burst", rate: 50, jobs: 1000, workers: 16},
		{name: "at-once", rate: 50, burst: 10, jobs: 300, workers: 300},
		{name: "at-once-no-burst", rate: 50, jobs: 300, workers: 300},
		{name: "told-the-limit", rate: 50, burst: 10, jobs: 300, workers: 16, told: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			if !c.alone {
				t.Parallel()
			}
			url := startNginx(t, c.rate, c.burst)
			transport := retry.Default()
			if c.told {
				transport = retry.Default(rate.NewLimiter(rate.Limit(c.rate), 1))
			}
			var attempts atomic.Int64
			pool := pooledTransport(t, c.workers)
			transport.Transport = tripperFunc(func(req *http.Request) (*http.Response, error) {
				attempts.Add(1)
				return pool.RoundTrip(req)
			})
			client := &http.Client{Transport: transport}

			start := time.Now()
			completeAll(t, c.jobs, c.workers, func(job int) error {
				return consume(client.Get(url + "/v1/items/" + strconv.Itoa(job)))
			})
			took := time.Since(start).Seconds()
			ideal := float64(c.jobs-c.burst-1) / float64(c.rate) // nginx admits burst+1 at once
			t.Logf("%.1f s, %.2f of the ideal time, %.1f%% extra attempts",
				took, took/ideal, 100*(float64(attempts.Load())/float64(c.jobs)-1))
		})
	}
}
