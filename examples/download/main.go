// Download fetches a file from a loopback server whose connections keep dropping and
// stalling, first with a plain client and then with a retry.Transport.
package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"time"

	"github.com/retry/retry"
)

const mib = 1 << 20

func main() { compare(os.Stdout, 64*mib) }

// compare reports whether each client got the whole file.
func compare(w io.Writer, size int) (plain, retrying bool) {
	file := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(file)
	server := httptest.NewServer(&breakingServer{file: file})
	defer server.Close()

	fmt.Fprintln(w, "plain client")
	plain = download(w, &http.Client{}, server.URL, file)

	fmt.Fprintln(w, "retry.Transport")
	transport := &retry.Transport{StallTimeout: 500 * time.Millisecond}
	transport.Policy.OnRetry = func(_ context.Context, e retry.Event) { fmt.Fprintf(w, "  resuming after: %v\n", e.Err) }
	retrying = download(w, &http.Client{Transport: transport}, server.URL, file)
	return plain, retrying
}

// download is the same for both clients: Get, and io.Copy.
func download(w io.Writer, client *http.Client, url string, want []byte) (whole bool) {
	resp, err := client.Get(url)
	if err != nil {
		fmt.Fprintln(w, "  failed:", err)
		return false
	}
	defer resp.Body.Close()
	hash := sha256.New()
	if _, err := io.Copy(io.MultiWriter(hash, &progress{w: w, total: resp.ContentLength}), resp.Body); err != nil {
		fmt.Fprintf(w, "  failed: %v\n\n", err)
		return false
	}
	whole = [sha256.Size]byte(hash.Sum(nil)) == sha256.Sum256(want)
	fmt.Fprintln(w, "  done; the checksum matches:", whole)
	return whole
}

// A progress rewrites one line as bytes arrive.
type progress struct {
	w                    io.Writer
	done, total, percent int64
}

func (p *progress) Write(data []byte) (int, error) {
	p.done += int64(len(data))
	if percent := 100 * p.done / p.total; percent > p.percent {
		p.percent = percent
		fmt.Fprintf(p.w, "\r  %3d%% of %d MiB", percent, p.total/mib)
	}
	return len(data), nil
}

// A breakingServer sends a fifth of its file at most. Then it hangs up, or every third
// time goes silent.
type breakingServer struct {
	file     []byte
	requests atomic.Int32
}

func (s *breakingServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Etag", `"v1"`)
	limited := &limitedWriter{ResponseWriter: w, left: len(s.file)/5 + 1}
	http.ServeContent(limited, r, "file.bin", time.Time{}, bytes.NewReader(s.file))
	if s.requests.Add(1)%3 == 0 && limited.left == 0 {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}
}

// A limitedWriter fails once so many bytes of the body are written.
type limitedWriter struct {
	http.ResponseWriter
	left int
}

func (l *limitedWriter) Write(data []byte) (int, error) {
	n, err := l.ResponseWriter.Write(data[:min(len(data), l.left)])
	l.left -= n
	if err == nil && n < len(data) {
		err = io.ErrShortWrite
	}
	return n, err
}
