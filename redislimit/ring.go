package redislimit

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

// ring is a *redis.Ring, or a user's type that embeds one.
type ring interface {
	Options() *redis.RingOptions
	GetShardClientForKey(key string) (*redis.Client, error)
}

// serverFor returns a function that gives the client on which to run key's script.
//
// When a shard dies, a Ring moves its keys to another without an error, and there a
// limit would start afresh. So a key is used only on the shard that it has when all
// of the Ring's Addrs are up, which every process works out alike.
func serverFor(c redis.UniversalClient, key string) func() (redis.Scripter, error) {
	r, ok := c.(ring)
	if !ok {
		return func() (redis.Scripter, error) { return c, nil }
	}
	_, tag, _ := strings.Cut(key, "{")
	tag, _, _ = strings.Cut(tag, "}")
	o := r.Options()
	home := o.Addrs[o.NewConsistentHash(slices.Sorted(maps.Keys(o.Addrs))).Get(tag)]
	return func() (redis.Scripter, error) {
		shard, err := r.GetShardClientForKey(key)
		if err == nil && shard.Options().Addr != home {
			err = fmt.Errorf("the Ring has moved the key to %s, from the shard %q that its Addrs give", shard.Options().Addr, home)
		}
		return shard, err
	}
}
