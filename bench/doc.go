// Package bench measures retry beside its peers, and tries it with real software.
// It holds only tests, in a module of its own so that no user depends on them.
package bench
