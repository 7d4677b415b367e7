package lane

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/flow"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// The ways to compress.
const (
	Auto   = "auto"
	Off    = "off"
	Fast   = "fast"
	Strong = "strong"
)

// A small batch, such as a sync point, need not queue behind the pages.
const small = flow.MinBatch / 8

// Link is the way to the peer, which all of one migration's lanes share. It feeds a [flow.Model], and keeps to its plan.
type Link struct {
	// Cap limits this migration alone.
	Cap Cap
	// Unchanged and Saved count bytes as [Tally] does. They may be replaced before the first batch.
	Unchanged, Saved *atomic.Uint64

	shared *Shared
	shares [2]*Share
	table  atomic.Pointer[shrink.Table]

	life     context.Context
	end      context.CancelFunc
	encoding sync.WaitGroup
	conns    sync.Map // has each lane's latest connection

	state notify.Cond // guards the fields below, and is taken after a lane's lock
	model *flow.Model
	bytes int // in the window
}

// NewLink returns the link of a migration that compresses in that way.
func NewLink(shared *Shared, compress string) *Link {
	k := &Link{shared: shared, model: flow.New(shared.now()), Unchanged: new(atomic.Uint64), Saved: new(atomic.Uint64)}
	k.shares = [...]*Share{k.Cap.Share(), shared.outflow.Share()}
	k.life, k.end = context.WithCancel(context.Background())
	k.Compress(compress)
	return k
}

// Compress fixes the codec, if the way names one.
func (k *Link) Compress(way string) {
	codec, chosen := map[string]flow.Stage{Off: flow.Raw, Fast: flow.Fast, Strong: flow.Strong}[way]
	if chosen {
		k.state.Update(func() { k.model.Least, k.model.Most = codec, codec })
	}
}

// UseTable makes pages that come again go in parts. The link takes over the table.
func (k *Link) UseTable(table *shrink.Table) { k.table.Store(table) }

// Close returns once no batch is being read. None may be sent any more.
func (k *Link) Close() {
	k.end()
	k.encoding.Wait()
	k.table.Swap(nil).Close()
}

// Steer says what the migration asks of the link.
func (k *Link) Steer(goal flow.Goal) {
	k.state.Lock()
	defer k.state.Unlock()
	if goal.Phase != k.model.Goal.Phase {
		k.state.Broadcast()
	}
	k.model.Goal = goal
}

// Plan returns what holds for the next batch.
func (k *Link) Plan() flow.Plan {
	k.state.Lock()
	defer k.state.Unlock()
	return k.model.Plan()
}

// Read takes n bytes that were read from QEMU, which may be none. It returns how long the next read is to wait.
func (k *Link) Read(n int) time.Duration {
	k.state.Lock()
	defer k.state.Unlock()
	return k.model.Read(k.shared.now(), n)
}

// LimitedBy returns what has held the migration back of late.
func (k *Link) LimitedBy() (limit flow.Limit) {
	k.state.Lock()
	defer k.state.Unlock()
	k.shared.withCPU(func(now flow.Time, cpu *flow.CPU) { limit = k.model.LimitedBy(now, cpu) })
	return limit
}

// outgoing returns the bytes that the lanes' sockets hold, or no bound if a lane has none.
func (k *Link) outgoing() (bytes int) {
	for _, conn := range k.conns.Range {
		socket, ok := conn.(fabric.Socket)
		if !ok {
			return flow.Unlimited
		}
		bytes += socket.Outgoing()
	}
	return bytes
}

// probe has send take an empty batch ahead of b, if the round trip is to be measured. A small b must not wait for that.
func (k *Link) probe(ctx context.Context, b *Batch, send func(context.Context, *Batch) error) error {
	if b.size <= small || k.Plan().ProbeWindow == 0 {
		return nil
	}
	return send(ctx, NewBatch())
}

// admit waits for room in the window. Until it is encoded, a batch counts in full, so the queue
// stays short when pages stop shrinking.
//
// admitted sums the effort of the sender's batches. It may always have one. The destination QEMU may read
// no more of one stream until another has come far enough, so none may depend on the others for room.
func (k *Link) admit(ctx context.Context, b *Batch, admitted *int) error {
	b.weight, b.admitted = b.frameSize(), admitted
	k.state.Lock()
	defer k.state.Unlock()
	err := k.state.Await(ctx, func() bool {
		plan := k.model.Plan()
		fits := b.weight <= small || k.bytes+b.weight <= plan.Window
		if len(b.ops) == 0 && plan.ProbeWindow > 0 {
			fits = k.bytes+b.weight <= plan.ProbeWindow
		}
		return *admitted == 0 || *admitted < plan.Effort && fits
	})
	k.bytes += b.weight
	*admitted += b.effort()
	return err
}

// acknowledge takes a batch out of the window.
func (k *Link) acknowledge(b *Batch, frame *rdmaproto.Frame) {
	now := k.shared.now()
	ack := flow.Ack{PeerBusy: float64(frame.Busy) / 100, Capped: frame.Capped || b.capped, Replayed: b.replayed}
	k.state.Lock()
	defer k.state.Unlock()
	k.model.Acked(now, b.ticket, ack)
	k.bytes -= b.weight
	*b.admitted -= b.effort()
	k.state.Broadcast()
}
