package sim

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/retry/retry/internal/clock"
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

// Standard are the Params of the published table.
var Standard = Params{Rate: 50, Burst: 10, Window: 10 * time.Second, RTT: 40 * time.Millisecond, Workers: 32, Jobs: 6000}

// Draw returns random Params, spread evenly over the orders of magnitude. The jobs
// last two minutes at Rate, but are no fewer than 200 and no more than 24,000.
func Draw(seed uint64) Params {
	r := rand.New(rand.NewPCG(seed, 2))
	between := func(low, high float64) float64 { return low * math.Pow(high/low, r.Float64()) }
	p := Params{
		Rate:    between(0.5, 2000),
		Burst:   int(math.Round(between(1, 1000))),
		Window:  clock.Seconds(math.Round(between(1, 60))),
		RTT:     clock.Seconds(between(0.001, 0.5)),
		Workers: int(math.Round(between(1, 1000))),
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

	server     func(*rand.Rand) server
	request    func(job int) (_ *http.Request, bystander bool)
	ideal      time.Duration
	work       time.Duration // that a success takes, on top of the round trip
	clients    int
	arrivals   float64 // jobs a second; zero for a pool of workers
	deadline   time.Duration
	bystanders bool // Lost and Time count only requests that the server does not limit
}

// Named returns one of Required or Further.
func Named(name string, p Params) Scenario {
	all := append(Required(p), Further(p)...)
	return all[slices.IndexFunc(all, func(s Scenario) bool { return s.Name == name })]
}

// Required returns the sixteen scenarios that the default settings must meet.
func Required(p Params) []Scenario {
	crawl := p.bucket(http.StatusTooManyRequests)
	crawl.request = func(job int) (*http.Request, bool) { return get("/p"+strconv.FormatInt(int64(job), 36), "a"), false }
	four := p.bucket(http.StatusTooManyRequests)
	four.clients = 4
	fanOut := p
	fanOut.Jobs = max(p.Jobs/20, 1)
	fanOut.Workers = fanOut.Jobs
	windows := p
	windows.Jobs = p.Jobs * 5 / 12
	overload := p.bucket(http.StatusTooManyRequests).arriving(2*p.Rate, 2*time.Second)

	return []Scenario{
		p.bucket(http.StatusTooManyRequests).as("blind-429", 0, 0.8, 1.04),
		p.bucket(http.StatusServiceUnavailable).as("blind-503", 0, 1.5, 1.05),
		crawl.as("crawl", 0, 1.5, 1.05),
		four.as("four-clients", 0, 2, 1.05),
		p.shifting().as("shifting", 0, 1.2, 1.06),
		fanOut.bucket(http.StatusTooManyRequests).as("fan-out", 0, 105, 1.25),
		windows.window(http.StatusTooManyRequests, retryAfter).as("retry-after", 0, 3, 1.05),
		windows.window(http.StatusForbidden, gitHub).as("github", 0, 0.2, 1.05),
		windows.window(http.StatusTooManyRequests, ietf).as("ietf", 0, 0.2, 1.05),
		p.openAI().as("openai", 0, 0.5, 1.03),
		p.flaky(http.StatusServiceUnavailable, 0.1).as("flaky", 0.05, 13, 1.4),
		p.down(2*time.Second, 5*time.Second).as("blip", 0, 1.5, 1.08),
		p.down(0, clock.Never).arriving(2*p.Rate, 0).as("outage", 100, 5, 1.15),
		overload.as("overload", 52, 10, 1.05),
		p.neighbours().as("neighbours", 0, 5, 1.10),
		p.hotItem(true).as("hot-item", 0, 5, 1.10),
	}
}

// Further returns more scenarios, with looser bars.
func Further(p Params) []Scenario {
	const refused, busy = http.StatusTooManyRequests, http.StatusServiceUnavailable
	single := p
	single.Workers, single.Rate, single.Jobs = 1, p.Rate/10, p.Jobs/10
	windows := p
	windows.Jobs = p.Jobs * 5 / 12
	singleWindow := single
	singleWindow.Jobs = windows.Jobs / 10
	told := p.bucket(refused)
	untold := told.server
	told.server = func(r *rand.Rand) server { return withRetryAfter("1", untold(r)) }
	oneURL := windows.window(refused, retryAfter)
	oneURL.request = func(int) (*http.Request, bool) { return get("/v1/chat", "a"), false }
	slots := max(p.Workers/4, 1)
	capped := p.limited(func(*rand.Rand) server { return withRetryAfter("1", concurrencyCap(slots, p.RTT)) },
		float64(p.Jobs)*p.RTT.Seconds()/float64(slots))
	four := p.bucket(busy)
	four.clients = 4
	noBurst := p
	noBurst.Burst, noBurst.RTT, noBurst.Workers, noBurst.Jobs = 1, p.RTT/8, max(p.Workers/2, 1), p.Jobs/6
	few := p
	few.Workers, few.RTT, few.Jobs = max(p.Workers/16, 1), 3*p.RTT, p.Jobs/2
	slow := p
	slow.Workers, slow.RTT = 8*p.Workers, 51*p.RTT
	slowWork := slow.bucket(refused)
	slowWork.RTT, slowWork.work = p.RTT, 50*p.RTT

	return []Scenario{
		single.bucket(refused).as("single-429", 0, 4, 1.10),
		single.bucket(busy).as("single-503", 0, 6, 1.10),
		single.down(2*time.Second, 5*time.Second).as("single-blip", 0, 1, 1.10),
		singleWindow.window(refused, silent).as("single-window", 0, 15, 1.25),
		windows.window(refused, silent).as("blind-window", 0, 10, 1.25),
		told.as("bucket-retry-after", 0, 1.5, 1.06),
		oneURL.as("one-url", 0, 4, 1.06),
		capped.as("concurrency", 0, 4, 1.6),
		p.lifted().as("lifted", 0, 0.8, 1.3),
		four.as("four-503", 0.05, 8, 1.10),
		noBurst.bucket(busy).as("no-burst", 0, 6, 1.3),
		slowWork.as("slow-work", 0, 6, 1.06),
		p.hotItem(false).as("hot-item-bare", 0, 5, 1.10),
		few.flaky(busy, 0.05).as("slow-flaky", 0.05, 7, 1.3),
		p.flaky(busy, 0.5).as("half-down", 5, 100, 20),
		p.flaky(refused, 0.1).as("random-429", 0.05, 13, 4),
		p.bucket(refused).failing(busy, 0.05).as("flaky-429", 0.05, 7, 1.05),
		p.bucket(refused).failing(refused, 0.005).as("stray-429", 0, 2, 2),
		p.bucket(busy).failing(busy, 0.05).as("flaky-503", 0.05, 12, 2),
	}
}

func (s Scenario) as(name string, lostPercent, extraPercent, time float64) Scenario {
	s.Name, s.Bar = name, Result{Lost: lostPercent / 100, Extra: extraPercent / 100, Time: time}
	return s
}

func (s Scenario) arriving(perSecond float64, deadline time.Duration) Scenario {
	s.arrivals, s.deadline, s.ideal = perSecond, deadline, clock.Seconds(float64(s.Jobs)/perSecond)
	return s
}

// failing answers a share of requests with status before the limit sees them.
func (s Scenario) failing(status int, share float64) Scenario {
	newLimit := s.server
	s.server = func(r *rand.Rand) server {
		limit := newLimit(r)
		return func(req *http.Request, now time.Duration, h http.Header) int {
			if r.Float64() < share {
				return status
			}
			return limit(req, now, h)
		}
	}
	return s
}

func get(path, credential string) *http.Request {
	return &http.Request{
		Method: http.MethodGet,
		URL:    &url.URL{Scheme: "https", Host: "api.example", Path: path},
		Header: http.Header{"Authorization": {credential}},
	}
}

func item(job int) (*http.Request, bool) { return get("/v1/items/"+strconv.Itoa(job), "a"), false }

// unhindered is how long the workers take if nothing is refused.
func (p Params) unhindered() float64 {
	return math.Ceil(float64(p.Jobs)/float64(p.Workers)) * p.RTT.Seconds()
}

// limited is a scenario whose server cannot admit the jobs in less than seconds.
func (p Params) limited(s func(*rand.Rand) server, seconds float64) Scenario {
	return Scenario{Params: p, server: s, request: item, ideal: clock.Seconds(max(seconds+p.RTT.Seconds(), p.unhindered()))}
}

func (p Params) bucket(status int) Scenario {
	return p.varying(status, float64(p.Jobs-p.Burst)/p.Rate, func(time.Duration) float64 { return p.Rate })
}

func (p Params) varying(status int, seconds float64, rate func(time.Duration) float64) Scenario {
	return p.limited(func(*rand.Rand) server { return blind(status, p.Burst, rate) }, seconds)
}

// shifting has a fifth of the rate from one third of the unshifted time to two thirds.
func (p Params) shifting() Scenario {
	third := float64(p.Jobs) / p.Rate / 3
	seconds := float64(p.Jobs-p.Burst) / p.Rate
	if seconds > third {
		seconds = min(third+5*(seconds-third), seconds+0.8*third)
	}
	return p.varying(http.StatusTooManyRequests, seconds, func(now time.Duration) float64 {
		if int(now.Seconds()/third) == 1 {
			return p.Rate / 5
		}
		return p.Rate
	})
}

// LiftedAt is when the lifted scenario's limit goes away. It moves with the seed, to
// meet every phase of a client's probing.
func (p Params) LiftedAt() time.Duration {
	return clock.Seconds(float64(p.Jobs)/p.Rate/4) + time.Duration(p.Seed%8)*time.Second
}

func (p Params) lifted() Scenario {
	at := p.LiftedAt()
	rest := p
	rest.Jobs -= int(at.Seconds() * p.Rate)
	return p.varying(http.StatusTooManyRequests, at.Seconds()+rest.unhindered(), func(now time.Duration) float64 {
		if now >= at {
			return math.MaxFloat32
		}
		return p.Rate
	})
}

func (p Params) window(status int, announce func(*window, bool, time.Duration, http.Header)) Scenario {
	w := window{limit: max(1, int(0.4*p.Rate*p.Window.Seconds())), length: p.Window}
	return p.limited(func(*rand.Rand) server { return w.serve(status, announce) }, float64((p.Jobs-1)/w.limit)*p.Window.Seconds())
}

func (p Params) openAI() Scenario {
	rate := p.Rate / 5
	burst := int(60 * rate)
	p.Jobs = p.Jobs * 3 / 10
	return p.limited(func(*rand.Rand) server { return openAI(rate, burst) }, float64(p.Jobs-burst)/rate)
}

func (p Params) flaky(status int, share float64) Scenario {
	return p.limited(func(r *rand.Rand) server {
		return func(*http.Request, time.Duration, http.Header) int { return okOr(status, r.Float64() >= share) }
	}, 0)
}

func (p Params) down(from, to time.Duration) Scenario {
	seconds := 0.0
	if p.unhindered() > from.Seconds() && to != clock.Never {
		seconds = p.unhindered() + (to - from).Seconds()
	}
	return p.limited(func(*rand.Rand) server {
		return func(_ *http.Request, now time.Duration, _ http.Header) int {
			return okOr(http.StatusServiceUnavailable, now < from || now >= to)
		}
	}, seconds)
}

// neighbours has two credentials and two routes, of which one pair is limited.
func (p Params) neighbours() Scenario {
	s := p.limited(func(*rand.Rand) server {
		limited := window{limit: 30, length: 20 * time.Second}.serve(http.StatusTooManyRequests, retryAfter)
		return func(req *http.Request, now time.Duration, h http.Header) int {
			if req.Header.Get("Authorization") == "a" && strings.HasPrefix(req.URL.Path, "/v1/search/") {
				return limited(req, now, h)
			}
			return http.StatusOK
		}
	}, 0).arriving(2*p.Rate, time.Minute)
	s.bystanders = true
	s.request = func(job int) (*http.Request, bool) {
		route, credential := []string{"/v1/search/", "/v1/items/"}[job%2], []string{"a", "b"}[job/2%2]
		return get(route+strconv.Itoa(job), credential), job%4 != 0
	}
	return s
}

// hotItem always refuses every 200th URL.
func (p Params) hotItem(retryAfter bool) Scenario {
	hot := func(req *http.Request) bool {
		job, _ := strconv.Atoi(strings.TrimPrefix(req.URL.Path, "/v1/items/"))
		return job%200 == 199
	}
	refuse := server(func(req *http.Request, _ time.Duration, _ http.Header) int {
		return okOr(http.StatusTooManyRequests, !hot(req))
	})
	if retryAfter {
		refuse = withRetryAfter("30", refuse)
	}
	s := p.limited(func(*rand.Rand) server { return refuse }, 0).arriving(2*p.Rate, 0)
	s.bystanders = true
	s.request = func(job int) (*http.Request, bool) {
		req, _ := item(job)
		return req, !hot(req)
	}
	return s
}
