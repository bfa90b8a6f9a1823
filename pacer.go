package retry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/retry/retry/internal/clock"
	"github.com/retry/retry/internal/header"
	"github.com/retry/retry/internal/limit"
	"github.com/retry/retry/internal/pace"
)

// A Pacer is what the callers of one service learn together: which requests it limits,
// how fast it lets them go, and how many retries it can bear. It slows only requests
// like those that were refused, that failed, or whose announced allowance is spent. It
// may delay a first attempt, but fails one only for Policy.MaxWait.
//
// A [Transport] has its own. Set Policy.Pacer to share one between Transports, or
// to pace [Do] and [Policy.Execute], which tell it of errors marked [Throttled] or
// [After] and keep its state apart by [WithKey].
//
// The zero value is ready, and safe for concurrent use. Its memory is bounded, and
// it needs no Close. Do not copy it after first use.
type Pacer struct {
	state  pace.Pacer
	counts counts
}

// A pacing is one call's dealings with a Pacer, and with the counts behind [Stats]. The
// zero value does nothing. For each attempt the loop calls admit, then standAside and
// resume around the user's limiters, and then report or abandon.
type pacing struct {
	pacer  *pace.Pacer
	call   pace.Call
	counts [2]*counts // the Transport's and a shared Pacer's; either may be nil

	counted bool // a Transport above has put the next attempt in the shared Pacer's counts
}

// join has pacer pace a call that is made for key. policy has its defaults filled in.
func (p *pacing) join(pacer *Pacer, policy *Policy, key string) {
	p.pacer, p.counts[1], p.call.Key = &pacer.state, &pacer.counts, key
	p.call.MaxWait, p.call.MaxHold, p.call.MaxBackoff, p.call.Retries = policy.MaxWait, policy.MaxRetryAfter, policy.Max, maxCounted-1
	if policy.MaxAttempts == Unlimited {
		p.call.MaxBackoff = clock.Forever
	} else if policy.MaxAttempts > 0 {
		p.call.Retries = policy.MaxAttempts - 1
	}
}

// admit waits until the next attempt may go, or returns the reason for giving up. A
// retry must leave by the instant startBy, unless that is zero.
func (p *pacing) admit(ctx context.Context, startBy clock.Instant) error {
	if p.pacer == nil || p.call.Admitted() || p.pacer.AdmitAtOnce(&p.call) {
		return nil
	}
	p.count(waiting, 1)
	defer p.count(waiting, -1)
	p.call.StartBy = startBy
	switch err := p.call.Admit(ctx); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return limit.ContextError(ctx)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, ErrOverloaded):
		return err
	default:
		return exhausted(err.Error())
	}
}

// standAside stops counting the admitted attempt as in flight, while it waits for the user's limiters.
func (p *pacing) standAside() {
	if p.pacer != nil {
		p.call.StandAside()
	}
}

// resume reports whether the attempt that stood aside may still go. If not, the loop goes back to admit.
func (p *pacing) resume() bool { return p.pacer == nil || p.call.Resume() }

// report tells the Pacer how the attempt went. The Pacer may know better than the
// response how long to wait, so it can change v.wait.
func (p *pacing) report(v *verdict) pace.Advice {
	if v.outcome == pace.Throttled {
		p.count(throttles, 1)
	}
	if !p.call.Admitted() { // there is no Pacer, or a Transport further in tells it
		return pace.Advice{}
	}
	outcome := outcomeOf(v)
	advice := p.call.Done(&outcome)
	if advice.Refills && v.wait == v.signal.SpentFor && v.signal.Delay == header.Absent {
		v.wait = header.Absent
	}
	if v.ranLong {
		p.call.Restart()
	}
	return advice
}

// abandon ends an attempt that has no verdict. It does nothing if there is no such attempt.
func (p *pacing) abandon() {
	if p.call.Admitted() {
		p.call.Done(&pace.Outcome{})
	}
}

// An offer holds a shared Pacer's admission of an attempt while that is being sent. A
// Transport further in that has the same Pacer takes it, so that the attempt is paced once.
type offer struct {
	pacer *pace.Pacer
	call  pace.Call
	taken atomic.Bool
}

// offer moves the admission to a new offer. Call takeBack after the send.
func (p *pacing) offer() *offer {
	o := &offer{pacer: p.pacer, call: pace.Call{Key: p.call.Key}}
	o.call.TakeOver(&p.call)
	return o
}

// take reports whether o is for this call's Pacer and key, and was still there to be taken.
func (p *pacing) take(o *offer) bool {
	return o != nil && o.pacer == p.pacer && o.call.Key == p.call.Key && !o.taken.Swap(true)
}

// takeOver continues the attempt that a Transport above has offered, if it can.
func (p *pacing) takeOver(o *offer) {
	if p.take(o) {
		p.call.TakeOver(&o.call)
		p.counted = true
	}
}

// takeBack resumes the call's own attempt, unless a Transport further in took it over.
func (p *pacing) takeBack(o *offer) {
	if p.take(o) {
		p.call.TakeOver(&o.call)
	}
}

// mayHedge reports whether a second copy of the attempt under way would do no harm.
func (p *pacing) mayHedge() bool { return p.pacer == nil || p.call.Untroubled() }

func outcomeOf(v *verdict) pace.Outcome {
	o, s := pace.Outcome{Kind: v.outcome}, &v.signal
	if s.Delay != header.Absent || v.wait != s.SpentFor { // a reset is only a hint, and goes below
		o.Delay = max(v.wait, 0)
	}
	switch q := &s.Requests; {
	case s.SpentFor > 0 && (q.Remaining != 0 || s.SpentFor > q.Reset): // tokens or bytes ran out
		o.Allowance = header.Quota{Reset: s.SpentFor}
	case q.Remaining != header.Absent && q.Reset > 0:
		o.Allowance = *q
	}
	return o
}

// Stats is what a [Transport] or [Pacer] has done so far, and is doing now. It holds no
// secrets, and prints readably with %v and with slog.
type Stats struct {
	// Attempts counts what was really sent. Of those, Retries followed a failure, a
	// refusal or a broken body, and Hedges were copies sent for HedgeAfter.
	Attempts, Retries, Hedges uint64
	// Throttled counts the attempts that the server refused for their rate.
	Throttled uint64
	// GaveUp counts the calls that wanted an attempt and could not have it, for any
	// reason but their own cancellation. Overloaded counts those that MaxWait refused.
	GaveUp, Overloaded uint64
	// Waiting is the calls that are held now: by the pace, a limiter, a slot or a backoff.
	Waiting int
	// Paces are the scopes that are holding calls to something now: at most 100, those
	// with the most waiting first.
	Paces []Pace
}

// A Pace is what one scope of requests is being held to.
type Pace struct {
	// Scope describes the requests, as in "POST api.example /v1/channels/*/messages".
	// It shows only the path's segments that are plain words or versions, and no
	// credential, key or query, so several Paces can have the same Scope.
	Scope string
	// Reason is one of these:
	//
	//	rate         a learned Rate
	//	concurrency  a learned MaxInFlight
	//	refused      the server refuses everything, and is probed at Until
	//	allowance    the server announced that nothing remains before Until
	//	failing      the retry budget is spent, or the service is down; it is probed at Until
	Reason      string
	Rate        float64   // a second, or zero
	MaxInFlight int       // or zero
	Until       time.Time // of a hold, or zero
	Waiting     int       // calls in this scope's queue
}

// counts are the numbers in Stats, by the indexes below.
type counts [counters]atomic.Int64

const (
	attempts = iota
	retries
	hedges
	throttles
	gaveUp
	overloaded
	waiting
	counters
)

func (p *pacing) count(counter int, n int64) {
	for _, c := range &p.counts {
		if c != nil {
			c[counter].Add(n)
		}
	}
}

// countAttempt counts an attempt that is leaving.
func (p *pacing) countAttempt() {
	if p.counted {
		p.counts[0][attempts].Add(1)
		p.counted = false
	} else {
		p.count(attempts, 1)
	}
}

// Stats returns the figures for every call that p has paced. It is safe at any time.
func (p *Pacer) Stats() Stats { return p.counts.stats(p) }

// Stats returns the figures for t's own requests, and the Paces of its Pacer. It is safe
// at any time.
func (t *Transport) Stats() Stats {
	if t.Policy.Pacer != nil && !t.DisablePacing {
		return t.pacer.counts.stats(t.Policy.Pacer)
	}
	return t.pacer.Stats()
}

// maxPaces bounds Stats.Paces.
const maxPaces = 100

func (c *counts) stats(p *Pacer) (s Stats) {
	// Each part is read before its whole, so that it is never the greater.
	load := func(counter int) uint64 { return uint64(c[counter].Load()) }
	s.Overloaded, s.Throttled, s.Retries, s.Hedges = load(overloaded), load(throttles), load(retries), load(hedges)
	s.GaveUp, s.Attempts, s.Waiting = load(gaveUp), load(attempts), int(load(waiting))
	for _, status := range p.state.Statuses() {
		s.Paces = append(s.Paces, Pace(status))
	}
	slices.SortFunc(s.Paces, func(a, b Pace) int { return cmp.Or(b.Waiting-a.Waiting, cmp.Compare(a.Scope, b.Scope)) })
	s.Paces = s.Paces[:min(len(s.Paces), maxPaces)]
	return s
}

func (s Stats) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%d attempts, %d retries, %d throttled, %d gave up, %d waiting", s.Attempts, s.Retries, s.Throttled, s.GaveUp, s.Waiting)
	for _, p := range s.Paces {
		text.WriteString("; " + p.String())
	}
	return text.String()
}

// LogValue implements [slog.LogValuer].
func (s Stats) LogValue() slog.Value {
	paces := make([]slog.Attr, len(s.Paces))
	for i, p := range s.Paces {
		paces[i] = slog.String(strconv.Itoa(i), p.String())
	}
	return slog.GroupValue(
		slog.Uint64("attempts", s.Attempts), slog.Uint64("retries", s.Retries), slog.Uint64("hedges", s.Hedges),
		slog.Uint64("throttled", s.Throttled), slog.Uint64("gave_up", s.GaveUp), slog.Uint64("overloaded", s.Overloaded),
		slog.Int("waiting", s.Waiting), slog.GroupAttrs("paces", paces...))
}

func (p Pace) String() string {
	words := []string{p.Scope + ":", p.Reason}
	switch {
	case p.Rate > 0:
		words = append(words, strconv.FormatFloat(math.Round(100*p.Rate)/100, 'f', -1, 64)+"/s")
	case p.MaxInFlight > 0:
		words = append(words, strconv.Itoa(p.MaxInFlight))
	case !p.Until.IsZero():
		words = append(words, "until", p.Until.Format(time.TimeOnly))
	}
	return fmt.Sprintf("%s, %d waiting", strings.Join(words, " "), p.Waiting)
}
