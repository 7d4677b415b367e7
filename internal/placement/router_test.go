package placement

import (
	"context"
	"errors"
	"math/rand/v2"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/softdomain"
)

const (
	blockSize = 64 * MinChunk
	page      = 4096
)

// device is a domain in memory whose registration is slow, and may be refused.
type device struct {
	softdomain.Domain
	refuse     func(fabric.Access) error
	prefetched atomic.Int64
}

const registrationTime = time.Millisecond

func (d *device) Register(mem []byte, access fabric.Access) (fabric.Region, error) {
	if d.refuse != nil {
		if err := d.refuse(access); err != nil {
			return nil, err
		}
	}
	time.Sleep(registrationTime)
	region, err := d.Domain.Register(mem, access)
	return prefetcher{region, d}, err
}

type prefetcher struct {
	fabric.Region
	device *device
}

func (p prefetcher) Prefetch(_, length int) error {
	p.device.prefetched.Add(int64(length))
	return nil
}

// rig is a router and a registrar for one block, in a synctest bubble.
type rig struct {
	*Router
	t         *testing.T
	registrar *Registrar
	device    device
	memory    []byte
	requests  atomic.Int64
}

func newRig(t *testing.T, settings rdmaproto.Pinning, budget *Budget, resident bool) *rig {
	r := &rig{t: t, memory: make([]byte, blockSize)}
	settings.ChunkSize = MinChunk
	domains := []fabric.Domain{&r.device}
	r.registrar = NewRegistrar(settings, budget, func() []fabric.Domain { return domains })
	mapped := &ramblocks.Block{Memory: r.memory, FileSystem: "tmpfs"}
	if resident {
		mapped.Extents = []ramblocks.Extent{{Length: blockSize}}
	}
	table := r.registrar.Table([]rdmaproto.Block{{Name: "ram", Size: blockSize}}, []ramblocks.Result{{Block: mapped}})
	var err error
	if r.Router, err = NewRouter(table, 0); err != nil {
		t.Fatal(err)
	}
	var serving sync.WaitGroup
	serving.Go(func() {
		err := r.Serve(t.Context(), func(_ context.Context, request rdmaproto.Message, reply any) (err error) {
			r.requests.Add(1)
			*reply.(*rdmaproto.Grants), err = r.registrar.Register(request.(rdmaproto.Register))
			return err
		})
		if !errors.Is(err, context.Canceled) {
			t.Error(err)
		}
	})
	t.Cleanup(func() {
		serving.Wait()
		if err := r.registrar.Close(); err != nil {
			t.Error(err)
		}
	})
	return r
}

// write routes a range, and returns how much of it went by WRITE. It fails the
// test if a key is not valid after the time on the wire, or leads elsewhere.
func (r *rig) write(offset, length uint64, wire time.Duration) (written uint64) {
	for length > 0 {
		n, key, direct, err := r.Route(r.t.Context(), 1, 0, offset, length)
		if time.Sleep(wire); err == nil && direct {
			written += n
			err = r.device.Store(key.Key, key.Addr, int(n), func(mem []byte, _ fabric.Access) error {
				if &mem[0] != &r.memory[offset] {
					return errors.New("the key leads to another place")
				}
				return nil
			})
		}
		if err != nil {
			r.t.Errorf("%d bytes at %#x: %v", n, offset, err)
			return written
		}
		offset, length = offset+n, length-n
	}
	return written
}

func (r *rig) send(pass int, offset, length uint64) uint64 {
	defer r.Release(r.Expect(nil, pass, 0, offset, length))
	return r.write(offset, length, 0)
}

func (r *rig) wants(what string, got, want uint64) {
	r.t.Helper()
	if got != want {
		r.t.Errorf("%s: %d, and not %d", what, got, want)
	}
}

func (r *rig) pinned() uint64 {
	now, _ := r.registrar.Pinned()
	return now
}

func TestRegistrationRunsAheadOfTheWriter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, rdmaproto.Pinning{}, new(Budget), true)
		r.wants("bytes written", r.send(1, 0, MinChunk), MinChunk)
		waited := r.Waited.Load()
		if waited < int64(registrationTime) {
			t.Errorf("the wait for the first chunk counts as %v", time.Duration(waited))
		}
		for offset := uint64(MinChunk); offset < blockSize; offset += MinChunk {
			time.Sleep(10 * registrationTime) // the wire is the slower one
			r.wants("bytes written", r.send(1, offset, MinChunk), MinChunk)
		}
		r.wants("the wait for later chunks", uint64(r.Waited.Load()-waited), 0)
	})
}

func TestChunksThatTheReaderHasSeenComeInOneRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, rdmaproto.Pinning{}, new(Budget), false)
		r.Expect(nil, 1, 0, 0, blockSize)
		time.Sleep(time.Second)
		r.wants("bytes written", r.write(0, blockSize, 0), blockSize)
		r.wants("requests", uint64(r.requests.Load()), 1)
		r.wants("the wait", uint64(r.Waited.Load()), 0)
	})
}

func TestChunksAreRegisteredInParallel(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, rdmaproto.Pinning{}, new(Budget), false)
		r.send(1, 0, 8*MinChunk)
		r.wants("the wait", uint64(r.Waited.Load()), uint64(2*registrationTime))
	})
}

func TestScatteredPagesAreStaged(t *testing.T) {
	for _, c := range []struct {
		registration string
		pass         int
	}{{Auto, 1}, {Auto, 2}, {Chunk, 2}} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, rdmaproto.Pinning{Registration: c.registration}, new(Budget), false)
			for offset := uint64(0); offset < blockSize; offset += 2 * page {
				r.wants("bytes written", r.send(c.pass, offset, page), 0)
			}
			r.wants("bytes pinned", r.pinned(), 0)
			r.wants("bytes written of a dense chunk", r.send(c.pass+1, 0, MinChunk), MinChunk)
			r.wants("bytes written of a page in it", r.send(c.pass+2, page, page), page)
		})
	}
}

func TestAWriterNeverWaitsForBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limit = 4 * MinChunk
		var budget Budget
		settings := rdmaproto.Pinning{MaxPinned: new(uint64(limit))}
		first, second := newRig(t, settings, &budget, false), newRig(t, settings, &budget, false)
		first.wants("bytes written of more than the budget at once", first.send(1, 0, blockSize), limit)
		second.wants("bytes written while another migration has the budget", second.send(1, 0, limit), 0)
		second.send(1, limit, limit)
		second.wants("requests after a refusal", uint64(second.requests.Load()), 1)

		if err := first.registrar.Close(); err != nil {
			t.Fatal(err)
		}
		time.Sleep(2 * regrowAfter)
		second.wants("bytes written once the budget is back", second.send(1, 2*limit, limit), limit)
	})
}

func TestFallingBackWhenTheDeviceRefuses(t *testing.T) {
	for _, c := range []struct {
		name      string
		refusals  map[fabric.Access]error
		placement rdmaproto.Placement
		reason    string
		written   uint64
	}{
		{"to ODP, with prefetch", map[fabric.Access]error{fabric.Pinned: unix.EFAULT}, rdmaproto.ODP, "pinning was refused (bad address)", blockSize},
		{"to staging", map[fabric.Access]error{fabric.Pinned: unix.ENOMEM, fabric.OnDemand: unix.EOPNOTSUPP}, rdmaproto.Staged, "on-demand paging was refused (operation not supported)", 0},
		{"to staging, once it is gone", map[fabric.Access]error{fabric.Pinned: fabric.ErrGone, fabric.OnDemand: fabric.ErrGone}, rdmaproto.Staged, "the RDMA device is gone", 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var budget Budget
				r := newRig(t, rdmaproto.Pinning{}, &budget, false)
				r.device.refuse = func(access fabric.Access) error { return c.refusals[access] }
				r.wants("bytes written", r.send(1, 0, MinChunk)+r.send(1, MinChunk, blockSize-MinChunk), c.written)
				r.wants("bytes prefetched", uint64(r.device.prefetched.Load()), c.written)
				r.wants("the budget in use", budget.Used(), 0)
				if b := r.registrar.Blocks()[0]; b.Placement != c.placement || !strings.Contains(b.Reason, c.reason) {
					t.Errorf("the block: %+v", b)
				}
			})
		})
	}
}

// Lanes of several migrations send runs at random, under one small budget.
func TestNoKeyIsRetiredUnderAWrite(t *testing.T) {
	var written atomic.Uint64
	for seed := range uint64(40) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			limit := (1 + random.Uint64N(12)) * MinChunk
			var budget Budget
			t.Cleanup(func() {
				if budget.Used() != 0 {
					t.Errorf("seed %d: %d bytes are left in use", seed, budget.Used())
				}
			})
			var lanes sync.WaitGroup
			for migration := range 1 + random.Uint64N(2) {
				r := newRig(t, rdmaproto.Pinning{Registration: pick(random, Auto, Chunk, Whole), MaxPinned: &limit}, &budget, random.IntN(2) == 0)
				for lane := range uint64(3) {
					random := rand.New(rand.NewPCG(seed, 1+3*migration+lane))
					lanes.Go(func() {
						for step := range 60 {
							offset := random.Uint64N(blockSize/page) * page
							length := min((1+random.Uint64N(3*MinChunk/page))*page, blockSize-offset)
							held := r.Expect(nil, 1+step/30, 0, offset, length)
							written.Add(r.write(offset, length, time.Duration(random.Int64N(int64(5*registrationTime)))))
							if r.Release(held); budget.Used() > limit {
								t.Errorf("%d bytes are pinned, over the limit of %d", budget.Used(), limit)
							}
						}
					})
				}
			}
			if lanes.Wait(); t.Failed() {
				t.Fatalf("seed %d", seed)
			}
		})
	}
	if written.Load() < 100*blockSize {
		t.Errorf("only %d bytes went by WRITE, so little was retired", written.Load())
	}
}

func TestBadRequestsAndTablesAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, rdmaproto.Pinning{}, new(Budget), false)
		r.send(1, 0, MinChunk)
		for name, want := range map[string][]rdmaproto.Chunk{
			"another block": {{Block: 1}}, "a negative block": {{Block: -1}}, "beyond the block": {{Index: blockSize / MinChunk}},
			"before the block": {{Index: -1}}, "one that it has": {{}}, "one twice": {{Index: 2}, {Index: 2}},
			"of an order that was not offered": {{Index: 1, Order: 2}}, "of a negative order": {{Index: 3, Order: -1}},
			"too many": make([]rdmaproto.Chunk, rdmaproto.MaxRegister+1),
		} {
			if _, err := r.registrar.Register(rdmaproto.Register{Want: want}); err == nil {
				t.Errorf("%s is granted", name)
			}
		}
	})
	for _, b := range []rdmaproto.Block{
		{Size: gib, ChunkSize: 1}, {Size: gib, ChunkSize: mib, Threshold: 1, Ahead: -1}, {Size: gib, ChunkSize: mib, Threshold: 1, Ahead: gib},
	} {
		if _, err := NewRouter(rdmaproto.Table{Blocks: []rdmaproto.Block{b}}, 0); err == nil {
			t.Errorf("%+v is taken", b)
		}
	}
}
