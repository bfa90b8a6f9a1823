package bench

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-github/v93/github"

	"github.com/retry/retry"
)

// A githubResource is one of GitHub's limits: a fixed window that opens with its
// first request, announced on every response, and enforced with a 403.
type githubResource struct {
	name   string
	limit  int
	window time.Duration
	body   string // with a verb for the page number

	refused atomic.Int64
	mu      sync.Mutex
	used    int
	reset   time.Time
}

func (g *githubResource) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if now := time.Now(); !now.Before(g.reset) {
		g.used, g.reset = 0, now.Add(g.window).Truncate(time.Second)
	}
	g.used++
	w.Header().Set("X-Ratelimit-Resource", g.name)
	w.Header().Set("X-Ratelimit-Limit", strconv.Itoa(g.limit))
	w.Header().Set("X-Ratelimit-Remaining", strconv.Itoa(max(g.limit-g.used, 0)))
	w.Header().Set("X-Ratelimit-Reset", strconv.FormatInt(g.reset.Unix(), 10))
	if g.used > g.limit {
		g.refused.Add(1)
		http.Error(w, `{"message":"API rate limit exceeded"}`, http.StatusForbidden)
		return
	}
	page, _ := strconv.Atoi(req.FormValue("page"))
	fmt.Fprintf(w, g.body, page)
}

func startGitHub(t *testing.T, coreLimit, searchLimit int, window time.Duration) (baseURL string, refused func() int64) {
	core := &githubResource{name: "core", limit: coreLimit, window: window, body: `[{"number":%d}]`}
	search := &githubResource{name: "search", limit: searchLimit, window: window, body: `{"items":[{"number":%d}]}`}
	mux := http.NewServeMux()
	mux.Handle("/repos/", core)
	mux.Handle("/search/", search)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL + "/", func() int64 { return core.refused.Load() + search.refused.Load() }
}

func TestGitHub(t *testing.T) {
	t.Parallel()
	const pages, workers = 300, 8
	baseURL, refused := startGitHub(t, 80, 20, 2*time.Second)
	client, err := github.NewClient(
		github.WithTransport(&retry.Transport{}),
		github.WithDisableRateLimitCheck(),
		github.WithURLs(&baseURL, nil), // leave out for github.com
	)
	if err != nil {
		t.Fatal(err)
	}
	fetch := func(page int) ([]*github.Issue, error) {
		list := github.ListOptions{Page: page}
		if page%5 != 0 {
			issues, _, err := client.Issues.ListByRepo(t.Context(), "owner", "repo", &github.IssueListByRepoOptions{ListOptions: list})
			return issues, err
		}
		found, _, err := client.Search.Issues(t.Context(), "retry", &github.SearchOptions{ListOptions: list})
		if err != nil {
			return nil, err
		}
		return found.Issues, nil
	}

	start := time.Now()
	completeAll(t, pages, workers, func(job int) error {
		issues, err := fetch(job + 1)
		if err == nil && (len(issues) != 1 || issues[0].GetNumber() != job+1) {
			return fmt.Errorf("page %d holds %v", job+1, issues)
		}
		return err
	})
	t.Logf("%d pages in %.1f s, %d requests refused", pages, time.Since(start).Seconds(), refused())
}

// TestGitHubWithADistantReset pins two notes in docs/sdk.md: go-github's own check keeps
// a request from the Transport, and the Transport does not wait past MaxRetryAfter.
func TestGitHubWithADistantReset(t *testing.T) {
	for _, c := range []struct {
		options []github.ClientOptionsFunc
		refused int64 // by the server
	}{
		{nil, 0},
		{[]github.ClientOptionsFunc{github.WithDisableRateLimitCheck()}, 1},
	} {
		baseURL, refused := startGitHub(t, 1, 1, time.Hour)
		client, err := github.NewClient(append(c.options, github.WithTransport(&retry.Transport{}), github.WithURLs(&baseURL, nil))...)
		if err != nil {
			t.Fatal(err)
		}
		if _, _, err := client.Issues.ListByRepo(t.Context(), "owner", "repo", nil); err != nil {
			t.Fatal(err)
		}
		_, _, err = client.Issues.ListByRepo(t.Context(), "owner", "repo", nil)
		if _, limited := errors.AsType[*github.RateLimitError](err); !limited || refused() != c.refused {
			t.Errorf("got %v after %d refusals by the server, want a RateLimitError after %d", err, refused(), c.refused)
		}
	}
}
