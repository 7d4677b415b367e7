// Package platform is whoever owns a host's guests. The daemon asks it which process is which guest,
// where a guest is awaited, and which migrations are under way.
//
//	libvirt.go, rundir.go    libvirt, which tells of its jobs
//	qemu.go                  QEMUs that somebody else has started, as Ganeti does
//	proxmox.go, tunnel.go    Proxmox VE
//	unmanaged.go, options.go what those two share: a QEMU is known by its sockets and its command line
//	tcp.go, unix.go          the sockets on which a QEMU waits
package platform

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// Guest is a virtual machine that a QEMU of this host runs, or waits for.
type Guest struct {
	Name string
	// ID is the same on both hosts of a migration. It is "" where only a socket tells guests apart.
	ID  string
	PID proc.PID
	// Recovers means that its postcopy has broken, so the guest waits for the migration.
	Recovers bool
}

// Dial connects to a QEMU.
type Dial = func(context.Context) (net.Conn, error)

// Platform is safe for concurrent use, except for Activity.
type Platform interface {
	// Outgoing returns the guest that a process runs.
	Outgoing(context.Context, proc.PID) (Guest, error)
	// Incoming returns the guest that a peer asks for, unless that cannot be waiting for a migration.
	// dialled is not valid if the source QEMU has connected to a unix socket.
	Incoming(ctx context.Context, id string, dialled netip.AddrPort) (Guest, error)
	// Listeners and Socket return where an incoming guest's memory and disks may go, and no other socket of its QEMU.
	Listeners(context.Context, Guest) ([]*TCPListener, error)
	Socket(g Guest, disks bool) (*UnixListener, error)
	// Source and Destination return what a migration may ask of a guest's QEMU.
	Source(Guest, Stage) host.Outgoing
	Destination(Guest, Dial) host.Incoming

	Jobs
}

// Jobs tells of the migrations that are under way, so that one which goes past the daemon is known.
type Jobs interface {
	// HasJobs says whether the platform itself tells when a migration begins and ends, and how it is set up.
	// If not, a migration is known only by its connections, and only the guard can stop it.
	HasJobs() bool
	Activity() Activity
	// Watch calls changed at first and whenever the activity may have changed, until ctx ends.
	Watch(ctx context.Context, changed func())
	// Connector returns the process that makes some of the QEMUs' connections, or 0.
	Connector() proc.PID
	// Progress says how far an outgoing migration is.
	Progress(context.Context, Guest, Stage) Progress
	// FollowDisks reports on the copy of a guest's disks until ctx ends, if the platform can.
	FollowDisks(context.Context, Guest, func(DiskProgress))
	Abort(context.Context, Guest) error
	// Downtime returns for how many milliseconds a guest that has arrived stood still, or nil.
	Downtime(context.Context, Guest) *int64
}

// Transfer is a migration to or from this host. It is comparable, and stays the same for as long as that attempt lasts.
type Transfer struct {
	Guest
	Incoming bool
	// Began is the same for a postcopy and for each of its recoveries.
	Began time.Time
}

// Stage is what is known of a [Transfer] so far.
type Stage struct {
	// Known is false until the platform has told how the migration is set up.
	Known bool
	// Performing means that both hosts are ready, so the guest may be on its way.
	Performing bool
	// TLS means that QEMU encrypts the guest and its disks, Tunnelled that libvirt's own connection
	// carries them, and SSH that ssh does.
	TLS, Tunnelled, SSH bool
	CopiesDisks         bool
	// AutoConverge and Postcopy mean that the migration has that means of ending.
	AutoConverge, Postcopy bool
}

// Encrypted says whether the guest is known to be encrypted even without the daemons.
func (s Stage) Encrypted() bool { return s.TLS || s.SSH }

// Activity is what a host's guests are doing.
type Activity struct {
	Transfers map[Transfer]Stage
	// Tunnels has the sockets on which ssh waits for a QEMU, by that QEMU.
	Tunnels map[proc.PID][]Tunnel
	// Users are those as whom the QEMUs run. Splitting has those whose guests are leaving by a migration
	// without TLS that may switch to postcopy, or whose postcopy has broken.
	Users, Splitting []uint32
	// Broken are the QEMUs whose postcopy the platform takes to have failed.
	Broken []proc.PID
}

// Progress is how much of a guest has left, by any way or at least by those past the daemon.
type Progress struct {
	Sent, DiskSent uint64
	// Encrypted is that of the [Stage], or else that of libvirt's tunnel.
	Encrypted bool
}

// DiskProgress is how far the copy of a guest's disks is, and how much memory is to follow.
type DiskProgress struct{ Sent, Total, Memory, Resident uint64 }

// Settings are those of the daemon, as of now.
type Settings struct {
	*config.Config
	// OwnNames are the ways in which peers may spell this host.
	OwnNames []string
}

// Options are what a platform needs of the daemon.
type Options struct {
	Settings func() Settings
	Log      *slog.Logger
	// Go runs what need not hold up a migration's end.
	Go func(func())
}

// New returns the platform that the settings name at first.
func New(o Options) Platform {
	switch s := o.Settings(); s.Platform {
	case config.Proxmox:
		return &proxmox{unmanaged{Options: o}}
	case config.QEMU:
		return &qemus{unmanaged{Options: o}}
	default:
		return &libvirtHost{Options: o, dir: runDir{path: s.LibvirtRunDir}}
	}
}
