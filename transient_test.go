package retry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"

	"github.com/retry/retry"
	"github.com/retry/retry/internal/limit/limittest"
)

const (
	googleThrottle  = `{"error":{"errors":[{"domain":"usageLimits","reason":"userRateLimitExceeded"}],"code":403}}`
	githubSecondary = `{"message":"You have exceeded a secondary rate limit.","documentation_url":"https://docs.github.com/rest/overview/rate-limits-for-the-rest-api#about-secondary-rate-limits"}`
	openAINoCredit  = `{"error":{"message":"No credit.","type":"insufficient_quota","code":"insufficient_quota"}}`
)

// httpInTurn gives the nth request the nth answer, and all later ones the last.
func httpInTurn(answers ...httpHandler) httpHandler {
	return func(n int, w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		answers[min(n, len(answers))-1](n, w, r)
	}
}

// httpBatch runs each of the jobs on one of the workers, and returns how long that took.
func httpBatch(workers, jobs int, job func(i int)) time.Duration {
	start := time.Now()
	var taken atomic.Int32
	var wg sync.WaitGroup
	for range workers {
		wg.Go(func() {
			for i := int(taken.Add(1)); i <= jobs; i = int(taken.Add(1)) {
				job(i)
			}
		})
	}
	wg.Wait()
	return time.Since(start)
}

func TestFinalRefusalSlowsNobody(t *testing.T) {
	const roundTrip, workers, jobs = 100 * time.Millisecond, 16, 192
	spent := []string{"Retry-After", "30", "X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "30"}
	for name, c := range map[string]struct {
		answer httpHandler
		rt     *retry.Transport
	}{
		"ShouldRetry":    {httpStatus(429, "", spent...), &retry.Transport{ShouldRetry: func(*http.Request, *http.Response, error) bool { return false }}},
		"RetryIf":        {httpStatus(429, "", spent...), &retry.Transport{Policy: retry.Policy{RetryIf: func(error) bool { return false }}}},
		"X-Should-Retry": {httpStatus(429, "", append(spent, "X-Should-Retry", "false")...), new(retry.Transport)},
		"a vetoed 503":   {httpStatus(503, "", "X-Should-Retry", "false"), new(retry.Transport)},
		"no credit":      {httpStatus(429, openAINoCredit), new(retry.Transport)},
	} {
		loopRun(t, name, func(t *testing.T) {
			stub := &httpStub{handle: func(n int, w http.ResponseWriter, r *http.Request) { time.Sleep(roundTrip); c.answer(n, w, r) }}
			c.rt.Transport = stub
			if took := httpBatch(workers, jobs, func(int) { httpGet(t, c.rt, httpURL) }); took != jobs/workers*roundTrip {
				t.Errorf("took %v", took)
			}
			httpCount(t, "sends", &stub.hits, jobs)
		})
	}
}

func TestUnmarkedErrorIsAnAnswerToThePacer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := retry.Policy{Pacer: new(retry.Pacer)}
		httpBatch(16, 3000, func(i int) {
			flaky := i%20 == 0
			err := retry.Do(t.Context(), p, func() error {
				time.Sleep(10 * time.Millisecond)
				if flaky {
					flaky = false
					return retry.Retryable(errLoopCause)
				}
				return errLoop
			})
			if errors.Is(err, errLoopCause) {
				t.Error(err)
			}
		})
	})
}

func TestLongAttemptIsServedToThePacer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Minute+time.Second)
		defer cancel()
		const restartEvery = 2 * time.Minute
		p, start := retry.Policy{Pacer: new(retry.Pacer), ResetAfter: 30 * time.Second}, time.Now()
		httpBatch(25, 25, func(int) {
			err := p.Execute(ctx, func(context.Context) error {
				time.Sleep(restartEvery - time.Since(start)%restartEvery)
				return errLoop
			})
			if errors.Is(err, retry.ErrExhausted) {
				t.Error(err)
			}
		})
	})
}

func TestThrottleNamedByItsBodyIsPaced(t *testing.T) {
	graphQL := func(resp *http.Response) (time.Duration, bool) {
		body, _ := io.ReadAll(resp.Body)
		return 0, string(body) == "THROTTLED"
	}
	for name, c := range map[string]struct {
		refuse httpHandler
		rt     *retry.Transport
	}{
		"by its code":           {httpStatus(403, googleThrottle), new(retry.Transport)},
		"under the usual hooks": {httpStatus(403, googleThrottle), &retry.Transport{ShouldRetry: retry.Transient, Policy: retry.Policy{RetryIf: retry.IsTransient}}},
		"by IsThrottle":         {httpStatus(200, "THROTTLED"), &retry.Transport{IsThrottle: graphQL}},
		"by all three":          {httpStatus(200, "THROTTLED"), &retry.Transport{IsThrottle: graphQL, ShouldRetry: retry.Transient, Policy: retry.Policy{RetryIf: retry.IsTransient}}},
	} {
		paceRun(t, name, func(t *testing.T) {
			const jobs = 1000
			capacity := rate.NewLimiter(50, 10)
			stub := &httpStub{handle: func(n int, w http.ResponseWriter, r *http.Request) {
				defer time.Sleep(40 * time.Millisecond)
				if capacity.Allow() {
					fmt.Fprint(w, "done")
				} else {
					c.refuse(n, w, r)
				}
			}}
			c.rt.Transport = stub
			httpBatch(16, jobs, func(int) { httpDo(c.rt, httpRequest(t, "POST", httpURL, httpPayload("data"))).want(t, 200, "done") })
			if n := stub.hits.Load(); n > jobs*130/100 {
				t.Errorf("%d attempts for %d jobs", n, jobs)
			}
		})
	}
}

func TestThrottleWaits(t *testing.T) {
	named := func(wait time.Duration) func(*http.Response) (time.Duration, bool) {
		return func(resp *http.Response) (time.Duration, bool) { return wait, resp.Header.Get("Throttled") != "" }
	}
	for name, c := range map[string]struct {
		refuse     httpHandler
		isThrottle func(*http.Response) (time.Duration, bool)
		want       time.Duration
	}{
		"GitHub's secondary limit": {httpStatus(403, githubSecondary), nil, time.Minute},
		"IsThrottle's wait":        {httpStatus(200, "", "Throttled", "1"), named(7 * time.Second), 7 * time.Second},
		"else the header's":        {httpStatus(500, "", "Throttled", "1", "Retry-After", "3"), named(0), 3 * time.Second},
		"else the backoff":         {httpStatus(429, openAINoCredit, "Throttled", "1"), named(-time.Hour), time.Second},
	} {
		loopRun(t, name, func(t *testing.T) {
			rt, start := httpTransport(&httpStub{handle: httpFailFirst(c.refuse)}), time.Now()
			rt.IsThrottle, rt.Policy = c.isThrottle, retry.Policy{Base: time.Second, Jitter: retry.NoJitter}
			httpDo(rt, httpRequest(t, "POST", httpURL, httpPayload("data"))).want(t, 200, "data")
			if took := time.Since(start); took != c.want {
				t.Errorf("waited %v, want %v", took, c.want)
			}
		})
	}
}

func TestClientFailsOnThrottleThatLooksLikeSuccess(t *testing.T) {
	rt := httpTransport(&httpStub{handle: httpStatus(200, "THROTTLED")})
	rt.IsThrottle = func(*http.Response) (time.Duration, bool) { return 0, true }
	if body, err := clientOver(rt).Get(t.Context(), httpURL); body != nil || !errors.Is(err, retry.ErrExhausted) || string(clientStatus(err).Body) != "THROTTLED" {
		t.Errorf("got %q, %v", body, err)
	}
}

func TestTransientOutsideATransport(t *testing.T) {
	status := func(code int) *http.Response { return &http.Response{StatusCode: code} }
	if !retry.Transient(nil, status(503), nil) || retry.Transient(nil, status(404), nil) || retry.Transient(nil, nil, nil) {
		t.Error("it did not go by the status")
	}
}

func TestStatusErrorIsJudgedByItsCode(t *testing.T) {
	status := func(code int, body string) error { return &retry.StatusError{StatusCode: code, Body: []byte(body)} }
	if !retry.IsTransient(status(403, googleThrottle)) || retry.IsTransient(status(429, openAINoCredit)) {
		t.Error("IsTransient ignored the code")
	}
	if wait, _ := retry.RetryAfter(status(403, githubSecondary)); wait != time.Minute {
		t.Errorf("RetryAfter is %v", wait)
	}
}

func TestLookingAtASlowBodyLeavesItWhole(t *testing.T) {
	readAll := func(resp *http.Response) (time.Duration, bool) { _, _ = io.ReadAll(resp.Body); return 0, false }
	for name, c := range map[string]struct {
		status int
		rt     *retry.Transport
		within time.Duration
	}{
		"for its code":     {403, new(retry.Transport), time.Second},
		"for RetryIf":      {503, &retry.Transport{Policy: retry.Policy{MaxAttempts: 1, RetryIf: retry.IsTransient}}, time.Second},
		"for a veto":       {429, &retry.Transport{Policy: retry.Policy{RetryIf: func(error) bool { return false }}}, time.Second},
		"for IsThrottle":   {400, &retry.Transport{IsThrottle: readAll}, time.Second},
		"not without need": {404, new(retry.Transport), 0},
	} {
		loopRun(t, name, func(t *testing.T) {
			c.rt.Transport = httpDrip(c.status, 0, 2*time.Second, 2*time.Second)
			start := time.Now()
			resp, err := c.rt.RoundTrip(httpRequest(t, "GET", httpURL, nil))
			if err != nil || time.Since(start) != c.within {
				t.Fatalf("got %v after %v", err, time.Since(start))
			}
			defer resp.Body.Close()
			if body, err := io.ReadAll(resp.Body); string(body) != "xxx" || err != nil {
				t.Errorf("read %q, %v", body, err)
			}
		})
	}
}

func TestClosingABodyThatWasLookedAtFreesItsConnection(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		var ended atomic.Int32
		s := httpServe(t, proto, httpPartial(400, func(n int, w http.ResponseWriter, r *http.Request) { httpHang(n, w, r); ended.Add(1) }))
		resp, err := httpTransport(s.base).RoundTrip(httpRequest(t, "GET", s.URL, nil))
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		httpEventually(t, "the request ends", func() bool { return ended.Load() == 1 })
	})
}

func TestAppendingPutIsNotRepeated(t *testing.T) {
	for query, c := range map[string]struct {
		header []string
		sends  int
	}{
		"?comp=appendblock":        {nil, 1},
		"?sig=x&comp=AppendBlock":  {nil, 1},
		"?comp=appendblock&at=end": {[]string{"x-ms-blob-condition-appendpos", "0"}, 3},
		"?comp=block":              {nil, 3},
	} {
		stub := &httpStub{handle: httpStatus(500, "")}
		httpDo(httpTransport(stub), httpRequest(t, "PUT", httpURL+query, httpPayload("data"), c.header...))
		httpCount(t, query, &stub.hits, c.sends)
	}
}

func TestResendThatMayConflictWithItself(t *testing.T) {
	const lost = 0 // the result is an error
	failed, conflict, timeout := httpStatus(412, "412"), httpStatus(409, "409"), httpStatus(504, "504")
	ifMatch, keyed := []string{"If-Match", `"1"`}, []string{"Idempotency-Key", "k"}
	httpBoth(t, func(t *testing.T, proto string) {
		for name, c := range map[string]struct {
			method  string
			header  []string
			answers []httpHandler
			status  int
		}{
			"412 after a lost answer": {"PUT", ifMatch, []httpHandler{httpAbort, failed}, lost},
			"412 after a 504":         {"DELETE", ifMatch, []httpHandler{timeout, failed}, 504},
			"412 two attempts later":  {"PUT", nil, []httpHandler{timeout, httpStatus(429, ""), failed}, 504},
			"409 to a condition":      {"PUT", []string{"If-None-Match", "*"}, []httpHandler{timeout, conflict}, 504},
			"412 at once":             {"PUT", ifMatch, []httpHandler{failed}, 412},
			"412 after a throttle":    {"PUT", ifMatch, []httpHandler{httpStatus(429, ""), failed}, 412},
			"412 to a read":           {"GET", ifMatch, []httpHandler{timeout, failed}, 412},
			"409 to a plain PUT":      {"PUT", nil, []httpHandler{timeout, conflict}, 409},
			"409 while it still runs": {"POST", keyed, []httpHandler{timeout, conflict, httpStatus(201, "201")}, 201},
			"409 to the first":        {"POST", keyed, []httpHandler{conflict}, 409},
			"409 after a throttle":    {"POST", keyed, []httpHandler{httpStatus(429, ""), conflict}, 409},
			"409 that says to stop":   {"POST", keyed, []httpHandler{timeout, httpStatus(409, "409", "Stripe-Should-Retry", "false")}, 409},
		} {
			s := httpServe(t, proto, httpInTurn(c.answers...))
			rt := httpTransport(s.base)
			rt.ShouldRetry, rt.Policy.RetryIf = retry.Transient, retry.IsTransient
			got := httpDo(rt, httpRequest(t, c.method, s.URL, httpPayload("data"), c.header...))
			if got.status != c.status || c.status == lost && !retry.IsTransient(got.err) || c.status != lost && got.body != fmt.Sprint(c.status) {
				t.Errorf("%s: got %+v", name, got)
			}
			httpCount(t, name, &s.hits, len(c.answers))
		}
	})
}

func TestConflictWithNetHTTPsOwnResendIsRetried(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", httpInTurn(httpStatus(200, ""), httpAbort, httpStatus(409, ""), httpStatus(201, "made")))
	rt := httpTransport(s.base)
	httpGet(t, rt, s.URL) // net/http resends only from a connection that it has used before
	httpDo(rt, httpRequest(t, "POST", s.URL, httpPayload("data"), "Idempotency-Key", "k")).want(t, 201, "made")
}

func TestPreconditionFailsAfterAnAttemptThatNeverLeft(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", httpStatus(412, "changed"))
	refusing, dial := httpRefusingAddr(t, s), s.base.DialContext
	s.base.DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
		addr := refusing
		refusing = s.Listener.Addr().String()
		return dial(ctx, network, addr)
	}
	httpDo(httpTransport(s.base), httpRequest(t, "PUT", s.URL, httpPayload("data"), "If-Match", `"1"`)).want(t, 412, "changed")
}

func TestProxyThatRefusesConnect(t *testing.T) {
	t.Parallel()
	target := httpServe(t, "h1-tls", httpStatus(200, ""))
	for status, sends := range map[int]int{400: 1, 403: 1, 405: 1, 407: 1, 451: 1, 501: 1, 429: 3, 502: 3, 503: 3} {
		proxy := httpServe(t, "h1", httpStatus(status, ""))
		base := target.base.Clone()
		base.Proxy = func(*http.Request) (*url.URL, error) { return url.Parse(proxy.URL) }
		httpDo(httpTransport(base), httpRequest(t, "POST", target.URL, nil))
		httpCount(t, fmt.Sprint("CONNECTs answered ", status), &proxy.hits, sends)
	}
}

// An httpDamagingConn changes the last byte of one write when told to.
type httpDamagingConn struct {
	net.Conn
	damage *atomic.Bool
}

func (c *httpDamagingConn) Write(p []byte) (int, error) {
	if c.damage.Swap(false) {
		p = append(p[:len(p)-1:len(p)-1], ^p[len(p)-1])
	}
	return c.Conn.Write(p)
}

func TestDamagedTLSRecordIsRetried(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1-tls", httpStatus(200, "ok"))
	var damage atomic.Bool
	dial := s.base.DialContext
	s.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		return &httpDamagingConn{conn, &damage}, err
	}
	rt := httpTransport(s.base)
	var failure error
	rt.Policy.RetryIf = func(err error) bool { failure = err; return retry.IsTransient(err) }
	httpGet(t, rt, s.URL).want(t, 200, "ok")
	damage.Store(true)
	httpDo(rt, httpRequest(t, "DELETE", s.URL, nil)).want(t, 200, "ok")
	if !strings.Contains(fmt.Sprint(failure), "bad record MAC") {
		t.Errorf("the failure was %v", failure)
	}
}

func TestIsTransientKnowsMarksAndOtherSystems(t *testing.T) {
	windows := func(code syscall.Errno) error { return os.NewSyscallError("wsasend", code) }
	for want, errs := range map[bool][]error{
		true: {
			retry.Retryable(errLoop), retry.Throttled(errLoop), retry.After(time.Second, errLoop),
			&net.OpError{Op: "readfrom", Err: &net.OpError{Op: "write", Err: windows(10054)}},
			&net.OpError{Op: "readfrom", Err: windows(10054)},
			&net.OpError{Op: "proxyconnect", Err: &net.OpError{Op: "dial", Err: windows(10061)}},
			&net.OpError{Op: "local error", Err: errors.New("tls: bad record MAC")},
			&url.Error{Err: errors.New("H3_INTERNAL_ERROR")},
			errors.New("http3: server sent GOAWAY"),
		},
		false: {
			errLoop, loopListError{}, retry.Unretryable(retry.Throttled(errLoop)),
			&net.OpError{Op: "readfrom", Err: os.ErrPermission},
			errors.New("the server said H3_INTERNAL_ERROR"),
		},
	} {
		for _, err := range errs {
			if retry.IsTransient(err) != want {
				t.Errorf("IsTransient(%v) is %t", err, !want)
			}
		}
	}
}

func TestWriteIsNotRepeatedOnAnUnreadThrottle(t *testing.T) {
	const head, tail, never = `{"took":3,`, `"updated":2,"failures":[{}]}`, time.Hour
	for name, c := range map[string]struct {
		method, first string
		pause         time.Duration
		rest          string
		err           error
		sends         int32
	}{
		"partly applied, late":      {"POST", head, 3 * time.Second, tail, nil, 1},
		"partly applied, all late":  {"POST", "", 3 * time.Second, head + tail, nil, 1},
		"stalled":                   {"POST", head, never, tail, nil, 1},
		"broken":                    {"POST", head, 0, "", io.ErrUnexpectedEOF, 1},
		"an ordinary body, late":    {"POST", "", 3 * time.Second, `{"error":"slow down"}`, nil, 3},
		"whole, but never closed":   {"POST", `{"error":"slow down"}`, never, "", nil, 3},
		"stalled, but not JSON":     {"POST", "<html>", never, "", nil, 3},
		"empty":                     {"POST", "", 0, "", nil, 3},
		"stalled, but safe to send": {"PUT", head, never, tail, nil, 3},
	} {
		loopRun(t, name, func(t *testing.T) {
			var sends atomic.Int32
			rt := httpTransport(limittest.RoundTripper(func(*http.Request) (*http.Response, error) {
				sends.Add(1)
				r, w := io.Pipe()
				go func() {
					fmt.Fprint(w, c.first)
					time.Sleep(c.pause)
					fmt.Fprint(w, c.rest)
					w.CloseWithError(c.err)
				}()
				return &http.Response{StatusCode: http.StatusTooManyRequests, Body: r}, nil
			}))
			if got := httpDo(rt, httpRequest(t, c.method, httpURL, nil)); got.status != 429 || sends.Load() != c.sends {
				t.Errorf("got %+v after %d sends, want %d", got, sends.Load(), c.sends)
			}
			time.Sleep(never) // for the bodies' writers to end
		})
	}
}
