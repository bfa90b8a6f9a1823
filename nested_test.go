package retry_test

import (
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
