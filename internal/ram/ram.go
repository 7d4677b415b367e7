// Package ram is where a migration's pages go at the destination:
//
//	probe.go                 find the memory behind each block
//	shared.go, private.go    the two kinds of [Medium]
//	store.go                 what is known of a block's pages
//	writer.go                apply a frame's operations
package ram

import "github.com/qrdma/qrdma-proxy/ramblocks"

// MaxPageSize is the largest page that can be placed directly.
const MaxPageSize = 4096

// Piece is a range of a block, and its data.
type Piece struct {
	Offset uint64
	Data   []byte
}

// Medium is the memory of one RAM block. Its ranges have been checked, and different
// goroutines may work on different pages at once. It may fault if its backing file fails.
type Medium interface {
	Write(pieces []Piece) error
	Read(offset uint64, into []byte) error
	// Landed notes that pages have been filled, by Write or by a fabric.
	Landed(offset, length uint64)
	// Touch makes pages exist, so that QEMU's access to them raises no userfault.
	Touch(offset, length uint64) error
	// Settle fails if the memory no longer holds what was stored.
	Settle() error
	// Close ends all access, and may be repeated.
	Close()
}

// Found is what is behind a block: a Medium, or the Reason why there is none.
type Found struct {
	Medium Medium
	Reason string
	// Shared is set if a fabric can reach the block.
	Shared *ramblocks.Block
	// Extents are the ranges that may hold something. The rest are holes.
	Extents []ramblocks.Extent
	// Fresh means that nobody but this QEMU can have put anything there.
	Fresh bool
}

// CloseAll gives up what a probe has found, if no [Store] is to take it over.
func CloseAll(found []Found) {
	for _, f := range found {
		if f.Medium != nil {
			f.Medium.Close()
		}
	}
}
