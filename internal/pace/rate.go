package pace

import (
	"math"
	"time"

	"github.com/retry/retry/internal/clock"
)

type rate struct {
	limit    float64 // attempts a second; zero when not pacing
	base     float64
	progress float64
	quiet    float64 // share of a full cycle
	period   time.Duration
	next     time.Duration
	takenAt  time.Duration
	gap      float64
	kind Kind

	cut        uint64
	mark       ticket
	missed     int
	lastNumber uint64
	streak     int
	stallAt    time.Duration
	paused    bool
	stalled bool
	fresh bool
	early int

	evidence evidence
	recovered       uint64

	recent   float64
	recentAt time.Duration
}

var (
	Cycle     = 6.5
	CycleReqs = 90.0
	Margin    = 0.01
	Rise      = 0.04
	Steep     = 10.0
	Doubling  = 3.0
	MinQuiet  = 0.04
	Spread    = 1.3
	Floor = 0.55
	Unsure = 0.25
	Over = 1.3
	Grow = 2.0
	Slack = 1.0
	Esc = 2.0
	Opt = 0.5
)

func (r *rate) paced() bool { return r.limit > 0 }

func (r *rate) renumber() { r.cut, r.recovered, r.lastNumber, r.mark.number = 0, 0, 0, 0; r.evidence.restart() }

func (r *rate) drained(waiters int) time.Duration {
	if !r.paced() || r.quiet < 1 {
		return r.next
	}
	return clock.Add(max(r.next, r.takenAt), clock.Seconds(float64(waiters)/r.limit))
}

func (r *rate) take(t *ticket, rtt, now time.Duration) {
	if !r.paced() {
		return
	}
	elapsed := (now - r.takenAt).Seconds()
	r.takenAt = now
	r.gap += (min(elapsed, 100*r.gap) - r.gap) / 4
	t.rate = min(r.limit, 1/r.gap)
	if r.period > 0 {
		r.progress += elapsed / r.period.Seconds()
	} else {
		r.progress += min(elapsed/Cycle, 1/CycleReqs) / r.quiet
	}
	wanted := r.base * math.Exp(Rise*math.Pow(r.progress, Steep))
	r.limit = min(wanted, r.limit*min(1.25, math.Exp2(elapsed/(Doubling*rtt.Seconds()+1e-9))))
	if r.progress > 1 && r.limit*r.gap > 16 || r.limit > 1e9 {
		r.stop()
		return
	}
	gap := clock.Seconds(1 / r.limit)
	if r.paused {
		gap, r.paused = max(gap, rtt*3/2), false
	}
	r.next = max(r.next, now-2*time.Millisecond) + gap
}

func (r *rate) stop() {
	r.evidence.score = 0
	r.evidence.restart()
	*r = rate{evidence: r.evidence, recent: r.recent, recentAt: r.recentAt}
}

func (r *rate) set(base, quiet float64, now time.Duration) {
	r.base, r.limit, r.gap, r.takenAt = base, base, 1/base, now
	r.progress, r.quiet, r.period = 0, quiet, 0
}

func (r *rate) served(t ticket, latest uint64, now time.Duration) {
	if r.stalled && t.number > r.cut {
		period := min(t.sent-r.recentAt, 5*(t.sent-r.stallAt))
		mean := Over * max(r.recent, 1) / max(period.Seconds(), 1e-6)
		if Debug != nil { Debug(now, -1, r.recent, period.Seconds(), mean, r.base) }
		if r.fresh && mean > r.base || !r.fresh && mean < r.base {
			r.set(mean, 1, now)
			r.next = t.sent + clock.Seconds(1/mean)
		}
		if r.recent > 3 && (!r.fresh || r.base == mean) {
			r.period, r.progress, r.takenAt = period, 0, now
		}
		r.stalled, r.fresh, r.recent, r.recentAt = false, false, 0, t.sent
	}
	if age := now - r.recentAt; age > 2*time.Minute && !r.stalled {
		r.recent, r.recentAt = r.recent*time.Minute.Seconds()/age.Seconds(), now-time.Minute
	}
	if r.recent == 0 {
		r.recentAt = t.sent
	}
	r.recent++
	if r.evidence.score > 0 || r.evidence.noise > 0 {
		r.evidence.served()
		if r.recovered == 0 && t.number > r.cut {
			r.recovered = latest
		}
	}
}

type refusal struct {
	ticket
	kind      Kind
	delay     time.Duration
	confirmed bool
}

func (r *rate) accepted(f *refusal) float64 { return float64(f.number)-float64(r.mark.number)-1-float64(r.missed) }

func (r *rate) refused(f refusal, c *Call, s *scope, now time.Duration) {
	if r.paced() && f.kind < r.kind {
		r.missed++
		return
	}
	if !r.paced() && r.evidence.score == 0 {
		r.cut, r.recovered, r.mark, r.missed = s.sent, 0, f.ticket, -1
		r.evidence.restart()
	}
	convinced := r.evidence.refused(f.kind) || f.confirmed
	r.evidence.count(f.ticket)
	if !r.paced() {
		if !convinced || f.kind == Busy && (r.recovered == 0 || f.number <= r.recovered) {
			r.missed++
			return
		}
		mean := r.accepted(&f) / max((f.sent-r.mark.sent+s.rtt).Seconds(), 1e-6)
		r.set(max(1/c.Base.Seconds(), mean), MinQuiet, now)
		r.evidence.futile(f.ticket)
		r.kind, r.cut, r.mark, r.missed, r.lastNumber = f.kind, s.sent, f.ticket, 0, f.number
		r.streak, r.stallAt, r.stalled, r.fresh = 1, f.sent, f.delay > 0, true
		r.next = now + clock.Seconds(1/r.base)
		return
	}
	r.kind = f.kind
	r.stalled = r.stalled || f.confirmed
	if f.forced {
		r.evidence.restart()
	}
	if f.number <= r.cut || !convinced && r.evidence.noise > tolerated/10 {
		r.lastNumber = max(r.lastNumber, f.number)
		if f.number > r.mark.number {
			if r.streak == 1 && f.number <= r.cut {
				r.mark, r.missed = f.ticket, 0
			} else {
				r.missed++
			}
		}
		return
	}
	consecutive := f.number == r.lastNumber+1
	r.cut, r.lastNumber = s.sent, f.number
	if consecutive {
		r.streak++
		r.missed++
		if f.kind == Busy && r.streak > 9 {
			r.stop()
			return
		}
		r.stalled = r.stalled || r.streak > 3
		if f.delay == 0 {
			r.next = max(r.next, now+min((now-r.stallAt)/2, c.Max))
			r.paused = true
		}
		return
	}
	n := max(1, r.accepted(&f))
	mean := (n + Opt) / max((f.sent-r.mark.sent).Seconds(), 1e-6) / (1 - r.evidence.noise)
	high := f.rate
	if high == 0 {
		high = r.limit
	}
	quiet := min(1, max(Unsure, r.quiet*Grow))
	if r.progress < 1 {
		r.early++
	} else {
		r.early = 0
		if !r.fresh {
			r.evidence.restart()
			r.evidence.count(f.ticket)
		}
	}
	base := min(mean, high*(1-1/(n+4))) * (1 - min(0.1, Margin*math.Pow(Esc, float64(max(0, r.early-1)))))
	if r.progress > 1 && high > Spread*mean {
		base, quiet = max(high/Spread*0.85, mean), Unsure
		base = min(base, max(math.Sqrt(mean*high), Floor*high))
	}
	if was := r.evidence.futile(f.ticket); was > 0 {
		base, quiet, r.early = was, MinQuiet, 0
	}
	if Debug != nil {
		Debug(now, n, mean, high, r.progress, base, quiet, r.evidence.noise)
	}
	r.set(base, quiet, now)
	r.mark, r.missed, r.streak, r.stallAt, r.fresh = f.ticket, 0, 1, f.sent, false
	r.next = now+clock.Seconds(Slack/base)
}

var Debug func(now time.Duration, v ...float64)
var Knobs = map[string]*float64{"Cycle": &Cycle, "CycleReqs": &CycleReqs, "Margin": &Margin, "Rise": &Rise, "Steep": &Steep, "Doubling": &Doubling, "MinQuiet": &MinQuiet, "Spread": &Spread, "Floor": &Floor, "Unsure": &Unsure, "Over": &Over, "Grow": &Grow, "Slack": &Slack, "Esc": &Esc, "Opt": &Opt, "TrialRefusals": &TrialRefusals, "Slower": &Slower}
