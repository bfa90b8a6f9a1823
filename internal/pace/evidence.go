package pace

// evidence tells a limit from noise, which is refusals that come at any speed, as from
// one bad backend in four. Only a trial at a slower pace can tell: under a limit the share
// that is refused falls, and under noise it stays.
type evidence struct {
	noise              float64 // the share of refusals that is taken to be usual
	excess             float64 // refusals at full speed, beyond what noise explains
	refusals, attempts float64 // at full speed, since the refusal with which the excess began
	servedSlowly       float64 // in this trial
	credit             float64 // how many more times slowed attempts may be refused before it is noise
	run                float64 // refusals in a row
}

const (
	// Refusing fewer than this share is no reason to slow the rest.
	toleratedShare = 0.02
	// No share above this is taken to be usual. Since nearly twice the usual share is
	// tolerated, noise is tried again only if it refuses over a third.
	mostNoise = 0.2
	// convincing is how many more events than expected are no longer chance.
	convincing = 3
	// Slowing down is worth it if it cuts the share refused to this part of what it was.
	helpful = 0.35
	// maxCredit bounds both credit and excess. It lets a limit that has been proved survive a bad stretch.
	maxCredit = 14
	// memory is roughly how many attempts the usual share rests on.
	memory = 250
)

// trials has, for each kind of refusal, how many together are still no sign of a limit, and
// the credit with which a trial then starts. A 503 is doubted more, since it is so often noise.
var trials = [...]struct{ byChance, credit float64 }{Busy: {3 * convincing, 1}, Throttled: {convincing, maxCredit / 2}}

// share returns the share that was refused at full speed. The few refusals that start a
// trial are left out, since chance brings such a run sooner or later.
func (e *evidence) share() float64 { return max(0, e.refusals-convincing) / max(1, e.attempts) }

// sentFast takes in an attempt that was not slowed. refused is 1 or 0.
func (e *evidence) sentFast(refused float64) {
	if e.excess == 0 && refused > 0 {
		e.refusals, e.attempts = 0, 0
	}
	e.refusals, e.attempts = e.refusals+refused, e.attempts+1
	// Up to about twice the usual share is tolerated, since noise varies that much by chance.
	e.excess = min(max(0, e.excess+refused-toleratedShare-e.noise*(2-e.noise)), maxCredit)
	e.noise = min(e.noise+(refused-e.noise)/memory, mostNoise)
}

// served takes in a success. A slowed attempt that was forced shows nothing either way.
func (e *evidence) served(slowed, forced bool) {
	e.run = 0
	if !slowed {
		e.sentFast(0)
	} else if !forced {
		e.servedSlowly++
		// A success earns more, the larger the share that was refused at full speed. That share
		// is old news after a while. In the end successes earn only what the climbs cost, or
		// noise after a burst of refusals would lower the rate for ever.
		e.credit = min(e.credit+min(helpful*e.share(), toleratedShare+convincing/e.servedSlowly), maxCredit)
	}
}

// refused takes in a refusal, as served does a success.
func (e *evidence) refused(slowed, forced bool, kind Kind) {
	// A run of refusals is one event, unless it has yet to be shown that 503s are a limit.
	if unproved := kind == Busy && e.credit < convincing; !slowed {
		e.sentFast(1)
	} else if !forced && (e.run == 0 || unproved) {
		e.credit--
	}
	e.run++
	if surplus := e.run - trials[kind].byChance; surplus > 0 { // noise seldom refuses so many in a row
		e.credit = max(e.credit, surplus)
	}
}

// dismissed reports whether slowing down has failed to help. If so, it puts the refusals
// so far down to noise.
func (e *evidence) dismissed() bool {
	failed := e.credit < 0
	if failed {
		*e = evidence{noise: max(e.noise, e.refusals/(e.attempts+2))}
	}
	return failed
}

// weak reports whether too few were refused at full speed, or a share that noise could explain,
// for a call to be failed on the strength of it.
func (e *evidence) weak() bool { return e.excess < 4*convincing || e.share() < 2*mostNoise }
