package pace

import (
	"math"
	"time"
)

// A refusal is an attempt that was Busy or Throttled.
type refusal struct {
	ticket
	latest    uint64 // the scope's latest ticket
	kind      Kind
	told      bool // it came with a delay
	confirmed bool // and the hold is confirmed
}

// learn decides what a refusal means for the scope's rate.
func (s *scope) learn(f refusal, c *Call, now time.Duration) {
	r, e := &s.rate, &s.evidence
	if r.paced() && f.kind < r.kind { // a server that says 429 for its limit means something else by 503
		return
	}
	switch convinced := e.refused(f, r.paced(), now); {
	case !r.paced() && convinced:
		s.startPacing(f, c, now)
	case !r.paced():
	case !convinced && e.noisy():
		r.missed++
	default:
		s.slowDown(f, c, now)
	}
	if f.confirmed && r.paced() {
		r.stall = told
	}
}

// startPacing starts at the rate served since the refusals began, or one attempt a backoff.
func (s *scope) startPacing(f refusal, c *Call, now time.Duration) {
	r, e := &s.rate, &s.evidence
	began := e.since - s.rtt
	r.start(f, max(leastGuess, min(1/c.Base.Seconds(), 10*leastGuess), float64(e.served)/seconds(now-began)), began, now)
	if f.told { // every caller may be waiting, with none left to confirm the hold
		r.stall = told
	} else if e.served == 0 && now-e.since > 2*s.rtt {
		r.stall = guessing
	}
	e.maxNoise = min(e.maxNoise, noiseUnderLimit)
	e.noise, s.descent = min(e.noise, e.maxNoise), descent{flooded: e.served < floodServed}
	s.service().budget.waiters.Wake() // paced retries need no budget
}

// slowDown cuts the rate, and takes that back if cutting has not helped.
func (s *scope) slowDown(f refusal, c *Call, now time.Duration) {
	r, e, d := &s.rate, &s.evidence, &s.descent
	flowed := r.stall == flowing && f.number > r.cut
	length := r.refused(f, e.noise, c.Max, now)
	switch {
	case length > 0 && e.noisy(): // the next cut needs evidence of its own
		e.score = convincing / 2
	case length > 0:
		e.score = min(e.score, convincing-1)
	case !flowed:
		if f.kind == Busy && r.stall != flowing && now-r.run.to > 2*c.Max { // an outage, which is the budget's job
			*r, e.score = rate{}, 0
		}
		return
	}
	noise, futile := d.cut(f, e.refusals, r.base, length)
	if !futile {
		return
	}
	// Clients that share a limit can take each other's refusals for noise, and must not
	// then outbid one another. So after a flood, a limit gets the benefit of the doubt.
	slight := noise < noiseUnderLimit
	if d.flooded && (slight || f.kind == Throttled) {
		noise = min(noise, noiseUnderLimit)
		r.set(math.Sqrt(d.from*r.base), minCycles, now)
		*d = descent{flooded: slight}
	} else {
		*r = rate{}
	}
	e.score, e.noise, e.maxNoise = 0, noise, 1.5*noise
}

// evidence tells the refusals that a limit causes from noise, which comes at any rate.
type evidence struct {
	score    float64 // refusals beyond what chance explains
	refusals int     // in all

	// Since the score left zero:
	since            time.Duration
	served           int
	first, recovered uint64 // the latest ticket then, and when one sent after it was served

	noise, maxNoise float64 // as a share of attempts
}

const (
	// convincing is the score at which a limit is assumed. A 429 scores double, so it
	// takes three of those or six 503s.
	convincing = 5.5
	// Refusing fewer than one attempt in twenty is no reason to slow the rest.
	tolerated = 0.05
	// noiseMemory is roughly how many attempts the share of noise remembers.
	noiseMemory = 300
	// While pacing, no more than this is put down to noise.
	noiseUnderLimit = 0.08
	// Fewer successes than this among the first refusals make a flood.
	floodServed = 15
)

func (e *evidence) noisy() bool { return e.noise > 0.001 }

// chance is the share of refusals up to which the score does not grow. Starting to
// pace takes more than cutting a rate does.
func (e *evidence) chance(paced bool) float64 {
	if paced && e.noisy() {
		return 1.1 * e.noise
	}
	return min(0.9, tolerated+e.noise*(2-e.noise))
}

func (e *evidence) accepted(t ticket, latest uint64, paced bool) {
	if e.score == 0 && !e.noisy() {
		return
	}
	e.score = max(0, e.score-e.chance(paced))
	e.noise -= e.noise / noiseMemory
	e.served++
	if e.recovered == 0 && t.number > e.first {
		e.recovered = latest
	}
}

// refused reports whether the refusals so far show a limit. 503s do not until they
// have stopped and started again, which in an outage they never do.
func (e *evidence) refused(f refusal, paced bool, now time.Duration) bool {
	if e.score == 0 {
		e.since, e.served, e.first, e.recovered = now, 0, f.latest, 0
	}
	weight := 1 - e.chance(paced)
	if f.kind == Throttled && !e.noisy() {
		weight *= 2
	}
	e.score = min(e.score+weight, convincing+1)
	e.noise = min(e.maxNoise, e.noise+(1-e.noise)/noiseMemory)
	e.refusals++
	return f.confirmed || e.score >= convincing && (f.kind == Throttled || paced || e.recovered != 0 && f.number > e.recovered)
}
