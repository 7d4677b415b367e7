package lane

import (
	"context"
	"hash/crc32"
	"math/bits"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// packed is a batch as one compressed frame.
type packed struct {
	codec rdmaproto.Codec
	size  int // of the frame
	data  []byte
}

var sparePacked = sync.Pool{New: func() any { return new(packed) }}

func (p *packed) release() {
	if p != nil {
		sparePacked.Put(p)
	}
}

// encode gives a queued batch the form in which it is sent, and sent again after a break.
// It waits for a worker if one is needed, and not for the work.
func (l *Lane) encode(ctx context.Context, b *Batch) error {
	k := l.Link
	p := k.plan(b)
	if p.codec != 0 && !shrink.Promising(b.pieces) {
		p.codec = 0
	}
	var worker *shrink.Worker
	if p != (plan{}) {
		var err error
		if worker, err = k.workers.Take(ctx); err != nil {
			return err
		}
	}
	if capped := k.isCapped(); worker == nil && !capped {
		l.work(nil, p, b)
		l.markEncoded(b, true)
	} else {
		k.encoding.Go(func() {
			if p.codec != 0 { // the backlog and the other workers' load have changed meanwhile
				p.codec = k.plan(b).codec
			}
			l.work(worker, p, b)
			weight := l.markEncoded(b, !capped)
			if capped && k.pay(k.life, weight) == nil {
				l.state.Update(func() { b.flight.ready = true })
			}
		})
	}
	return nil
}

// work carries out a plan, and releases the worker if there is one.
func (l *Lane) work(worker *shrink.Worker, p plan, b *Batch) {
	k, same := l.Link, 0
	if table := k.table.Load(); table != nil {
		b.forget(table, !p.digest)
		if p.digest {
			var unchanged int
			worker.Time(shrink.Digest, b.size, func() { unchanged, same = b.dropUnchanged(table, worker) })
			k.Unchanged.Add(uint64(unchanged))
		}
	}
	if p.codec != 0 {
		l.state.Lock()
		verify := l.pages.Verify
		l.state.Unlock()
		stage := shrink.Fast
		if p.codec == rdmaproto.CodecZstd {
			stage = shrink.Strong
		}
		worker.Time(stage, b.frameSize(), func() { k.Saved.Add(uint64(b.pack(worker, p.codec, verify))) })
	}
	if worker != nil {
		worker.Release()
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.ratios.note(b.Pass, b.size, same, b.wireSize())
}

// markEncoded gives the batch its true weight. If it is ready, the caller must not touch it again.
func (l *Lane) markEncoded(b *Batch, ready bool) (weight int) {
	weight = b.wireSize()
	l.state.Update(func() {
		f := &b.flight
		l.window.queued += weight - f.weight
		f.weight, f.encoded, f.ready = weight, true, ready
		l.startClock(b)
	})
	return weight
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

// rewriting is the memory that dropUnchanged works in.
type rewriting struct{ sent, kept contents }

var spareRewriting = sync.Pool{New: func() any { return new(rewriting) }}

// dropUnchanged leaves of each page only the parts that the peer lacks. It returns the bytes
// that it has dropped, and those of them that were whole pages.
func (b *Batch) dropUnchanged(table *shrink.Table, worker *shrink.Worker) (unchanged, same int) {
	r := spareRewriting.Get().(*rewriting)
	defer spareRewriting.Put(r)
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
func (r *rewriting) addPage(whole rdmaproto.Op, page []byte, changed shrink.Parts) (dropped int) {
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

// packing is the memory that pack works in.
type packing struct {
	frame   rdmaproto.Frame
	header  []byte
	payload [][]byte
}

var sparePacking = sync.Pool{New: func() any { return new(packing) }}

// pack compresses the batch, unless that saves too little to be worth the peer's time and the
// loss of WRITEs. It returns the bytes saved.
func (b *Batch) pack(worker *shrink.Worker, codec rdmaproto.Codec, verify bool) (saved int) {
	size := b.frameSize()
	if size > rdmaproto.MaxPacked {
		return 0
	}
	p := sparePacking.Get().(*packing)
	defer sparePacking.Put(p)
	p.frame, p.payload = rdmaproto.Frame{Ops: p.frame.Ops[:0]}, p.payload[:0]
	for o, pieces := range b.all {
		p.frame.Ops = append(p.frame.Ops, o)
		if o.PayloadSize() > 0 {
			p.payload = append(p.payload, pieces...)
		}
		if verify && o.Kind.Summed() {
			p.frame.HasChecksum = true
			for _, piece := range pieces {
				p.frame.Checksum = crc32.Update(p.frame.Checksum, castagnoli, piece)
			}
		}
	}
	p.header = p.frame.AppendHeader(p.header[:0])
	data := worker.Pack(codec, p.header, p.payload)
	if len(data) > size-size/16 {
		return 0
	}
	b.packed = sparePacked.Get().(*packed)
	*b.packed = packed{codec, size, append(b.packed.data[:0], data...)}
	return size - len(data)
}
