// Package placement decides who writes each page of a guest's RAM.
//
// At the destination, plan makes the one decision for a block, and a [Registrar]
// carries it out within a [Budget]. At the source, a [Router] asks for chunks
// ahead of the writers, keeps them in a [Pool], and stages whatever has no key.
package placement

import (
	"cmp"
	"fmt"
	"math/bits"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// The ways to register memory.
const (
	Auto   = "auto"
	Whole  = "whole"
	Chunk  = "chunk"
	ODP    = "odp"
	Staged = "staged"
)

const (
	// MinChunk is the smallest chunk, and a divisor of every chunk size.
	MinChunk     = 64 << 10
	defaultChunk = 1 << 20
	// residentChunk is larger, since pinning what is resident allocates nothing.
	residentChunk = 4 << 20
	// chunkTime is about how long a fast link takes for a resident chunk. Linux 6.12 gives
	// mlx5 one firmware command for each region with relaxed ordering, and only one at a time.
	chunkTime = time.Millisecond
	// fewestChunks keeps the wait for the first of those a small part of the pass.
	fewestChunks = 512
	// chunksPerBlock is what a resident block's chunks grow to keep under.
	chunksPerBlock = 8192
	// wholeChunk is below every device's limit, and lets many cores pin one block.
	wholeChunk = 1 << 30
	// odpRegion is well below the 1 TiB from which mlx5 refuses one.
	odpRegion = 64 << 30
	// lookahead is how much is registered before the stream gets there, where
	// that has been asked for.
	lookahead = 8 << 20
	// A core pins about 50 Gbit/s of resident memory, so a fast link needs many chunks under way.
	minAhead, maxAhead = 8, 32
	// A core allocates and pins under 1 GiB/s, so a block with holes is pinned this far ahead of the link.
	growthTime           = 40 * time.Millisecond
	minGrowth, maxGrowth = 16 << 20, 2 << 30
)

// facts is all that a block's placement depends on.
type facts struct {
	rdmaproto.Pinning
	size       uint64
	fileSystem string
	pinnable   bool
	resident   bool

	cores     int
	rdma      bool
	encrypted bool
	limits    fabric.Limits
	budget    uint64 // for one device
	budgetWhy string
	// Set once the device has refused to register the block that way.
	pinRefused, odpRefused error
}

// dense returns how much data makes a chunk worth its registration.
func dense(chunk uint64) uint64 { return chunk - chunk/8 }

// plan returns a block's placement, with its reason and how it is registered.
func plan(f facts) rdmaproto.Block {
	staged := rdmaproto.Block{Placement: rdmaproto.Staged}
	switch {
	case !f.rdma:
		staged.Reason = "the transport is TCP"
		return staged
	case f.encrypted:
		staged.Reason = "RDMA is encrypted, so no NIC can write it"
		return staged
	case f.Registration == Staged:
		staged.Reason = "registration is set to staged"
		return staged
	}

	b, why := planPinned(f)
	switch {
	case why == "":
		return b
	case f.odpRefused != nil:
		staged.Reason = fmt.Sprintf("%s, and on-demand paging was refused (%v)", why, f.odpRefused)
		return staged
	case !f.limits.OnDemand:
		staged.Reason = why + ", and the device has no on-demand paging"
		return staged
	}
	// Few regions cover the block. Chunks say what to prefetch.
	chunk := cmp.Or(f.ChunkSize, defaultChunk)
	return rdmaproto.Block{Placement: rdmaproto.ODP, Reason: why, ChunkSize: chunk, Threshold: dense(min(chunk, defaultChunk))}
}

// planPinned returns the plan for pinning, or why there is none.
func planPinned(f facts) (b rdmaproto.Block, whyNot string) {
	switch {
	case f.Registration == ODP:
		return b, "registration is set to odp"
	case !f.pinnable:
		return b, fmt.Sprintf("a file on %s cannot be pinned safely", f.fileSystem)
	case f.pinRefused != nil:
		return b, fmt.Sprintf("pinning was refused (%v)", f.pinRefused)
	}
	b.Placement = rdmaproto.Pinned
	tooSmall := fmt.Sprintf("%s allows only %s", f.budgetWhy, humanize.IBytes(f.budget))
	if f.Registration == Whole && f.size <= f.budget && min(f.size, wholeChunk) <= f.limits.RegionSize {
		b.Reason, b.ChunkSize = "registered whole", min(f.size, wholeChunk)
		return b, ""
	}

	b.ChunkSize = min(chunkSize(f), f.limits.RegionSize&^(MinChunk-1))
	if b.ChunkSize == 0 || min(b.ChunkSize, f.size) > f.budget {
		return b, tooSmall
	}
	ahead := func(bytes uint64) int {
		return int(min(min(max(bytes, 2*b.ChunkSize), f.budget/4)/b.ChunkSize, rdmaproto.MaxRegister))
	}
	b.Reason = "registered in chunks of " + humanize.IBytes(b.ChunkSize)
	switch {
	case f.Registration == Chunk || f.Registration == Whole:
		b.Threshold, b.Ahead = 1, ahead(lookahead)
	case f.resident:
		b.Threshold, b.Ahead = dense(min(b.ChunkSize, defaultChunk)), ahead(uint64(max(minAhead, min(2*f.cores, maxAhead)))*b.ChunkSize)
	default: // pinning allocates, so only what is about to be filled anyway
		b.Threshold, b.Reason = dense(b.ChunkSize), b.Reason+" where densely filled"
		if f.ChunkSize == 0 && f.budget/4 >= minGrowth && f.limits.RegionSize >= b.ChunkSize<<rdmaproto.MaxOrder {
			b.Grow = min(max(minGrowth, uint64(float64(f.limits.Rate)*growthTime.Seconds())), maxGrowth, f.budget/4)
		}
	}
	if f.size > f.budget {
		b.Reason += "; " + tooSmall + " at a time"
	}
	return b, ""
}

func chunkSize(f facts) uint64 {
	if f.ChunkSize != 0 {
		return f.ChunkSize
	}
	size := uint64(defaultChunk)
	if f.resident {
		forLink := uint64(float64(f.limits.Rate) * chunkTime.Seconds())
		size = max(residentChunk, f.size/chunksPerBlock, min(forLink, f.size/fewestChunks))
	}
	size = max(min(size, f.budget/8), MinChunk)
	return 1 << (bits.Len64(size) - 1)
}

// Merge joins the destination's settings with the source's wishes. The
// destination's win, and the lower limit holds.
func Merge(own, peer rdmaproto.Pinning) rdmaproto.Pinning {
	if own.Registration == "" || own.Registration == Auto {
		own.Registration = peer.Registration
	}
	own.ChunkSize = cmp.Or(own.ChunkSize, peer.ChunkSize&^(MinChunk-1))
	if own.MaxPinned == nil || peer.MaxPinned != nil && *peer.MaxPinned < *own.MaxPinned {
		own.MaxPinned = peer.MaxPinned
	}
	return own
}
