package platform

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// unmanaged is the part of a platform that tells the daemon nothing. A guest is leaving while its QEMU has
// a connection to a migration port, and is coming in while its QEMU listens for a migration.
type unmanaged struct {
	Options
	// owners has the transfer that each socket on a migration port belongs to, or a zero one.
	owners map[proc.Socket]Transfer
	jobs   map[Transfer]*job
}

// job is one attempt of a transfer. Its key has no Began.
type job struct {
	began, ended time.Time
	// signs are the numbers of the sockets or processes by which it was last seen.
	signs []uint64
	stage Stage
}

// sightings are the jobs as one look finds them.
type sightings map[Transfer]*job

func (s sightings) add(t Transfer, sign uint64, stage Stage) {
	if s[t] == nil {
		s[t] = &job{stage: stage}
	}
	s[t].signs = append(s[t].signs, sign)
}

// onPorts finds the jobs among guests that use TCP. The owner of a socket is searched for only once.
func (u *unmanaged) onPorts(guests []Guest) sightings {
	seen, owners := sightings{}, map[proc.Socket]Transfer{}
	for socket, listens := range proc.SocketsOn(u.Settings().RedirectPorts.Has) {
		t, known := u.owners[socket]
		if !known {
			t = u.transferOf(socket, listens, guests)
		}
		if owners[socket] = t; t.PID != 0 {
			seen.add(t, uint64(socket), Stage{Performing: true})
		}
	}
	u.owners = owners
	return seen
}

func (u *unmanaged) transferOf(socket proc.Socket, listens bool, guests []Guest) Transfer {
	i := slices.IndexFunc(guests, func(g Guest) bool { return g.PID.Holds(socket) })
	if i < 0 {
		return Transfer{}
	}
	if listens {
		listeners, _ := u.Listeners(context.Background(), guests[i])
		if !slices.ContainsFunc(listeners, func(l *TCPListener) bool { return l.socket == socket && !l.Disks }) {
			return Transfer{}
		}
	}
	return Transfer{Guest: guests[i], Incoming: listens}
}

// follow returns the transfers as of a look. One that shares no sign with the last look is a new attempt.
func (u *unmanaged) follow(seen sightings) map[Transfer]Stage {
	// The guard tells of a connection only when it has ended it, and the transfer must still be there then.
	const linger = 250 * time.Millisecond
	now := time.Now()
	for t, j := range seen {
		j.began = now
		if last := u.jobs[t]; last != nil && slices.ContainsFunc(j.signs, func(sign uint64) bool { return slices.Contains(last.signs, sign) }) {
			j.began = last.began
		}
	}
	for t, last := range u.jobs {
		if seen[t] == nil && last.ended.IsZero() {
			last.ended = now
		}
		if seen[t] == nil && now.Sub(last.ended) < linger {
			seen[t] = last
		}
	}
	u.jobs = maps.Clone(seen)
	transfers := map[Transfer]Stage{}
	for t, j := range seen {
		t.Began = j.began
		transfers[t] = j.stage
	}
	return transfers
}

// Listeners returns the sockets on migration ports that QEMU's command line gives no other purpose, and none
// unless exactly one port can be the migration's. QEMU closes that port when its guest has arrived.
func (u *unmanaged) Listeners(_ context.Context, g Guest) ([]*TCPListener, error) {
	found, err := tcpListeners(g.PID)
	options, ports := commandLine(g.PID.Arguments()), u.Settings().RedirectPorts
	found = slices.DeleteFunc(found, func(l *TCPListener) bool { return !ports.Has(l.bound.Port()) || !options.mayServe(l.bound, l.Disks) })
	forMemory := map[uint16]bool{}
	for _, l := range found {
		if !l.Disks {
			forMemory[l.bound.Port()] = true
		}
	}
	if len(forMemory) != 1 {
		return nil, err
	}
	return found, err
}

func (*unmanaged) Source(Guest, Stage) host.Outgoing { return host.BareSource{} }

func (*unmanaged) Destination(g Guest, dial Dial) host.Incoming {
	return &host.BareDestination{Known: host.Traits{PID: g.PID, Held: g.PID.Has("S")}, Connect: dial}
}

// Progress counts what other hosts have taken from QEMU itself on a migration port, beyond a handshake.
// A connection that the daemon carries has a mark.
func (u *unmanaged) Progress(_ context.Context, g Guest, _ Stage) (p Progress) {
	const handshake = 16 << 10
	for _, c := range g.PID.Connections() {
		if c.Incoming || !u.Settings().RedirectPorts.Has(c.Remote.Port()) {
			continue
		}
		_ = g.PID.WithSocket(c.Socket, func(fd int) error { // it may have closed meanwhile
			mark, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK)
			info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			if err == nil && mark == 0 && info.Bytes_acked > handshake {
				p.Sent += info.Bytes_acked
			}
			return err
		})
	}
	return p
}

func (*unmanaged) HasJobs() bool                                          { return false }
func (*unmanaged) Connector() proc.PID                                    { return 0 }
func (*unmanaged) FollowDisks(context.Context, Guest, func(DiskProgress)) {}
func (*unmanaged) Abort(context.Context, Guest) error                     { return errors.ErrUnsupported }
func (*unmanaged) Downtime(context.Context, Guest) *int64                 { return nil }
