package pace

// evidence tells a limit from noise, which is refusals that come at any speed, as from
// one bad backend in four. Only slowing down can tell: under a limit the share that is
// refused falls, and under noise it stays.
type evidence struct {
	fast, slowed tally
	excess       float64 // refusals at full speed, beyond the tolerated share
	credit       float64 // how many more times slowed attempts may be refused before it is noise
	run          float64 // refusals in a row
	noise        float64 // the share of refusals that slowing down did not cure; it fades
}

type tally struct{ refused, served float64 }

// share returns the share refused, leaving out this many of the refusals.
func (t tally) share(leftOut float64) float64 {
	refused := max(0, t.refused-leftOut)
	return refused / (refused + t.served + convincing)
}

const (
	// Refusing fewer than one attempt in twenty is no reason to slow the rest.
	toleratedShare = 0.05
	// convincing is the excess of 429s at which pacing starts. It takes three times as many 503s.
	convincing = 2
	// Slowing down is worth it if it cuts the share refused to this part of what it was.
	helpful = 0.4
	// maxCredit lets a limit that has been proved survive a bad stretch. A 429 starts with most of it.
	maxCredit = 8
	// noiseMemory is roughly how many attempts it takes for noise to fade.
	noiseMemory = 500
)

// sentFast takes in an attempt that was not slowed. refused is 1 or 0.
func (e *evidence) sentFast(refused float64) {
	// Once there has been noise the tally goes on, since a short run overstates the share.
	keep := 1 - 1.0/noiseMemory
	if e.excess == 0 && e.noise < toleratedShare/2 {
		keep = 0
	}
	e.fast = tally{keep*e.fast.refused + refused, keep*e.fast.served + 1 - refused}
	// Noise of a share p passes 2p-p² only by rare chance.
	e.excess = max(0, e.excess+refused-toleratedShare-e.noise*(2-e.noise))
	e.noise -= e.noise / noiseMemory
}

// fastShare returns the share that was refused at full speed. The few refusals that
// started the pacing are left out, since chance brings such a run sooner or later.
func (e *evidence) fastShare() float64 { return e.fast.share(convincing) }

// servedSlowly takes in the success of a slowed attempt.
func (e *evidence) servedSlowly() {
	e.slowed.served++
	e.credit = min(e.credit+helpful*e.fastShare(), maxCredit)
}

// dismiss puts the refusals so far down to noise.
func (e *evidence) dismiss() {
	*e = evidence{fast: e.fast, noise: min(1.5*e.slowed.share(0), e.fast.share(0), 0.5)}
}

// one returns 1 for true and 0 for false.
func one(counts bool) float64 {
	if counts {
		return 1
	}
	return 0
}
