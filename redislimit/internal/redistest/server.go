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
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// ErrSkip says that there is no server to test with, and that none is required.
var ErrSkip = errors.New("redis-server is not in PATH; install it to run this test")

// patience bounds every wait for a server.
const patience = 30 * time.Second

// ready matches what a server or a sentinel logs once it listens.
var ready = regexp.MustCompile(`Ready to accept connections|Sentinel ID is`)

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
		must(t, s.awaitReply("CLUSTER INFO", "cluster_state:ok"))
	}
	return addrs
}

// StartReplica starts a replica of primary, and waits until it is in step.
func StartReplica(t testing.TB, primary *Server) *Server {
	t.Helper()
	_, err := primary.do("CONFIG SET repl-diskless-sync-delay 0")
	must(t, err)
	s := Start(t, "--replicaof", "127.0.0.1", primary.port)
	must(t, s.awaitReply("INFO replication", "master_link_status:up"))
	return s
}

// StartSentinel starts a sentinel that watches primary under name, and waits until
// it knows a replica to promote.
func StartSentinel(t testing.TB, name string, primary *Server) *Server {
	t.Helper()
	config := filepath.Join(t.TempDir(), "sentinel.conf")
	text := fmt.Sprintf("sentinel monitor %[1]s 127.0.0.1 %[2]s 1\nsentinel down-after-milliseconds %[1]s 1000\n", name, primary.port)
	must(t, os.WriteFile(config, []byte(text), 0o600))
	s := Start(t, config, "--sentinel")
	must(t, s.awaitReply("SENTINEL REPLICAS "+name, "master-link-status\r\n$2\r\nok"))
	return s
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
	cmd, exited := exec.Command("redis-server", slices.Concat(s.args, []string{
		"--bind", "127.0.0.1", "--port", s.port, "--cluster-port", s.busPort,
		"--dir", s.dir, "--logfile", logPath, "--save", "",
	})...), make(chan struct{})
	if err := cmd.Start(); err != nil {
		return err
	}
	s.cmd, s.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	// The log, unlike a PING, shows that it is this process that has the port.
	if err := s.await(func() bool { return ready.MatchString(log()) }); err != nil {
		s.Kill()
		return fmt.Errorf("%w\n%s", err, log())
	}
	return nil
}

func (s *Server) await(done func() bool) error {
	for timeout := time.After(patience); !done(); {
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

// awaitReply repeats command until its reply contains want.
func (s *Server) awaitReply(command, want string) error {
	return s.await(func() bool {
		reply, _ := s.do(command)
		return strings.Contains(reply, want)
	})
}

// do sends an inline command and returns the raw reply.
func (s *Server) do(command string) (string, error) {
	conn, err := net.DialTimeout("tcp", s.Addr, patience)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := io.WriteString(conn, command+"\r\n"); err != nil {
		return "", err
	}
	_ = conn.(*net.TCPConn).CloseWrite() // so that the server hangs up after its reply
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
