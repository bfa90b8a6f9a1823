package redislimit

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/queue"
)

const (
	// reserveAhead is how far ahead a process books: it asks for another turn only once
	// its last is this near. That bounds what it wastes if all its waiters give up, and
	// is long enough to keep the bucket busy over any likely round trip.
	reserveAhead = 250 * time.Millisecond
	// assumedProcesses is how many may be going for the tokens that a reply says are
	// left. If each asked for all of them at once, most would be booked far ahead.
	assumedProcesses = 8
)

// A line is the requests of this process that wait for one Limiter.
//
// Redis cannot take a turn back once later ones are given out. So a request first
// waits here until it is nearly due, and only then asks for a turn. The turn belongs
// to the line: if the request gives up, those behind it move forward, and the one
// that is left without a turn of its own takes the spare and makes no call.
type line struct {
	rate  float64 // turns a second
	burst int

	mu      sync.Mutex
	toAsk   queue.Queue     // the requests that have no turn yet
	calls   int             // to Redis, not yet answered
	forTurn queue.Queue     // the requests that have one, and wait for it to come
	turns   []clock.Instant // sorted: one for each of forTurn, then the spares

	// What the latest reply said. The instants are on the local clock.
	informed  bool          // a turn has been given since the line was last idle
	emptyAt   clock.Instant // when the bucket is, or was, at zero tokens
	askFrom   clock.Instant // the same, but counting only our share of the tokens that are left
	heldUntil clock.Instant
	failure   *failure // set if that call failed
}

// What limiter.lua made of a request for a turn.
const (
	reserved = iota
	tooLate
	held
)

// A detour tells a request that got no turn to sleep, and then join the line again.
type detour struct {
	wait time.Duration
	held bool // the wait is for a hold
}

// takeTurn returns nil and nil when the request may go. It calls ask at most once,
// to send a request for a turn. patience returns the longest hold that the request
// would wait out. If Redis fails, canFallBack says whether the caller wants to know
// at once.
func (l *line) takeTurn(ctx context.Context, ask func() <-chan result, patience func() time.Duration, canFallBack bool) (*detour, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	arrived := clock.Now()
	l.dropPassedSpares(arrived)
	if l.toAsk.Len() == 0 && l.calls == 0 && len(l.turns) == 0 { // what we knew of the bucket is out of date
		l.informed, l.askFrom = false, arrived
	}
	expected := l.earliestTurn(arrived, l.toAsk.Len())
	if err := l.awaitAsking(ctx, arrived, expected); err != nil {
		return nil, err
	}
	switch now := clock.Now(); {
	case l.hasSpare():
	case l.failure == nil || l.failure.at <= arrived:
		if d, err := l.reserve(ctx, ask); d != nil || err != nil {
			return d, err
		}
	case !canFallBack && l.informed && expected > now:
		// One failed call must not fail a whole backlog. Redis may be back by this one's turn.
		return &detour{wait: expected.Sub(now)}, nil
	default: // a call ahead has paid the timeout
		return nil, l.failure.err
	}
	return l.awaitTurn(ctx, patience)
}

// awaitAsking waits until the request has a spare turn, or may ask for one. It
// refuses as soon as the turn is known to be past the deadline. It and the methods
// below need l.mu held, unless they take it.
func (l *line) awaitAsking(ctx context.Context, arrived, expected clock.Instant) error {
	deadline := arrived.Add(clock.Left(ctx))
	late := expected > max(deadline, arrived)
	if !late {
		_, ok := l.toAsk.Wait(ctx, &l.mu, arrived, clock.Never, func(now clock.Instant) clock.Instant {
			l.dropPassedSpares(now)
			late = l.earliestTurn(now, 0) > max(deadline, now)
			switch {
			case late, l.hasSpare(), l.calls == 0 && len(l.turns) == 0:
				return now
			case l.calls == maxCalls:
				return clock.Never
			}
			return l.askFrom.Add(l.timeFor(l.calls) - reserveAhead)
		})
		if !ok {
			return limit.ContextError(ctx)
		}
	}
	if late {
		return limit.ErrDeadline
	}
	return nil
}

// reserve asks Redis for a turn, and returns nil and nil if it has added one to
// l.turns. It unlocks l.mu meanwhile.
func (l *line) reserve(ctx context.Context, ask func() <-chan result) (*detour, error) {
	l.calls++
	l.mu.Unlock()
	answer := ask()
	select {
	case r := <-answer:
		l.mu.Lock()
		return l.record(r)
	case <-ctx.Done():
		go func() { // the turn will be a spare
			r := <-answer
			l.mu.Lock()
			defer l.mu.Unlock()
			_, _ = l.record(r)
		}()
		l.mu.Lock()
		return nil, limit.ContextError(ctx)
	}
}

// record notes the result of a call, and returns what it means for the request that made it.
func (l *line) record(r result) (*detour, error) {
	now := clock.Now()
	l.calls--
	l.toAsk.Wake()
	if r.err != nil {
		l.failure = &failure{now, r.err}
		return nil, r.err
	}
	verdict, wait, hold := r.reply[0], duration(r.reply[1]), duration(r.reply[2])
	l.failure, l.heldUntil = nil, now.Add(hold)
	switch verdict {
	case held:
		return &detour{wait: wait, held: true}, nil
	case tooLate:
		return nil, limit.ErrDeadline
	}
	// The wait is negative if tokens are left: it is how long ago the bucket was empty.
	l.informed, l.emptyAt, l.askFrom = true, max(now.Add(wait), 0), now.Add(max(wait, wait/assumedProcesses))
	l.turns = append(l.turns, now.Add(max(wait, 0)))
	slices.Sort(l.turns)
	if last := l.turns[len(l.turns)-1]; last > now { // perhaps from a later reply, which overtook this one
		l.emptyAt, l.askFrom = last, last
	}
	l.forTurn.Wake()
	return nil, nil //nolint:nilnil // no detour
}

// awaitTurn waits until the request is first, and the first turn has come.
func (l *line) awaitTurn(ctx context.Context, patience func() time.Duration) (*detour, error) {
	defer l.toAsk.Wake()
	now := clock.Now()
	ignoresHold := l.heldUntil.Sub(now) > max(patience(), 0)
	now, ok := l.forTurn.Wait(ctx, &l.mu, now, clock.Never, func(clock.Instant) clock.Instant { return l.turns[0] })
	if !ok {
		return nil, limit.ContextError(ctx)
	}
	l.turns = slices.Delete(l.turns, 0, 1)
	if hold := l.heldUntil.Sub(now); !ignoresHold && hold > 0 && hold <= patience() {
		return &detour{}, nil // a hold began meanwhile, and Redis will say when to come back
	}
	return nil, nil //nolint:nilnil // no detour
}

func (l *line) hasSpare() bool { return len(l.turns) > l.forTurn.Len() }

// dropPassedSpares forgets the turns that came with nobody waiting. Used late, they
// would leave together with others' turns, as a burst above the limit.
func (l *line) dropPassedSpares(now clock.Instant) {
	if l.forTurn.Len() == 0 {
		l.turns = slices.DeleteFunc(l.turns, func(turn clock.Instant) bool { return turn < now })
	}
}

// earliestTurn returns the soonest that a request could go, if this many others
// without a turn are ahead of it. Other processes can only make it later.
func (l *line) earliestTurn(now clock.Instant, ahead int) clock.Instant {
	place := l.forTurn.Len() + l.calls + ahead
	if place < len(l.turns) {
		return l.turns[place]
	}
	needed := place + 1 - len(l.turns)
	ifFull := now.Add(l.timeFor(max(0, needed-l.burst)))
	if !l.informed {
		return ifFull
	}
	return max(ifFull, l.emptyAt.Add(l.timeFor(needed)))
}

// timeFor returns how long the bucket takes to earn n turns.
func (l *line) timeFor(n int) time.Duration { return clock.Seconds(float64(n) / l.rate) }

// hold notes a hold that this process has begun.
func (l *line) hold(d time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.heldUntil = clock.Now().Add(d)
}

// lastTurn returns the instant of the latest turn that the line has, or zero.
func (l *line) lastTurn() clock.Instant {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.turns) == 0 {
		return 0
	}
	return l.turns[len(l.turns)-1]
}
