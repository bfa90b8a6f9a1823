package retry_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"testing"
	"time"

	"github.com/retry/retry"
)

// These tests are of what a Pacer leaves behind once the trouble is over.

func TestPaceEndsSoonAfterAnIncident(t *testing.T) {
	const from, to = 20 * time.Second, 50 * time.Second
	for refusedInTen, within := range map[int]time.Duration{10: 20 * time.Second, 8: 2 * time.Minute} {
		for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
			paceRun(t, fmt.Sprint(refusedInTen, " in ten get ", status), func(t *testing.T) {
				r := rand.New(rand.NewPCG(1, 1))
				api := newPaceAPI(func(_ *http.Request, now time.Duration) (int, []string) {
					return paceIf(from <= now && now < to && r.IntN(10) < refusedInTen, status), nil
				})
				got := paceStream(10, 4*time.Minute, paceItems(t, paceVia(paceDefault(api))))
				late := got.where(func(r paceResult) bool { return r.at > to+within && r.took > time.Second })
				if len(late) > 0 {
					t.Errorf("%d calls were still held %v after the incident", len(late), within)
				}
			})
		}
	}
}

func TestBreakerDoesNotRestOnOldNews(t *testing.T) {
	paceRun(t, "burst", func(t *testing.T) {
		api := newPaceAPI(paceOutage(0, 10*time.Second, http.StatusInternalServerError)())
		job := paceItems(t, paceEntries["Transport"](api, maxWaitPolicy))
		if got := paceStream(20, 9*time.Second, job); len(got.where(paceResult.overloaded)) == 0 {
			t.Fatal("the breaker never opened")
		}
		time.Sleep(time.Minute)
		if got := pacePool(20, 20, job); got.lost() > 0 {
			t.Error(got)
		}
	})
}

func TestBrokenRouteDoesNotTakeEveryProbe(t *testing.T) {
	paceRun(t, "search", func(t *testing.T) {
		const back = 20 * time.Second
		api := newPaceAPI(func(req *http.Request, now time.Duration) (int, []string) {
			return paceIf(now < back || req.URL.Path == "/v1/search", http.StatusInternalServerError), nil
		})
		send := paceEntries["Transport"](api, maxWaitPolicy)
		got := paceStream(100, 40*time.Second, func(i int) paceResult {
			route := "search"
			if i%10 == 3 {
				route = []string{"users", "orders", "carts"}[i%3]
			}
			return send(httpRequest(t, "GET", "http://api.test/v1/"+route, nil))
		})
		shed := got.where(func(r paceResult) bool { return r.job%10 == 3 && r.at > back+7*time.Second && r.overloaded() })
		if len(shed) > 0 {
			t.Errorf("%d calls to healthy routes were shed", len(shed))
		}
	})
}

func TestAnotherHostsSuccessExcusesNo503(t *testing.T) {
	paceRun(t, "crawl", func(t *testing.T) {
		attempts := 0
		send := paceVia(&retry.Transport{Transport: newPaceAPI(func(req *http.Request, _ time.Duration) (int, []string) {
			dead := req.URL.Host == "dead.test"
			if dead {
				attempts++
			}
			return paceIf(dead, http.StatusServiceUnavailable), nil
		})})
		pacePool(2000, 2000, func(i int) paceResult {
			return send(httpRequest(t, "GET", fmt.Sprintf("http://h%d.test/", i), nil))
		})
		send(httpRequest(t, "GET", "http://dead.test/", nil))
		if attempts != 5 {
			t.Errorf("got %d attempts, want 5", attempts)
		}
	})
}

// Until the first slow answer, the 503s look like an outage, and the retries queue for the budget.
func TestRetriesLeaveTheBudgetOnceTheir503sAreALimit(t *testing.T) {
	paceRun(t, "three slots", func(t *testing.T) {
		slots := make(chan struct{}, 3)
		send := paceVia(paceDefault(&httpStub{handle: func(_ int, w http.ResponseWriter, _ *http.Request) {
			time.Sleep(5 * time.Millisecond)
			select {
			case slots <- struct{}{}:
				time.Sleep(time.Second)
				<-slots
			default:
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		}}))
		if got := pacePool(200, 400, func(int) paceResult { return send(httpRequest(t, "GET", httpURL, nil)) }); got.lost() > 0 {
			t.Error(got)
		}
	})
}
