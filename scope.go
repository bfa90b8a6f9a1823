package retry

import (
	"net/http"
	"strings"

	"github.com/retry/retry/internal/pace"
)

// credentialHeaders are where APIs take a credential, the commonest first.
var credentialHeaders = []string{"Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key", "Private-Token", "X-Auth-Token", "X-Shopify-Access-Token", "Ocp-Apim-Subscription-Key"}

// describe tells a pacer which requests are likely to share a limit with req.
func describe(c *pace.Call, req *http.Request) {
	c.Host, c.Route = req.URL.Host, routeOf(req.URL.Path)
	c.Path, c.Query = req.URL.Path, req.URL.RawQuery
	for _, name := range credentialHeaders {
		if values := req.Header[name]; len(values) > 0 {
			c.Credential = values[0]
			return
		}
	}
}

// routeOf returns the first segment of path that is not "api" or a version.
func routeOf(path string) string {
	for start, end := 0, 0; start < len(path); start = end + 1 {
		for end = start; end < len(path) && path[end] != '/'; { // segments are too short for strings.Cut to pay
			end++
		}
		if segment := path[start:end]; segment != "" && segment != "api" && !isVersion(segment) {
			return segment
		}
	}
	return ""
}

// isVersion accepts the likes of v1, V2, v1beta1, 2.0 and 2024-01.
func isVersion(segment string) bool {
	if len(segment) > 1 && (segment[0] == 'v' || segment[0] == 'V') {
		return '0' <= segment[1] && segment[1] <= '9'
	}
	return '0' <= segment[0] && segment[0] <= '9' && strings.Trim(segment, "0123456789.-") == ""
}
