package header

import (
	"net/http"
	"strings"
	"time"
)

// A dialect names the headers of one quota.
type dialect struct {
	remaining, limit string
	resets           []string // in order of preference
	tokens           bool     // it counts tokens, not requests
	refills          bool     // see Quota.Refills
}

var dialects = []dialect{
	named("RateLimit-*"),                             // IETF drafts to -06, GitLab, Kong, Docker Hub, Zendesk
	named("X-RateLimit-*", "reset-after"),            // GitHub, Discord, Envoy, Reddit, Jira, Datadog
	named("X-Rate-Limit-*"),                          // X, Okta
	named("X-User-Limit-24hour-*"),                   // X
	named("X-App-Limit-24hour-*"),                    // X
	named("X-RateLimit-*-Requests").refilling(),      // OpenAI
	named("X-RateLimit-*-Tokens").ofTokens(),         // OpenAI
	named("X-RateLimit-*-Project-Tokens").ofTokens(), // OpenAI
	named("Anthropic-RateLimit-Requests-*").refilling(),
	named("Anthropic-RateLimit-Tokens-*").ofTokens(),
	named("Anthropic-RateLimit-Input-Tokens-*").ofTokens(),
	named("Anthropic-RateLimit-Output-Tokens-*").ofTokens(),
}

// delayHeaders are in order of precedence.
var delayHeaders = []struct {
	name string
	unit time.Duration
}{
	{"Retry-After-Ms", time.Millisecond},
	{"X-Ms-Retry-After-Ms", time.Millisecond},
	{"X-Amz-Retry-After", time.Millisecond},
	{"Retry-After", time.Second},
}

// named returns the dialect whose headers have remaining, limit and reset in
// place of the star.
func named(pattern string, preferredResets ...string) dialect {
	name := func(word string) string {
		return http.CanonicalHeaderKey(strings.Replace(pattern, "*", word, 1))
	}
	d := dialect{remaining: name("remaining"), limit: name("limit")}
	for _, word := range append(preferredResets, "reset") {
		d.resets = append(d.resets, name(word))
	}
	return d
}

func (d dialect) refilling() dialect { d.refills = true; return d }
func (d dialect) ofTokens() dialect  { d.tokens = true; return d }

// scan reports which headers are present as bits: one for each dialect, and these.
const (
	ietfBit uint32 = 1 << (30 + iota)
	delayBit
)

type marker struct {
	name string
	bit  uint32
}

// markers is indexed by the length of the name, which rules out most headers
// without hashing them.
var markers = func() (byLength [64][]marker) {
	add := func(name string, bit uint32) {
		byLength[len(name)] = append(byLength[len(name)], marker{name, bit})
	}
	add(ietfState, ietfBit)
	for _, h := range delayHeaders {
		add(h.name, delayBit)
	}
	for i, d := range dialects {
		add(d.remaining, 1<<i)
	}
	return byLength
}()

func scan(h http.Header) (present uint32) {
	for name := range h {
		for _, m := range markers[len(name)%len(markers)] {
			if m.name[0] == name[0] && m.name == name {
				present |= m.bit
			}
		}
	}
	return present
}
