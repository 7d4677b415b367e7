package ram

import (
	"errors"
	"fmt"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Writer applies the frames of one lane. The zero value is ready.
type Writer struct {
	ops    []operation
	pieces []Piece
}

// operation is one on pages, whose range has been checked.
type operation struct {
	rdmaproto.Op
	store   *Store
	payload []byte
}

// Apply does what a frame's page operations leave to the CPU. stores has each block by its
// number, and nil for one that is closed to the peer. No byte is set twice in a frame, so the
// order of the operations is free.
func (w *Writer) Apply(frame *rdmaproto.Frame, stores []*Store) error {
	if err := w.resolve(frame, stores); err != nil {
		return err
	}
	// Data goes first. A zero page that is touched keeps its neighbours from getting a huge page.
	if err := w.writeStaged(); err != nil {
		return err
	}
	for _, op := range w.ops {
		if err := op.apply(); err != nil {
			return err
		}
	}
	if !frame.HasChecksum {
		return nil
	}
	return w.verify(frame.Checksum)
}

func (w *Writer) resolve(frame *rdmaproto.Frame, stores []*Store) error {
	w.ops = w.ops[:0]
	payload := frame.Payload
	for _, op := range frame.Ops {
		data := payload[:op.PayloadSize()]
		payload = payload[len(data):]
		if !op.Kind.OnPages() {
			continue
		}
		if int(op.Block) >= len(stores) || stores[op.Block] == nil {
			return fmt.Errorf("the peer sent pages of block %d, which is not open to it", op.Block)
		}
		store, length := stores[op.Block], uint64(op.Length)
		unit := store.pageSize
		switch op.Kind {
		case rdmaproto.OpDelta:
			length = store.pageSize
		case rdmaproto.OpPart:
			unit = rdmaproto.PartSize
		}
		if err := store.check(op.Offset, length, unit); err != nil {
			return err
		}
		if length > 0 {
			w.ops = append(w.ops, operation{op, store, data})
		}
	}
	return nil
}

// writeStaged gives each block its staged pages and parts in one call.
func (w *Writer) writeStaged() error {
	w.pieces = w.pieces[:0]
	for i, op := range w.ops {
		if op.Kind == rdmaproto.OpStaged || op.Kind == rdmaproto.OpPart {
			w.pieces = append(w.pieces, Piece{op.Offset, op.payload})
		}
		if len(w.pieces) == 0 || i+1 < len(w.ops) && w.ops[i+1].store == op.store {
			continue
		}
		if err := op.store.guard(func() error { return op.store.write(w.pieces) }); err != nil {
			return err
		}
		w.pieces = w.pieces[:0]
	}
	return nil
}

func (op operation) apply() error {
	switch op.Kind {
	case rdmaproto.OpWritten:
		op.store.landed(op.Offset, uint64(op.Length))
	case rdmaproto.OpZero:
		return op.store.guard(func() error { return op.store.zero(op.Offset, uint64(op.Length)) })
	case rdmaproto.OpDelta:
		return op.store.guard(func() error { return op.store.patch(op.Offset, op.payload) })
	}
	return nil
}

// verify takes the checksum from guest memory, so that it covers the whole way.
func (w *Writer) verify(want uint32) error {
	var stored rdmaproto.Frame
	add := func(_ uint64, page []byte) { stored.Sum(page) }
	for _, op := range w.ops {
		if !op.Kind.Summed() {
			continue
		}
		if err := op.store.guard(func() error { return op.store.read(op.Offset, uint64(op.Length), add) }); err != nil {
			return err
		}
	}
	if stored.Checksum != want {
		return errors.New("verify: guest memory differs from what was sent; do not trust this link or device until that is explained")
	}
	return nil
}
