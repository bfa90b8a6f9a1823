package sim

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// A Share counts the cases for which something holds, of those to which it applies.
type Share struct{ Count, Of int }

func (s *Share) add(holds bool) {
	s.Of++
	if holds {
		s.Count++
	}
}

// Fraction is NaN if the share applies to no case, so that it fails no comparison with a bar.
func (s Share) Fraction() float64 { return float64(s.Count) / float64(s.Of) }

func (s Share) String() string {
	if s.Of == 0 {
		return "-"
	}
	return fmt.Sprintf("%.1f%% (%d/%d)", 100*s.Fraction(), s.Count, s.Of)
}

// A Summary is how a set of cases went.
type Summary struct {
	Cases    int
	Losing   Share // that lost any work
	Good     Share // of those with a batch: see Score.Good
	Unharmed Share // of those with bystanders: see Score.Harmed

	losingAlone, losingShared Share
	lost, refused, time       []float64
}

// Summarize adds up scores.
func Summarize(scores []Score) Summary {
	sum := Summary{Cases: len(scores)}
	for _, s := range scores {
		if s.HasWork {
			sum.Losing.add(s.Lost > 0)
			if s.shared {
				sum.losingShared.add(s.Lost > 0)
			} else {
				sum.losingAlone.add(s.Lost > 0)
			}
			sum.lost = append(sum.lost, 100*s.Lost)
		}
		if s.Time > 0 {
			sum.Good.add(s.Good())
			sum.refused, sum.time = append(sum.refused, 100*s.Refused), append(sum.time, s.Time)
		}
		if s.Bystanders != nil {
			sum.Unharmed.add(!s.Harmed())
		}
	}
	return sum
}

// Columns name the cells of [Summary.Row].
var Columns = []string{"Cases", "Lose work", "Worst loss", "Unharmed", "Good", "Refused: median, p90", "Time: median, p90, worst"}

// Row returns the summary as the cells of a table.
func (s Summary) Row() []string {
	return []string{strconv.Itoa(s.Cases), s.Losing.String(), quantiles("%.1f%%", s.lost, 1), s.Unharmed.String(), s.Good.String(),
		quantiles("%.1f%%", s.refused, 0.5, 0.9), quantiles("%.2f", s.time, 0.5, 0.9, 1)}
}

// quantiles formats the values at the given ranks, where 0 is the least and 1 the greatest.
func quantiles(format string, values []float64, ranks ...float64) string {
	if len(values) == 0 {
		return "-"
	}
	slices.Sort(values)
	var cells []string
	for _, rank := range ranks {
		cells = append(cells, fmt.Sprintf(format, values[int(rank*float64(len(values)-1))]))
	}
	return strings.Join(cells, ", ")
}

// ByKind yields a summary for each kind among the scores, in order of name.
func ByKind(scores []Score) iter.Seq2[string, Summary] {
	groups := map[string][]Score{}
	for _, s := range scores {
		for _, kind := range s.Kinds {
			groups[kind] = append(groups[kind], s)
		}
	}
	return func(yield func(string, Summary) bool) {
		for _, kind := range slices.Sorted(maps.Keys(groups)) {
			if !yield(kind, Summarize(groups[kind])) {
				return
			}
		}
	}
}

// Shortfalls describes each requirement of the family that the summary misses.
func (f Family) Shortfalls(s Summary) (missed []string) {
	losing := s.Losing
	if f.MaxSharedLosing > 0 {
		losing = s.losingAlone
	}
	if losing.Fraction() > f.MaxLosing {
		missed = append(missed, fmt.Sprintf("%v lose work, want at most %.0f%%", losing, 100*f.MaxLosing))
	}
	if f.MaxSharedLosing > 0 && s.losingShared.Fraction() > f.MaxSharedLosing {
		missed = append(missed, fmt.Sprintf("%v with several clients lose work, want at most %.0f%%", s.losingShared, 100*f.MaxSharedLosing))
	}
	if s.Unharmed.Fraction() < f.MinUnharmed {
		missed = append(missed, fmt.Sprintf("%v are unharmed, want at least %.0f%%", s.Unharmed, 100*f.MinUnharmed))
	}
	if s.Good.Fraction() < f.MinGood {
		missed = append(missed, fmt.Sprintf("%v are good, want at least %.0f%%", s.Good, 100*f.MinGood))
	}
	return missed
}
