package retry_test

import (
	"context"
	"fmt"
	"slices"

	"github.com/retry/retry"
)

// The list can be any iterator, such as the lines of a file that is too large for memory.
func ExampleClient_FetchEach() {
	server := flakyServer(1)
	defer server.Close()
	urls := slices.Values([]string{server.URL + "/users/1", server.URL + "/users/2"})

	client := retry.NewClient(100, 10)
	for result := range client.FetchEach(context.Background(), urls, 8) { // at most 8 on the wire
		if result.Err != nil {
			fmt.Println(result.Index, result.Err)
			continue
		}
		fmt.Println(result.Index, string(result.Body))
	}
	// Unordered output:
	// 0 {"name": "Ada"}
	// 1 HTTP 404 Not Found
}
