package bench

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"
)

var (
	indentation = regexp.MustCompile(`(?m)^[ \t]+`)
	goBlock     = regexp.MustCompile("(?ms)^```go(\n.*?)^```$") // keeps the newline at each end, so only whole lines match
)

// TestDocsQuoteRealCode keeps the manual's code compiling: each Go block must be,
// apart from indentation, a run of lines from a Go file in the repository.
func TestDocsQuoteRealCode(t *testing.T) {
	repo := os.DirFS("..")
	var code strings.Builder
	pages := map[string]string{}
	err := fs.WalkDir(repo, ".", func(path string, entry fs.DirEntry, err error) error {
		isPage := path == "README.md" || strings.HasPrefix(path, "docs/") && strings.HasSuffix(path, ".md")
		if err != nil || entry.IsDir() || !isPage && !strings.HasSuffix(path, ".go") {
			return err
		}
		data, err := fs.ReadFile(repo, path)
		text := "\n" + indentation.ReplaceAllString(string(data), "")
		if isPage {
			pages[path] = text
		} else {
			code.WriteString(text)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	blocks := 0
	for path, text := range pages {
		for _, block := range goBlock.FindAllStringSubmatch(text, -1) {
			if blocks++; !strings.Contains(code.String(), block[1]) {
				t.Errorf("%s has a block that is in no Go file:%s", path, block[1])
			}
		}
	}
	if blocks == 0 {
		t.Error("found no Go blocks")
	}
}
