//go:build unix

package redistest

import (
	"syscall"
	"testing"
)

// Freeze stops the server's process, which leaves its connections open and unanswered.
func (s *Server) Freeze(t testing.TB) (thaw func()) {
	t.Helper()
	must(t, s.cmd.Process.Signal(syscall.SIGSTOP))
	// The signal takes effect later, and until then the server may answer.
	_, err := syscall.Wait4(s.cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
	must(t, err)
	return func() { must(t, s.cmd.Process.Signal(syscall.SIGCONT)) }
}
