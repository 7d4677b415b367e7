// Package host is whoever controls a QEMU: the proxy itself by QMP, libvirt, or
// somebody of whom the proxy sees only a socket. The pipelines treat them alike.
package host

import (
	"context"
	"net"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/qmp"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Note reports what a QEMU says to the machine of its side.
type Note func(handover.Kind)

// Outgoing controls a source QEMU.
type Outgoing interface {
	Control() handover.Control
	// Configure readies QEMU for the peer at address, and returns what the destination
	// must match. The settings are empty if only the stream can tell them.
	Configure(ctx context.Context, address string, peer rdmaproto.Welcome) (qmp.Settings, error)
	// Follow starts the migration, if that is the proxy's to do, and reports on it.
	Follow(context.Context, Note) error
	// Status returns what is known without asking QEMU.
	Status() Status
	// RaiseDowntime sets the downtime limit, unless that is as high already, and says whether
	// it has. If the guest stays, it has its old limit again.
	RaiseDowntime(context.Context, time.Duration) (bool, error)
	// Stopped says whether the guest is stopped for switchover. The stream tells that
	// too, so it is asked only while the link is down.
	Stopped(context.Context) bool
	// Inspect reports how QEMU stands after a failure.
	Inspect(context.Context, Note)
	// Settle leaves QEMU as the verdict says, and returns how that has gone.
	Settle(context.Context, handover.Verdict, Note) handover.Event
}

// Status is what a source QEMU has said of its migration. libvirt tells only
// the figures and the limits, and a bare socket nothing.
type Status struct {
	qmp.Progress
	// Limits are for the proxy to keep. QEMUBandwidth is a cap that QEMU keeps by itself, or 0.
	Limits        qmp.Limits
	QEMUBandwidth uint64
	// StoppedAt is zero while the guest runs.
	StoppedAt time.Time
	// Throttling means that a stalled migration soon blocks QEMU's main loop.
	Throttling bool
	// AutoConverge and MayPostcopy mean that the migration has that means of ending.
	AutoConverge, MayPostcopy bool
}

// Incoming controls a destination QEMU.
type Incoming interface {
	Traits() Traits
	// Prepare gives QEMU the source's settings, if that is the proxy's to do.
	Prepare(context.Context, rdmaproto.Prepare) (Prepared, error)
	// Dial makes one more migration connection.
	Dial(context.Context) (net.Conn, error)
	// Follow reports on the load. An error means that it has failed.
	Follow(ctx context.Context, note func(handover.Kind) error) error
	// Confirm says how the load has gone, once QEMU has closed a main channel whose
	// return path cannot be read. fed is how many bytes it was given.
	Confirm(ctx context.Context, qemu *proc.Process, fed uint64) error
	// Resume runs the guest.
	Resume(context.Context) error
	// Settle leaves QEMU as the verdict says, and returns how that has gone.
	Settle(context.Context, handover.Verdict) handover.Event
}

// Traits are what is known of a destination QEMU before its migration.
type Traits struct {
	Control handover.Control
	// PID is 0 if only a connection can tell.
	PID proc.PID
	// Held means that QEMU does not run the guest by itself, and StaysPaused that the
	// proxy must not either.
	Held, StaysPaused bool
	// Recovers means that QEMU has the guest already, and waits for postcopy to resume.
	Recovers bool
	// OneChannel means that QEMU can take no channel but the main one.
	OneChannel bool
}

// Prepared is what QMP has told of a destination QEMU. It is zero without QMP.
type Prepared struct {
	rdmaproto.Prepared
	Machine string
	// BlockSizes has the size of each memory backend, by its id.
	BlockSizes map[string]uint64
}

var settled = handover.Event{Kind: handover.Settled}
