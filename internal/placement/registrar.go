package placement

import (
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const postcopyPinned = 256 << 20

// Registrar registers one migration's memory at the destination. One goroutine at
// a time may call Table, Register and Close; the other methods are always safe.
type Registrar struct {
	settings rdmaproto.Pinning
	budget   *Budget
	limit    uint64
	limitWhy string
	postcopy bool
	domains  func() []fabric.Domain // by number; 0 is TCP's

	mu           sync.Mutex // guards the fields below, and those of the blocks
	blocks       []*block
	chunks       map[rdmaproto.Chunk]*registration
	pinned, peak uint64
}

type block struct {
	entry  rdmaproto.Block
	facts  facts
	memory []byte

	odpOnce sync.Once
	odp     *registration
}

// registration is one range of memory in each RDMA domain.
type registration struct {
	regions []fabric.Region
	keys    []rdmaproto.Key
	pinned  uint64
}

// NewRegistrar returns a registrar with no blocks.
func NewRegistrar(settings rdmaproto.Pinning, budget *Budget, domains func() []fabric.Domain) *Registrar {
	return &Registrar{settings: settings, budget: budget, domains: domains, chunks: map[rdmaproto.Chunk]*registration{}}
}

// BoundForPostcopy keeps what is pinned at one time small. It comes before Table. All of that
// must be deregistered before postcopy begins, while the guest is stopped.
func (r *Registrar) BoundForPostcopy() { r.postcopy = true }

// Table plans the blocks. One without a mapping keeps the placement that it is listed with.
func (r *Registrar) Table(listed []rdmaproto.Block, found []ramblocks.Result) (rdmaproto.Table, error) {
	r.limit, r.limitWhy = r.budget.limit(r.settings.MaxPinned)
	domains := r.domains()
	common := facts{Pinning: r.settings, rdma: len(domains) > 1, limits: commonLimits(domains),
		budget: r.limit / uint64(max(1, len(domains)-1)), budgetWhy: r.limitWhy}

	if r.postcopy && common.budget > postcopyPinned {
		common.budget, common.budgetWhy = postcopyPinned, "postcopy"
	}

	var blocks []*block
	for i, entry := range listed {
		b := &block{entry: rdmaproto.Block{Placement: entry.Placement, Reason: found[i].Reason}}
		if mapped := found[i].Block; mapped != nil {
			b.memory, b.facts = mapped.Memory, common
			b.facts.size, b.facts.fileSystem = entry.Size, mapped.FileSystem
			b.facts.pinnable, b.facts.resident = mapped.Pinnable(), mapped.Resident()
			if mapped.DAX {
				b.facts.fileSystem += " with DAX"
			}
			b.entry = plan(b.facts)
			// Any lane may end up on TCP, where a key costs nothing.
			access := fabric.OnDemand
			if b.facts.resident && b.facts.pinnable {
				access = fabric.Pinned
			}
			region, err := domains[0].Register(b.memory, access)
			if err != nil {
				return rdmaproto.Table{}, err
			}
			b.entry.Keys = []rdmaproto.Key{{Key: region.Key(), Addr: region.Addr()}}
		}
		b.entry.Name, b.entry.Size = entry.Name, entry.Size
		blocks = append(blocks, b)
	}
	r.mu.Lock()
	r.blocks = blocks
	r.mu.Unlock()
	// The device's regions are shared with other migrations and other programs.
	return rdmaproto.Table{Blocks: r.Blocks(), MaxBytes: common.budget, MaxChunks: common.limits.Regions / 4}, nil
}

func commonLimits(domains []fabric.Domain) fabric.Limits {
	all := domains[0].Limits()
	for _, d := range domains[1:] {
		l := d.Limits()
		all = fabric.Limits{OnDemand: all.OnDemand && l.OnDemand, Regions: min(all.Regions, l.Regions), RegionSize: min(all.RegionSize, l.RegionSize)}
	}
	return all
}

// Blocks returns the blocks as they are placed now.
func (r *Registrar) Blocks() []rdmaproto.Block {
	r.mu.Lock()
	defer r.mu.Unlock()
	entries := make([]rdmaproto.Block, len(r.blocks))
	for i, b := range r.blocks {
		entries[i] = b.entry
	}
	return entries
}

// Pinned returns the bytes pinned now, and the most that have been.
func (r *Registrar) Pinned() (now, peak uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.pinned, r.peak
}

// Register invalidates the retired chunks, and then registers the wanted ones,
// each lot in parallel.
func (r *Registrar) Register(request rdmaproto.Register) (rdmaproto.Grants, error) {
	reply := rdmaproto.Grants{Grants: make([]rdmaproto.Grant, len(request.Want))}
	if max(len(request.Retire), len(request.Want)) > rdmaproto.MaxRegister {
		return reply, fmt.Errorf("the peer lists more than %d chunks at once", rdmaproto.MaxRegister)
	}
	if err := inParallel(len(request.Retire), func(i int) error { return r.retire(request.Retire[i]) }); err != nil {
		return reply, err
	}
	return reply, inParallel(len(request.Want), func(i int) (err error) {
		if slices.Index(request.Want, request.Want[i]) != i {
			return errors.New("the peer wants a chunk twice")
		}
		reply.Grants[i], err = r.grant(request.Want[i])
		return err
	})
}

func inParallel(n int, do func(i int) error) error {
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := range n {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

func (r *Registrar) retire(chunk rdmaproto.Chunk) error {
	r.mu.Lock()
	held := r.chunks[chunk]
	delete(r.chunks, chunk)
	r.mu.Unlock()
	return r.release(held)
}

func (r *Registrar) release(held *registration) (err error) {
	if held == nil {
		return nil
	}
	for _, region := range held.regions {
		err = errors.Join(err, region.Close())
	}
	r.budget.give(held.pinned)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pinned -= held.pinned
	return err
}

// locate returns a chunk's block and range, and the block's placement.
func (r *Registrar) locate(chunk rdmaproto.Chunk) (b *block, offset, end uint64, now rdmaproto.Placement, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if chunk.Block >= 0 && chunk.Block < len(r.blocks) && chunk.Index >= 0 && r.chunks[chunk] == nil {
		b = r.blocks[chunk.Block]
		if size := b.entry.ChunkSize; size != 0 && uint64(chunk.Index) <= (b.entry.Size-1)/size {
			offset = uint64(chunk.Index) * size
			return b, offset, offset + min(size, b.entry.Size-offset), b.entry.Placement, nil
		}
	}
	return nil, 0, 0, "", fmt.Errorf("the peer wants chunk %d of block %d, which it cannot have", chunk.Index, chunk.Block)
}

func (r *Registrar) grant(chunk rdmaproto.Chunk) (rdmaproto.Grant, error) {
	b, offset, end, now, err := r.locate(chunk)
	if err != nil {
		return rdmaproto.Grant{}, err
	}
	if now == rdmaproto.Pinned {
		keys, err := r.pin(chunk, b.memory[offset:end], b.facts.resident)
		if err == nil {
			return rdmaproto.Grant{Placement: now, Keys: keys}, nil
		}
		now = r.replan(b, &b.facts.pinRefused, err)
	}
	if now == rdmaproto.ODP {
		b.odpOnce.Do(func() {
			if b.odp, err = r.register(b.memory, fabric.OnDemand); err != nil {
				r.replan(b, &b.facts.odpRefused, err)
			}
		})
		if b.odp != nil {
			keys := slices.Clone(b.odp.keys)
			for i, region := range b.odp.regions {
				region.Prefetch(int(offset), int(end-offset))
				keys[i].Addr += offset
			}
			return rdmaproto.Grant{Placement: now, Keys: keys}, nil
		}
	}
	return rdmaproto.Grant{Placement: rdmaproto.Staged}, nil
}

// pin returns no keys and no error where there is no room just now.
func (r *Registrar) pin(chunk rdmaproto.Chunk, memory []byte, resident bool) ([]rdmaproto.Key, error) {
	cost := uint64(len(memory) * (len(r.domains()) - 1))
	if !r.budget.take(cost, r.limit) {
		return nil, nil
	}
	if resident {
		// Pinning would take a fault for each page. Reading maps them many at a time.
		// The kernel does that, since loads here would race with pages being staged.
		_ = unix.Madvise(memory, unix.MADV_POPULATE_READ)
	}
	held, err := r.register(memory, fabric.Pinned)
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil {
		r.budget.give(cost)
		if errors.Is(err, unix.ENOMEM) && r.pinned > 0 {
			return nil, nil
		}
		return nil, err
	}
	held.pinned, r.chunks[chunk] = cost, held
	r.pinned += cost
	r.peak = max(r.peak, r.pinned)
	return held.keys, nil
}

// register registers memory with each device that is still there.
func (r *Registrar) register(memory []byte, access fabric.Access) (*registration, error) {
	held := new(registration)
	for number, domain := range r.domains()[1:] {
		region, err := domain.Register(memory, access)
		if errors.Is(err, fabric.ErrGone) {
			continue
		} else if err != nil {
			return nil, errors.Join(err, r.release(held))
		}
		held.regions = append(held.regions, region)
		held.keys = append(held.keys, rdmaproto.Key{Domain: number + 1, Key: region.Key(), Addr: region.Addr()})
	}
	if held.keys == nil {
		return nil, errors.New("the RDMA device is gone")
	}
	return held, nil
}

// replan notes a refusal, and decides again. The chunks keep their size.
func (r *Registrar) replan(b *block, refused *error, cause error) rdmaproto.Placement {
	r.mu.Lock()
	defer r.mu.Unlock()
	*refused = cause
	next := plan(b.facts)
	b.entry.Placement, b.entry.Reason = next.Placement, next.Reason
	return next.Placement
}

// Close deregisters everything. That is slow, so it comes after the guest runs.
func (r *Registrar) Close() error {
	r.mu.Lock()
	all := slices.Collect(maps.Values(r.chunks))
	clear(r.chunks)
	for _, b := range r.blocks {
		all, b.odp = append(all, b.odp), nil
	}
	r.mu.Unlock()
	return inParallel(len(all), func(i int) error { return r.release(all[i]) })
}
