package retry_test

import (
	"net/http"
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
