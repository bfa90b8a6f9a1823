// Package redistest starts Redis servers on loopback, and fleets of processes, for tests.
package redistest

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"
)

// ErrSkip says that there is no server to test with, and that none is required.
var ErrSkip = errors.New("redis-server is not in PATH; install it to run this test")

// patience bounds every wait for a server.
const patience = 30 * time.Second

// A Server is a redis-server process that keeps nothing on disk.
type Server struct {
	Addr string

	dir, port, busPort string
	args               []string
	cmd                *exec.Cmd
	exited             chan struct{}
}

// Launch starts a server that works in dir. The caller kills it. Without a
// redis-server the error is ErrSkip, unless RETRY_REQUIRE_SERVERS is 1.
func Launch(dir string, args ...string) (s *Server, err error) {
	if _, err := exec.LookPath("redis-server"); err != nil {
		if os.Getenv("RETRY_REQUIRE_SERVERS") == "1" {
			return nil, fmt.Errorf("RETRY_REQUIRE_SERVERS is set: %w", err)
		}
		return nil, ErrSkip
	}
	for range 3 { // another process may take a port before the server binds it
		s = &Server{dir: dir, args: args}
		if err = errors.Join(freePort(&s.port), freePort(&s.busPort)); err == nil {
			s.Addr = "127.0.0.1:" + s.port
			if err = s.start(); err == nil {
				return s, nil
			}
		}
	}
	return nil, err
}

// Start launches a server for the length of t, or skips t if there is none.
func Start(t testing.TB, args ...string) *Server {
	t.Helper()
	s, err := Launch(t.TempDir(), args...)
	if errors.Is(err, ErrSkip) {
		t.Skip(err)
	}
	must(t, err)
	t.Cleanup(s.Kill)
	return s
}

// StartCluster starts three nodes that share the slots, and returns their addresses.
func StartCluster(t testing.TB) (addrs []string) {
	t.Helper()
	var nodes []*Server
	for _, slots := range []string{"0 5460", "5461 10922", "10923 16383"} {
		s := Start(t, "--cluster-enabled", "yes")
		_, err := s.do("CLUSTER ADDSLOTSRANGE " + slots)
		must(t, err)
		for _, peer := range nodes {
			_, err = s.do("CLUSTER MEET 127.0.0.1 " + peer.port + " " + peer.busPort)
			must(t, err)
		}
		nodes, addrs = append(nodes, s), append(addrs, s.Addr)
	}
	for _, s := range nodes {
		must(t, s.await(func() bool {
			info, _ := s.do("CLUSTER INFO")
			return strings.Contains(info, "cluster_state:ok")
		}))
	}
	return addrs
}

// Kill ends the server at once, with all its data.
func (s *Server) Kill() {
	_ = s.cmd.Process.Kill()
	<-s.exited
}

// Restart starts a killed server again, empty, at the same address.
func (s *Server) Restart(t testing.TB) {
	t.Helper()
	must(t, s.start())
}

func (s *Server) start() error {
	logPath := filepath.Join(s.dir, "log")
	_ = os.Remove(logPath)
	log := func() string {
		text, _ := os.ReadFile(logPath)
		return string(text)
	}
	cmd, exited := exec.Command("redis-server", append([]string{
		"--bind", "127.0.0.1", "--port", s.port, "--cluster-port", s.busPort,
		"--dir", s.dir, "--logfile", logPath, "--save", "",
	}, s.args...)...), make(chan struct{})
	if err := cmd.Start(); err != nil {
		return err
	}
	s.cmd, s.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	// The log, unlike a PING, shows that it is this process that has the port.
	if err := s.await(func() bool { return strings.Contains(log(), "Ready to accept connections") }); err != nil {
		s.Kill()
		return fmt.Errorf("%w\n%s", err, log())
	}
	return nil
}

func (s *Server) await(ready func() bool) error {
	for timeout := time.After(patience); !ready(); {
		select {
		case <-s.exited:
			return errors.New("redis-server exited")
		case <-timeout:
			return errors.New("redis-server did not get ready")
		case <-time.After(10 * time.Millisecond):
		}
	}
	return nil
}

// do sends an inline command and returns the raw reply. The root module has no Redis client.
func (s *Server) do(command string) (string, error) {
	conn, err := net.DialTimeout("tcp", s.Addr, patience)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := io.WriteString(conn, command+"\r\nQUIT\r\n"); err != nil {
		return "", err
	}
	reply, err := io.ReadAll(conn)
	if strings.HasPrefix(string(reply), "-") {
		return "", fmt.Errorf("%s: %s", command, reply)
	}
	return string(reply), err
}

func freePort(port *string) error {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return err
	}
	*port = strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
	return l.Close()
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
