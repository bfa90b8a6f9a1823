package bench

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry/internal/sim"
)

// This file runs each SDK of docs/sdk.md twice against a mock of its API: with its own
// defaults, and with our recipe.

// An sdkCall does one job, and fails unless it got that job's own answer.
type sdkCall func(ctx context.Context, job int) error

// An sdk is a vendor's client, and what that vendor's API says.
type sdk struct {
	name string
	// connect returns a client that sends to url over base, with static credentials.
	connect func(t *testing.T, url string, base http.RoundTripper, withRecipe bool) sdkCall
	// answer serves a request, or refuses it if a.wait is positive.
	answer func(w http.ResponseWriter, req *http.Request, a allowance)
	// limit makes the kind of limit that the vendor has.
	limit func(perSecond int) admitter
}

var sdks = []sdk{openAISDK, openAIStreamingSDK, anthropicSDK, anthropicStreamingSDK, awsSDK, githubSDK}

// An allowance is what a limit decides about one request.
type allowance struct {
	limit, remaining int
	reset            time.Duration // until remaining is back at limit
	wait             time.Duration // if positive, the request is refused, and one may pass after this long
}

type admitter func() allowance

var plenty = allowance{limit: 5000, remaining: 4999, reset: time.Second}

// bucketLimit refills steadily, and holds a second's worth.
func bucketLimit(perSecond int) admitter {
	bucket := rate.NewLimiter(rate.Limit(perSecond), perSecond)
	timeFor := func(tokens float64) time.Duration {
		return max(time.Millisecond, time.Duration(tokens/float64(perSecond)*float64(time.Second)))
	}
	return func() allowance {
		allowed, tokens := bucket.Allow(), bucket.Tokens()
		a := allowance{limit: perSecond, remaining: int(tokens), reset: timeFor(float64(perSecond) - tokens)}
		if !allowed {
			a.remaining, a.wait = 0, timeFor(1-tokens)
		}
		return a
	}
}

// refusedFor refuses everything for d from now.
func refusedFor(d time.Duration) admitter {
	end := time.Now().Add(d).Truncate(time.Second)
	return func() allowance {
		if left := time.Until(end); left > 0 {
			return allowance{limit: plenty.limit, reset: left, wait: left}
		}
		return plenty
	}
}

func wholeSeconds(d time.Duration) string { return strconv.Itoa(int(math.Ceil(d.Seconds()))) }

// An sdkWorkload is a batch, and the trouble that it meets. One kind of trouble is set.
type sdkWorkload struct {
	name string
	batch
	failShare float64       // of requests, which get a 500, 502 or 503
	outage    time.Duration // from the start, in which they all do
	perSecond int
	refusal   time.Duration
}

var (
	// loopbackWorkloads run in real time, so they are short.
	loopbackWorkloads = []sdkWorkload{
		{name: "5% of 5xx", batch: batch{100, 8}, failShare: 0.05},
		{name: "a limit of 40 a second", batch: batch{150, 32}, perSecond: 40},
		{name: "refused for 3 s", batch: batch{50, 8}, refusal: 3 * time.Second},
	}
	virtualWorkloads = []sdkWorkload{
		{name: "5% of 5xx", batch: batch{500, 32}, failShare: 0.05},
		{name: "only 5xx for 1 s", batch: batch{500, 32}, outage: time.Second},
		{name: "a limit of 10 a second", batch: batch{500, 32}, perSecond: 10},
		{name: "refused for 1 min", batch: batch{500, 32}, refusal: time.Minute},
		{name: "refused for 30 min", batch: batch{500, 32}, refusal: 30 * time.Minute},
	}
)

type sdkResult struct {
	lost    []error
	refused int // requests, by the server, for their rate
	took    time.Duration
}

// A network connects a client to handler.
type network func(t *testing.T, handler http.Handler) (url string, base http.RoundTripper)

// overLoopback uses TLS, since openai-go sends its key over nothing else.
func overLoopback(t *testing.T, handler http.Handler) (string, http.RoundTripper) {
	server := httptest.NewTLSServer(handler)
	t.Cleanup(server.Close)
	pool := pooledTransport(t, 32)
	pool.TLSClientConfig = server.Client().Transport.(*http.Transport).TLSClientConfig
	return server.URL, pool
}

// inMemory has a round trip of 30 to 50 ms, and opens no socket.
func inMemory(_ *testing.T, handler http.Handler) (string, http.RoundTripper) {
	random := newDice(*seedFlag + 1)
	oneWay := func() { time.Sleep(15*time.Millisecond + time.Duration(random()*float64(10*time.Millisecond))) }
	return "https://127.0.0.1", tripperFunc(func(req *http.Request) (*http.Response, error) {
		if req.Body != nil {
			defer req.Body.Close()
		}
		oneWay()
		w := httptest.NewRecorder()
		w.Header().Set("Date", time.Now().UTC().Format(http.TimeFormat))
		handler.ServeHTTP(w, req)
		oneWay()
		resp := w.Result()
		resp.Request = req
		return resp, nil
	})
}

// newDice returns a seeded source of numbers from 0 to 1, safe for concurrent use.
func newDice(seed uint64) func() float64 {
	var mu sync.Mutex
	r := rand.New(rand.NewPCG(seed, 0))
	return func() float64 {
		mu.Lock()
		defer mu.Unlock()
		return r.Float64()
	}
}

func (s sdk) run(t *testing.T, over network, load sdkWorkload, withRecipe bool) sdkResult {
	admit := refusedFor(load.refusal)
	if load.perSecond > 0 {
		admit = s.limit(load.perSecond)
	}
	var refused atomic.Int64
	random, outageEnd := newDice(*seedFlag), time.Now().Add(load.outage)
	url, base := over(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if random() < load.failShare || time.Now().Before(outageEnd) {
			w.WriteHeader([]int{500, 502, 503}[int(3*random())])
			fmt.Fprint(w, `{"error":{"message":"try again"}}`)
			return
		}
		a := admit()
		if a.wait > 0 {
			refused.Add(1)
		}
		s.answer(w, req, a)
	}))
	call, start := s.connect(t, url, base, withRecipe), time.Now()
	lost := doAll(load.jobs, load.callers, func(job int) error { return call(t.Context(), job) })
	return sdkResult{lost, int(refused.Load()), time.Since(start)}
}

// An sdkRow is one workload, done by an SDK alone and with the recipe.
type sdkRow struct {
	sdk           sdk
	load          sdkWorkload
	alone, recipe sdkResult
}

func sdkRows(loads []sdkWorkload) (rows []sdkRow) {
	for _, s := range sdks {
		for _, load := range loads {
			rows = append(rows, sdkRow{sdk: s, load: load})
		}
	}
	return rows
}

func (r sdkRow) String() string {
	return fmt.Sprintf("%s, %s: the recipe lost %d jobs and had %d requests refused, and the SDK alone %d and %d",
		r.sdk.name, r.load.name, len(r.recipe.lost), r.recipe.refused, len(r.alone.lost), r.alone.refused)
}

func sdkRowsOnLoopback(t *testing.T) []sdkRow {
	rows := sdkRows(loopbackWorkloads)
	var wg sync.WaitGroup
	for i, r := range rows {
		wg.Go(func() { rows[i].alone = r.sdk.run(t, overLoopback, r.load, false) })
		wg.Go(func() { rows[i].recipe = r.sdk.run(t, overLoopback, r.load, true) })
	}
	wg.Wait()
	return rows
}

func sdkRowsInVirtualTime(t *testing.T) []sdkRow {
	defer sim.Repeatable(*seedFlag)()
	rows := sdkRows(virtualWorkloads)
	for i, r := range rows {
		synctest.Test(t, func(t *testing.T) {
			rows[i].alone = r.sdk.run(t, inMemory, r.load, false)
			rows[i].recipe = r.sdk.run(t, inMemory, r.load, true)
		})
	}
	return rows
}

// How often a limit is met on loopback depends on the machine, so this asks only that no
// work is lost. The test in virtual time compares the counts.
func TestRecipesOnLoopback(t *testing.T) {
	for _, r := range sdkRowsOnLoopback(t) {
		if len(r.recipe.lost) > 0 {
			t.Errorf("%v; the first loss: %v", r, r.recipe.lost[0])
		}
	}
}

func TestRecipesDoBetterThanTheSDKAlone(t *testing.T) {
	for _, r := range sdkRowsInVirtualTime(t) {
		// An SDK that loses jobs unsent has few refusals, so both count as trouble.
		trouble := func(r sdkResult) int { return len(r.lost) + r.refused }
		// Work may be lost only while nothing is served, by a call that has run out of attempts or patience.
		mayLose := r.load.outage > 0 || r.load.refusal > 2*time.Minute
		switch {
		case len(r.recipe.lost) > len(r.alone.lost), len(r.recipe.lost) > 0 && !mayLose:
			t.Errorf("%v; the first loss: %v", r, r.recipe.lost[0])
		case r.load.refusal > 0 && r.recipe.refused > r.alone.refused:
			t.Errorf("%v: want no more refusals", r)
		case r.load.perSecond > 0 && 4*trouble(r.recipe) > trouble(r.alone):
			t.Errorf("%v: want at most a quarter of the trouble", r)
		}
	}
}

func TestReportRecipes(t *testing.T) {
	needReportFlag(t)
	for _, rows := range [][]sdkRow{sdkRowsInVirtualTime(t), sdkRowsOnLoopback(t)} {
		printHead("SDK", "Trouble", "Jobs", "Lost: alone", "recipe", "Refused: alone", "recipe", "Time: alone", "recipe")
		for _, r := range rows {
			printRow(r.sdk.name, r.load.name, strconv.Itoa(r.load.jobs),
				strconv.Itoa(len(r.alone.lost)), strconv.Itoa(len(r.recipe.lost)),
				strconv.Itoa(r.alone.refused), strconv.Itoa(r.recipe.refused),
				fmt.Sprintf("%.1f s", r.alone.took.Seconds()), fmt.Sprintf("%.1f s", r.recipe.took.Seconds()))
		}
	}
}

// wantEcho is the error of a job whose answer should be its own number.
func wantEcho(job int, answer string, err error) error {
	if err == nil && answer != strconv.Itoa(job) {
		return fmt.Errorf("job %d was answered with %q", job, answer)
	}
	return err
}
