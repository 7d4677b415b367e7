package simulation

import (
	"bytes"
	"context"

	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/stream"
)

// ram is the destination QEMU's memory. It is on Go's heap, so the race detector
// sees any two writes to a page that nothing puts in order.
type ram struct {
	blocks [][]byte
	found  []ramblocks.Result
	probes chan struct{} // has a token for each record that QEMU has loaded, up to its size
}

var (
	oldContent = bytes.Repeat([]byte("old!"), 1024/4)
	guestsOwn  = bytes.Repeat([]byte("mine"), 1024/4)
)

func fill(memory, pattern []byte) {
	for n := copy(memory, pattern); n < len(memory); n *= 2 {
		copy(memory[n:], memory[:n])
	}
}

func newRAM(s scenario) *ram {
	r, random := &ram{blocks: s.Guest.NewMemory(), probes: make(chan struct{}, len(s.Guest.Blocks))}, s.generator(6)
	for i, b := range s.Guest.Blocks {
		if !b.Shared {
			r.found = append(r.found, ramblocks.Result{Reason: "it is not shared memory"})
			continue
		}
		block := &ramblocks.Block{Memory: r.blocks[i], FileSystem: "tmpfs"}
		size := len(block.Memory) / b.Pages
		switch s.Backing {
		case stale:
			fill(block.Memory, oldContent)
			fallthrough
		case prealloc:
			block.Extents = []ramblocks.Extent{{Length: uint64(len(block.Memory))}}
		case staleSpots:
			for page := random.IntN(3); page < b.Pages; page += 1 + random.IntN(5) {
				fill(block.Memory[page*size:][:size], oldContent)
				block.Extents = append(block.Extents, ramblocks.Extent{Offset: uint64(page * size), Length: uint64(size)})
			}
		}
		r.found = append(r.found, ramblocks.Result{Block: block})
	}
	return r
}

func (r *ram) loaded() {
	select {
	case r.probes <- struct{}{}:
	default:
	}
}

// probe does to the stream what the real probe does: it has QEMU load the first page
// of each shared block, waits for that, and clears the page again.
func (r *ram) probe(ctx context.Context, request ramblocks.Request) ([]ramblocks.Result, error) {
	for i, f := range r.found {
		if f.Block == nil {
			continue
		}
		nonce := bytes.Repeat([]byte{'?'}, request.PageSize)
		if _, err := request.QEMU.Write(stream.AppendPage(nil, request.Blocks[i].Name, 0, nonce)); err != nil {
			return nil, err
		}
		if request.Fence != nil {
			continue
		}
		select {
		case <-r.probes:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	if request.Fence != nil {
		if err := request.Fence(ctx); err != nil {
			return nil, err
		}
	}
	for _, f := range r.found {
		if f.Block != nil {
			clear(f.Block.Memory[:request.PageSize])
		}
	}
	return r.found, nil
}

// use is the guest writing to all of its memory.
func (r *ram) use() {
	for _, block := range r.blocks {
		fill(block, guestsOwn)
	}
}

// untouched says whether nobody has written to the memory since use.
func (r *ram) untouched() bool {
	for _, block := range r.blocks {
		if !bytes.HasPrefix(block, guestsOwn) || !bytes.Equal(block[len(guestsOwn):], block[:len(block)-len(guestsOwn)]) {
			return false
		}
	}
	return true
}
