package header

import (
	"net/http"
	"strings"
	"time"
)

// A dialect names the headers in which some servers announce one quota.
type dialect struct {
	remaining, limit string
	resets           []string // in order of preference
	names            []string // of the bucket, in order of preference
	tokens           bool     // the quota counts tokens, not requests
	refills          bool     // see Quota.Refills
}

var dialects = []dialect{
	spelled("RateLimit-*"),                             // IETF drafts to -06, GitLab, Kong, Docker Hub, Zendesk
	spelled("X-RateLimit-*"),                           // GitHub, Discord, Envoy, Reddit, Jira, Datadog
	spelled("X-Rate-Limit-*"),                          // X, Okta
	spelled("X-User-Limit-24hour-*"),                   // X
	spelled("X-App-Limit-24hour-*"),                    // X
	spelled("X-RateLimit-*-Requests").refilling(),      // OpenAI, Groq
	spelled("X-RateLimit-*-Tokens").ofTokens(),         // OpenAI, Groq
	spelled("X-RateLimit-*-Project-Tokens").ofTokens(), // OpenAI
	spelled("Anthropic-RateLimit-Requests-*").refilling(),
	spelled("Anthropic-RateLimit-Tokens-*").ofTokens(),
	spelled("Anthropic-RateLimit-Input-Tokens-*").ofTokens(),
	spelled("Anthropic-RateLimit-Output-Tokens-*").ofTokens(),
}

// spelled returns the dialect whose headers have a word such as "remaining" in
// place of the pattern's star.
func spelled(pattern string) dialect {
	header := func(word string) string {
		return http.CanonicalHeaderKey(strings.Replace(pattern, "*", word, 1))
	}
	return dialect{
		remaining: header("remaining"),
		limit:     header("limit"),
		// Discord sends both, and its reset-after needs no clock.
		resets: []string{header("reset-after"), header("reset")},
		// GitHub's word, Discord's, and that of GitLab and Datadog.
		names: []string{header("resource"), header("bucket"), header("name")},
	}
}

func (d dialect) refilling() dialect { d.refills = true; return d }
func (d dialect) ofTokens() dialect  { d.tokens = true; return d }

// delayHeaders say how long to wait. The first with a value above zero is used.
var delayHeaders = []struct {
	name string
	unit time.Duration // of a bare number, or zero if the value carries its own, as in "39.7ms"
}{
	{"Retry-After-Ms", time.Millisecond},      // openai-go, anthropic-sdk-go
	{"X-Ms-Retry-After-Ms", time.Millisecond}, // Azure's azcore
	{"X-Amz-Retry-After", time.Millisecond},   // aws-sdk-go-v2, aws/retry
	{"X-Retry-In", 0},                         // Traefik, whose Retry-After is this rounded up
	{"Retry-After", time.Second},              // RFC 9110 §10.2.3
}

// verdictHeaders say "true" or "false" to a retry, whatever the status.
var verdictHeaders = []string{
	"X-Should-Retry",      // openai-go, anthropic-sdk-go
	"Stripe-Should-Retry", // stripe-go
}

// only429Headers mark the servers that throttle with no status but 429. Their
// 403 is about permission, even when it spent the last of a quota.
var only429Headers = []string{"X-Ratelimit-Bucket"} // Discord: discord-api-docs, "Rate Limits"

// announcingLengths has, for each first letter, a bit for the length of each header
// without which a response states no delay and no quota.
var announcingLengths = func() (lengths [256]uint64) {
	add := func(name string) { lengths[name[0]] |= 1 << len(name) }
	add(ietfState)
	for _, h := range delayHeaders {
		add(h.name)
	}
	for _, d := range dialects {
		add(d.remaining)
	}
	return lengths
}()

// mayAnnounceLimits reports whether h is worth reading. Most responses have fewer
// headers than the tables have rows, so this is the cheap way to find that out.
func mayAnnounceLimits(h http.Header) bool {
	for name := range h {
		if name != "" && announcingLengths[name[0]]&(1<<len(name)) != 0 {
			return true
		}
	}
	return false
}
