//go:build go1.27

package wire

// From Go 1.27, net/http resends an HTTP/2 request only if the server did not process it.
const resendsAfterProtocolError = false
