package sim

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"testing"
	"time"
)

// Params are the numbers from which the scenarios are built.
type Params struct {
	Rate          float64 // of the token bucket
	Burst         int
	Window        time.Duration // of a fixed window, which admits 40% of Rate
	RTT           time.Duration
	Workers, Jobs int
	Seed          uint64
}

// Standard are the Params for which the bars are set.
var Standard = Params{Rate: 50, Burst: 10, Window: 10 * time.Second, RTT: 40 * time.Millisecond, Workers: 32, Jobs: 6000}

// Draw returns random Params, spread evenly over the orders of magnitude. The jobs
// last two minutes at Rate, but are no fewer than 200 and no more than 24,000.
func Draw(seed uint64) Params {
	r := newRand(seed, forParams)
	p := Params{
		Rate:    between(r, 0.5, 2000),
		Burst:   int(math.Round(between(r, 1, 1000))),
		Window:  seconds(math.Round(between(r, 1, 60))),
		RTT:     seconds(between(r, 0.001, 0.5)),
		Workers: int(math.Round(between(r, 1, 1000))),
		Seed:    seed,
	}
	p.Jobs = min(max(int(120*p.Rate), 200), 24000)
	return p
}

func (p Params) String() string {
	return fmt.Sprintf("%.3g/s, burst %d, window %v, round trip %v, %d workers, %d jobs",
		p.Rate, p.Burst, p.Window, p.RTT.Round(time.Millisecond), p.Workers, p.Jobs)
}

// A Scenario is a server, a workload, and the result required with Standard Params.
type Scenario struct {
	Name string
	Bar  Result
	Params

	newServer   func(*rand.Rand) server
	newJob      func(n int) *job
	ideal       time.Duration // the least time that the server allows
	clients     int
	arrivalRate float64 // jobs a second, or zero for a pool of workers
	deadline    time.Duration
}

// A Result is how one run of a scenario went. If the scenario has bystanders, Lost counts
// only them, and Time is their mean latency over the round trip.
type Result struct {
	Lost  float64 // the share of jobs that did not end in a 200
	Extra float64 // attempts beyond one a job, as a share of jobs
	Time  float64 // over the least that the server allows

	Sent, Refused []time.Duration // when each attempt reached the server
}

func (r Result) String() string {
	return fmt.Sprintf("%.3g%% / %.3g%% / %.3f", 100*r.Lost, 100*r.Extra, r.Time)
}

// Meets reports whether r is no worse than bar in any figure.
func (r Result) Meets(bar Result) bool {
	return r.Lost <= bar.Lost && r.Extra <= bar.Extra && r.Time <= bar.Time
}

// Run runs s once. The seed fixes the network and the server, not the client's jitter.
func (s Scenario) Run(t *testing.T, client Client) Result {
	r := newRand(s.Seed, forScenarioNetwork)
	net := &network{rtt: s.RTT, spread: usualSpread, rand: r, server: s.newServer(r)}
	tr := &trial{network: net, clients: s.clients, deadline: s.deadline}
	var jobs, bystanders []*job
	for n := range s.Jobs {
		j := s.newJob(n)
		if s.arrivalRate > 0 {
			j.at = seconds(float64(n) / s.arrivalRate)
		}
		jobs = append(jobs, j)
		if j.bystander {
			bystanders = append(bystanders, j)
		}
	}
	if s.arrivalRate > 0 {
		tr.stream = jobs
	} else {
		tr.batch, tr.workers = jobs, s.Workers
	}
	tr.run(t, client)

	result := Result{Extra: float64(len(net.sent)-s.Jobs) / float64(s.Jobs), Sent: net.sent, Refused: net.refused}
	took, ideal := tr.took, s.ideal
	if len(bystanders) > 0 {
		jobs, took, ideal = bystanders, 0, time.Duration(len(bystanders))*s.RTT
		for _, j := range bystanders {
			took += j.took
		}
	}
	result.Lost, result.Time = float64(countLost(jobs))/float64(len(jobs)), float64(took)/float64(ideal)
	return result
}

// Median runs s with three seeds, and returns the median of each figure.
func (s Scenario) Median(t *testing.T, client Client) Result {
	var lost, extra, took []float64
	for range 3 {
		r := s.Run(t, client)
		lost, extra, took = append(lost, r.Lost), append(extra, r.Extra), append(took, r.Time)
		s.Seed++
	}
	middle := func(v []float64) float64 { slices.Sort(v); return v[1] }
	return Result{Lost: middle(lost), Extra: middle(extra), Time: middle(took)}
}

// Named returns one of Required or Further. It panics if there is none of that name.
func Named(name string, p Params) Scenario {
	for _, s := range append(Required(p), Further(p)...) {
		if s.Name == name {
			return s
		}
	}
	panic("sim: there is no scenario " + name)
}

const (
	tooMany     = http.StatusTooManyRequests
	unavailable = http.StatusServiceUnavailable
	forever     = time.Duration(math.MaxInt64)
)

// Required returns the sixteen scenarios of the published table.
func Required(p Params) []Scenario {
	crawl := p.bucket(tooMany)
	crawl.newJob = func(n int) *job { return get("/p" + strconv.FormatInt(int64(n), 36)) }
	four := p.bucket(tooMany)
	four.clients = 4
	fanOut := p
	fanOut.Jobs = max(p.Jobs/20, 1)
	fanOut.Workers = fanOut.Jobs
	windows := p
	windows.Jobs = p.Jobs * 5 / 12

	return []Scenario{
		p.bucket(tooMany).withUsualBar("blind-429"),
		p.bucket(unavailable).withUsualBar("blind-503"),
		crawl.withUsualBar("crawl"),
		four.withUsualBar("four-clients"),
		p.shifting().withUsualBar("shifting"),
		fanOut.bucket(tooMany).withBar("fan-out", 0, 115, 1.45),
		windows.window(tooMany, retryAfter).withUsualBar("retry-after"),
		windows.window(http.StatusForbidden, gitHub(p.perWindow())).withUsualBar("github"),
		windows.window(tooMany, ietf(p.perWindow(), p.Window)).withUsualBar("ietf"),
		p.openAI().withUsualBar("openai"),
		p.flaky(0.1).withBar("flaky", 0.05, 13, 2),
		p.down(2*time.Second, 5*time.Second).withUsualBar("blip"),
		p.down(0, forever).arriving(2*p.Rate, 0).withBar("outage", 100, 5, 1.15),
		p.bucket(tooMany).arriving(2*p.Rate, 2*time.Second).withBar("overload", 53, 25, 1.12),
		p.neighbours().withBar("neighbours", 0, 10, 1.12),
		p.hotItem(refuseAll(tooMany, 30*time.Second)).withBar("hot-item", 0, 10, 1.12),
	}
}

// Further returns the scenarios for what no Family draws.
func Further(p Params) []Scenario {
	alone := p
	alone.Workers, alone.Jobs = 1, p.Jobs/10
	noBurst := p
	noBurst.Burst, noBurst.RTT, noBurst.Workers, noBurst.Jobs = 1, p.RTT/8, max(p.Workers/2, 1), p.Jobs/6

	return []Scenario{
		alone.down(2*time.Second, 5*time.Second).withUsualBar("single-blip"),
		p.lifted().withBar("lifted", 0, 5, 1.45),
		noBurst.bucket(unavailable).withBar("no-burst", 0, 10, 1.45),
		p.hotItem(always(tooMany)).withBar("hot-item-bare", 0, 10, 1.12),
		p.flaky(0.5).withBar("half-down", 0.1, 115, 20),
	}
}

func (s Scenario) withBar(name string, lostPercent, extraPercent, time float64) Scenario {
	s.Name, s.Bar = name, Result{Lost: lostPercent / 100, Extra: extraPercent / 100, Time: time}
	return s
}

func (s Scenario) withUsualBar(name string) Scenario { return s.withBar(name, 0, 5, 1.12) }

// arriving replaces the pool of workers by jobs that start at even intervals.
func (s Scenario) arriving(perSecond float64, deadline time.Duration) Scenario {
	s.arrivalRate, s.deadline, s.ideal = perSecond, deadline, seconds(float64(s.Jobs)/perSecond)
	return s
}

func item(n int) *job { return get("/v1/items/" + strconv.Itoa(n)) }

// unhindered is how many seconds the workers take if nothing is refused.
func (p Params) unhindered() float64 {
	return math.Ceil(float64(p.Jobs)/float64(p.Workers)) * p.RTT.Seconds()
}

// scenario returns a batch of items, for a server that cannot admit them in under leastSeconds.
func (p Params) scenario(leastSeconds float64, newServer func(*rand.Rand) server) Scenario {
	return Scenario{Params: p, newServer: newServer, newJob: item, ideal: seconds(max(leastSeconds+p.RTT.Seconds(), p.unhindered()))}
}

// bucket refuses with status and no headers.
func (p Params) bucket(status int) Scenario {
	return p.varying(status, float64(p.Jobs-p.Burst)/p.Rate, func(time.Duration) float64 { return p.Rate })
}

// varying is like bucket, but its rate changes with time.
func (p Params) varying(status int, leastSeconds float64, rate func(now time.Duration) float64) Scenario {
	return p.scenario(leastSeconds, func(*rand.Rand) server {
		b := &bucket{burst: float64(p.Burst)}
		serve := limited(b, status)
		return func(a *attempt) int {
			b.rate = rate(a.now)
			return serve(a)
		}
	})
}

// shifting has a fifth of the rate from one third of the unshifted time to two thirds.
func (p Params) shifting() Scenario {
	third := float64(p.Jobs) / p.Rate / 3
	least := float64(p.Jobs-p.Burst) / p.Rate
	if least > third {
		least = min(third+5*(least-third), least+0.8*third)
	}
	return p.varying(tooMany, least, func(now time.Duration) float64 {
		if int(now.Seconds()/third) == 1 {
			return p.Rate / 5
		}
		return p.Rate
	})
}

// LiftedAt is when the lifted scenario's limit goes away. It moves with the seed, to
// meet every phase of a client's probing.
func (p Params) LiftedAt() time.Duration {
	return seconds(float64(p.Jobs)/p.Rate/4) + time.Duration(p.Seed%8)*time.Second
}

func (p Params) lifted() Scenario {
	at := p.LiftedAt()
	rest := p
	rest.Jobs -= int(at.Seconds() * p.Rate)
	return p.varying(tooMany, at.Seconds()+rest.unhindered(), func(now time.Duration) float64 {
		if now >= at {
			return math.MaxFloat32
		}
		return p.Rate
	})
}

func (p Params) perWindow() int { return max(1, int(0.4*p.Rate*p.Window.Seconds())) }

func (p Params) window(status int, announce announcer) Scenario {
	return p.scenario(float64((p.Jobs-1)/p.perWindow())*p.Window.Seconds(), func(*rand.Rand) server {
		return dated(limited(&fixedWindow{limit: p.perWindow(), length: p.Window}, status, announce))
	})
}

// openAI has a bucket that holds a minute's requests.
func (p Params) openAI() Scenario {
	rate := p.Rate / 5
	burst := math.Floor(60 * rate)
	p.Jobs = p.Jobs * 3 / 10
	return p.scenario((float64(p.Jobs)-burst)/rate, func(*rand.Rand) server {
		b := &bucket{rate: rate, burst: burst}
		return limited(b, tooMany, openAI(b))
	})
}

// flaky has no limit, but answers a random share of attempts with 503.
func (p Params) flaky(share float64) Scenario {
	return p.scenario(0, func(r *rand.Rand) server { return noisy(r, share, unavailable, always(http.StatusOK)) })
}

// down has no limit, but answers 503 for a time.
func (p Params) down(from, to time.Duration) Scenario {
	least := 0.0
	if p.unhindered() > from.Seconds() && to != forever {
		least = p.unhindered() + (to - from).Seconds()
	}
	return p.scenario(least, func(*rand.Rand) server {
		return either(func(a *attempt) bool { return from <= a.now && a.now < to }, always(unavailable), always(http.StatusOK))
	})
}

// neighbours has two credentials and two routes, of which one pair is limited.
func (p Params) neighbours() Scenario {
	s := p.scenario(0, func(*rand.Rand) server {
		return sparingBystanders(limited(&fixedWindow{limit: 30, length: 20 * time.Second}, tooMany, retryAfter))
	}).arriving(2*p.Rate, time.Minute)
	s.newJob = func(n int) *job {
		j := get([]string{"/v1/search/", "/v1/items/"}[n%2] + strconv.Itoa(n))
		j.credential, j.bystander = []string{"Bearer a", "Bearer b"}[n/2%2], n%4 != 0
		return j
	}
	return s
}

// hotItem leaves every 200th URL to a server that always refuses.
func (p Params) hotItem(refuse server) Scenario {
	s := p.scenario(0, func(*rand.Rand) server { return sparingBystanders(refuse) }).arriving(2*p.Rate, 0)
	s.newJob = func(n int) *job {
		j := item(n)
		j.bystander = n%200 != 199
		return j
	}
	return s
}
