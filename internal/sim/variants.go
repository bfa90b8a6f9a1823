package sim

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"
)

// This file has the families that are a plain world with one thing changed.

// drawPlainWorld draws a world with a plain limit and no noise, so that no loss is bad
// luck. It also returns the source for further draws.
func drawPlainWorld(seed uint64, p purpose) (world, *rand.Rand) {
	r := newRand(seed, p)
	w := drawWorld(seed, r, inTurn(seed, plainAlgorithms), 20)
	w.noise = 0
	return w, r
}

// addStream adds jobs that arrive at random for span.
func (w world) addStream(tr *trial, perSecond float64, span time.Duration, newJob func(n int, r *rand.Rand) *job) {
	r := newRand(w.seed, forArrivals)
	for n, at := range arrivals(r, perSecond, span) {
		j := newJob(n, r)
		j.at = at
		tr.stream = append(tr.stream, j)
	}
}

// drawSlowAnswers draws load that arrives however slowly it is answered, so that requests
// of past windows are still in flight. Under the limit every job is a bystander. Over it
// jobs have to wait, but none may be lost.
func drawSlowAnswers(seed uint64) Case {
	w, r := drawPlainWorld(seed, forSlowAnswers)
	w.workers, w.jobs = 0, 0
	w.work = seconds(between(r, 1, 10))
	// The limit leaves room for the bunching of random arrivals.
	w.setRate(max(w.rate, 20/w.window.Seconds()))
	w.burst = max(w.burst, 20)
	load := oneOf(r, between(r, 0.3, 0.6), between(r, 1.1, 1.5)) // as a share of the limit
	kind := "over the limit"
	if load < 1 {
		kind = "under the limit"
	}
	return Case{
		about: fmt.Sprintf("%.0f%% of the limit arrives: %v", 100*load, w),
		Kinds: []string{kind, w.algorithm, "says " + w.says},
		newTrial: func() *trial {
			tr := w.newTrial(w.newServer)
			w.addStream(tr, load*w.rate, max(time.Minute, 3*w.window), func(n int, _ *rand.Rand) *job {
				j := w.job(n)
				j.bystander = load < 1
				return j
			})
			return tr
		},
	}
}

// drawLongPolls draws a batch among polls that the server holds for up to a minute. The
// polls either are bystanders, or draw on the batch's limit.
func drawLongPolls(seed uint64) Case {
	w, r := drawPlainWorld(seed, forLongPolls)
	w.shape = oneOf(r, "items", "routes")
	kind := oneOf(r, "beside the limit", "under the limit")
	exempt := kind == "beside the limit"
	pollShare, longestHold := between(r, 0.05, 0.5), seconds(between(r, 10, 60))
	span := w.atTheLimit()
	if !exempt {
		span = scaled(span, 1/(1-pollShare))
	}
	newServer := func(r *rand.Rand) server { return sparingBystanders(w.newServer(r)) }
	return Case{
		about: fmt.Sprintf("%.3g polls/s of up to %v %s: %v", pollShare*w.rate, longestHold.Round(time.Second), kind, w),
		Kinds: []string{kind, w.algorithm, "says " + w.says},
		told:  span + w.lastAnswer(),
		newTrial: func() *trial {
			tr := w.newTrial(newServer)
			w.addStream(tr, pollShare*w.rate, span, func(n int, r *rand.Rand) *job {
				j := get(fmt.Sprint("/v1/events?after=", n))
				j.bystander = exempt
				j.hold = scaled(longestHold, min(1, 2*r.Float64())) // half end early, with an event
				return j
			})
			return tr
		},
	}
}

// drawFallingLimit draws a limit that holds for a while, falls for as long, and is then
// lifted while much of the batch is left.
func drawFallingLimit(seed uint64) Case {
	w, r := drawPlainWorld(seed, forFallingLimit)
	fallen := w
	fallen.setRate(w.rate / between(r, 2, 10))
	fallen.burst = max(2, int(float64(w.burst)*fallen.rate/w.rate))
	phase := scaled(max(30*time.Second, 2*w.window), between(r, 1, 1.5))
	jobsAfterLifting := w.rate * phase.Seconds()
	w.jobs = int((w.rate+fallen.rate)*phase.Seconds() + jobsAfterLifting)
	w.workers = min(w.workers, w.jobs/4)
	newServer := func(r *rand.Rand) server {
		phases := []server{w.newServer(r), fallen.newServer(r), always(http.StatusOK)}
		return func(a *attempt) int { return phases[min(a.now/phase, 2)](a) }
	}
	return Case{
		about:    fmt.Sprintf("falls to %.3g/s at %v, lifted as much later: %v", fallen.rate, phase.Round(time.Second), w),
		Kinds:    []string{w.algorithm, "says " + w.says},
		shared:   w.clients > 1,
		told:     2*phase + seconds(jobsAfterLifting/w.unlimitedRate()) + w.lastAnswer(),
		newTrial: func() *trial { return w.newTrial(newServer) },
	}
}

// drawModels draws an API with a limit for each model, which only the request's body
// names. A batch meets one model's limit, and bystanders use a little of the other's.
func drawModels(seed uint64) Case {
	w, r := drawPlainWorld(seed, forModels)
	w.shape = "one-url"
	other := w
	other.rate, other.burst = 10*w.rate, 10*w.burst
	otherRate := w.rate * between(r, 0.1, 1)
	chat := func(model string) *job {
		j := get("/v1/chat/completions")
		j.method, j.body, j.bystander = http.MethodPost, fmt.Sprintf(`{"model":%q}`, model), model == "small"
		return j
	}
	newServer := func(r *rand.Rand) server {
		return either(isBystander, other.newServer(r), w.newServer(r))
	}
	return Case{
		about: fmt.Sprintf("%.3g/s to the other model: %v", otherRate, w),
		Kinds: []string{w.algorithm, "says " + w.says},
		told:  w.atTheLimit() + w.lastAnswer(),
		newTrial: func() *trial {
			tr := w.newTrial(newServer)
			for i := range tr.batch {
				tr.batch[i] = chat("large")
			}
			w.addStream(tr, otherRate, w.atTheLimit(), func(int, *rand.Rand) *job { return chat("small") })
			return tr
		},
	}
}
