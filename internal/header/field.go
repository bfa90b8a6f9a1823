package header

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"io"
	"net/url"
	"strings"
)

// maxPath bounds the length of a JSON path, and with it the recursion that deep nesting
// can cause. Every path in codeRules is shorter.
const maxPath = 100

// leadingSpace may come before a document, and includes the byte order mark.
const leadingSpace = "\ufeff \t\r\n"

// fields holds the values in a body by their paths. A JSON path is like
// "/error/errors/[]/reason", where [] is any element of an array. An XML path is like
// "<Error><Code>". Neither can be forged by a key or a string that looks like one.
type fields map[string][]string

// bodyFields returns the fields that are whole in the start of a JSON or XML body.
func bodyFields(start []byte) fields {
	// The body is still compressed if the caller set Accept-Encoding itself.
	if unzipped, err := gzip.NewReader(bytes.NewReader(start)); err == nil {
		start, _ = io.ReadAll(io.LimitReader(unzipped, CodeBytes)) // a stream that is cut off still gives its start
	}
	start = bytes.TrimLeft(start, leadingSpace)
	f := fields{}
	if bytes.HasPrefix(start, []byte("<")) {
		f.addXML(xml.NewDecoder(bytes.NewReader(start)))
	} else {
		f.addJSON(json.NewDecoder(bytes.NewReader(start)), "")
	}
	return f
}

// Unfinished reports whether more bytes after start could make it a JSON object, zipped
// or not. Only such a body can say that a request was partly applied.
func Unfinished(start []byte) bool {
	const gzipMagic = 0x1f
	start = bytes.TrimLeft(start, leadingSpace)
	return len(start) == 0 || start[0] == gzipMagic || start[0] == '{' && !json.Valid(start)
}

// addJSON adds the decoder's next value, which is at path, and all that it contains.
// An object or array is itself recorded as its opening bracket. It reports whether
// the value was whole.
func (f fields) addJSON(d *json.Decoder, path string) bool {
	if len(path) > maxPath {
		return d.Decode(new(json.RawMessage)) == nil
	}
	d.UseNumber()
	token, err := d.Token()
	if err != nil {
		return false
	}
	f[path] = append(f[path], fmt.Sprint(token))
	if token != json.Delim('{') && token != json.Delim('[') {
		return true
	}
	for d.More() {
		step := "[]"
		if token == json.Delim('{') {
			key, _ := d.Token() // if this fails, so does reading the value
			step = url.PathEscape(fmt.Sprint(key))
		}
		if !f.addJSON(d, path+"/"+step) {
			return false
		}
	}
	_, err = d.Token() // the closing bracket
	return err == nil
}

// addXML adds the text of each element that ends before the document does.
func (f fields) addXML(d *xml.Decoder) {
	var path, text string
	for {
		token, err := d.Token()
		if err != nil {
			return
		}
		switch token := token.(type) {
		case xml.StartElement:
			path, text = path+"<"+token.Name.Local+">", ""
		case xml.CharData:
			text += string(token)
		case xml.EndElement:
			f[path] = append(f[path], strings.TrimSpace(text))
			path, text = path[:strings.LastIndexByte(path, '<')], ""
		}
	}
}
