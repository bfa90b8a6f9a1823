package redislimit

// Asking returns how many requests are about to ask Redis for a turn, or await its reply.
func (l *Limiter) Asking() int {
	l.line.mu.Lock()
	defer l.line.mu.Unlock()
	return l.line.toAsk.Len() + l.line.calls
}

// Waiting returns how many requests are asleep in the line.
func (l *Limiter) Waiting() int {
	l.line.mu.Lock()
	defer l.line.mu.Unlock()
	return l.line.toAsk.Len() + l.line.forTurn.Len()
}
