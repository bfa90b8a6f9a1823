package header

import (
	"net/http"
	"strings"
	"time"
)

// A quotaKind says what a quota counts.
type quotaKind int

const (
	requests          quotaKind = iota
	refillingRequests           // see Quota.Refills
	tokens                      // or bytes; it matters only once spent, since the next request's cost is unknown
)

// A dialect names the headers in which some servers announce one quota.
type dialect struct {
	kind             quotaKind
	remaining, limit string
	resets, names    []string // each in order of preference; a name is the bucket's
}

var dialects = []dialect{
	spelled("RateLimit-*", requests),                     // IETF drafts to -06, GitLab, Kong, Docker Hub, Zendesk
	spelled("X-RateLimit-*", requests),                   // GitHub, Discord, Envoy, Reddit, Jira, Datadog
	spelled("X-Rate-Limit-*", requests),                  // X, Okta
	spelled("X-User-Limit-24hour-*", requests),           // X
	spelled("X-App-Limit-24hour-*", requests),            // X
	spelled("X-RateLimit-*-Requests", refillingRequests), // OpenAI, Groq
	spelled("X-RateLimit-*-Tokens", tokens),              // OpenAI, Groq
	spelled("X-RateLimit-*-Project-Tokens", tokens),      // OpenAI
	spelled("Anthropic-RateLimit-Requests-*", refillingRequests),
	spelled("Anthropic-RateLimit-Tokens-*", tokens),
	spelled("Anthropic-RateLimit-Input-Tokens-*", tokens),
	spelled("Anthropic-RateLimit-Output-Tokens-*", tokens),
}

// spelled returns the dialect whose headers have a word such as "remaining" in
// place of the pattern's star.
func spelled(pattern string, kind quotaKind) dialect {
	header := func(word string) string { return http.CanonicalHeaderKey(strings.Replace(pattern, "*", word, 1)) }
	// Discord sends both, and its reset-after needs no clock.
	resets := []string{header("reset-after"), header("reset")}
	// GitHub's word, Discord's, and that of GitLab and Datadog.
	names := []string{header("resource"), header("bucket"), header("name")}
	return dialect{kind, header("remaining"), header("limit"), resets, names}
}

// readDialects reads the quotas that have a header for each of their values.
func (r *reader) readDialects() {
	for _, d := range dialects {
		if remaining := r.first(d.remaining); remaining != "" {
			r.addQuota(d.kind, r.first(d.names...), remaining, r.first(d.limit), r.first(d.resets...))
		}
	}
}

// delayHeaders say how long to wait. The first with a value above zero is used.
var delayHeaders = []struct {
	name string
	unit time.Duration // of a bare number
}{
	{"Retry-After-Ms", time.Millisecond},      // openai-go, anthropic-sdk-go
	{"X-Ms-Retry-After-Ms", time.Millisecond}, // Azure's azcore
	{"X-Amz-Retry-After", time.Millisecond},   // aws-sdk-go-v2, aws/retry
	{"X-Retry-In", time.Second},               // Traefik, as in "39.7ms"; its Retry-After is this rounded up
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

// MayAnnounce reports whether h could state a delay or a quota. It is the cheap way to
// find out: most responses have fewer headers than the tables have rows, and to visit a
// header costs less than to look one up.
func MayAnnounce(h http.Header) bool {
	for name := range h {
		if name != "" && announcingLengths[name[0]]&(1<<len(name)) != 0 {
			return true
		}
	}
	return false
}
