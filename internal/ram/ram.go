// Package ram is where a migration's pages go at the destination.
package ram

import (
	"context"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Store is the memory of one RAM block. Its methods refuse a range that is not whole
// pages of the block. Different goroutines may work on different pages at once. The
// memory may fault if its backing file fails, so call them under fault.Guard.
type Store interface {
	// Write stores pages, and returns them as the guest will read them.
	Write(offset uint64, pages []byte) ([]byte, error)
	Zero(offset, length uint64) error
	// Patch applies an XBZRLE delta to one page.
	Patch(offset uint64, delta []byte) error
	// Survey takes work off Seal, which runs while the guest is stopped, and says
	// whether it has found any. It stores nothing, so pages may arrive meanwhile.
	Survey(context.Context) (found bool)
	// Seal clears the old content of the pages that never came. None may be on its way.
	Seal() error
	// Settle fails if the memory no longer holds what was stored.
	Settle() error
	Close()
}

// Mapped is a [Store] in this process's address space. Only such a one can be
// registered with a fabric.
type Mapped interface {
	Store
	// Landed notes that a fabric has filled pages, and returns them.
	Landed(offset, length uint64) ([]byte, error)
}

// Apply does what a page operation leaves to the CPU. It returns the pages that a
// checksum covers.
func Apply(store Mapped, op rdmaproto.Op, payload []byte) ([]byte, error) {
	switch op.Kind {
	case rdmaproto.OpWritten:
		return store.Landed(op.Offset, uint64(op.Length))
	case rdmaproto.OpZero:
		return nil, store.Zero(op.Offset, uint64(op.Length))
	case rdmaproto.OpDelta:
		return nil, store.Patch(op.Offset, payload)
	}
	return store.Write(op.Offset, payload)
}
