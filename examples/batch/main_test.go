package main

import (
	"strings"
	"testing"
)

func TestOnlyThePlainClientLosesItems(t *testing.T) {
	var out strings.Builder
	// However slowly this runs, so many items meet either the limit or a failure.
	plain, retrying := compare(&out, 2*failEvery)
	if plain.lost == 0 || retrying.lost != 0 {
		t.Errorf("want losses for the plain client alone:\n%s", &out)
	}
}
