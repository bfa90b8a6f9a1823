package retry_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retry/retry"
)

func TestInnerTransportTakesOverMaxWait(t *testing.T) {
	paceRun(t, "dead", func(t *testing.T) {
		api := newPaceAPI(paceOutage(0, time.Hour, paceDead)())
		rt := &retry.Transport{Policy: maxWaitPolicy, Transport: httpWrap(&retry.Transport{Transport: api})}
		got := paceStream(50, 10*time.Second, paceItems(t, paceVia(rt)))
		if shed := len(got.where(paceResult.overloaded)); shed < len(got)*9/10 {
			t.Errorf("%d of %d were shed", shed, len(got))
		}
	})
}

// nestedWays lead from a Client to the Transport beneath it, which shares the Client's Pacer.
var nestedWays = map[string]func(http.RoundTripper) http.RoundTripper{
	"wrapped": httpWrap,
	"signed": func(rt http.RoundTripper) http.RoundTripper {
		return httpFunc(func(req *http.Request) (*http.Response, error) {
			req = req.Clone(req.Context())
			req.Header.Set("Authorization", "Bearer token")
			return rt.RoundTrip(req)
		})
	},
}

func TestNestedLayersShareOneProbe(t *testing.T) {
	for name, way := range nestedWays {
		paceRun(t, name, func(t *testing.T) {
			api, pacer := newPaceAPI(paceOutage(0, 10*time.Second, paceDead)()), new(retry.Pacer)
			send := paceEntries["Client"](way(&retry.Transport{Transport: api}), retry.Policy{Pacer: pacer, MaxWait: maxWait})
			after := paceStream(20, 30*time.Second, paceItems(t, send)).began(17*time.Second, time.Hour)
			if probes := api.between(5*time.Second, 10*time.Second); after.lost() > 0 || probes > 5 {
				t.Errorf("%d probes, and from 7s after the return: %v", probes, after)
			}
		})
	}
}

func TestNestedLayersShareOneTurn(t *testing.T) {
	for name, way := range nestedWays {
		paceRun(t, name, func(t *testing.T) {
			api, pacer := newPaceAPI(caseBucket(20, 5, http.StatusTooManyRequests)), new(retry.Pacer)
			inner := &retry.Transport{Transport: api}
			got := pacePool(20, 600, paceItems(t, paceEntries["Client"](way(inner), retry.Policy{Pacer: pacer})))
			stats, sent := pacer.Stats(), uint64(len(api.sent))
			t.Log(got, stats)
			if got.lost() > 0 || got.span() > 33*time.Second || sent > 660 || stats.Attempts != sent || inner.Stats().Attempts != sent {
				t.Errorf("%d were sent", sent)
			}
		})
	}
}

// A host that has answered plainly gets its reads with no token, so these are recognised on the way back.
func TestTransportThatAppearsBeneathDoesNotMultiply(t *testing.T) {
	for name, fail := range map[string]httpFunc{
		"a status": (&httpStub{handle: httpStatus(503, "")}).RoundTrip,
		"an error": func(*http.Request) (*http.Response, error) { return nil, io.EOF },
	} {
		var sends atomic.Int32
		var route http.RoundTripper = &httpStub{handle: httpStatus(200, "ok")}
		rt := httpTransport(httpFunc(func(req *http.Request) (*http.Response, error) { return route.RoundTrip(req) }))
		httpGet(t, rt, httpURL).want(t, 200, "ok")
		route = httpTransport(httpFunc(func(req *http.Request) (*http.Response, error) { sends.Add(1); return fail(req) }))
		httpGet(t, rt, httpURL)
		httpCount(t, name, &sends, 3)
	}
}

func TestOnlyAPlainReadIsSentAsItIs(t *testing.T) {
	for name, c := range map[string]struct {
		method, body string
		change       func(*retry.Transport)
		asItIs       bool
	}{
		"a GET":             {asItIs: true},
		"with a Limiter":    {change: func(rt *retry.Transport) { rt.Limiter = retry.NewQuota(time.Hour, 9) }, asItIs: true},
		"a DELETE":          {method: "DELETE"},
		"a GET with a body": {body: "data"},
		"AttemptTimeout":    {change: func(rt *retry.Transport) { rt.AttemptTimeout = time.Hour }},
		"StallTimeout":      {change: func(rt *retry.Transport) { rt.StallTimeout = time.Hour }},
		"HedgeAfter":        {change: func(rt *retry.Transport) { rt.HedgeAfter = time.Hour }},
		"MaxInFlight":       {change: func(rt *retry.Transport) { rt.MaxInFlight = 1 }},
		"MaxWait":           {change: func(rt *retry.Transport) { rt.Policy.MaxWait = time.Hour }},
		"a shared Pacer":    {change: func(rt *retry.Transport) { rt.Policy.Pacer = new(retry.Pacer) }},
		"nested":            {change: func(rt *retry.Transport) { rt.Transport = httpWrap(retry.Custom(rt.Transport)) }},
	} {
		var sent *http.Request
		rt := retry.Custom(httpFunc(func(req *http.Request) (*http.Response, error) {
			sent = req
			return &http.Response{StatusCode: http.StatusOK, ProtoMajor: 1}, nil
		}))
		if c.change != nil {
			c.change(rt)
		}
		for i, want := range []bool{false, c.asItIs} { // the first finds out what lies beneath
			req := httpRequest(t, c.method, httpURL, httpPayload(c.body))
			if httpDo(rt, req).want(t, 200, ""); (sent == req) != want {
				t.Errorf("%s: request %d was sent as it is: %t", name, i+1, !want)
			}
		}
	}
}

func TestWriteToAPlainHostIsStillWatched(t *testing.T) {
	watched := false
	rt := &retry.Transport{AttemptTimeout: time.Hour, Transport: httpFunc(func(req *http.Request) (*http.Response, error) {
		watched = httptrace.ContextClientTrace(req.Context()) != nil
		return &http.Response{StatusCode: http.StatusOK}, nil
	})}
	httpGet(t, rt, httpURL).want(t, 200, "") // the host is now plain
	for method, want := range map[string]bool{"GET": false, "POST": true, "DELETE": true} {
		httpDo(rt, httpRequest(t, method, httpURL, nil)).want(t, 200, "")
		if watched != want {
			t.Errorf("a %s was watched: %t", method, watched)
		}
	}
}

func TestPlainReadOverHTTP2IsNotResentWithoutEnd(t *testing.T) {
	t.Parallel()
	var healthy atomic.Bool
	healthy.Store(true)
	s := h2Serve(t, "h2", 50, func(conn net.Conn, stream uint32) {
		if healthy.Swap(false) {
			h2OK(conn, stream)
		} else {
			h2ResetWith(h2ProtocolError)(conn, stream)
		}
	})
	rt := httpTransport(httpWrap(s.base))
	httpGet(t, rt, s.URL).want(t, 200, "")
	if got := httpGet(t, rt, s.URL); got.err == nil || s.hits.Load() > 1+6 {
		t.Errorf("got %+v after %d sends", got, s.hits.Load())
	}
}

func TestStalledFailureOfAPlainReadIsAbandoned(t *testing.T) {
	t.Parallel()
	var ended atomic.Int32
	stalled := httpPartial(503, func(n int, w http.ResponseWriter, r *http.Request) { httpHang(n, w, r); ended.Add(1) })
	s := httpServe(t, "h1", httpInTurn(httpStatus(200, ""), stalled, httpStatus(200, "ok")))
	rt := httpTransport(httpWrap(s.base))
	httpGet(t, rt, s.URL).want(t, 200, "")
	httpGet(t, rt, s.URL).want(t, 200, "ok")
	httpEventually(t, "the stalled response is abandoned", func() bool { return ended.Load() == 1 })
}

func TestResendsOverHTTP2AreBoundedAfterARedirectToHTTPS(t *testing.T) {
	t.Parallel()
	// site serves one name from loopback: port 80 redirects, and port 443 speaks HTTP/2.
	site := func(failures int, answer h2Answer) (*http.Client, *httpServer) {
		secure := h2Serve(t, "h2", failures, answer)
		front := httpServe(t, "h1", httpStatus(http.StatusPermanentRedirect, "", "Location", "https://example.com/"))
		secure.base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			to := secure
			if addr == "example.com:80" {
				to = front
			}
			return new(net.Dialer).DialContext(ctx, network, to.Listener.Addr().String())
		}
		return &http.Client{Transport: httpTransport(secure.base)}, secure
	}
	client, s := site(50, h2ResetWith(h2ProtocolError))
	if got := httpGet(t, httpFunc(client.Do), "http://example.com/"); got.err == nil || s.hits.Load() > 6 {
		t.Errorf("a read got %+v after %d sends", got, s.hits.Load())
	}
	client, s = site(1, h2GoAwayBefore(0))
	httpDo(httpFunc(client.Do), httpRequest(t, "POST", "http://example.com/", httpPayload("data"))).want(t, 200, "")
	httpCount(t, "sends of a write", &s.hits, 2)
}

// A drainingBody is middleware's, and reads to the end before it closes.
type drainingBody struct{ io.ReadCloser }

func (b drainingBody) Close() error {
	_, _ = io.Copy(io.Discard, b.ReadCloser)
	return b.ReadCloser.Close()
}

func TestStalledFailureIsAbandonedUnderMiddlewareThatWrapsBodies(t *testing.T) {
	t.Parallel()
	var ended atomic.Int32
	stalled := httpPartial(503, func(n int, w http.ResponseWriter, r *http.Request) { httpHang(n, w, r); ended.Add(1) })
	s := httpServe(t, "h1", httpInTurn(httpStatus(200, ""), stalled, httpStatus(200, "ok")))
	rt := httpTransport(httpFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := s.base.RoundTrip(req)
		if err == nil {
			resp.Body = drainingBody{resp.Body}
		}
		return resp, err
	}))
	httpGet(t, rt, s.URL).want(t, 200, "")
	httpGet(t, rt, s.URL).want(t, 200, "ok")
	httpEventually(t, "the stalled response is abandoned", func() bool { return ended.Load() == 1 })
}

func TestReadIsGuardedAfterAFailureOrAWrappedBody(t *testing.T) {
	type answer struct {
		status int
		body   io.ReadCloser
		err    error
	}
	ok, wrapped := answer{status: 200, body: http.NoBody}, answer{status: 200, body: drainingBody{http.NoBody}}
	for name, c := range map[string]struct {
		before  []answer
		guarded bool
	}{
		"a success":               {[]answer{ok}, false},
		"a failure":               {[]answer{ok, {status: 500}}, true},
		"an error":                {[]answer{ok, {err: io.EOF}}, true},
		"a failure, then success": {[]answer{ok, {status: 500}, ok}, false},
		"a wrapped error body":    {[]answer{ok, {status: 404, body: drainingBody{http.NoBody}}, ok}, true},
		"a pointer to one":        {[]answer{ok, {status: 404, body: &drainingBody{http.NoBody}}, ok}, true},
		"a body from memory":      {[]answer{wrapped, wrapped}, false},
	} {
		var sent *http.Request
		var next answer
		rt := httpTransport(httpFunc(func(req *http.Request) (*http.Response, error) {
			if sent = req; next.err != nil {
				return nil, next.err
			}
			return &http.Response{StatusCode: next.status, ProtoMajor: 1, Body: next.body}, nil
		}))
		for _, next = range c.before {
			httpGet(t, rt, httpURL)
		}
		next = ok
		req := httpRequest(t, "GET", httpURL, nil)
		if httpDo(rt, req).want(t, 200, ""); (sent != req) != c.guarded {
			t.Errorf("after %s: guarded is %t", name, !c.guarded)
		}
	}
}
