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
	next     time.Duration
	takenAt  time.Duration
	gap      float64

	cut        uint64
	mark       ticket
	missed     int
	lastNumber uint64
	streak     int
	stallAt    time.Duration
	stalled    bool
	window     time.Duration

	evidence, noise float64
	firstNumber     uint64
	recovered       uint64
	early           int
	blockAt         uint64
	block           float64
	peak            float64

	recent   int
	recentAt time.Duration
}

var (
	Cycle     = 6.5
	CycleReqs = 90.0
	Margin    = 0.01
	Rise      = 0.04
	Steep     = 10.0
	Doubling  = 3.0
	Trust     = 60.0
	MinQuiet  = 0.06
	Block     = 6
	Spread    = 0.25
	Floor     = 0.5
)

func (r *rate) paced() bool { return r.limit > 0 }

func (r *rate) renumber() { r.cut, r.firstNumber, r.recovered, r.lastNumber = 0, 0, 0, 0 }

func (r *rate) take(t *ticket, rtt, now time.Duration) {
	if t.rate = 0; !r.paced() {
		return
	}
	elapsed := (now - max(r.takenAt, 0)).Seconds()
	r.takenAt = now
	if r.gap == 0 {
		r.gap, elapsed = 1/r.limit, 0
	}
	r.gap += (elapsed - r.gap) / 4
	t.rate = min(r.limit, 1/r.gap)
	r.progress += min(elapsed/Cycle, 1/CycleReqs) / r.quiet
	wanted := r.base * math.Exp(Rise*math.Pow(r.progress, Steep))
	r.limit = min(wanted, r.limit*min(1.25, math.Exp2(elapsed/(Doubling*rtt.Seconds()+1e-9))))
	if r.progress > 1 && r.limit*r.gap > 16 || r.limit > 1e9 {
		r.stop()
		return
	}
	gap := clock.Seconds(1 / r.limit)
	if r.stalled {
		gap, r.stalled = max(gap, rtt*3/2), false
	}
	r.next = max(r.next, now-2*time.Millisecond) + gap
}

func (r *rate) stop() { *r = rate{noise: r.noise, recentAt: r.takenAt} }

func (r *rate) served(t ticket, latest uint64, now time.Duration) {
	if r.paced() {
		if r.window > 0 && t.number <= r.cut {
			r.recent++
			r.guess()
		}
		return
	}
	if now-r.recentAt > time.Minute {
		r.recent, r.recentAt = 0, now
	}
	r.recent++
	if r.evidence > 0 {
		r.evidence = max(0, r.evidence-0.03-2*r.noise)
		if r.recovered == 0 && t.number > r.cut {
			r.recovered = latest
		}
	}
	r.noise *= 0.9995
}

func (r *rate) guess() {
	if mean := float64(r.recent) / r.window.Seconds(); mean > r.base {
		r.base, r.limit = mean, mean
		r.quiet = max(MinQuiet, min(1, float64(r.recent)/Trust/2))
	}
}

type refusal struct {
	ticket
	kind      Kind
	delay     time.Duration
	confirmed bool
}

func (r *rate) refused(f refusal, c *Call, s *scope, now time.Duration) {
	if !r.paced() {
		if r.evidence == 0 {
			r.cut, r.recovered = s.sent, 0
		}
		weight := 1.0
		if f.kind == Throttled && r.noise == 0 {
			weight = 2
		}
		r.evidence = min(r.evidence+weight*(1-min(0.9, 1.2*r.noise)), 8)
		if !f.confirmed && (r.evidence < 5.5 || f.kind == Busy && (r.recovered == 0 || f.number <= r.recovered)) {
			return
		}
		r.base, r.quiet = 1/c.Base.Seconds(), MinQuiet
		r.limit, r.cut, r.mark, r.lastNumber = r.base, s.sent, f.ticket, f.number
		r.streak, r.stallAt = 1, f.sent
		r.next = now + c.Base
		if f.delay > 0 {
			r.window = clock.Add(min(now-r.recentAt, time.Minute), f.delay)
			r.guess()
		}
		return
	}
	if f.forced {
		r.early, r.block = 0, 0
	}
	if f.number <= r.cut || f.forced {
		r.lastNumber = max(r.lastNumber, f.number)
		if f.number > r.mark.number {
			if r.streak == 1 {
				r.mark = f.ticket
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
		if f.delay == 0 {
			r.next = max(r.next, now+min((now-r.stallAt)/2, c.Max))
			r.stalled = true
		}
		return
	}
	n := max(1, float64(f.number)-float64(r.mark.number)-1-float64(r.missed))
	mean := n / max((f.sent-r.mark.sent).Seconds(), 1e-6)
	high := f.rate
	if high == 0 {
		high = r.limit
	}
	if r.progress < 1 {
		if r.early == 0 {
			r.blockAt = r.mark.number
		}
		if r.early++; r.early == Block {
			block := float64(f.number - r.blockAt)
			if r.block > 0 && block < 1.5*r.block && high < 0.8*r.peak {
				r.noise = float64(2*Block) / (block + r.block)
				r.stop()
				return
			}
			if r.block == 0 || high < 0.8*r.peak {
				r.block, r.peak = block, high
			}
			r.early = 0
		}
	} else {
		r.early, r.block = 0, 0
	}
	mean = min(mean, high)
	base := mean * (1 - Margin)
	r.quiet = min(1, n/Trust)
	if spread := high/mean - 1; r.progress > 1 && spread > Spread {
		base = max(math.Sqrt(mean*high), Floor*high)
		r.quiet = min(r.quiet, Spread/spread/2)
	} else if n < 10 {
		base = min(high*0.9, mean*(1+0.5/n))
	}
	r.quiet = max(r.quiet, MinQuiet)
	if Debug != nil {
		Debug(now, n, mean, high, r.progress, base, r.quiet)
	}
	r.base, r.limit, r.progress, r.window = base, base, 0, 0
	r.mark, r.missed, r.streak, r.stallAt = f.ticket, 0, 1, f.sent
	r.next = max(r.next, now+clock.Seconds(1/base))
}

var Debug func(now time.Duration, v ...float64)
