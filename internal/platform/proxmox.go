package platform

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/pve"
)

// proxmox is a node of Proxmox VE. A guest's name and ID are both its VMID.
//
// In the mode insecure, QEMU connects to the other node by TCP. In the mode secure, it connects to
// a unix socket of ssh, and the other node's QEMU listens on the same path.
type proxmox struct{ unmanaged }

// proxmoxGuest goes by the pid file, which only root can write. A stale one may name another VM's QEMU by now.
func proxmoxGuest(id string) (g Guest, running bool) {
	pid := proc.PID(pve.PID(id))
	isAnothers := func(file string) bool { return filepath.Base(file) != id+".pid" }
	if !pid.IsQEMU() || slices.ContainsFunc(commandLine(pid.Arguments()).values("pidfile"), isAnothers) {
		return Guest{}, false
	}
	return Guest{Name: id, ID: id, PID: pid}, true
}

func proxmoxGuests() (guests []Guest) {
	files, _ := os.ReadDir(pve.RunDir) // no VM may have run yet
	for _, file := range files {
		if id, isPID := strings.CutSuffix(file.Name(), ".pid"); isPID {
			if g, running := proxmoxGuest(id); running {
				guests = append(guests, g)
			}
		}
	}
	return guests
}

func (*proxmox) Outgoing(_ context.Context, pid proc.PID) (Guest, error) {
	for _, g := range proxmoxGuests() {
		if g.PID == pid {
			return g, nil
		}
	}
	return Guest{}, fmt.Errorf("process %d is not a VM of this node, by the pid files in %s; for other QEMUs, use qrdma-proxy send", pid, pve.RunDir)
}

func (p *proxmox) Incoming(_ context.Context, id string, _ netip.AddrPort) (Guest, error) {
	g, running := proxmoxGuest(id)
	if !running || !g.PID.Has("incoming") {
		return g, fmt.Errorf("VM %q on %s is not waiting for a migration", id, p.Settings().Name)
	}
	return g, nil
}

// Socket gives the NBD server only while QEMU still waits for the guest.
func (*proxmox) Socket(g Guest, disks bool) (*UnixListener, error) {
	memory, err := findUnixListener(g.PID, pve.MigrationSocket(g.ID, false))
	if err != nil || !disks {
		return memory, err
	}
	memory.Close()
	return findUnixListener(g.PID, pve.MigrationSocket(g.ID, true))
}

func (p *proxmox) Activity() Activity {
	guests := proxmoxGuests()
	seen, tunnels := p.onPorts(guests), map[proc.PID][]Tunnel{}
	bySSH := Stage{Known: true, Performing: true, SSH: true}
	for _, g := range guests {
		if _, err := os.Lstat(pve.MigrationSocket(g.ID, false)); err != nil {
			continue
		}
		if listener, err := p.Socket(g, false); err == nil {
			listener.Close()
			seen.add(Transfer{Guest: g, Incoming: true}, uint64(g.PID), bySSH)
		} else if tunnels[g.PID] = tunnelsOf(g.ID); len(tunnels[g.PID]) > 0 {
			seen.add(Transfer{Guest: g}, uint64(tunnels[g.PID][0].ssh), bySSH)
		}
	}
	return Activity{Transfers: p.follow(seen), Tunnels: tunnels}
}

func (*proxmox) Watch(ctx context.Context, changed func()) { watch(ctx, pve.RunDir, true, changed) }

// Progress cannot count what goes by ssh, and says only whether QEMU has connected to that.
func (p *proxmox) Progress(ctx context.Context, g Guest, stage Stage) Progress {
	if !stage.SSH {
		return p.unmanaged.Progress(ctx, g, stage)
	}
	if tunnels := tunnelsOf(g.ID); len(tunnels) > 0 && g.PID.IsClientOf(tunnels[0].ssh) {
		return Progress{Sent: 1, Encrypted: true}
	}
	return Progress{Encrypted: true}
}
