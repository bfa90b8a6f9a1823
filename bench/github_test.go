package bench

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-github/v94/github"

	"github.com/retry/retry"
)

// The recipe of docs/sdk.md for go-github.

func githubRecipe(base http.RoundTripper) []github.ClientOptionsFunc {
	options := []github.ClientOptionsFunc{
		github.WithTransport(&retry.Transport{Transport: base, Policy: retry.Policy{MaxRetryAfter: 65 * time.Minute}}),
		github.WithDisableRateLimitCheck(),
	}
	return options
}

var githubSDK = sdk{"go-github", connectGitHub, answerAsGitHub, func(perSecond int) admitter { return windowLimit(2*perSecond, 2*time.Second) }}

func connectGitHub(t *testing.T, url string, base http.RoundTripper, withRecipe bool) sdkCall {
	if withRecipe {
		return fetchIssues(t, url, githubRecipe(base)...)
	}
	return fetchIssues(t, url, github.WithTransport(base))
}

// fetchIssues gets a page of issues for each job. Every fifth is a search.
func fetchIssues(t *testing.T, url string, options ...github.ClientOptionsFunc) sdkCall {
	url += "/"
	client, err := github.NewClient(append(options, github.WithURLs(&url, &url), github.WithAuthToken("test"))...)
	if err != nil {
		t.Error(err)
		return func(context.Context, int) error { return err }
	}
	return func(ctx context.Context, job int) error {
		page := github.ListOptions{Page: job + 1}
		if page.Page%5 != 0 {
			issues, _, err := client.Issues.ListByRepo(ctx, "owner", "repo", &github.IssueListByRepoOptions{ListOptions: page})
			if err != nil {
				return err
			}
			return wantEcho(page.Page, issues[0].GetTitle(), nil)
		}
		found, _, err := client.Search.Issues(ctx, "retry", &github.SearchOptions{ListOptions: page})
		if err != nil {
			return err
		}
		return wantEcho(page.Page, found.Issues[0].GetTitle(), nil)
	}
}

// windowLimit is GitHub's kind of limit: a fixed window that opens with its first request.
func windowLimit(limit int, window time.Duration) admitter {
	var mu sync.Mutex
	var used int
	var reset time.Time
	return func() allowance {
		mu.Lock()
		defer mu.Unlock()
		now := time.Now()
		if !now.Before(reset) {
			used, reset = 0, now.Add(window).Truncate(time.Second)
		}
		used++
		a := allowance{limit: limit, remaining: max(limit-used, 0), reset: reset.Sub(now)}
		if used > limit {
			a.wait = a.reset
		}
		return a
	}
}

func isSearch(req *http.Request) bool { return req.URL.Path == "/search/issues" }

// answerAsGitHub announces the limit on every response, and enforces it with a 403.
func answerAsGitHub(w http.ResponseWriter, req *http.Request, a allowance) {
	w.Header().Set("X-Ratelimit-Limit", strconv.Itoa(a.limit))
	w.Header().Set("X-Ratelimit-Remaining", strconv.Itoa(a.remaining))
	w.Header().Set("X-Ratelimit-Reset", strconv.FormatInt(time.Now().Add(a.reset).Round(time.Second).Unix(), 10))
	switch {
	case a.wait > 0:
		http.Error(w, `{"message":"API rate limit exceeded"}`, http.StatusForbidden)
	case isSearch(req):
		fmt.Fprintf(w, `{"items":[{"title":%q}]}`, req.FormValue("page"))
	default:
		fmt.Fprintf(w, `[{"title":%q}]`, req.FormValue("page"))
	}
}

// twoResources is a GitHub whose searches have a limit of their own.
func twoResources(core, search admitter, refused *atomic.Int64) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		resource, admit := "core", core
		if isSearch(req) {
			resource, admit = "search", search
		}
		a := admit()
		if a.wait > 0 {
			refused.Add(1)
		}
		w.Header().Set("X-Ratelimit-Resource", resource)
		answerAsGitHub(w, req, a)
	}
}

func TestGitHub(t *testing.T) {
	t.Parallel()
	const pages, workers = 300, 8
	var refused atomic.Int64
	url, base := overLoopback(t, twoResources(windowLimit(80, 2*time.Second), windowLimit(20, 2*time.Second), &refused))
	fetch, start := connectGitHub(t, url, base, true), time.Now()
	completeAll(t, pages, workers, func(job int) error { return fetch(t.Context(), job) })
	t.Logf("%d pages in %.1f s, %d requests refused", pages, time.Since(start).Seconds(), refused.Load())
}

// A caller who cannot wait for the reset leaves go-github's own check on.
func TestGitHubFailsAtOnceWithItsOwnCheck(t *testing.T) {
	var refused atomic.Int64
	url, base := overLoopback(t, twoResources(refusedFor(time.Hour), refusedFor(time.Hour), &refused))
	fetch := fetchIssues(t, url, github.WithTransport(&retry.Transport{Transport: base}))
	for job := range 500 {
		err := fetch(t.Context(), job)
		if _, limited := errors.AsType[*github.RateLimitError](err); !limited {
			t.Fatalf("got %v, want a RateLimitError", err)
		}
	}
	if refused.Load() != 2 {
		t.Errorf("%d requests were refused, want one for each resource", refused.Load())
	}
}
