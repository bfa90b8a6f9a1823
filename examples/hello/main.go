// Hello is the README's first program.
package main

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"github.com/retry/retry"
)

func main() {
	var calls atomic.Int32 // a stand-in API, which refuses twice
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if calls.Add(1) < 3 {
			w.WriteHeader(http.StatusTooManyRequests)
		}
	}))
	defer api.Close()

	client := &http.Client{Transport: &retry.Transport{}} // make one, and share it
	resp, err := client.Get(api.URL)
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status, "after", calls.Load(), "attempts") // 200 OK after 3 attempts
}
