package lane

import (
	"time"

	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// plan is what is to be done to a batch.
type plan struct {
	digest bool
	codec  rdmaproto.Codec // 0 for none
}

// plan keeps the link busy with as few bytes as the CPUs allow.
func (k *Link) plan(b *Batch) plan {
	k.mu.Lock()
	defer k.mu.Unlock()
	return plan{k.wantsDigests(b), k.codecFor(b)}
}

// wantsDigests does not follow the backlog, since a page that goes without loses its digests.
func (k *Link) wantsDigests(b *Batch) bool {
	const headroom = 8
	switch {
	case !b.hasPages() || b.size == 0 || k.table.Load() == nil || k.paused.Load():
		return false
	case k.compress == Fast || k.compress == Strong:
		return true
	}
	return k.slow.Load() && k.workers.Capacity(shrink.Digest) > headroom*k.meter.rate
}

// codecFor compresses a batch only if the link has a backlog that lasts while that is done.
// Where the CPUs cannot keep up, the backlog shrinks, and so the batches that follow take less.
// Strong compression takes only what time both hosts have to spare.
func (k *Link) codecFor(b *Batch) rdmaproto.Codec {
	const worthPacking = 1 << 10
	const heldFor = 50 * time.Millisecond
	// The devices' state meets a connection that has carried little, where bytes cost round trips.
	devices := k.stopped.Load() && !b.hasPages() && k.roundTrip.base > farRoundTrip
	switch {
	case k.compress == Off || b.size < worthPacking:
		return 0
	case k.compress == Fast:
		return rdmaproto.CodecMinLZ
	case k.compress == Strong || devices:
		return rdmaproto.CodecZstd
	case !k.slow.Load() || k.meter.peerBusy >= overwhelmed:
		return 0
	}
	lasts := float64(k.backlog.Load())/k.meter.rate - k.roundTrip.base.Seconds()
	// While QEMU is held back, the link has no backlog, and there is no hurry either.
	held := time.Since(k.heldAt) < heldFor
	size := float64(b.size)
	// On a link that strong compression alone can fill, other work on the host is no reason for less.
	// The daemon's other migrations need their share of the workers, though.
	share := k.workers.Capacity(shrink.Strong) / float64(max(1, k.links.Load()))
	affordable := share*k.ratios.recent > k.meter.rate*saturation || k.workers.HasSpare()
	switch {
	case (held || lasts > size/k.workers.Speed(shrink.Strong)) && k.meter.peerBusy < busy && affordable:
		return rdmaproto.CodecZstd
	case held || lasts > size/k.workers.Speed(shrink.Fast)/2:
		return rdmaproto.CodecMinLZ
	}
	return 0
}
