package main

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/retry/retry"
)

func TestOnlyThePlainClientLosesItems(t *testing.T) {
	var out strings.Builder
	// However slowly this runs, so many items meet either the limit or a failure.
	plain, retrying := compare(&out, false, 2*failEvery)
	if plain.lost == 0 || retrying.lost != 0 {
		t.Errorf("want losses for the plain client alone:\n%s", &out)
	}
}

func TestOnlyATerminalGetsControlCodes(t *testing.T) {
	stats := retry.Stats{Retries: 7, Waiting: 15, Paces: []retry.Pace{{Reason: "rate", Rate: 97.2}}}
	const line = "  120 of 400, learned 97 a second, 15 waiting, 7 retries"
	for terminal, want := range map[bool]string{
		false: strings.Repeat(line+"\n", 2),
		true:  strings.Repeat(eraseLine+line, 20) + eraseLine,
	} {
		synctest.Test(t, func(t *testing.T) {
			var out strings.Builder
			stop := showLive(&out, terminal, func() string { return progress(120, 400, stats) })
			time.Sleep(2050 * time.Millisecond)
			stop()
			if out.String() != want {
				t.Errorf("terminal %t: got %q, want %q", terminal, &out, want)
			}
		})
	}
}
