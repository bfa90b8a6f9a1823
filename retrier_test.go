package retry

import (
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry/internal/pace"
)

func TestRetrierCountsAttempts(t *testing.T) {
	for _, c := range []struct{ maxAttempts, excused, want int }{
		{0, 0, 5}, {0, 3, 8}, {0, 100, 20}, {-2, 3, 8},
		{5, 100, 5}, {30, 0, 30},
	} {
		r := retrier{policy: Policy{MaxAttempts: c.maxAttempts}}
		r.policy.fillDefaults()
		for reason := error(nil); reason == nil; {
			r.begin()
			v := verdict{outcome: pace.Throttled, err: io.EOF}
			_, reason = r.next(t.Context(), &v, r.attempts <= c.excused)
		}
		if r.attempts != c.want {
			t.Errorf("%+v: %d attempts", c, r.attempts)
		}
	}
}

func TestRetrierSaysWhatAnErrorShows(t *testing.T) {
	for name, c := range map[string]struct {
		err  error
		took time.Duration
		want pace.Kind
	}{
		"success":           {nil, 0, pace.Served},
		"unmarked":          {io.EOF, 0, pace.Served},
		"marked":            {Retryable(io.EOF), 0, pace.Failed},
		"after a long time": {Retryable(io.EOF), time.Minute, pace.Served},
		"a timeout":         {Retryable(errNoTime), 0, pace.Failed},
		"a wait":            {After(time.Second, io.EOF), 0, pace.Throttled},
		"a 503":             {Retryable(&StatusError{StatusCode: 503}), 0, pace.Busy},
		"a 404":             {&StatusError{StatusCode: 404}, 0, pace.Served},
		"an inner loop's":   {errNoAttempts, 0, pace.Unknown},
		"a quota's":         {ErrQuotaExceeded, 0, pace.Unknown},
	} {
		synctest.Test(t, func(t *testing.T) {
			r := retrier{policy: Policy{ResetAfter: time.Minute}}
			r.begin()
			time.Sleep(c.took)
			if got := r.judge(t.Context(), c.err, false).outcome; got != c.want {
				t.Errorf("%s: outcome %d, want %d", name, got, c.want)
			}
		})
	}
}
