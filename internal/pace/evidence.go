package pace

// evidence tells a limit from noise, which is refusals that come at any speed, as from
// one bad backend in four. Only a trial at a slower pace can tell: under a limit the share
// that is refused falls, and under noise it stays.
type evidence struct {
	fast, slowed tally
	noise        float64 // the share of refusals that is taken to be usual
	excess       float64 // refusals at full speed, beyond the tolerated share
	credit       float64 // how many more times slowed attempts may be refused before it is noise
	run          float64 // refusals in a row
	untried      float64 // refusals that have passed for heavy noise since the last trial
}

type tally struct{ refused, served float64 }

// share returns the share refused, leaving out this many of the refusals. It errs low
// while there have been few attempts.
func (t tally) share(leftOut float64) float64 {
	refused := max(0, t.refused-leftOut)
	return refused / (refused + t.served + 2)
}

const (
	// Refusing fewer than this share is no reason to slow the rest.
	toleratedShare = 0.03
	// No share above this is taken to be usual. It lets half be refused.
	mostNoise = 0.3
	// convincing is the excess of 429s at which a trial starts. It takes three times as many 503s.
	convincing = 3
	// Slowing down is worth it if it cuts the share refused to this part of what it was.
	helpful = 0.4
	// maxCredit lets a limit that has been proved survive a bad stretch. A 429 starts with half.
	maxCredit = 12
	// memory is roughly how many attempts at full speed the shares rest on.
	memory = 250
)

// byChance returns how many refusals together are still no sign of a limit.
func byChance(throttled bool) float64 {
	if throttled {
		return convincing
	}
	return 3 * convincing
}

// sentFast takes in an attempt that was not slowed. refused is 1 or 0.
func (e *evidence) sentFast(refused float64) {
	// Until there is noise, the successes before a limit is met say nothing of its share.
	if e.excess == 0 && e.noise < toleratedShare {
		e.fast = tally{}
	}
	const keep = 1 - 1.0/memory
	e.fast = tally{keep*e.fast.refused + refused, keep*e.fast.served + 1 - refused}
	// Up to about twice the usual share is tolerated, since noise varies that much by chance.
	e.excess = max(0, e.excess+refused-toleratedShare-e.noise*(2-e.noise))
	if e.noise > mostNoise/2 {
		e.untried += refused
	}
	e.noise = min(e.noise+(refused-e.noise)/memory, mostNoise)
}

// served takes in a success. A slowed attempt that was forced shows nothing either way.
func (e *evidence) served(slowed, forced bool) {
	e.run = 0
	if !slowed {
		e.sentFast(0)
	} else if !forced {
		e.slowed.served++
		// A success earns more, the larger the share that was refused at full speed. The few
		// refusals that started the trial are left out: chance brings such a run sooner or later.
		earned := helpful * e.fast.share(convincing)
		// That share is old news after a while. In the end successes earn only the one refusal
		// that a climb costs, or noise after a burst of refusals would lower the rate for ever.
		most := 1.0/calmRequests + convincing/e.slowed.served
		e.credit = min(e.credit+min(earned, most), maxCredit)
	}
}

// refused takes in a refusal, as served does a success.
func (e *evidence) refused(slowed, forced, throttled bool) {
	if !slowed {
		e.sentFast(1)
	} else if !forced {
		e.slowed.refused++
		if e.run == 0 || e.onTrial(throttled) { // otherwise a run of refusals is one event
			e.credit--
		}
	}
	e.run++
	if surplus := e.run - byChance(throttled); surplus > 0 { // noise seldom refuses so many in a row
		e.credit = max(e.credit, surplus)
	}
}

// needsTrial reports whether to slow down. A trial can be wrong, so heavy noise is tried
// again now and then. Otherwise a limit that was once taken for it would never be found.
func (e *evidence) needsTrial(throttled bool) bool {
	return e.excess >= byChance(throttled) || e.untried >= memory/2
}

// startTrial sets the credit for slowing down. A 503 gets little, since it is so often noise.
func (e *evidence) startTrial(throttled bool) {
	e.credit, e.untried = 1, 0
	if throttled {
		e.credit = maxCredit / 2
	}
}

// onTrial reports whether it has yet to be shown that 503s are a limit.
func (e *evidence) onTrial(throttled bool) bool { return !throttled && e.credit < convincing }

// weak reports whether too few were refused at full speed, or too small a share, for a
// call to be failed on the strength of it.
func (e *evidence) weak() bool {
	return e.fast.refused < byChance(false) || e.fast.share(convincing) < helpful*3/4
}

// dismiss puts the refusals so far down to noise.
func (e *evidence) dismiss() {
	*e = evidence{fast: e.fast, noise: min(e.slowed.share(0), e.fast.share(0))}
}
