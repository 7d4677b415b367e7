// Package fabrictest is the conformance suite that every fabric passes.
package fabrictest

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
)

// patience is a guard against hangs, with room for an emulated machine.
const patience = 2 * time.Minute

// Pair is the two ends of a connection. Near has dialled, and writes to Domain.
type Pair struct {
	Near, Far fabric.Conn
	Domain    fabric.Domain
}

// Open makes a new domain, and returns a function that makes connections to it.
// All of it is closed at the end of the test.
type Open func(t *testing.T) (connect func() Pair)

// Memory returns zeros outside the Go heap, for the test's time.
func Memory(t *testing.T, size int) []byte {
	t.Helper()
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	check(t, err)
	t.Cleanup(func() { _ = unix.Munmap(mem) })
	return mem
}

// Expose returns noise that the pair's writes may gather from.
func (p Pair) Expose(t *testing.T, size int) []byte {
	t.Helper()
	data := Memory(t, size)
	t.Cleanup(p.Near.Abort) // before the memory goes
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	check(t, p.Near.Expose(data))
	return data
}

// Register returns zeros that the pair's writes may go to.
func (p Pair) Register(t *testing.T, size int, access fabric.Access) ([]byte, fabric.Region) {
	t.Helper()
	mem := Memory(t, size)
	region, err := p.Domain.Register(mem, access)
	check(t, err)
	t.Cleanup(func() { check(t, region.Close()) })
	return mem, region
}

// At returns a write of the pieces to an offset of a region.
func At(region fabric.Region, offset int, pieces ...[]byte) fabric.Write {
	return fabric.Write{Key: region.Key(), Addr: region.Addr() + uint64(offset), Data: pieces}
}

// Deliver posts the writes, and returns once the message behind them has arrived.
func (p Pair) Deliver(t *testing.T, writes ...fabric.Write) {
	t.Helper()
	posted := start(func() error { return p.Near.Post(writes, [][]byte{[]byte("sync")}) })
	check(t, await(t, start(func() error { return expect(p.Far, []byte("sync")) })))
	check(t, await(t, posted))
}

// Failure returns the error that a connection ends with.
func Failure(t *testing.T, conn fabric.Conn) error {
	t.Helper()
	return await(t, start(func() (err error) {
		for err == nil {
			_, err = conn.Receive()
		}
		return err
	}))
}

// Untouched fails the test unless mem is all zeros.
func Untouched(t *testing.T, mem []byte) {
	t.Helper()
	if !bytes.Equal(mem, make([]byte, len(mem))) {
		t.Fatal("a write has landed")
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(do func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- do() }()
	return result
}

func await(t *testing.T, result <-chan error) error {
	t.Helper()
	select {
	case err := <-result:
		return err
	case <-time.After(patience):
		t.Fatal("a call hangs")
		return nil
	}
}
