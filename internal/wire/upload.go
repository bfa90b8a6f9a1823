package wire

import (
	"io"
	"net/http"
	"net/url"
	"sync/atomic"

	"github.com/retry/retry/internal/neterr"
)

// An upload is what has become of a request's body, and of its copies from GetBody.
type upload struct {
	stall        *watchdog // set before the inner transport is called
	read, closed atomic.Bool
}

// follow makes req's body report to a new upload.
func follow(req *http.Request) *upload {
	u := new(upload)
	req.Body = uploadReader{req.Body, u}
	if getBody := req.GetBody; getBody != nil {
		req.GetBody = func() (io.ReadCloser, error) {
			u.read.Store(true) // whoever asks for a copy may read it at any time
			body, err := getBody()
			if err != nil {
				return nil, err
			}
			return uploadReader{body, u}, nil
		}
	}
	return u
}

// neverBegan reports whether the inner transport failed with err and closed the body
// unread, as it does when a signer or token source in it fails. The headers may still
// have gone if they ask to be answered first, or if err is a failure of the request's
// own connection. One from another http.Client, which is a url.Error, is not.
func (u *upload) neverBegan(req *http.Request, err error) bool {
	if u == nil || u.read.Load() || !u.closed.Load() || req.Header.Get("Expect") != "" {
		return false
	}
	_, otherClient := neterr.As[*url.Error](err)
	return otherClient || !neterr.Broken(neterr.FromConnection(err))
}

type uploadReader struct {
	body   io.ReadCloser
	upload *upload
}

// Read shows that the server took the last bytes. The time that it takes is the
// caller's doing, and so is not silence either.
func (r uploadReader) Read(p []byte) (int, error) {
	r.upload.read.Store(true)
	r.upload.stall.pause()
	defer r.upload.stall.start()
	return r.body.Read(p)
}

func (r uploadReader) Close() error {
	r.upload.closed.Store(true)
	return r.body.Close()
}
