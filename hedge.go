package retry

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"

	"github.com/retry/retry/internal/clock"
)

// hedges reports whether HedgeAfter is set, and two copies of the request can race without harm.
func (c *call) hedges() bool {
	req := c.req
	read := req.Method == http.MethodGet || req.Method == http.MethodHead || req.Method == ""
	return c.hedgeAfter > 0 && read && (req.Body == nil || req.Body == http.NoBody) && req.Header.Get("Upgrade") == ""
}

var errOutrun = errors.New("retry: another copy of the request was answered first")

// A finish is the end of an attempt that was sent in a goroutine of its own.
type finish struct {
	attempt  *attempt
	panicked any // what the inner transport panicked with, or nil
}

// sendHedged sends the latest attempt, and a copy if that is slow. The one whose result
// is to be judged becomes the latest.
func (c *call) sendHedged(ctx context.Context) {
	c.copies.enter()
	defer c.copies.leave()
	first, finishes := c.latest, make(chan finish, 2)
	unanswered, answered := context.WithCancel(ctx)
	defer answered()
	go first.race(finishes, answered)

	// If one of the user's limiters panics, the first attempt is still under way.
	c.latest = nil
	running := []*attempt{first}
	defer func() { abandonRace(running, finishes) }()
	if second := c.admitCopy(unanswered, first); second != nil {
		running = append(running, second)
		c.retrier.pace.count(attempts, 1)
		c.retrier.pace.count(hedges, 1)
		go second.race(finishes, answered)
	}
	for len(running) > 0 && (c.latest == nil || !c.latest.good()) {
		f := <-finishes
		running = slices.DeleteFunc(running, func(a *attempt) bool { return a == f.attempt })
		// Of two bad results, a response says more than an error.
		loser := f.attempt
		if c.latest == nil || c.latest.resp == nil || f.attempt.good() {
			c.latest, loser = f.attempt, c.latest
		}
		if loser != nil {
			loser.Close()
		}
		if f.panicked != nil {
			panic(f.panicked) // in the caller's goroutine, as without hedging
		}
	}
}

// admitCopy returns a copy of first that may be sent now. It returns nil if unanswered ends
// before HedgeAfter and the user's limits let one go, or if none is allowed.
func (c *call) admitCopy(unanswered context.Context, first *attempt) *attempt {
	_ = clock.Sleep(unanswered, clock.Now().Add(c.hedgeAfter), nil)
	// A Transport further in does its own hedging, and may only be waiting.
	if unanswered.Err() != nil || first.Delegated() || !c.retrier.pace.mayHedge() || !c.copies.spend() {
		return nil
	}
	var err error
	if c.waiting, err = c.newAttempt(); err != nil {
		return nil
	}
	if c.hasLimits() {
		err = c.passLimits(unanswered, c.waiting, new(pacing))
	}
	second := c.waiting
	c.waiting = nil
	if err != nil || !c.retrier.pace.mayHedge() {
		second.abandon()
		return nil
	}
	return second
}

func (a *attempt) race(finishes chan<- finish, answered func()) {
	defer func() {
		finishes <- finish{a, recover()}
		answered()
	}()
	a.send()
}

// good reports whether a has a response whose status and headers do not call for a retry.
func (a *attempt) good() bool {
	return a.resp != nil && !judgeStatus(a.resp.StatusCode, a.resp.Header, nil).retry
}

// abandonRace cancels the attempts that are still running, and closes each when it finishes.
func abandonRace(running []*attempt, finishes <-chan finish) {
	for _, a := range running {
		a.Abort(errOutrun)
		go func() { (<-finishes).attempt.Close() }()
	}
}

const (
	// attemptsPerCopy keeps the copies within a tenth, although the first is given in advance.
	attemptsPerCopy = 11
	// savedCopies is how many can be saved up, beyond the share of the attempts that overlap.
	// It is small, so that a service that turns slow does not get a burst of them.
	savedCopies = 10
)

// A hedgeBudget is how many copies a Transport may still send. The zero value has one.
type hedgeBudget struct {
	mu       sync.Mutex
	credit   int // in attempts; it is negative while the first copy is being paid for
	underWay int
	peak     int // the most that have been under way since none was
}

// enter counts an attempt that could be hedged, until leave is called.
func (b *hedgeBudget) enter() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.underWay == 0 {
		b.peak = 0
	}
	b.underWay++
	b.peak = max(b.peak, b.underWay)
	b.credit = min(b.credit+1, savedCopies*attemptsPerCopy+b.peak)
}

func (b *hedgeBudget) leave() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.underWay--
}

// spend pays for a copy, and reports whether it could.
func (b *hedgeBudget) spend() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.credit <= 0 {
		return false
	}
	b.credit -= attemptsPerCopy
	return true
}
