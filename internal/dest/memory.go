package dest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// memory is the guest's RAM, for as long as the peer may write to it.
type memory struct {
	session   *session.Destination
	tracker   *report.Tracker
	registrar *placement.Registrar

	arrivals notify.Cond // guards batches
	batches  uint64      // that the pool's lanes have applied

	registering sync.RWMutex // requests hold it shared; taken before access

	// Whatever touches the blocks holds access shared, so a seal waits for it.
	access    sync.RWMutex
	listed    rdmaproto.Blocks
	stores    []*ram.Store      // by block, and nil for one that is relayed; none after release
	sealed    *rdmaproto.Sealed // nil until access has ended
	abandoned bool              // QEMU takes no guest any more, so pages are dropped
}

func (mem *memory) init(s *session.Destination, budget *placement.Budget, tracker *report.Tracker) {
	mem.session, mem.tracker = s, tracker
	mem.registrar = placement.NewRegistrar(placement.Merge(s.Config.Pinning, s.Hello.Pinning), budget, s.Domains)
	tracker.Follow(func(r *report.Report) { r.PinnedBytes, r.PeakPinnedBytes = mem.registrar.Pinned() })
}

// plan takes over the blocks that were found, even if it fails: release closes them.
func (mem *memory) plan(ctx context.Context, request rdmaproto.Blocks, found []ram.Found) (rdmaproto.Table, error) {
	mem.registering.Lock()
	defer mem.registering.Unlock()
	mem.access.Lock()
	defer mem.access.Unlock()
	mem.listed, mem.stores = request, make([]*ram.Store, len(found))
	entries, shared := make([]rdmaproto.Block, len(found)), make([]ramblocks.Result, len(found))
	for i, f := range found {
		b := stream.Block{Name: request.Blocks[i].Name, Size: request.Blocks[i].Size}
		entries[i] = rdmaproto.Block{Name: b.Name, Size: b.Size, Placement: rdmaproto.Relay}
		shared[i] = ramblocks.Result{Block: f.Shared, Reason: f.Reason}
		if f.Medium != nil {
			mem.stores[i] = ram.NewStore(f, b, request.PageSize, request.Postcopy)
			entries[i].Placement = rdmaproto.Staged
		}
	}
	if mem.sealed != nil {
		return rdmaproto.Table{}, handover.ErrOutOfTurn
	}
	for i, store := range mem.stores {
		if store == nil || found[i].Fresh {
			continue
		}
		if err := store.Sweep(ctx); err != nil {
			return rdmaproto.Table{}, err
		}
	}
	if request.Postcopy {
		mem.registrar.BoundForPostcopy()
	}
	if mem.session.EncryptsRDMA {
		mem.registrar.Encrypted()
	}
	table := mem.registrar.Table(entries, shared)
	mem.tracker.SetBlocks(table.Blocks)
	return table, nil
}

func (mem *memory) register(_ context.Context, request rdmaproto.Register) (any, error) {
	mem.registering.RLock()
	defer mem.registering.RUnlock()
	if mem.isSealed() && len(request.Want) <= rdmaproto.MaxRegister { // the source was looking ahead
		return rdmaproto.Grants{Grants: slices.Repeat([]rdmaproto.Grant{{Placement: rdmaproto.Staged}}, len(request.Want))}, nil
	}
	grants, err := mem.registrar.Register(request)
	mem.access.RLock()
	defer mem.access.RUnlock()
	if mem.sealed == nil {
		mem.tracker.SetBlocks(mem.registrar.Blocks())
	}
	return grants, err
}

func (mem *memory) isSealed() bool {
	mem.access.RLock()
	defer mem.access.RUnlock()
	return mem.sealed != nil
}

// pages takes the page operations of one lane.
type pages struct {
	*memory
	writer ram.Writer
	// isUnwanted says whether QEMU has given the migration up.
	isUnwanted func() bool
}

// Pages implements [lane.PageSink].
func (p *pages) Pages(frame *rdmaproto.Frame) error {
	if p.isUnwanted() {
		p.abandon()
	}
	err := p.apply(frame)
	if errors.Is(err, proc.ErrDied) { // whoever watches QEMU has a better account
		p.abandon()
		return nil
	}
	return err
}

func (p *pages) apply(frame *rdmaproto.Frame) error {
	p.access.RLock()
	defer p.access.RUnlock()
	if p.sealed != nil || p.abandoned { // Count sees to it that this is only a replay
		return nil
	}
	return p.writer.Apply(frame, p.stores)
}

// Count implements [lane.Counter]. A seal comes only after each batch of pages has been
// counted, though perhaps before the source has heard so.
func (mem *memory) Count(bytes lane.Tally) error {
	if bytes.Direct+bytes.Zero > 0 && mem.isSealed() {
		return errors.New("the peer sent pages after the seal, when the guest's memory is not open to it")
	}
	mem.tracker.Direct.Add(bytes.Direct)
	mem.tracker.Zero.Add(bytes.Zero)
	mem.tracker.Unchanged.Add(bytes.Unchanged)
	mem.tracker.Saved.Add(bytes.Saved)
	mem.tracker.RDMA.Add(bytes.Written)
	mem.session.Counters.Received.Add(bytes.Written) // the fabric cannot see these arrive
	mem.arrivals.Update(func() { mem.batches++ })
	return nil
}

// locate returns the block of a range that the peer says it has placed, and its page size.
func (mem *memory) locate(r rdmaproto.Received) (name string, pageSize uint64, err error) {
	mem.access.RLock()
	defer mem.access.RUnlock()
	if list := mem.listed; list.Postcopy && list.Relay == "" && int(r.Block) < len(list.Blocks) {
		b, pageSize := list.Blocks[r.Block], uint64(list.PageSize)
		if r.Offset < b.Size && r.Length > 0 && r.Length <= b.Size-r.Offset && (r.Offset|r.Length)%pageSize == 0 {
			return b.Name, pageSize, nil
		}
	}
	return "", 0, fmt.Errorf("the peer marks %d bytes at %#x of block %d as received, which it cannot have placed", r.Length, r.Offset, r.Block)
}

// abandon ends all writing by this process. A QEMU that has failed may reuse its addresses.
func (mem *memory) abandon() {
	mem.access.Lock()
	defer mem.access.Unlock()
	mem.abandoned = true
}

// seal ends the peer's access, once its last pages are in. It takes no longer for a large guest than for a small one.
func (mem *memory) seal(ctx context.Context, request rdmaproto.Seal) (*rdmaproto.Sealed, error) {
	if err := mem.arrivals.Wait(ctx, func() bool { return mem.batches >= request.Batches }); err != nil {
		return nil, err
	}
	sealed, mayPostcopy, err := mem.endAccess(request.Relay)
	precopyEnds := request.Commit && !request.Postcopy && request.Relay == ""
	if err != nil || !mayPostcopy || precopyEnds {
		return sealed, err
	}
	// QEMU is about to punch out the pages that are out of date. One that is pinned may stay as
	// zeros, and one that is mapped here may be filled in again. The guest would then read it
	// without asking the source.
	return sealed, mem.release()
}

func (mem *memory) endAccess(relay string) (sealed *rdmaproto.Sealed, mayPostcopy bool, err error) {
	mem.access.Lock()
	defer mem.access.Unlock()
	if mem.sealed != nil {
		return mem.sealed, mem.listed.Postcopy, nil
	}
	if mem.abandoned {
		return nil, false, errors.New("the destination QEMU has closed the migration; its log says why")
	}
	mem.sealed = new(rdmaproto.Sealed)
	_, mem.sealed.PeakPinned = mem.registrar.Pinned()
	for _, b := range mem.registrar.Blocks() {
		final := rdmaproto.Block{Name: b.Name, Size: b.Size, Placement: b.Placement, Reason: b.Reason}
		if relay != "" && b.Placement != rdmaproto.Relay {
			final.Placement, final.Reason = rdmaproto.Relay, relay
		}
		mem.sealed.Blocks = append(mem.sealed.Blocks, final)
	}
	mem.tracker.SetBlocks(mem.sealed.Blocks)
	if slices.ContainsFunc(mem.stores, func(store *ram.Store) bool { return store != nil }) {
		if err := mem.session.Revoke(); err != nil {
			mem.sealed, mem.abandoned = nil, true // so no later seal can pass
			return nil, false, err
		}
	}
	return mem.sealed, mem.listed.Postcopy, settle(mem.stores)
}

// settle fails if a block no longer holds what was placed in it.
func (mem *memory) settle() error {
	mem.access.RLock()
	defer mem.access.RUnlock()
	return settle(mem.stores)
}

func settle(stores []*ram.Store) error {
	for _, store := range stores {
		if store == nil {
			continue
		}
		if err := store.Settle(); err != nil {
			return err
		}
	}
	return nil
}

// release deregisters and unmaps all blocks. No fabric may be able to write any more.
func (mem *memory) release() error {
	mem.registering.Lock()
	defer mem.registering.Unlock()
	mem.access.Lock()
	defer mem.access.Unlock()
	err := mem.registrar.Close()
	for _, store := range mem.stores {
		if store != nil {
			store.Close()
		}
	}
	mem.stores = nil
	if err != nil {
		return fmt.Errorf("deregister guest memory: %w", err)
	}
	return nil
}

// close ends the session too. The guest's regions go before its devices do, so that they are
// released in parallel. The blocks go last, when no lane can write any more.
func (mem *memory) close() {
	err := mem.session.Revoke()
	mem.registering.Lock()
	err = errors.Join(err, mem.registrar.Close())
	mem.registering.Unlock()
	mem.session.Close()
	if err = errors.Join(err, mem.release()); err != nil {
		mem.session.Log.Warn("guest memory is not released", "cause", err)
	}
}
