package limit

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/queue"
)

func init() { Register(func(l *rate.Limiter) Gate { return rateGate{limiter: l} }) }

// rateGate is the Gate of a user's *rate.Limiter.
//
// That limiter's own Wait reserves a turn for every waiter, and cannot take one back
// once others are reserved behind it. A crowd that gives up would leave it blocked
// for as long as the crowd would have taken. So waiters stand in a line of ours,
// which reserves only the next few turns, and gives each to whoever is first then.
type rateGate struct {
	Open
	limiter *rate.Limiter
}

const (
	// reserveAhead is how far ahead a line reserves turns beyond its first. Without it,
	// every timer that fires late would cost a fast limiter with a small burst some turns.
	reserveAhead = 50 * time.Millisecond
	// recheckEvery is how often the first waiter looks for new settings. Nothing tells
	// it of a SetLimit, and a turn reserved at a limit of zero never comes.
	recheckEvery = time.Second
)

// lines has the line of each limiter that has waiters. It is global because a
// limiter may be shared by any number of Transports, groups and keys.
var (
	linesMu sync.Mutex // guards the lines as well as the map
	lines   = map[*rate.Limiter]*line{}
)

// A line is the requests that wait for one limiter.
type line struct {
	limiter *rate.Limiter
	waiters queue.Queue
	turns   []*rate.Reservation // earliest first; they belong to no waiter in particular
	rate    rate.Limit          // at which the latest turn was reserved
}

func (g rateGate) Wait(ctx context.Context, _ Request) (*Payment, error) {
	var err error
	switch {
	case ctx.Err() != nil:
		err = ContextError(ctx)
	case g.limiter.Allow(): // a line's reservations keep the bucket empty, so this overtakes nobody
	case g.limiter.Burst() <= 0:
		err = g.limiter.Wait(ctx) // fails at once, and says why
	default:
		err = g.waitInLine(ctx)
	}
	return nil, err
}

func (g rateGate) waitInLine(ctx context.Context) error {
	linesMu.Lock()
	defer linesMu.Unlock()
	l := lines[g.limiter]
	if l == nil {
		l = &line{limiter: g.limiter}
		lines[g.limiter] = l
	}
	defer func() {
		if l.waiters.Len() == 0 {
			l.cancelTurns()
			delete(lines, g.limiter)
		}
	}()
	tokensShort := float64(l.waiters.Len()+1-len(l.turns)) - g.limiter.Tokens()
	if left := clock.Left(ctx); left != clock.Forever && tokensShort > left.Seconds()*float64(g.limiter.Limit()) {
		return ErrDeadline
	}
	_, ok := l.waiters.Wait(ctx, &linesMu, clock.Now(), clock.Never, l.nextTurn)
	if !ok {
		return ContextError(ctx)
	}
	l.turns = l.turns[1:]
	return nil
}

// nextTurn reserves the turns that are due soon, and returns when the first waiter
// may go or should look again.
func (l *line) nextTurn(now clock.Instant) clock.Instant {
	// To give a turn up may lose our place among the limiter's other users, so that
	// is done only for a large gain.
	if len(l.turns) > 0 && l.turns[0].Delay() > recheckEvery && (!l.turns[0].OK() || l.limiter.Limit() > 2*l.rate) {
		l.cancelTurns()
	}
	for n := len(l.turns); n == 0 || n < l.waiters.Len() && l.turns[n-1].Delay() < reserveAhead; n++ {
		l.rate, l.turns = l.limiter.Limit(), append(l.turns, l.limiter.Reserve())
	}
	return now.Add(min(l.turns[0].Delay(), recheckEvery))
}

// cancelTurns gives the turns back, latest first, since only the latest is refunded in full.
func (l *line) cancelTurns() {
	for _, turn := range slices.Backward(l.turns) {
		turn.Cancel()
	}
	l.turns = nil
}

func (g rateGate) KeepFor(lastUsed clock.Instant) time.Duration {
	perSecond, burst := g.limiter.Limit(), float64(g.limiter.Burst())
	refilledSince := clock.Now().Sub(lastUsed).Seconds() * float64(perSecond)
	if perSecond < rate.Inf && g.limiter.Tokens() < burst && refilledSince <= burst {
		return clock.Forever
	}
	return 0
}
