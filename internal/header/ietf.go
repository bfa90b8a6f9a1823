package header

import "strings"

// The IETF drafts from -07 on put a quota's state in one field and its size in another.
const (
	ietfState  = "Ratelimit"
	ietfPolicy = "Ratelimit-Policy"
)

// maxIETFField bounds the work of matching states to policies. A longer field is ignored.
const maxIETFField = 2048

// readIETF reads the quotas in the RateLimit and RateLimit-Policy fields.
func (r *reader) readIETF() {
	state, policies := strings.Join(r.h[ietfState], ","), strings.Join(r.h[ietfPolicy], ",")
	if max(len(state), len(policies)) > maxIETFField {
		return
	}
	// Draft -07: limit=20, remaining=7, reset=1
	if remaining := param(state, ',', "remaining"); remaining != "" {
		r.addQuota(r.ietfQuota("", remaining, param(state, ',', "limit"), param(state, ',', "reset")), true)
		return
	}
	// Later drafts: "name";r=7;t=1, in which -12 renames r and t to a and w.
	for state != "" {
		var item string
		item, state = cut(state, ',')
		name, params := cut(item, ';')
		policy := policyNamed(policies, name)
		q := r.ietfQuota(unquote(name), param(params, ';', "r", "a"), param(policy, ';', "q"), param(params, ';', "t", "w"))
		// The drafts spell each unit in two ways. A quota of concurrent requests is left
		// out, because it comes back when a request ends and not at a reset.
		switch param(policy, ';', "qu") {
		case "", "requests", "request":
			r.addQuota(q, true)
		case "content-bytes", "bytes":
			r.addQuota(q, false)
		}
	}
}

// ietfQuota returns the quota that has these values, or noQuota if remaining is unreadable.
func (r *reader) ietfQuota(name, remaining, size, reset string) Quota {
	q := Quota{Name: name, Remaining: count(remaining), Limit: limit(size)}
	if q.Remaining == Absent {
		return noQuota
	}
	q.Reset, q.resetByClock = r.reset(reset)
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
