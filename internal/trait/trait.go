// Package trait learns which requests are in the same trouble, from what the troubled
// ones have in common. It is pure: it has no lock and no clock.
//
// A request's traits are its method, its credential, each segment of its path and each
// value of its query. Only their hashes are kept.
package trait

import (
	"cmp"
	"hash/maphash"
	"math/bits"
	"net/http"
	"regexp"
	"strings"
)

// The positions of a request's traits. Path segments and query values beyond their
// share of the positions count as part of the last one. There must be 16 positions, one
// for each bit of a Set; as a power of two, that also survives the overflow in Of.
const (
	method = iota
	credential
	firstSegment
	firstQuery = firstSegment + 8
	positions  = firstQuery + 6
)

// maxBytes is how much of a credential, a path or a query is looked at.
const maxBytes = 4096

// credentialHeaders are where APIs take a credential.
var credentialHeaders = []string{"Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key", "Private-Token", "X-Auth-Token", "X-Shopify-Access-Token", "Ocp-Apim-Subscription-Key"}

// Values holds a hash of each of a request's traits. A hash modulo the number of
// positions is its position, so it names both a trait and its value.
type Values [positions]uint32

// A Set has a bit for each position in Values.
type Set uint16

func (s Set) has(position int) bool { return s&(1<<position) != 0 }

// all yields each position in s.
func (s Set) all(yield func(int) bool) {
	for s != 0 && yield(bits.TrailingZeros16(uint16(s))) {
		s &= s - 1
	}
}

var seed = maphash.MakeSeed()

// Of returns req's traits. A nil request stands for a function's call, and all are alike.
func Of(req *http.Request) *Values {
	values := new(Values)
	for i, text := range texts(req) {
		values[i] = uint32(maphash.String(seed, text))*positions + uint32(i)
	}
	return values
}

// texts splits req into its traits. One that it lacks is empty.
func texts(req *http.Request) (texts [positions]string) {
	if req == nil {
		return texts
	}
	texts[method] = cmp.Or(req.Method, http.MethodGet)
	for _, name := range credentialHeaders {
		if values := req.Header[name]; len(values) > 0 {
			texts[credential] += clip(values[0], maxBytes)
		}
	}
	split(texts[firstSegment:firstQuery], strings.TrimPrefix(req.URL.Path, "/"), "/")
	split(texts[firstQuery:], req.URL.RawQuery, "&")
	return texts
}

func split(parts []string, text, separator string) {
	text = clip(text, maxBytes)
	for i := range len(parts) - 1 {
		parts[i], text, _ = strings.Cut(text, separator)
	}
	parts[len(parts)-1] = text
}

func clip(text string, bytes int) string { return text[:min(len(text), bytes)] }

// plain matches the path segments that are safe to show: short lower-case words, and
// versions such as v1 or v2beta1.
var plain = regexp.MustCompile(`^([a-z]{0,15}([-_.][a-z]{1,12}){0,2}|v\d{1,2}(\.\d|[a-z]{1,5}\d?)?)$`)

// Label describes the requests that p covers, given one of them, as in
// "POST api.example /v1/channels/*/messages". It shows no credential and no query.
func (p *Pattern) Label(req *http.Request) string {
	if req == nil {
		return "*"
	}
	texts := texts(req)
	for i, text := range texts[:firstQuery] {
		if p.wild.has(i) || i >= firstSegment && !plain.MatchString(text) {
			texts[i] = "*"
		}
	}
	const methodBytes, hostBytes = 16, 260
	path := strings.TrimRight(strings.Join(texts[firstSegment:firstQuery], "/"), "/")
	return strings.ToValidUTF8(clip(texts[method], methodBytes)+" "+clip(req.URL.Host, hostBytes)+" /"+path, "?")
}
