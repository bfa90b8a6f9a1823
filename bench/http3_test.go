package bench

import (
	"crypto/tls"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	"github.com/retry/retry"
)

// serveHTTP3 starts a quic-go server that resets its first streams with code, and answers
// the others with a 200. It returns the URL, a transport for it, and the count of requests.
func serveHTTP3(t *testing.T, resets int32, code http3.ErrCode) (string, *http3.Transport, *atomic.Int32) {
	certified := httptest.NewTLSServer(nil) // only for its certificate
	certified.Close()
	listener, err := quic.ListenAddr("127.0.0.1:0", &tls.Config{Certificates: certified.TLS.Certificates, NextProtos: []string{http3.NextProtoH3}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	requests := new(atomic.Int32)
	// It speaks in frames, since a handler cannot reset a stream before its headers are sent.
	serve := func(conn *quic.Conn) {
		for {
			stream, err := conn.AcceptStream(t.Context())
			if err != nil {
				return
			}
			_, _ = io.Copy(io.Discard, stream)
			if requests.Add(1) <= resets {
				stream.CancelWrite(quic.StreamErrorCode(code))
				continue
			}
			const headersFrame, status200 = 0x01, 0xc0 | 25 // RFC 9114 §7.2.2; QPACK's static table
			_, _ = stream.Write([]byte{headersFrame, 3, 0, 0, status200})
			stream.Close()
		}
	}
	go func() {
		for {
			conn, err := listener.Accept(t.Context())
			if err != nil {
				return
			}
			go serve(conn)
		}
	}()
	base := &http3.Transport{TLSClientConfig: &tls.Config{RootCAs: certified.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs}}
	t.Cleanup(func() { base.Close(); listener.Close() })
	return "https://" + listener.Addr().String(), base, requests
}

func TestHTTP3(t *testing.T) {
	for name, c := range map[string]struct {
		code         http3.ErrCode
		resets       int32
		method, body string
		sends        int32
		ok           bool
	}{
		"quic-go resends a rejected POST": {code: http3.ErrCodeRequestRejected, resets: 1, method: "POST", body: "data", sends: 2, ok: true},
		"and one with no body":            {code: http3.ErrCodeRequestRejected, resets: 1, method: "POST", sends: 2, ok: true},
		"we retry it when that fails":     {code: http3.ErrCodeRequestRejected, resets: 2, method: "POST", body: "data", sends: 3, ok: true},
		"a reset POST is not repeated":    {code: http3.ErrCodeInternalError, resets: 1, method: "POST", body: "data", sends: 1},
		"a reset PUT is":                  {code: http3.ErrCodeInternalError, resets: 1, method: "PUT", body: "data", sends: 2, ok: true},
	} {
		t.Run(name, func(t *testing.T) {
			url, base, requests := serveHTTP3(t, c.resets, c.code)
			req, err := http.NewRequestWithContext(t.Context(), c.method, url, strings.NewReader(c.body))
			if err != nil {
				t.Fatal(err)
			}
			rt := &retry.Transport{Transport: base, Policy: retry.Policy{Base: time.Millisecond, RetryIf: retry.IsTransient}}
			err = consume(rt.RoundTrip(req))
			if (err == nil) != c.ok || err != nil && !retry.IsTransient(err) || requests.Load() != c.sends {
				t.Errorf("got %v after %d sends", err, requests.Load())
			}
		})
	}
}
