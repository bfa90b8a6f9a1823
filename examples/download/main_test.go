package main

import (
	"strings"
	"testing"
)

func TestOnlyTheRetryingClientFinishes(t *testing.T) {
	var out strings.Builder
	if plain, retrying := compare(&out, mib); plain || !retrying {
		t.Errorf("want the whole file for the retrying client alone:\n%s", &out)
	}
}
