package retry_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
)

func clientOver(rt http.RoundTripper) *retry.Client {
	return &retry.Client{HTTP: &http.Client{Transport: rt}, Policy: httpQuick}
}

// clientShapes returns a Client for each way in which it can stand over base.
func clientShapes(base http.RoundTripper) map[string]*retry.Client {
	timed := clientOver(retry.Custom(base))
	timed.HTTP.Timeout = time.Hour
	return map[string]*retry.Client{
		"no Transport":      clientOver(base),
		"Transport":         clientOver(retry.Custom(base)),
		"wrapped Transport": clientOver(httpWrap(retry.Custom(base))),
		"Timeout":           timed,
	}
}

func clientStatus(err error) retry.StatusError {
	if status := new(retry.StatusError); errors.As(err, &status) {
		return *status
	}
	return retry.StatusError{}
}

func TestClientFetchJSON(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", func(n int, w http.ResponseWriter, r *http.Request) {
		[]httpHandler{httpStatus(503, ""), httpStatus(200, `{"N":7}`), httpStatus(404, "gone", "Why", "so"), httpStatus(200, "{")}[n-1](n, w, r)
	})
	var c retry.Client
	var out struct{ N int }
	if err := c.FetchJSON(t.Context(), s.URL, &out); err != nil || out.N != 7 {
		t.Errorf("got %v, %v", out, err)
	}
	err := c.FetchJSON(t.Context(), s.URL, &out)
	if got := clientStatus(err); got.StatusCode != http.StatusNotFound || string(got.Body) != "gone" || got.Header.Get("Why") != "so" || errors.Is(err, retry.ErrExhausted) {
		t.Errorf("got %v: %+v", err, got)
	}
	if err := c.FetchJSON(t.Context(), s.URL, &out); err == nil {
		t.Error("decoded broken JSON")
	}
	httpCount(t, "sends", &s.hits, 4)
}

func TestClientRetriesBrokenBody(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, httpFailFirst(httpPartial(200, httpAbort)))
		for name, c := range clientShapes(s.base) {
			s.hits.Store(0)
			c.Policy.RetryIf = retry.IsTransient
			if body, err := c.Do(t.Context(), httpRequest(t, "PUT", s.URL, httpPayload("data"))); string(body) != "data" || err != nil {
				t.Errorf("%s: got %q, %v", name, body, err)
			}
			s.hits.Store(0)
			if body, err := c.Do(t.Context(), httpRequest(t, "POST", s.URL, httpPayload("data"))); body != nil || err == nil {
				t.Errorf("%s: a POST gave %q, %v", name, body, err)
			}
			httpCount(t, name+": POSTs", &s.hits, 1)
		}
	})
}

func TestClientDistrustsRefusalAfterResponse(t *testing.T) {
	t.Parallel()
	answered := make(chan struct{}, 3)
	s := h2Serve(t, "h2c", 3, func(conn net.Conn, stream uint32) {
		h2Write(conn, h2Headers, h2EndHeaders, stream, h2Status200)
		<-answered
		h2ResetWith(h2Refused)(conn, stream)
	})
	c := clientOver(httpFunc(func(req *http.Request) (*http.Response, error) {
		defer func() { answered <- struct{}{} }()
		return s.base.RoundTrip(req)
	}))
	if _, err := c.Do(t.Context(), httpRequest(t, "POST", s.URL, httpPayload("data"))); err == nil {
		t.Error("a broken body succeeded")
	}
	httpCount(t, "sends", &s.hits, 1)
}

func TestClientOverNestedTransportsDistrustsRefusalAfterResponse(t *testing.T) {
	var sends atomic.Int32
	refusedLate := httpFunc(func(*http.Request) (*http.Response, error) {
		sends.Add(1)
		return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(iotest.ErrReader(errors.New("stream error: stream ID 1; REFUSED_STREAM")))}, nil
	})
	_, _ = clientOver(retry.Custom(retry.Custom(refusedLate))).Do(t.Context(), httpRequest(t, "POST", httpURL, nil))
	httpCount(t, "sends", &sends, 1)
}

func TestClientLeavesABodyThatMiddlewareRejectsToTheTransport(t *testing.T) {
	stub := &httpStub{handle: httpStatus(200, "data")}
	inner := retry.Custom(stub)
	_, err := clientOver(httpFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := inner.RoundTrip(req)
		resp.Body = io.NopCloser(iotest.ErrReader(errLoop))
		return resp, err
	})).Get(t.Context(), httpURL)
	loopWantIs(t, err, errLoop)
	httpCount(t, "sends", &stub.hits, 1)
}

func TestClientMakesMaxAttemptsInAll(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
			[]httpHandler{httpPartial(200, httpAbort), httpStatus(503, fmt.Sprint("failure ", n))}[n%2](n, w, r)
		})
		for name, c := range clientShapes(s.base) {
			s.hits.Store(0)
			err := httpQuick.Execute(t.Context(), func(ctx context.Context) error {
				_, err := c.Get(ctx, s.URL)
				return err
			})
			if !errors.Is(err, retry.ErrExhausted) || string(clientStatus(err).Body) != "failure 3" {
				t.Errorf("%s: got %v: %+v", name, err, clientStatus(err))
			}
			httpCount(t, name+": sends", &s.hits, 3)
		}
	})
}

func TestClientSaysWhyItGaveUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stub := &httpStub{handle: httpStatus(429, "busy", "Retry-After", "60")}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := clientOver(stub).Get(ctx, httpURL)
		if wait, _ := retry.RetryAfter(err); !errors.Is(err, context.DeadlineExceeded) || wait != time.Minute || ctx.Err() != nil {
			t.Errorf("got %v, asking for %v", err, wait)
		}
		_, err = clientOver(retry.Custom(stub, retry.NewQuota(time.Hour, 1))).Get(t.Context(), httpURL)
		if !errors.Is(err, retry.ErrQuotaExceeded) || string(clientStatus(err).Body) != "busy" {
			t.Errorf("got %v", err)
		}
	})
}

func TestClientMaxBodyBytes(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, func(n int, w http.ResponseWriter, r *http.Request) {
			if size, err := strconv.Atoi(r.URL.RawQuery); err == nil {
				w.Header().Set("Content-Length", r.URL.RawQuery)
				_, _ = w.Write(make([]byte, size))
			} else {
				httpEndless(n, w, r)
			}
		})
		for name, c := range clientShapes(s.base) {
			s.hits.Store(0)
			c.MaxBodyBytes = 5000
			if body, err := c.Get(t.Context(), s.URL+"?5000"); len(body) != 5000 || err != nil {
				t.Errorf("%s: got %d bytes, %v", name, len(body), err)
			}
			if body, err := c.Do(t.Context(), httpRequest(t, "HEAD", s.URL+"?5001", nil)); len(body) != 0 || err != nil {
				t.Errorf("%s: HEAD gave %d bytes, %v", name, len(body), err)
			}
			for _, size := range []string{"5001", "endless"} {
				if body, err := c.Get(t.Context(), s.URL+"?"+size); body != nil || !strings.Contains(fmt.Sprint(err), "MaxBodyBytes") {
					t.Errorf("%s: %s gave %d bytes, %v", name, size, len(body), err)
				}
			}
			httpCount(t, name+": sends", &s.hits, 4)
			c.MaxBodyBytes = math.MaxInt64
			if body, err := c.Get(t.Context(), s.URL+"?5001"); len(body) != 5001 || err != nil {
				t.Errorf("%s: got %d bytes, %v", name, len(body), err)
			}
		}
	})
}

// clientNew returns a NewClient that sends through base, behind middleware if wrapped.
func clientNew(rps float64, base http.RoundTripper, wrapped bool) *retry.Client {
	c := retry.NewClient(rps, 1)
	c.HTTP.Transport.(*retry.Transport).Transport = base
	if wrapped {
		c.HTTP.Transport = httpWrap(c.HTTP.Transport)
	}
	return c
}

func TestClientSilence(t *testing.T) {
	const s = time.Second
	slowReader := &httpStub{handle: func(_ int, _ http.ResponseWriter, r *http.Request) {
		for err := error(nil); err == nil; time.Sleep(9 * s) {
			_, err = r.Body.Read(make([]byte, 1))
		}
	}}
	for name, c := range map[string]struct {
		base  http.RoundTripper
		fails bool
	}{
		"no headers":   {&httpStub{handle: httpHang}, true},
		"stalled body": {httpDrip(200, 0, time.Hour), true},
		"slow body":    {httpDrip(200, 9*s, 9*s, 9*s), false},
		"slow upload":  {slowReader, false},
	} {
		for _, wrapped := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				client := clientNew(1, c.base, wrapped)
				client.Policy = httpQuick
				start := time.Now()
				_, err := client.Do(t.Context(), httpRequest(t, "PUT", httpURL, httpPayload("data")))
				if c.fails && (!os.IsTimeout(err) || time.Since(start).Truncate(s) != 30*s) || !c.fails && err != nil {
					t.Errorf("%s, wrapped %t: got %v after %v", name, wrapped, err, time.Since(start))
				}
			})
		}
	}
}

func TestClientSilenceSparesWaits(t *testing.T) {
	for _, wrapped := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			c := clientNew(1.0/60, &httpStub{handle: httpFailFirst(httpStatus(429, "", "Retry-After", "20"))}, wrapped)
			start := time.Now()
			if _, err := c.Get(t.Context(), httpURL); err != nil || time.Since(start).Round(time.Second) != time.Minute {
				t.Errorf("wrapped %t: got %v after %v", wrapped, err, time.Since(start))
			}
		})
	}
}

func TestClientSilenceSparesSlowSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		req := httpRequest(t, "PUT", httpURL, nil)
		source, _ := httpDrip(200, time.Minute, time.Minute)(req)
		req.Body = source.Body
		echo := &httpStub{handle: func(_ int, w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }}
		if body, err := clientNew(1, echo, false).Do(t.Context(), req); string(body) != "xx" || err != nil {
			t.Errorf("got %q, %v", body, err)
		}
	})
}

func TestClientFollowsRedirectWithStalledBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := clientOver(httpFunc(func(req *http.Request) (*http.Response, error) {
			if req.URL.Path == "/moved" {
				return httpDrip(200, 0)(req)
			}
			resp, err := httpDrip(302, time.Hour)(req)
			resp.Header.Set("Location", "/moved")
			return resp, err
		}))
		start := time.Now()
		if body, err := c.Get(t.Context(), httpURL); string(body) != "x" || time.Since(start) > time.Second {
			t.Errorf("got %q, %v after %v", body, err, time.Since(start))
		}
	})
}

func TestClientRefusesUpgrade(t *testing.T) {
	t.Parallel()
	s := httpServe(t, "h1", httpUpgrade)
	_, err := clientOver(s.base).Do(t.Context(), httpRequest(t, "GET", s.URL, nil, "Connection", "Upgrade", "Upgrade", "echo"))
	if clientStatus(err).StatusCode != http.StatusSwitchingProtocols {
		t.Errorf("got %v", err)
	}
	httpCount(t, "open connections", &s.open, 0)
}

func TestClientKeepsSecretsOutOfErrors(t *testing.T) {
	t.Parallel()
	const secrets = "/SECRET?key=SECRET"
	for _, answer := range []httpHandler{
		httpAbort,
		httpStatus(500, "SECRET", "Set-Cookie", "SECRET"),
		httpStatus(302, "", "Location", secrets),
		httpStatus(302, "", "Location", "http://[SECRET"),
	} {
		s := httpServe(t, "h1", answer)
		for _, url := range []string{strings.Replace(s.URL, "//", "//SECRET:SECRET@", 1) + secrets, s.URL + "/%SECRET", s.URL + "SECRET", "ftp" + s.URL[4:] + secrets} {
			if _, err := clientOver(s.base).Get(t.Context(), url); err == nil || strings.Contains(fmt.Sprintf("%+v", err), "SE") {
				t.Errorf("got %+v", err)
			}
		}
	}
}

func TestClientBadInput(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stub := &httpStub{handle: httpStatus(200, "")}
		if _, err := clientOver(stub).Do(t.Context(), nil); err == nil {
			t.Error("a nil request succeeded")
		}
		for _, c := range []*retry.Client{retry.NewClient(0, 1), retry.NewClient(-1, 1), retry.NewClient(math.NaN(), 1), retry.NewClient(1, 0)} {
			c.HTTP.Transport.(*retry.Transport).Transport = stub
			if _, err := c.Get(t.Context(), httpURL); err == nil {
				t.Error("an invalid limit admitted a request")
			}
		}
		if _, err := clientNew(math.Inf(1), stub, false).Get(t.Context(), httpURL); err != nil {
			t.Error(err)
		}
	})
}

func TestClientPoliciesMerge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var delays []time.Duration
		rt := httpTransport(&httpStub{handle: httpStatus(500, "")})
		rt.Policy = retry.Policy{
			MaxAttempts: 2, Base: time.Hour, Multiplier: 10, Jitter: retry.NoJitter, Max: time.Minute,
			ResetAfter: time.Nanosecond,
			OnRetry:    func(_ context.Context, e retry.Event) { delays = append(delays, e.Delay) },
		}
		rt.Limiter = limiterFunc(func(context.Context) error { time.Sleep(time.Second); return nil })
		c := clientOver(rt)
		c.Policy = retry.Policy{MaxAttempts: 3, Base: time.Second, Multiplier: 5}
		ctx := retry.WithPolicy(retry.WithPolicy(t.Context(), retry.Policy{MaxAttempts: 9, Multiplier: 4}), retry.Policy{MaxAttempts: 5})
		_, _ = c.Get(ctx, httpURL)
		_, _ = c.Get(t.Context(), httpURL)
		httpGet(t, rt, httpURL)
		const s = time.Second
		if want := []time.Duration{s, 4 * s, 16 * s, 60 * s, s, 5 * s, 60 * s}; !slices.Equal(delays, want) {
			t.Errorf("delays %v, want %v", delays, want)
		}
	})
}

func TestClientFetchAll(t *testing.T) {
	var urls []string
	for i := range 20 {
		urls = append(urls, fmt.Sprint(httpURL, "?", i))
	}
	for workers, wantPeak := range map[int]int{-1: 1, 0: 1, 4: 4, math.MaxInt: 20} {
		synctest.Test(t, func(t *testing.T) {
			var gauge inFlightGauge
			c := clientOver(&httpStub{handle: func(n int, w http.ResponseWriter, r *http.Request) {
				defer gauge.enter()()
				time.Sleep(time.Minute / time.Duration(n)) // the first finish last
				if r.URL.RawQuery == "7" {
					w.WriteHeader(http.StatusNotFound)
				}
				fmt.Fprint(w, r.URL)
			}})
			results := c.FetchAll(t.Context(), urls, workers)
			for i, url := range urls {
				if r := results[i]; r.URL != url || (r.Err != nil) != (i == 7) || i != 7 && string(r.Body) != url {
					t.Errorf("result %d is %+v", i, r)
				}
			}
			if gauge.peak != wantPeak || len(c.FetchAll(t.Context(), nil, workers)) != 0 {
				t.Errorf("%d workers: %d at once", workers, gauge.peak)
			}
		})
	}
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(2500*time.Millisecond, cancel)
		var served atomic.Int32
		results := clientNew(1, &httpStub{handle: httpStatus(200, "")}, false).FetchAll(ctx, urls, 4)
		for i, url := range urls {
			if r := results[i]; r.URL != url || r.Err != nil && !errors.Is(r.Err, context.Canceled) {
				t.Errorf("result %d is %+v", i, r)
			} else if r.Err == nil {
				served.Add(1)
			}
		}
		httpCount(t, "served before the cancellation", &served, 3)
	})
}

func TestCheckResponse(t *testing.T) {
	body := &httpBody{Reader: httpFiller{}}
	if err := retry.CheckResponse(&http.Response{StatusCode: 299, Body: body}); err != nil || body.closes.Load() != 0 {
		t.Errorf("a success gave %v and %d closes", err, body.closes.Load())
	}
	err := retry.CheckResponse(&http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"3"}}, Body: body})
	wait, _ := retry.RetryAfter(err)
	if err.Error() != "HTTP 429 Too Many Requests" || len(clientStatus(err).Body) != 4<<10 || wait != 3*time.Second || !retry.IsTransient(err) {
		t.Errorf("got %v with %d bytes, asking for %v", err, len(clientStatus(err).Body), wait)
	}
	httpCount(t, "closes", &body.closes, 1)
	if retry.CheckResponse(nil) == nil || clientStatus(retry.CheckResponse(&http.Response{StatusCode: http.StatusMultipleChoices})).StatusCode != http.StatusMultipleChoices {
		t.Error("a nil response or a 300 passed")
	}
}

func TestCheckResponseWithStalledBody(t *testing.T) {
	httpBoth(t, func(t *testing.T, proto string) {
		s := httpServe(t, proto, httpPartial(500, httpHang))
		resp, err := s.Client().Get(s.URL)
		if err != nil {
			t.Fatal(err)
		}
		if got := clientStatus(retry.CheckResponse(resp)); string(got.Body) != "start" {
			t.Errorf("got %+v", got)
		}
	})
}

func TestClientUsesSettingsOfTheRequestsContext(t *testing.T) {
	var keys []string
	rt := httpTransport(&httpStub{handle: httpStatus(500, "")})
	rt.Limiter = retry.PerKey(func(key string) retry.RateLimiter {
		return limiterFunc(func(context.Context) error { keys = append(keys, key); return nil })
	})
	own := retry.WithPolicy(retry.WithKey(t.Context(), "own"), retry.Policy{MaxAttempts: 2})
	req := httpRequest(t, "GET", httpURL, nil).WithContext(own)
	_, _ = clientOver(rt).Do(t.Context(), req)
	_, _ = clientOver(rt).Do(retry.WithKey(t.Context(), "given"), req)
	if want := []string{"own", "own", "given", "given"}; !slices.Equal(keys, want) {
		t.Errorf("attempts had the keys %q, want %q", keys, want)
	}
}
