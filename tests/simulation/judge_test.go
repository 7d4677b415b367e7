package simulation

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// judge holds a migration to the rules: it is safe, and it completes if it can.
func judge(w *world) {
	w.checkSafe()
	longOutage := w.suffered(blackHole) || w.suffered(silence) && len(w.struck) > 1
	switch {
	case w.suffered(fatal...):
		if len(w.struck) == 1 && w.reached[opened] {
			w.checkCauseCrossed()
		}
	case longOutage && strings.Contains(fmt.Sprint(w.source.err, w.dest.err), "of switchover"):
		// A stopped guest is not made to wait for so long.
	case longOutage && w.dest.err == nil && handover.IsUnknown(w.source.err):
		// The destination has finished, and does not wait for so long to say so.
	default:
		w.checkCompleted()
	}
}

// checkCauseCrossed wants the side that is not at fault to name the other's cause.
func (w *world) checkCauseCrossed() {
	var told error
	switch w.struck[0] {
	case stopSource:
		told = w.dest.err
	case cancelMigration:
		if w.placesThroughout() && !w.reached[switching] { // the end of a relayed stream is the destination QEMU's to find
			told = w.dest.err
		}
	case stopDestination, killDestination:
		told = w.source.err
	}
	if told != nil && !errors.As(told, new(*session.PeerFailed)) && !w.started {
		w.t.Error("the cause of the failure has not reached the other proxy")
	}
}

func (w *world) checkSafe() {
	t := w.t
	if w.memoryAtRAMEnd != nil {
		t.Errorf("when devices begin to load, %v", w.memoryAtRAMEnd)
	}
	w.checkAccess()
	if w.ramUsed && !w.ram.untouched() {
		t.Error("guest memory was written to after the end of the RAM section")
	}
	for side, p := range map[string]proxy{"source": w.source, "destination": w.dest} {
		switch {
		case p.err == nil && !w.started:
			t.Errorf("the %s reports success, and the destination QEMU does not have the guest", side)
		case p.err != nil && !handover.IsUnknown(p.err) && w.hosts.to.hasRun && !w.suffered(killDestination):
			t.Errorf("the %s leaves the guest to the source QEMU, and the destination QEMU has started it", side)
		}
	}
	w.hosts.check()
	if w.link.nic != nil {
		wantTidy(t, w.link.nic)
	}
	if peak := w.dest.Report().PeakPinnedBytes; w.MaxPinned > 0 && peak > w.MaxPinned {
		t.Errorf("%d bytes were pinned at once, and the limit is %d", peak, w.MaxPinned)
	}
}

// checkAccess holds the destination proxy to what it may do with the guest's memory, and when.
func (w *world) checkAccess() {
	t, access := w.t, &w.ram.access
	if w.heldAtSwitch != nil {
		t.Errorf("when postcopy begins to discard pages, %v", w.heldAtSwitch)
	}
	if media, regions := access.open.Load(), w.link.regions.Load(); media+regions > 0 {
		t.Errorf("%d blocks are left open, and %d regions registered", media, regions)
	}
	if n := access.afterClose.Load(); n > 0 {
		t.Errorf("guest memory was accessed %d times after it was closed", n)
	}
	if n := access.readUnsent.Load(); n > 0 {
		t.Errorf("the proxy has walked guest memory: once pages were coming, it read %d that never came", n)
	}
}

func (w *world) checkCompleted() {
	t := w.t
	if errors.Join(w.source.err, w.dest.err, w.played, w.loaded) != nil {
		t.Error("the migration has not completed everywhere")
		return
	}
	// A page that is replayed counts once.
	if sent, got := w.source.Report(), w.dest.Report(); sent.BytesRDMA > sent.BytesDirect || got.BytesRDMA > got.BytesDirect || got.BytesDirect != sent.BytesDirect {
		t.Errorf("the source has placed %d bytes, %d by RDMA, and the destination %d, %d by RDMA", sent.BytesDirect, sent.BytesRDMA, got.BytesDirect, got.BytesRDMA)
	}
	w.checkSavings()
	w.hosts.checkMoved()
	if err := w.loader.Check(w.stream); err != nil {
		t.Error(err)
	}
	if w.Guest.ReturnPath && !bytes.Equal(w.replies, w.loader.Replies) {
		t.Errorf("the return path has brought %x, want %x", w.replies, w.loader.Replies)
	}
	w.checkPlacements()
}

// checkSavings is for a migration that has completed.
func (w *world) checkSavings() {
	sent, got := w.source.Report(), w.dest.Report()
	// The last bytes of a stream are optional, so the destination may not have counted them all.
	if got.BytesUnchanged != sent.BytesUnchanged || got.BytesSavedByCompression > sent.BytesSavedByCompression {
		w.t.Errorf("the source has left out %d bytes and saved %d, and the destination says %d and %d",
			sent.BytesUnchanged, sent.BytesSavedByCompression, got.BytesUnchanged, got.BytesSavedByCompression)
	}
	if sent.BytesSavedByCompression > 0 && w.Compress == lane.Off {
		w.t.Error("pages were compressed although one side must not")
	}
	if sent.BytesSavedByCompression > 0 && w.Guest.Obstacle == qemusim.TLS {
		w.t.Error("what QEMU has encrypted was compressed")
	}
	if sent.BytesUnchanged > 0 && w.DeltaMemory != nil && *w.DeltaMemory == 0 {
		w.t.Error("parts were left out although one side must not")
	}
}

// checkPlacements is for a migration that has completed.
func (w *world) checkPlacements() {
	t, r := w.t, w.source.Report()
	for i, b := range w.Guest.Blocks {
		probed := 1
		if b.Private {
			probed = 2
		}
		if n := w.loader.Filled(i); (b.Shared || b.Private) && w.placesThroughout() && (n > probed || r.Blocks[i].Placement == rdmaproto.Relay) {
			t.Errorf("QEMU has itself loaded %d pages of a block that can be placed: %+v", n, r.Blocks[i])
		}
		if b.Private && w.placesThroughout() && r.Blocks[i].Placement != rdmaproto.Staged {
			t.Errorf("a private block is not staged: %+v", r.Blocks[i])
		}
	}
	// Only QMP tells of compress beforehand, and QEMU sends the first page of each block as it is.
	var unavoidable uint64
	if w.From != handover.QMP && !w.stream.CompressesAtOnce {
		unavoidable = uint64(w.stream.PlainPages * w.stream.PageSize)
	}
	if w.compresses() && r.BytesDirect > unavoidable {
		t.Errorf("QEMU compresses its pages, and %d bytes were placed", r.BytesDirect)
	}
}
