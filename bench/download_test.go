package bench

import (
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/retry/retry"
)

// servedFile has nginx serve a file of random bytes. It returns nginx's URL, where the
// file is /file, and the file's path and checksum.
func servedFile(t *testing.T, size int64) (url, path string, sum uint32) {
	path = filepath.Join(t.TempDir(), "file")
	url = startNginx(t, "sendfile on;", fmt.Sprintf("root %s;", filepath.Dir(path)))
	f, err := os.Create(path)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	hash := crc32.NewIEEE()
	if _, err := io.CopyN(io.MultiWriter(f, hash), rand.NewChaCha8([32]byte{}), size); err != nil {
		t.Fatal(err)
	}
	return url, path, hash.Sum32()
}

// A cuttingProxy passes on so many bytes from the server on each connection. Then it
// hangs up, or on every other connection goes silent until the client does.
type cuttingProxy struct {
	url                     string
	conns, finished, passed atomic.Int64 // passed counts the bytes of finished connections
}

func startCuttingProxy(t *testing.T, serverURL string, cutAfter int64) *cuttingProxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	p := &cuttingProxy{url: "http://" + listener.Addr().String()}
	var running sync.WaitGroup
	t.Cleanup(func() { listener.Close(); running.Wait() })
	relay := func(client net.Conn, stall bool) {
		defer client.Close()
		server, err := net.Dial("tcp", strings.TrimPrefix(serverURL, "http://"))
		if err != nil {
			t.Error(err)
			return
		}
		hungUp := make(chan struct{})
		running.Go(func() { _, _ = io.Copy(server, client); server.Close(); close(hungUp) })
		n, _ := io.CopyN(client, server, cutAfter)
		p.passed.Add(n)
		p.finished.Add(1)
		if stall {
			<-hungUp
		}
	}
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			stall := p.conns.Add(1)%2 == 0
			running.Go(func() { relay(client, stall) })
		}
	})
	return p
}

// downloadSum copies url's body to a checksum, and calls begun once the headers are in.
func downloadSum(rt http.RoundTripper, url string, begun func()) (sum uint32, n int64, _ error) {
	resp, err := (&http.Client{Transport: rt}).Get(url)
	if err != nil {
		return 0, 0, err
	}
	defer resp.Body.Close()
	begun()
	hash := crc32.NewIEEE()
	n, err = io.Copy(hash, resp.Body)
	return hash.Sum32(), n, err
}

// downloadThroughCuts requires the whole file, with no byte fetched twice, in 16 MiB of allocations.
func downloadThroughCuts(t *testing.T, size, cutAfter int64) {
	url, _, want := servedFile(t, size)
	proxy := startCuttingProxy(t, url, cutAfter)
	base := pooledTransport(t, 1)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	start := time.Now()
	got, n, err := downloadSum(&retry.Transport{Transport: base, StallTimeout: 250 * time.Millisecond}, proxy.url+"/file", func() {})
	took := time.Since(start)
	runtime.ReadMemStats(&after)
	if got != want || n != size || err != nil {
		t.Fatalf("got %d bytes with the checksum %x, %v", n, got, err)
	}
	base.CloseIdleConnections()
	for proxy.finished.Load() < proxy.conns.Load() {
		time.Sleep(time.Millisecond)
	}
	const headerBytes = 400
	conns, extra, allocated := proxy.conns.Load(), proxy.passed.Load()-size, after.TotalAlloc-before.TotalAlloc
	t.Logf("%d MiB in %v over %d connections; %d more bytes passed, headers included; %d KiB allocated",
		size>>20, took.Round(time.Millisecond), conns, extra, allocated>>10)
	if conns <= size/cutAfter || extra > conns*headerBytes || allocated > 16<<20 {
		t.Fail()
	}
}

func TestDownloadFromNginx(t *testing.T) { downloadThroughCuts(t, 8<<20, 1<<20) }

func TestDownloadOfAFileThatNginxReplaces(t *testing.T) {
	const size, cutAfter = 4 << 20, 1 << 20
	url, path, _ := servedFile(t, size)
	proxy := startCuttingProxy(t, url, cutAfter)
	_, n, err := downloadSum(retry.Custom(pooledTransport(t, 1)), proxy.url+"/file", func() {
		// nginx's tag is the file's size and time.
		if err := os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)); err != nil {
			t.Error(err)
		}
	})
	if err != io.ErrUnexpectedEOF || n > cutAfter || proxy.conns.Load() != 2 { //nolint:errorlint // the very error
		t.Errorf("got %d bytes over %d connections, %v", n, proxy.conns.Load(), err)
	}
}

func TestReportLargeDownload(t *testing.T) {
	needReportFlag(t)
	downloadThroughCuts(t, 2<<30, 100<<20)
}

// TestReportDownloadSpeed compares the speed of healthy downloads with a bare client's.
func TestReportDownloadSpeed(t *testing.T) {
	needReportFlag(t)
	printHead("Body", "Transport", "with StallTimeout")
	for _, c := range []struct{ size, times, rounds int64 }{{64 << 10, 100, 101}, {256 << 20, 1, 31}} {
		url, _, _ := servedFile(t, c.size)
		base := pooledTransport(t, 1)
		seconds := func(rt http.RoundTripper) float64 {
			client, start := &http.Client{Transport: rt}, time.Now()
			for range c.times {
				if err := consume(client.Get(url + "/file")); err != nil {
					t.Fatal(err)
				}
			}
			return time.Since(start).Seconds()
		}
		plain, watchful := retry.Custom(base), &retry.Transport{Transport: base, StallTimeout: time.Minute}
		var plainSpeed, watchfulSpeed []float64
		for range c.rounds {
			a, bare, b := seconds(plain), seconds(base), seconds(watchful)
			plainSpeed, watchfulSpeed = append(plainSpeed, bare/a), append(watchfulSpeed, bare/b)
		}
		printRow(fmt.Sprint(c.size>>10, " KiB"), fmt.Sprintf("%.2f", medianOf(plainSpeed)), fmt.Sprintf("%.2f", medianOf(watchfulSpeed)))
	}
}
