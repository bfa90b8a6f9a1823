package pace

// A descent is a series of cuts to ever lower rates. Under a limit it soon ends,
// because the refusals do. One that goes on shows that they are noise.
type descent struct {
	flooded       bool // most attempts were refused before pacing began, as under a limit
	cuts          int
	from, low     float64 // rates
	sent, refused float64 // during the descent, fading

	// At the last cut:
	number   uint64
	refusals int
}

const (
	// A descent is futile after this many cuts, to this share of its first rate. A 429
	// says to slow down, and is believed for much longer than a 503.
	futileCuts, futileBusy, futileThrottled = 7, 0.5, 0.08
	// A rise by this factor ends a descent.
	rebound = 1.5
	// Above this share of refusals, a rate is simply still far too high.
	floodShare = 0.7
	// The weight that the share of refusals keeps at each cut.
	descentMemory = 0.85
	// A client that yields a shared limit to others also descends, but with calm
	// stretches of this many cycles. Each takes back some cuts, down to a share of the rate.
	calmCycles, calmCuts, calmDownTo = 0.3, 3, 0.2
)

// cut records a cut to a rate, after a measure of that length and that many refusals
// in all. If the descent is futile, it returns the share that was refused.
func (d *descent) cut(f refusal, refusals int, to, length float64) (noise float64, futile bool) {
	sent, refused := float64(f.number)-float64(d.number), float64(refusals-d.refusals)
	if to > rebound*d.low || d.sent == 0 && refused > floodShare*sent {
		*d = descent{flooded: d.flooded, from: to, low: to}
	} else {
		d.sent, d.refused = descentMemory*d.sent+sent, descentMemory*d.refused+refused
		if d.flooded && length > calmCycles && to > calmDownTo*d.from {
			d.cuts = max(0, d.cuts-calmCuts)
		} else if to < d.low {
			d.cuts++
		}
	}
	d.low, d.number, d.refusals = min(d.low, to), f.number, refusals

	far := futileBusy
	if f.kind == Throttled {
		far = futileThrottled
	}
	if d.cuts < futileCuts || to > far*d.from || d.refused > floodShare*d.sent {
		return 0, false
	}
	return d.refused / d.sent, true
}
