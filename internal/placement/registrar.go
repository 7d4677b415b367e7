package placement

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	postcopyPinned = 256 << 20
	maxRequests    = 16
)

// Registrar registers one migration's memory at the destination. Table and Close must not
// run beside each other or beside Register; all else is always safe.
type Registrar struct {
	settings  rdmaproto.Pinning
	budget    *Budget
	limit     uint64
	limitWhy  string
	postcopy  bool
	encrypted bool
	cores     *semaphore.Weighted    // taken in the order of the wishes
	domains   func() []fabric.Domain // the RDMA devices; a key's number counts from 1

	mu           sync.Mutex // guards the fields below, and those of the blocks
	blocks       []*block
	chunks       map[rdmaproto.Chunk]*registration
	claimed      map[rdmaproto.Chunk]bool // being registered
	pinned, peak uint64
}

type block struct {
	entry  rdmaproto.Block
	facts  facts
	memory []byte
	// pinnedOnce means that the memory can be pinned, so any later refusal is for want of room.
	pinnedOnce bool
	odp        map[uint64]*lazyRegion // by the region's offset
}

// lazyRegion is registered for on-demand paging by the first that needs it.
type lazyRegion struct {
	turn chan struct{} // is full while somebody looks at the fields below, which are set once
	held *registration
	err  error
}

// registration is one range of memory in each RDMA domain.
type registration struct {
	regions []fabric.Region
	keys    []rdmaproto.Key
	pinned  uint64
}

// NewRegistrar returns a registrar with no blocks.
func NewRegistrar(settings rdmaproto.Pinning, budget *Budget, domains func() []fabric.Domain) *Registrar {
	return &Registrar{settings: settings, budget: budget, domains: domains, cores: semaphore.NewWeighted(int64(runtime.GOMAXPROCS(0))),
		chunks: map[rdmaproto.Chunk]*registration{}, claimed: map[rdmaproto.Chunk]bool{}}
}

// Encrypted keeps all guest memory from the RDMA devices. It comes before Table.
func (r *Registrar) Encrypted() { r.encrypted = true }

// BoundForPostcopy keeps what is pinned at one time small. It comes before Table. All of that
// must be deregistered before postcopy begins, while the guest is stopped.
func (r *Registrar) BoundForPostcopy() { r.postcopy = true }

// Table plans the blocks. One without a mapping keeps the placement that it is listed with.
func (r *Registrar) Table(listed []rdmaproto.Block, found []ramblocks.Result) rdmaproto.Table {
	domains := r.domains()
	limits := commonLimits(domains)
	r.limit, r.limitWhy = r.budget.limit(r.settings.MaxPinned, limits.Pinnable)
	common := facts{Pinning: r.settings, cores: runtime.GOMAXPROCS(0), rdma: len(domains) > 0, encrypted: r.encrypted, limits: limits,
		budget: r.limit / uint64(max(1, len(domains))), budgetWhy: r.limitWhy}

	if r.postcopy && common.budget > postcopyPinned {
		common.budget, common.budgetWhy = postcopyPinned, "postcopy"
	}

	var blocks []*block
	for i, entry := range listed {
		b := &block{entry: rdmaproto.Block{Placement: entry.Placement, Reason: found[i].Reason}, odp: map[uint64]*lazyRegion{}}
		if mapped := found[i].Block; mapped != nil {
			b.memory, b.facts = mapped.Memory, common
			b.facts.size, b.facts.fileSystem = entry.Size, mapped.FileSystem
			b.facts.pinnable, b.facts.resident = mapped.Pinnable(), mapped.Resident()
			if mapped.DAX {
				b.facts.fileSystem += " with DAX"
			}
			b.entry = plan(b.facts)
		}
		b.entry.Name, b.entry.Size = entry.Name, entry.Size
		blocks = append(blocks, b)
	}
	r.mu.Lock()
	r.blocks = blocks
	r.mu.Unlock()
	// The device's regions are shared with other migrations and other programs.
	return rdmaproto.Table{Blocks: r.Blocks(), MaxBytes: common.budget, MaxChunks: common.limits.Regions / 4, MaxRequests: maxRequests}
}

func commonLimits(domains []fabric.Domain) fabric.Limits {
	all := fabric.Limits{OnDemand: true, Regions: math.MaxInt32, RegionSize: math.MaxInt64, Pinnable: math.MaxInt64}
	for _, d := range domains {
		l := d.Limits()
		all = fabric.Limits{
			OnDemand: all.OnDemand && l.OnDemand, Regions: min(all.Regions, l.Regions), RegionSize: min(all.RegionSize, l.RegionSize),
			Pinnable: min(all.Pinnable, l.Pinnable), Rate: all.Rate + l.Rate,
		}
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
	if err := r.inParallel(len(request.Retire), func(i int) error { return r.retire(request.Retire[i]) }); err != nil {
		return reply, err
	}
	return reply, r.inParallel(len(request.Want), func(i int) (err error) {
		if slices.Index(request.Want, request.Want[i]) != i {
			return errors.New("the peer wants a chunk twice")
		}
		reply.Grants[i], err = r.grant(request.Want[i])
		return err
	})
}

func (r *Registrar) inParallel(n int, do func(i int) error) error {
	var group errgroup.Group
	for i := range n {
		_ = r.cores.Acquire(context.Background(), 1) // each holder is in a call that cannot be cancelled
		group.Go(func() error {
			defer r.cores.Release(1)
			return do(i)
		})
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

// claim returns a chunk's block, and that block's entry as it is now.
func (r *Registrar) claim(chunk rdmaproto.Chunk) (*block, rdmaproto.Block, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if chunk.Block >= 0 && chunk.Block < len(r.blocks) && r.chunks[chunk] == nil && !r.claimed[chunk] {
		b := r.blocks[chunk.Block]
		if _, size := rangeOf(&b.entry, chunk); size > 0 {
			r.claimed[chunk] = true
			return b, b.entry, nil
		}
	}
	return nil, rdmaproto.Block{}, fmt.Errorf("the peer wants chunk %d of block %d, which it cannot have", chunk.Index, chunk.Block)
}

// rangeOf returns a size of 0 for a chunk that the block does not have.
func rangeOf(b *rdmaproto.Block, c rdmaproto.Chunk) (offset, size uint64) {
	if b.ChunkSize == 0 || b.Size == 0 || c.Index < 0 || c.Order < 0 || c.Order > rdmaproto.MaxOrder || c.Order > 0 && b.Grow == 0 {
		return 0, 0
	}
	if size = b.ChunkSize << c.Order; uint64(c.Index) > (b.Size-1)/size {
		return 0, 0
	}
	offset = uint64(c.Index) * size
	return offset, min(size, b.Size-offset)
}

func (r *Registrar) grant(chunk rdmaproto.Chunk) (rdmaproto.Grant, error) {
	b, entry, err := r.claim(chunk)
	if err != nil {
		return rdmaproto.Grant{}, err
	}
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.claimed, chunk)
	}()
	offset, size := rangeOf(&entry, chunk)
	now := entry.Placement
	if now == rdmaproto.Pinned {
		keys, err := r.pin(b, chunk, b.memory[offset:][:size])
		if err == nil {
			return rdmaproto.Grant{Placement: now, Keys: keys}, nil
		}
		now = r.replan(b, &b.facts.pinRefused, err)
	}
	if now == rdmaproto.ODP {
		keys, err := r.prefetch(b, entry.ChunkSize<<rdmaproto.MaxOrder, offset, size)
		if err == nil {
			return rdmaproto.Grant{Placement: now, Keys: keys}, nil
		}
		r.replan(b, &b.facts.odpRefused, err)
	}
	return rdmaproto.Grant{Placement: rdmaproto.Staged}, nil
}

// prefetch returns keys to a range once a write to it would not fault. On a NIC, one that does
// stalls its whole lane. No chunk lies across a multiple of unit.
func (r *Registrar) prefetch(b *block, unit, offset, size uint64) ([]rdmaproto.Key, error) {
	span := max(1, odpRegion/unit) * unit
	start := offset / span * span
	r.mu.Lock()
	region := b.odp[start]
	if region == nil {
		region = &lazyRegion{turn: make(chan struct{}, 1)}
		b.odp[start] = region
	}
	r.mu.Unlock()

	region.turn <- struct{}{}
	if region.held == nil && region.err == nil {
		region.held, region.err = r.register(b.memory[start:min(start+span, uint64(len(b.memory)))], fabric.OnDemand)
	}
	<-region.turn
	if region.err != nil {
		return nil, region.err
	}
	keys := slices.Clone(region.held.keys)
	for i, held := range region.held.regions {
		if err := held.Prefetch(int(offset-start), int(size)); err != nil {
			return nil, err
		}
		keys[i].Addr += offset - start
	}
	return keys, nil
}

// pin returns no keys and no error where there is no room just now.
func (r *Registrar) pin(b *block, chunk rdmaproto.Chunk, memory []byte) ([]rdmaproto.Key, error) {
	cost := uint64(len(memory) * len(r.domains()))
	if !r.budget.take(cost, r.limit) {
		return nil, nil
	}
	if b.facts.resident {
		// Pinning would take a fault for each page. Reading maps them many at a time.
		// The kernel does that, since loads here would race with pages being staged.
		_ = unix.Madvise(memory, unix.MADV_POPULATE_READ)
	}
	held, err := r.register(memory, fabric.Pinned)
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil {
		r.budget.give(cost)
		// Each driver has an error of its own for that.
		if b.pinnedOnce && !errors.Is(err, errGone) || errors.Is(err, unix.ENOMEM) && r.pinned > 0 {
			return nil, nil
		}
		return nil, err
	}
	held.pinned, r.chunks[chunk], b.pinnedOnce = cost, held, true
	r.pinned += cost
	r.peak = max(r.peak, r.pinned)
	return held.keys, nil
}

var errGone = errors.New("the RDMA device is gone")

// register registers memory with each device that is still there.
func (r *Registrar) register(memory []byte, access fabric.Access) (*registration, error) {
	held := new(registration)
	for number, domain := range r.domains() {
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
		return nil, errGone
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
		for _, region := range b.odp {
			all = append(all, region.held)
		}
		clear(b.odp)
	}
	r.mu.Unlock()
	return r.inParallel(len(all), func(i int) error { return r.release(all[i]) })
}
