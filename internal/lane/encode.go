package lane

import (
	"context"
	"math/bits"
	"slices"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// scratch is the memory in which a batch is encoded.
type scratch struct {
	sent, kept contents
	frame      rdmaproto.Frame
	header     []byte
	payload    [][]byte
}

// segment holds a part of a compressed batch. All have one size, so the memory follows the bytes in the window.
type segment [8 << 10]byte

var spareSegments = sync.Pool{New: func() any { return new(segment) }}

// encode gives a queued batch the form in which it is sent, and sent again after a break. It waits
// for a worker if one is needed, and not for the work.
func (k *Link) encode(ctx context.Context, b *Batch, l *Lane) (err error) {
	work := k.choose(b)
	compresses := work.Codec != flow.Raw && shrink.Promising(b.pieces)
	var worker *shrink.Worker
	if compresses || work.Digest {
		if worker, err = k.shared.workers.Take(ctx); err != nil {
			return err
		}
	}
	if worker == nil && !k.shares[0].limits() && !k.shares[1].limits() {
		k.finish(b, l, flow.Work{Probe: work.Probe}, nil)
		return nil
	}
	k.encoding.Go(func() {
		work := work
		if work.Codec = flow.Raw; compresses { // the backlog has changed during the wait for a worker
			work.Codec = k.choose(b).Codec
		}
		k.finish(b, l, work, worker)
	})
	return nil
}

func (k *Link) choose(b *Batch) (work flow.Work) {
	const worthAWorker = 1 << 10
	outgoing := k.outgoing()
	k.state.Lock()
	defer k.state.Unlock()
	k.shared.withCPU(func(now flow.Time, cpu *flow.CPU) { work = k.model.Choose(now, cpu, b.size, b.hasPages(), outgoing) })
	if b.size < worthAWorker {
		work.Codec = flow.Raw
	}
	work.Digest = work.Digest && b.size > 0 && k.table.Load() != nil
	return work
}

// finish does the work, releases the worker if there is one, and has the batch sent once the caps allow.
func (k *Link) finish(b *Batch, l *Lane, work flow.Work, worker *shrink.Worker) {
	same := k.shrink(b, work, worker)
	if worker != nil {
		worker.Release()
	}
	wire := b.frameSize()
	k.state.Lock()
	if wire < b.weight {
		k.state.Broadcast()
	}
	k.bytes += wire - b.weight
	k.model.Encoded(work, b.Pass, b.size, same, wire)
	b.weight, b.ticket = wire, k.model.Sent(k.shared.now(), b.size, wire)
	k.state.Unlock()
	for _, share := range k.shares {
		waited, err := share.Take(k.life, wire)
		if err != nil { // the link is closed
			return
		}
		b.capped = b.capped || waited
	}
	l.release(b)
}

// shrink returns how many bytes were whole pages that had not changed.
func (k *Link) shrink(b *Batch, work flow.Work, worker *shrink.Worker) (same int) {
	if table := k.table.Load(); table != nil {
		b.forget(table, !work.Digest)
		if work.Digest {
			var unchanged int
			k.shared.measure(flow.Digest, b.size, func() { unchanged, same = b.dropUnchanged(table, worker, work.Probe) })
			k.Unchanged.Add(uint64(unchanged))
		}
	}
	if work.Codec != flow.Raw {
		codec := [...]rdmaproto.Codec{flow.Fast: rdmaproto.CodecMinLZ, flow.Strong: rdmaproto.CodecZstd}[work.Codec]
		k.shared.measure(work.Codec, b.frameSize(), func() { k.Saved.Add(uint64(b.pack(worker, codec))) })
	}
	return same
}

// forget drops the digests that the batch outdates, and with dataToo those of its whole pages.
func (b *Batch) forget(table *shrink.Table, dataToo bool) {
	for _, o := range b.ops {
		switch {
		case o.Kind == rdmaproto.OpZero, o.Kind == rdmaproto.OpStaged && dataToo:
			table.Forget(int(o.Block), o.Offset, uint64(o.Length))
		case o.Kind == rdmaproto.OpDelta:
			table.Forget(int(o.Block), o.Offset, 1)
		}
	}
}

// dropUnchanged leaves of each page only the parts that the peer lacks. It returns the bytes
// that it has dropped, and those of them that were whole pages. With keep, it only takes the digests.
func (b *Batch) dropUnchanged(table *shrink.Table, worker *shrink.Worker, keep bool) (unchanged, same int) {
	r := &b.scratch
	r.sent, r.kept = r.sent.emptied(), r.kept.emptied()
	pageSize := table.PageSize()
	for o, pieces := range b.all {
		if o.Kind != rdmaproto.OpStaged {
			r.sent.add(o, pieces...)
			continue
		}
		o.Length = uint32(pageSize)
		for _, piece := range pieces {
			for ; len(piece) > 0; piece, o.Offset = piece[pageSize:], o.Offset+uint64(pageSize) {
				changed := worker.Changed(table, b.Pass, int(o.Block), o.Offset, piece[:pageSize])
				if keep {
					changed = shrink.AllParts
				}
				dropped := r.addPage(o, piece[:pageSize], changed)
				unchanged += dropped
				if dropped == pageSize {
					same += dropped
				}
			}
		}
	}
	// Kept ranges come last, so that their checksum is taken after their parts have landed.
	for o, pieces := range r.kept.all {
		r.sent.add(o, pieces...)
	}
	b.contents, r.sent = r.sent, b.contents
	return unchanged, same
}

// addPage adds the changed parts of a page, and returns the size of the others.
func (r *scratch) addPage(whole rdmaproto.Op, page []byte, changed shrink.Parts) (dropped int) {
	dropped = len(page) - bits.OnesCount8(uint8(changed))*rdmaproto.PartSize
	if dropped <= 0 {
		r.sent.add(whole, page)
		return 0
	}
	for changed != 0 {
		first := bits.TrailingZeros8(uint8(changed))
		end := first + bits.TrailingZeros8(^uint8(changed>>first))
		data := page[first*rdmaproto.PartSize : end*rdmaproto.PartSize]
		r.sent.add(rdmaproto.Op{Kind: rdmaproto.OpPart, Block: whole.Block, Offset: whole.Offset + uint64(first*rdmaproto.PartSize), Length: uint32(len(data))}, data)
		changed &^= 1<<end - 1
	}
	whole.Kind = rdmaproto.OpKept
	r.kept.add(whole, page)
	return dropped
}

// pack replaces the contents by their compressed frame, unless that saves too little to be worth
// the peer's time and the loss of WRITEs. It returns the bytes saved.
func (b *Batch) pack(worker *shrink.Worker, codec rdmaproto.Codec) (saved int) {
	size := b.frameSize()
	if size > rdmaproto.MaxPacked {
		return 0
	}
	p := &b.scratch
	p.frame, p.payload = rdmaproto.Frame{Ops: p.frame.Ops[:0]}, p.payload[:0]
	for o, pieces := range b.all {
		p.frame.Ops = append(p.frame.Ops, o)
		if o.PayloadSize() > 0 {
			p.payload = append(p.payload, pieces...)
		}
		if o.Kind.Summed() && b.pool.Verify {
			p.frame.Sum(pieces...)
		}
	}
	p.header = p.frame.AppendHeader(p.header[:0])
	data := worker.Pack(codec, p.header, p.payload)
	if len(data) > size-size/16 {
		return 0
	}
	b.contents, p.payload = b.emptied(), p.payload[:0]
	for part := range slices.Chunk(data, len(segment{})) {
		s := spareSegments.Get().(*segment)
		b.packed = append(b.packed, s)
		p.payload = append(p.payload, s[:copy(s[:], part)])
	}
	b.contents.add(rdmaproto.Op{Kind: rdmaproto.OpPacked, Block: uint16(codec), Offset: uint64(size), Length: uint32(len(data))}, p.payload...)
	// A full window of compressed pages is several times what the rings hold.
	b.leaveRing()
	return size - len(data)
}
