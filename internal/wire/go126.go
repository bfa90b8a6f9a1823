//go:build !go1.27

package wire

// resendsAfterProtocolError is whether net/http resends an HTTP/2 request of any
// method after a PROTOCOL_ERROR, although the server may have processed it.
const resendsAfterProtocolError = true
