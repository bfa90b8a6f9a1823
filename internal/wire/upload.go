package wire

import (
	"io"
	"net/http"
	"sync/atomic"
)

// An upload is what has become of a request's body, and of its copies from GetBody.
type upload struct {
	stall        *watchdog // of the wait for the headers; set before the inner transport is called
	read, closed atomic.Bool
}

// follow makes req's body report to u.
func (u *upload) follow(req *http.Request) {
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
