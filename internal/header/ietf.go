package header

import (
	"cmp"
	"strings"
)

// The IETF drafts from -07 on put a quota's state in one field and its size in another.
const ietfState, ietfPolicy = "Ratelimit", "Ratelimit-Policy"

// maxIETFField bounds the work of matching states to policies. A longer field is ignored.
const maxIETFField = 2048

// ietfUnits has each unit in both of the drafts' spellings. A quota of concurrent requests
// is left out, because it comes back when a request ends and not at a reset.
var ietfUnits = map[string]quotaKind{"": requests, "requests": requests, "request": requests, "content-bytes": tokens, "bytes": tokens}

// readIETF reads the quotas in the RateLimit and RateLimit-Policy fields.
func (r *reader) readIETF() {
	state, policies := strings.Join(r.h[ietfState], ","), strings.Join(r.h[ietfPolicy], ",")
	if max(len(state), len(policies)) > maxIETFField {
		return
	}
	// Draft -07: limit=20, remaining=7, reset=1
	r.addQuota(requests, "", param(state, ',', "remaining"), param(state, ',', "limit"), param(state, ',', "reset"))
	// Later drafts: "name";r=7;t=1, in which -12 renames r and t to a and w.
	for state != "" {
		var item string
		item, state = cut(state, ',')
		name, params := cut(item, ';')
		policy := lookUp(policies, ',', ';', unquote(name))
		remaining := cmp.Or(param(params, ';', "r"), param(params, ';', "a"))
		reset := cmp.Or(param(params, ';', "t"), param(params, ';', "w"))
		if kind, known := ietfUnits[param(policy, ';', "qu")]; known {
			r.addQuota(kind, unquote(name), remaining, param(policy, ';', "q"), reset)
		}
	}
}

// param returns the value that a list of key=value pairs gives for key.
func param(list string, separator byte, key string) string {
	return unquote(lookUp(list, separator, '=', key))
}

// lookUp returns what follows key and afterKey in the last item of the list that has that key.
func lookUp(list string, separator, afterKey byte, key string) (value string) {
	for list != "" {
		var item string
		item, list = cut(list, separator)
		if k, v := cut(item, afterKey); strings.EqualFold(unquote(k), key) {
			value = v
		}
	}
	return value
}

// cut splits s at the first separator that is not inside a quoted string.
func cut(s string, separator byte) (before, after string) {
	quoted := false
	for i := 0; i < len(s); i++ {
		switch c := s[i]; {
		case c == '"':
			quoted = !quoted
		case c == '\\' && quoted:
			i++
		case c == separator && !quoted:
			return strings.TrimSpace(s[:i]), s[i+1:]
		}
	}
	return strings.TrimSpace(s), ""
}

func unquote(s string) string { return strings.Trim(s, `"`) }
