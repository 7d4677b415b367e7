package simulation

import (
	"bytes"
	"context"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/stream"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// guestRAM is the destination QEMU's memory. It is on Go's heap, so the race detector
// sees any two writes to a page that nothing puts in order.
type guestRAM struct {
	world   *world
	blocks  [][]byte
	extents [][]ramblocks.Extent // by block: what is not a hole at first
	probes  chan struct{}        // has a token for each record that QEMU has loaded, up to its size
	access  accessCounts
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

func newRAM(w *world) *guestRAM {
	blocks := w.Guest.Blocks
	r := &guestRAM{world: w, blocks: w.Guest.NewMemory(), extents: make([][]ramblocks.Extent, len(blocks)), probes: make(chan struct{}, len(blocks))}
	random := w.generator(6)
	for i, b := range blocks {
		if !b.Shared && !b.Private {
			continue
		}
		size := w.stream.PageSize
		switch w.Backing {
		case stale:
			for page := range b.Pages {
				r.leaveContent(i, page)
			}
			fallthrough
		case prealloc:
			r.extents[i] = []ramblocks.Extent{{Length: uint64(b.Pages * size)}}
		case staleSpots:
			for page := random.IntN(3); page < b.Pages; page += 1 + random.IntN(5) {
				r.leaveContent(i, page)
				r.extents[i] = append(r.extents[i], ramblocks.Extent{Offset: uint64(page * size), Length: uint64(size)})
			}
		}
	}
	if w.Guest.Postcopy { // QEMU has punched all of it out by the time of the probe
		clear(r.extents)
	}
	return r
}

// leaveContent puts something into a page before the migration. In fresh memory that is
// QEMU's own doing, so it stays where no page comes, as it would without a proxy.
func (r *guestRAM) leaveContent(block, page int) {
	w := r.world
	b, size := w.Guest.Blocks[block], w.stream.PageSize
	// QEMU trusts fresh memory to be zero under a relayed zero entry, and the probe clears its pages.
	if w.isFresh(b) && (w.Guest.Obstacle != "" || page == 0 || page == b.Pages-1) {
		return
	}
	fill(r.blocks[block][page*size:][:size], oldContent)
	if w.isFresh(b) && w.stream.Skips(block, page*size) {
		fill(w.stream.Memory[block][page*size:][:size], oldContent)
	}
}

func (s scenario) isFresh(b qemusim.Block) bool { return b.Private || b.Shared && s.Unnamed }

func (r *guestRAM) loaded() {
	select {
	case r.probes <- struct{}{}:
	default:
	}
}

// probe does to the stream what the real probe does. It has QEMU load the first page of each
// shared block, then the first and the last of each private one, and clears them again.
func (r *guestRAM) probe(ctx context.Context, request ram.Request) ([]ram.Found, error) {
	var shared, private []nonce
	for i, b := range r.world.Guest.Blocks {
		if b.Shared {
			shared = append(shared, nonce{i, 0})
		} else if b.Private && request.Fence != nil {
			private = append(private, nonce{i, 0}, nonce{i, (b.Pages - 1) * request.PageSize})
		}
	}
	for _, nonces := range [][]nonce{shared, private} {
		if err := r.load(ctx, request, nonces); err != nil {
			return nil, err
		}
	}
	found := slices.Repeat([]ram.Found{{Reason: "it is not shared memory, and it is small"}}, len(r.blocks))
	for i, b := range r.world.Guest.Blocks {
		if b.Shared {
			found[i] = ram.Mapped(&ramblocks.Block{Memory: r.blocks[i], Extents: r.extents[i], FileSystem: "tmpfs", Unnamed: r.world.Unnamed}, nil, request.Postcopy)
		} else if b.Private && request.Fence != nil {
			found[i] = ram.Found{Medium: privateMedium(r.blocks[i]), Reason: "it is private memory, which no NIC can write", Extents: r.extents[i], Fresh: true}
		} else {
			continue
		}
		found[i].Medium = r.watch(i, found[i].Medium)
	}
	return found, nil
}

// nonce is where the probe has QEMU load a page.
type nonce struct{ block, offset int }

func (r *guestRAM) load(ctx context.Context, request ram.Request, nonces []nonce) error {
	for _, n := range nonces {
		record := stream.AppendPage(nil, request.Blocks[n.block].Name, uint64(n.offset), bytes.Repeat([]byte{'?'}, request.PageSize))
		if _, err := request.QEMU.Write(record); err != nil {
			return err
		}
		if request.Fence != nil {
			continue
		}
		select {
		case <-r.probes:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	if request.Fence != nil && len(nonces) > 0 {
		if err := request.Fence(ctx); err != nil {
			return err
		}
	}
	for _, n := range nonces {
		clear(r.blocks[n.block][n.offset:][:request.PageSize])
	}
	return nil
}

// use is the guest writing to all of its memory.
func (r *guestRAM) use() {
	for _, block := range r.blocks {
		fill(block, guestsOwn)
	}
}

// untouched says whether nobody has written to the memory since use.
func (r *guestRAM) untouched() bool {
	for _, block := range r.blocks {
		if !bytes.HasPrefix(block, guestsOwn) || !bytes.Equal(block[len(guestsOwn):], block[:len(block)-len(guestsOwn)]) {
			return false
		}
	}
	return true
}
