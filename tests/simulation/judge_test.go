package simulation

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/session"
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
		if w.Guest.Obstacle == "" { // the end of a relayed stream is the destination QEMU's to find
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
	if peak := w.dest.Report().PeakPinnedBytes; w.MaxPinned > 0 && peak > w.MaxPinned {
		t.Errorf("%d bytes were pinned at once, and the limit is %d", peak, w.MaxPinned)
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
	w.hosts.checkMoved()
	if err := w.loader.Check(w.stream); err != nil {
		t.Error(err)
	}
	if w.Guest.ReturnPath && !bytes.Equal(w.replies, w.loader.Replies) {
		t.Errorf("the return path has brought %x, want %x", w.replies, w.loader.Replies)
	}
	for i, b := range w.Guest.Blocks {
		const probe = 1
		if n := w.loader.Received(i); b.Shared && w.Guest.Obstacle == "" && n > probe {
			t.Errorf("QEMU has itself loaded %d pages of a shared block: %+v", n, w.dest.Report().Blocks[i])
		}
	}
}
