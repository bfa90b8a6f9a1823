package bench

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/retry/retry"
)

// A daemon is a server that tests run on loopback, in the foreground.
type daemon struct {
	program, debianPackage string
	args                   func(dir, configFile string) []string
}

// find returns the program's path. Without it the test skips, unless servers are required.
func (d daemon) find(t *testing.T) string {
	t.Helper()
	for _, name := range []string{d.program, "/usr/sbin/" + d.program} { // sbin is not on every PATH
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	missing := fmt.Sprintf("%s is not installed (on Debian: apt-get install %s)", d.program, d.debianPackage)
	if os.Getenv("RETRY_REQUIRE_SERVERS") == "1" {
		t.Fatal(missing)
	}
	t.Skip(missing)
	return ""
}

// start runs the daemon until the test ends, and returns its URL once it is listening.
// config returns the text of its configuration, given the address to listen on.
func (d daemon) start(t *testing.T, config func(addr string) string) string {
	t.Helper()
	program, dir := d.find(t), t.TempDir()
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	addr := free.Addr().String()
	free.Close()

	configFile := filepath.Join(dir, d.program+".conf")
	if err := os.WriteFile(configFile, []byte(config(addr)), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := exec.CommandContext(t.Context(), program, d.args(dir, configFile)...)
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
		t.Fatalf("%s did not start: %v", d.program, err)
	}
	return "http://" + addr
}

var nginx = daemon{"nginx", "nginx-light", func(dir, configFile string) []string {
	return []string{"-p", dir, "-c", configFile, "-e", "stderr"}
}}

// startNginx returns the URL of an nginx with the given directives in its http block, such
// as a zone, and in its server block, such as a location.
func startNginx(t *testing.T, inHTTP, inServer string) string {
	t.Helper()
	return nginx.start(t, func(addr string) string {
		return fmt.Sprintf(`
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
	%s
	server {
		listen %s;
		%s
	}
}
`, inHTTP, addr, inServer)
	})
}

var haproxy = daemon{"haproxy", "haproxy", func(_, configFile string) []string {
	return []string{"-db", "-f", configFile}
}}

// startHAProxy returns the URL of an HAProxy with the given directives in its frontend.
func startHAProxy(t *testing.T, inFrontend string) string {
	t.Helper()
	return haproxy.start(t, func(addr string) string {
		return fmt.Sprintf(`
global
	nbthread 1
	maxconn 1000
frontend api
	mode http
	timeout client 1m
	bind %s
	%s
`, addr, inFrontend)
	})
}
