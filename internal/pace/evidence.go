package pace

// evidence tells refusals that a limit causes from those that come at random.
type evidence struct {
	score float64 // refusals beyond what chance explains

	noise, maxNoise float64 // the share of attempts that are refused at any rate
	before, current trial
}

// A trial is a stretch of sending during which the rate only went down.
type trial struct {
	first    ticket
	refusals int
	share    float64 // of its attempts that were refused, once it is over
	rate     float64
}

const (
	// convincing is the score at which a limit is assumed. A 429 scores double, so it
	// takes three of those or six 503s.
	convincing = 5.5
	// Refusing fewer than one attempt in about thirty is no reason to slow the rest.
	tolerated = 0.03
	// noiseMemory is roughly how many attempts the share of noise remembers.
	noiseMemory = 300
)

var (
	TrialRefusals = 5.0
	Slower = 0.7
)

// chance is the share of refusals up to which the score does not grow.
func (e *evidence) chance() float64 { return min(0.9, tolerated+e.noise*(2-e.noise)) }

func (e *evidence) served() {
	e.score = max(0, e.score-e.chance())
	e.noise -= e.noise / noiseMemory
}

// refused reports whether the score is now convincing.
func (e *evidence) refused(kind Kind) bool {
	weight := 1 - e.chance()
	if kind == Throttled && e.noise < tolerated/10 {
		weight *= 2
	}
	e.score = min(e.score+weight, convincing+1)
	e.noise = min(e.maxNoise, e.noise+(1-e.noise)/noiseMemory)
	return e.score >= convincing
}

// restart forgets the trials.
func (e *evidence) restart() { e.before, e.current = trial{}, trial{} }

// count adds a refusal to the current trial.
func (e *evidence) count(t ticket) {
	if e.current.first.number == 0 {
		e.current.first = t
	} else if t.number > e.current.first.number {
		e.current.refusals++
	}
}

// futile ends the current trial at t if it is long enough. It returns the rate of
// the trial before if going slower than that left the share of refusals as it was.
func (e *evidence) futile(t ticket) (rate float64) {
	now, before := e.current, e.before
	sent := float64(t.number) - float64(now.first.number)
	took := (t.sent - now.first.sent).Seconds()
	if float64(now.refusals) < TrialRefusals || sent <= 0 || took <= 0 {
		return 0
	}
	now.share = min(1, float64(now.refusals)/sent)
	now.rate = sent * (1 - now.share) / took
	e.current = trial{first: t}
	if before.rate > 0 && now.rate > Slower*before.rate {
		return 0
	}
	e.before = now
	if before.rate == 0 || now.share < before.share/2 || now.share > before.share*3 || now.rate == 0 {
		return 0
	}
	e.noise = (now.share + before.share) / 2
	e.maxNoise, e.score = 1.5*e.noise, 0
	e.restart()
	return before.rate / (1 - before.share)
}
