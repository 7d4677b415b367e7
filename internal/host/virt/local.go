package virt

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/advice"
)

// This file reaches the libvirt of this host. Under oVirt, its usual socket asks for a SASL login,
// which go-libvirt cannot make. Its read-only socket asks for none, and answers all that it takes to
// carry a migration. The few changes that a daemon makes are then left to virsh, which can log in.

// LoginRemedy is for a host on which virsh cannot log in.
const LoginRemedy = "put a login for libvirt in /etc/libvirt/auth.conf, so that `virsh list` asks root for none"

// asksForLogin has the sockets that have done so. Each further try would add an error to libvirt's log.
var asksForLogin sync.Map

// InFull returns a Host that fails at once where libvirt asks for a login, for a command that has more to change than a daemon.
func (h Host) InFull() Host {
	h.inFull = true
	return h
}

// IsReadOnly says whether an earlier call has found that libvirt asks for a login.
func (h Host) IsReadOnly() bool {
	_, asks := asksForLogin.Load(h.Socket)
	return asks && !h.inFull && h.remote == nil
}

func (h Host) connectLocally(ctx context.Context) (*client, error) {
	if h.IsReadOnly() {
		return h.connectBy(ctx, "-ro")
	}
	c, err := h.connectBy(ctx, "")
	switch {
	case !errors.Is(err, errLogin):
		return c, err
	case h.inFull:
		return nil, advice.With(fmt.Errorf("%w, which this command cannot make", err),
			"migrate with virsh or through your platform, which the daemons carry all the same")
	}
	asksForLogin.Store(h.Socket, true)
	return h.connectBy(ctx, "-ro")
}

// connectBy connects to the socket whose name has that suffix.
func (h Host) connectBy(ctx context.Context, suffix string) (*client, error) {
	var dialer net.Dialer
	var conn net.Conn
	var err error
	for _, socket := range h.sockets() {
		if conn, err = dialer.DialContext(ctx, "unix", socket+suffix); err == nil {
			return open(ctx, conn, libvirt.QEMUSystem)
		} else if errors.Is(err, os.ErrPermission) {
			return nil, fmt.Errorf("connect to libvirt: %w", advice.With(err, "run this as root"))
		}
	}
	return nil, fmt.Errorf("connect to libvirt: %w", advice.With(err, "start libvirtd or virtqemud, or set libvirt-socket; without libvirt, set platform"))
}

func (h Host) sockets() []string {
	if h.Socket != "" {
		return []string{h.Socket}
	}
	return []string{"/run/libvirt/virtqemud-sock", "/run/libvirt/libvirt-sock"}
}

// change makes a change to a domain by do, or where libvirt asks for a login, by that command of virsh.
func (h Host) change(ctx context.Context, domain libvirt.Domain, do func(libvirt.Domain) error, command ...string) error {
	if !h.IsReadOnly() {
		return do(domain)
	}
	return h.virsh(ctx, append(command, "--domain", uuidText(domain.UUID))...)
}

// CheckLogin fails if virsh cannot log in.
func (h Host) CheckLogin(ctx context.Context) error { return h.virsh(ctx, "uri") }

func (h Host) virsh(ctx context.Context, command ...string) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	uri := string(libvirt.QEMUSystem)
	if h.Socket != "" {
		uri += "?socket=" + url.PathEscape(h.Socket)
	}
	virsh := exec.CommandContext(ctx, "virsh", append([]string{"--connect", uri}, command...)...)
	virsh.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // so it has no terminal at which to ask for a password
	if output, err := virsh.CombinedOutput(); err != nil {
		return fmt.Errorf("virsh %s: %w: %s", command[0], err, strings.Join(strings.Fields(string(output)), " "))
	}
	return nil
}
