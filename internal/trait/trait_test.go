package trait

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
)

// request returns a request to api.example. The target may have a query.
func request(verb, target string, header ...string) *http.Request {
	path, query, _ := strings.Cut(target, "?")
	req := &http.Request{Method: verb, URL: &url.URL{Host: "api.example", Path: path, RawQuery: query}, Header: http.Header{}}
	for pair := range slices.Chunk(header, 2) {
		req.Header.Add(pair[0], pair[1])
	}
	return req
}

func TestRequestsDifferInTheTraitsThatChanged(t *testing.T) {
	long := strings.Repeat("x", maxBytes)
	for name, tc := range map[string]struct {
		a, b *http.Request
		want Set
	}{
		"two functions":        {nil, nil, 0},
		"no method is GET":     {request("", "/a"), request("GET", "/a"), 0},
		"method":               {request("PUT", "/a"), request("GET", "/a"), 1 << method},
		"credential":           {request("GET", "/", "Authorization", "a"), request("GET", "/", "Authorization", "b"), 1 << credential},
		"second credential":    {request("GET", "/", "Authorization", "a", "X-Api-Key", "b"), request("GET", "/", "Authorization", "a"), 1 << credential},
		"other header":         {request("GET", "/", "Accept", "a"), request("GET", "/"), 0},
		"segment":              {request("GET", "/a/1/c"), request("GET", "/a/2/c"), 1 << (firstSegment + 1)},
		"segments past eight":  {request("GET", "/1/2/3/4/5/6/7/8/a/b"), request("GET", "/1/2/3/4/5/6/7/8/c/d"), 1 << (firstQuery - 1)},
		"query value":          {request("GET", "/?a=1&b=1"), request("GET", "/?a=1&b=2"), 1 << (firstQuery + 1)},
		"values past six":      {request("GET", "/?1&2&3&4&5&6&a"), request("GET", "/?1&2&3&4&5&6&b"), 1 << (positions - 1)},
		"end of a long path":   {request("GET", "/"+long+"a"), request("GET", "/"+long+"b"), 0},
		"end of a long secret": {request("GET", "/", "Api-Key", long+"a"), request("GET", "/", "Api-Key", long+"b"), 0},
	} {
		p := Exactly(Of(tc.a))
		if got := p.uncovered(Of(tc.b)); got != tc.want {
			t.Errorf("%s: they differ in %016b, want %016b", name, got, tc.want)
		}
	}
}

func TestValueNamesItsPosition(t *testing.T) {
	for i, value := range Of(request("GET", "/a/a?a&a")) {
		if int(value%positions) != i {
			t.Errorf("the value at %d names position %d", i, value%positions)
		}
	}
}

func TestSetYieldsItsPositionsUntilToldToStop(t *testing.T) {
	var got []int
	for i := range Set(0b1010_0101).all {
		if got = append(got, i); i == 5 {
			break
		}
	}
	if !slices.Equal(got, []int{0, 2, 5}) {
		t.Errorf("got %v", got)
	}
}

func TestLabelShowsOnlyWhatIsSafe(t *testing.T) {
	odd := request(strings.Repeat("M", 99), "/")
	odd.URL.Host = "\xff" + strings.Repeat("h", 999)
	for want, req := range map[string]*http.Request{
		"*":                                     nil,
		"GET api.example /":                     request("", "/"),
		"POST api.example /v1/chat/*/messages":  request("POST", "/v1/chat/42/messages?key=secret", "Authorization", "secret"),
		"GET api.example /v2beta1/*/*/pull-all": request("GET", "/v2beta1/bot1:Secret/abcdefghijklmnopq/pull-all"),

		strings.Repeat("M", 16) + " ?" + strings.Repeat("h", 259) + " /": odd,
	} {
		p := Exactly(Of(req))
		if got := p.Label(req); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestLabelStarsWildTraits(t *testing.T) {
	p, other := Exactly(Of(request("GET", "/users/ann/repos"))), request("PUT", "/users/bob/repos")
	p.Widen(Of(other))
	if got, want := p.Label(other), "* api.example /users/*/repos"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
