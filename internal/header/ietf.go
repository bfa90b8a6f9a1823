package header

import "strings"

// The IETF drafts from -07 on put a quota's state in one field and its size in another.
const (
	ietfState  = "Ratelimit"
	ietfPolicy = "Ratelimit-Policy"
)

// maxIETFField bounds the work of matching states to policies. A longer field is ignored.
const maxIETFField = 2048

func (r *reader) ietf() Quota {
	state, policies := strings.Join(r.h[ietfState], ","), strings.Join(r.h[ietfPolicy], ",")
	if max(len(state), len(policies)) > maxIETFField {
		return noQuota
	}
	// Draft -07: limit=20, remaining=7, reset=1
	if remaining := param(state, ',', "remaining"); remaining != "" {
		return r.ietfQuota(remaining, param(state, ',', "limit"), param(state, ',', "reset"))
	}
	// Later drafts: "name";r=7;t=1, in which -12 renames r and t to a and w.
	tightest := noQuota
	for state != "" {
		var item string
		item, state = cut(state, ',')
		name, params := cut(item, ';')
		policy := policyNamed(policies, name)
		if unit := param(policy, ';', "qu"); unit == "" || strings.HasPrefix(unit, "request") {
			tightest = tighter(tightest, r.ietfQuota(param(params, ';', "r", "a"), param(policy, ';', "q"), param(params, ';', "t", "w")))
		}
	}
	return tightest
}

func (r *reader) ietfQuota(remaining, size, reset string) Quota {
	q := Quota{Remaining: count(remaining), Limit: limit(size)}
	if q.Remaining == Absent {
		return noQuota
	}
	q.Reset, q.absolute = r.reset(reset)
	return q
}

// policyNamed returns the parameters of the named policy.
func policyNamed(policies, name string) string {
	for policies != "" {
		var item string
		item, policies = cut(policies, ',')
		if n, params := cut(item, ';'); strings.EqualFold(unquote(n), unquote(name)) {
			return params
		}
	}
	return ""
}

// param returns the last value that the key=value list gives for any of keys.
func param(list string, separator byte, keys ...string) (value string) {
	for list != "" {
		var pair string
		pair, list = cut(list, separator)
		k, v, _ := strings.Cut(pair, "=")
		for _, key := range keys {
			if k == key {
				value = unquote(v)
			}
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
