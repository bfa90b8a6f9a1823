//go:build !unix

package redistest

import "testing"

// Freeze skips t.
func (s *Server) Freeze(t testing.TB) (thaw func()) {
	t.Skip("freezing a process needs SIGSTOP")
	return nil
}
