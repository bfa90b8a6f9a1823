package bench

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/retry/retry"
)

// The recipe of docs/sdk.md for a multipart upload from disk.

func newUpload(ctx context.Context, url string, file *os.File) (*http.Request, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	var frame bytes.Buffer // all of the form but the file's bytes; writing to it cannot fail
	form := multipart.NewWriter(&frame)
	_, _ = form.CreateFormFile("file", info.Name())
	split := frame.Len()
	_ = form.Close()
	head, tail := frame.Bytes()[:split], frame.Bytes()[split:]
	open := func() io.Reader {
		return io.MultiReader(bytes.NewReader(head), io.NewSectionReader(file, 0, info.Size()), bytes.NewReader(tail))
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, open())
	if err != nil {
		return nil, err
	}
	req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(open()), nil }
	req.ContentLength = int64(frame.Len()) + info.Size()
	req.Header.Set("Content-Type", form.FormDataContentType())
	return req, nil
}

func TestMultipartUploadFromDisk(t *testing.T) {
	content := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content) // which never fails
	path := filepath.Join(t.TempDir(), "report.bin")
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		name        string
		firstStatus int // or zero to cut the connection halfway
		key         string
		requests    int64
	}{
		{"throttled", http.StatusTooManyRequests, "", 2},
		{"failed", http.StatusInternalServerError, "", 1},
		{"failed, with a key", http.StatusInternalServerError, "upload-1", 2},
		{"cut, with a key", 0, "upload-1", 2},
	} {
		t.Run(c.name, func(t *testing.T) {
			var requests atomic.Int64
			url, base := overLoopback(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
				first := requests.Add(1) == 1
				if first && c.firstStatus == 0 {
					_, _ = io.CopyN(io.Discard, req.Body, req.ContentLength/2)
					panic(http.ErrAbortHandler)
				}
				part, header, err := req.FormFile("file")
				if err != nil {
					t.Error(err)
					return
				}
				if got, err := io.ReadAll(part); err != nil || !bytes.Equal(got, content) || header.Filename != "report.bin" {
					t.Errorf("got %d bytes of %q, which are not the file: %v", len(got), header.Filename, err)
				}
				if first {
					w.WriteHeader(c.firstStatus)
				}
			}))
			file, err := os.Open(path)
			if err != nil {
				t.Fatal(err)
			}
			defer file.Close()
			req, err := newUpload(t.Context(), url, file)
			if err != nil {
				t.Fatal(err)
			}
			if c.key != "" {
				req.Header.Set("Idempotency-Key", c.key)
			}
			err = consume((&http.Client{Transport: &retry.Transport{Transport: base}}).Do(req))
			if requests.Load() != c.requests || (err == nil) != (c.requests == 2) {
				t.Errorf("got %v after %d requests, want %d", err, requests.Load(), c.requests)
			}
		})
	}
}
