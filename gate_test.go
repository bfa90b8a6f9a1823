package retry

import (
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// A gateAPI refuses /later once, for a minute. Its other answers take a second, and
// their bodies another.
type gateAPI struct{ refused atomic.Bool }

func (a *gateAPI) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Path == "/later" && !a.refused.Swap(true) {
		return &http.Response{StatusCode: http.StatusTooManyRequests, Header: http.Header{"Retry-After": {"60"}}}, nil
	}
	time.Sleep(time.Second)
	body, w := io.Pipe()
	time.AfterFunc(time.Second, func() { w.Close() })
	return &http.Response{StatusCode: http.StatusOK, Body: body}, nil
}

func TestGateIsHeldOnlyOnTheWire(t *testing.T) {
	for _, wrapped := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			var rt http.RoundTripper = &Transport{Transport: new(gateAPI), DisablePacing: true}
			if wrapped {
				rt = struct{ http.RoundTripper }{rt}
			}
			c, g, start := &Client{HTTP: &http.Client{Transport: rt}}, make(gate, 1), time.Now()
			get := func(path string) {
				req, _ := http.NewRequest(http.MethodGet, "http://api.invalid"+path, nil)
				if resp, _, err := c.do(t.Context(), req, g); err != nil || resp.StatusCode != http.StatusOK {
					t.Errorf("got %v, %v", resp, err)
				}
			}
			var waiting, others sync.WaitGroup
			waiting.Go(func() { get("/later") })
			synctest.Wait()
			for range 3 {
				others.Go(func() { get("/now") })
			}
			others.Wait()
			if took := time.Since(start); took != 6*time.Second {
				t.Errorf("wrapped %t: three requests through a gate of one took %v", wrapped, took)
			}
			waiting.Wait()
		})
	}
}
