package dest

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/ram"
	"github.com/qrdma/qrdma-proxy/internal/ram/fault"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// The survey slows down for as long as the stream skips no page.
const minSurveyPause, maxSurveyPause = 50 * time.Millisecond, 400 * time.Millisecond

// memory is the guest's RAM, for as long as the peer may write to it.
type memory struct {
	session   *session.Destination
	tracker   *report.Tracker
	registrar *placement.Registrar

	registering sync.Mutex // the registrar takes one request at a time

	// ended stops the survey.
	ended context.Context
	end   context.CancelFunc

	// Whatever touches the blocks holds access shared, so a seal waits for it.
	access sync.RWMutex
	blocks []block           // by their place in the table
	sealed *rdmaproto.Sealed // nil until access has ended
}

type block struct {
	name  string
	store ram.Mapped // nil if the block is relayed
}

func (mem *memory) init(s *session.Destination, budget *placement.Budget, tracker *report.Tracker) {
	mem.session, mem.tracker = s, tracker
	mem.ended, mem.end = context.WithCancel(context.Background())
	mem.registrar = placement.NewRegistrar(placement.Merge(s.Config.Pinning, s.Hello.Pinning), budget, s.Domains)
	tracker.Follow(func(r *report.Report) { r.PinnedBytes, r.PeakPinnedBytes = mem.registrar.Pinned() })
}

// plan takes over the blocks that were found.
func (mem *memory) plan(request rdmaproto.Blocks, found []ramblocks.Result) (rdmaproto.Table, error) {
	mem.registering.Lock()
	defer mem.registering.Unlock()
	mem.access.Lock()
	defer mem.access.Unlock()
	for i, f := range found {
		b := block{name: request.Blocks[i].Name}
		if f.Block != nil {
			b.store = ram.NewShared(f.Block, request.PageSize)
		}
		mem.blocks = append(mem.blocks, b)
	}
	if mem.sealed != nil {
		return rdmaproto.Table{}, handover.ErrOutOfTurn
	}
	table, err := mem.registrar.Table(request.Blocks, found)
	mem.tracker.SetBlocks(table.Blocks)
	return table, err
}

func (mem *memory) register(_ context.Context, request rdmaproto.Register) (any, error) {
	mem.registering.Lock()
	defer mem.registering.Unlock()
	grants, err := mem.registrar.Register(request)
	mem.access.RLock()
	defer mem.access.RUnlock()
	if mem.sealed == nil {
		mem.tracker.SetBlocks(mem.registrar.Blocks())
	}
	return grants, err
}

// Pages implements [lane.Sink].
func (mem *memory) Pages(frame *rdmaproto.Frame, domain int) error {
	mem.access.RLock()
	defer mem.access.RUnlock()
	var sum uint32
	payload := frame.Payload
	for _, op := range frame.Ops {
		data := payload[:op.PayloadSize()]
		payload = payload[len(data):]
		if op.Kind == rdmaproto.OpBytes || op.Kind == rdmaproto.OpEOF {
			continue
		}
		if mem.sealed != nil || int(op.Block) >= len(mem.blocks) || mem.blocks[op.Block].store == nil {
			return fmt.Errorf("the peer sent pages of block %d, which is not open to it", op.Block)
		}
		b := &mem.blocks[op.Block]
		if err := fault.Guard(func() error {
			filled, err := ram.Apply(b.store, op, data)
			if frame.HasChecksum {
				sum = crc32.Update(sum, lane.Castagnoli, filled)
			}
			return err
		}); err != nil {
			return fmt.Errorf("block %q: %w", b.name, err)
		}
		if domain > 0 && op.Kind == rdmaproto.OpWritten { // the fabric cannot see these arrive
			mem.session.Counters.Received.Add(uint64(op.Length))
		}
	}
	if frame.HasChecksum && sum != frame.Checksum {
		return errors.New("verify: guest memory differs from what was sent; do not trust this link or device until that is explained")
	}
	return nil
}

// Count implements [lane.Counter].
func (mem *memory) Count(bytes *lane.Tally, domain int) {
	mem.tracker.Direct.Add(bytes[rdmaproto.OpWritten] + bytes[rdmaproto.OpStaged] + bytes[rdmaproto.OpDelta])
	mem.tracker.Zero.Add(bytes[rdmaproto.OpZero])
	if domain > 0 {
		mem.tracker.RDMA.Add(bytes[rdmaproto.OpWritten])
	}
}

// eachMapped visits the blocks that are placed directly. The caller holds access.
func (mem *memory) eachMapped(visit func(ram.Store) error) error {
	for i := range mem.blocks {
		if b := &mem.blocks[i]; b.store != nil {
			if err := fault.Guard(func() error { return visit(b.store) }); err != nil {
				return fmt.Errorf("block %q: %w", b.name, err)
			}
		}
	}
	return nil
}

// survey looks at skipped pages while the guest runs, so that seal need not.
func (mem *memory) survey(ctx context.Context) (err error) {
	ctx, cancel := notify.Join(ctx, mem.ended)
	defer cancel(nil)
	for pause := minSurveyPause; err == nil && notify.Sleep(ctx, pause) == nil; {
		pause = min(2*pause, maxSurveyPause)
		mem.access.RLock()
		err = mem.eachMapped(func(store ram.Store) error {
			if store.Survey(ctx) {
				pause = minSurveyPause
			}
			return nil
		})
		mem.access.RUnlock()
	}
	return err
}

// seal ends the peer's access, and leaves the blocks as QEMU would have.
func (mem *memory) seal(relay string) (*rdmaproto.Sealed, error) {
	mem.end()
	mem.access.Lock()
	defer mem.access.Unlock()
	if mem.sealed != nil {
		return mem.sealed, nil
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
	return mem.sealed, mem.eachMapped(func(store ram.Store) error {
		mem.session.Revoke()
		return store.Seal()
	})
}

// settle fails if a backing file no longer holds its block.
func (mem *memory) settle() error {
	mem.access.RLock()
	defer mem.access.RUnlock()
	return mem.eachMapped(ram.Store.Settle)
}

// close must come after the session's, when nothing can write any more.
func (mem *memory) close() {
	mem.end()
	if err := mem.registrar.Close(); err != nil {
		mem.session.Log.Warn("cannot deregister guest memory", "cause", err)
	}
	for _, b := range mem.blocks {
		if b.store != nil {
			b.store.Close()
		}
	}
}
