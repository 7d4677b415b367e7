package platform

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/pve"
	"github.com/qrdma/qrdma-proxy/internal/intake"
)

// Tunnel is a unix socket on which ssh waits for a QEMU, to lead it to another node's.
type Tunnel struct {
	Path  string
	Disks bool
	// Node is the other node's name, and Host the address that ssh has dialled.
	Node, Host string

	ssh proc.PID
}

// tunnelsOf finds a VM's by the command line of root's ssh. Only a migration within the cluster has one.
func tunnelsOf(id string) (tunnels []Tunnel) {
	for _, pid := range slices.Backward(proc.All()) {
		arguments := commandLine(pid.Arguments())
		if filepath.Base(arguments[0]) != "ssh" {
			continue
		}
		if user, known := pid.User(); !known || user != 0 {
			continue
		}
		t := Tunnel{Node: arguments.after("HostKeyAlias="), Host: strings.Trim(arguments.after("root@"), "[]"), ssh: pid}
		for _, t.Disks = range []bool{false, true} {
			t.Path = pve.MigrationSocket(id, t.Disks)
			if _, err := os.Lstat(t.Path); err == nil && slices.Contains(arguments.values("L"), t.Path+":"+t.Path) {
				tunnels = append(tunnels, t)
			}
		}
		if len(tunnels) > 0 {
			break
		}
	}
	return tunnels
}

// after returns the rest of the first argument that has a prefix, or "".
func (c commandLine) after(prefix string) string {
	for _, argument := range c {
		if rest, has := strings.CutPrefix(argument, prefix); has {
			return rest
		}
	}
	return ""
}

// Interception is a listener that has taken the place of a tunnel's socket. That is kept beside it.
type Interception struct {
	*net.UnixListener
	path, aside string
	own         fs.FileInfo
	restoring   sync.Once
}

// Intercept exchanges the tunnel's socket for one of this process in one step, so QEMU finds one or the other.
func (t Tunnel) Intercept() (*Interception, error) {
	i := &Interception{path: t.Path, aside: t.Path + ".ssh"}
	// A daemon that was killed has left ssh's socket aside, and a dead one in its place.
	intake.RemoveStale(i.path)
	if unix.Renameat2(unix.AT_FDCWD, i.aside, unix.AT_FDCWD, i.path, unix.RENAME_NOREPLACE) != nil {
		_ = os.Remove(i.aside)
	}
	var err error
	if i.UnixListener, err = intake.ListenUnix(i.aside); err != nil {
		return nil, fmt.Errorf("listen beside ssh's socket: %w", err)
	}
	i.own, err = os.Lstat(i.aside)
	if err = errors.Join(err, os.Chmod(i.aside, 0o600)); err == nil {
		err = unix.Renameat2(unix.AT_FDCWD, i.aside, unix.AT_FDCWD, i.path, unix.RENAME_EXCHANGE)
	}
	if err != nil {
		_ = i.Close()
		return nil, fmt.Errorf("take the place of ssh's socket: %w", err)
	}
	i.SetUnlinkOnClose(false)
	return i, nil
}

// Restore gives ssh its path back, unless Proxmox has removed that. Connections that have come already can still be accepted.
func (i *Interception) Restore() {
	i.restoring.Do(func() {
		if now, err := os.Lstat(i.path); err == nil && os.SameFile(now, i.own) {
			_ = os.Rename(i.aside, i.path)
		} else {
			intake.RemoveStale(i.aside) // a live one is that of the VM's next migration
		}
	})
}

// DialSSH restores the path, and connects to it.
func (i *Interception) DialSSH(ctx context.Context) (net.Conn, error) {
	i.Restore()
	return intake.Dialer("unix", i.path)(ctx)
}
