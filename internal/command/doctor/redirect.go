package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
)

// redirect goes by the daemon's settings, which may not be the file's yet.
func (f *Findings) redirect(ctx context.Context, c *config.Config, status *daemon.Status) {
	switch {
	case status == nil:
		return
	case len(status.Redirect) == 0 && c.Redirect:
		f.add("redirect", Warn, "the daemon redirects nothing", "list the other hosts in peers, and run `systemctl reload qrdma-proxy`")
		return
	case len(status.Redirect) == 0:
		f.add("redirect", Warn, "it is off, so only a migration that names the daemon's sockets is carried and encrypted",
			"set redirect: true, and run `systemctl reload qrdma-proxy`")
		return
	}
	if ports := c.PlatformPorts(); c.Platform != config.QEMU && ports != c.RedirectPorts.String() {
		f.add("redirect", Warn, fmt.Sprintf("%s's migration ports are %s, and redirect-ports are %v", c.Platform, ports, c.RedirectPorts),
			"remove redirect-ports, which then follows the platform")
	}
	if !f.wayToDaemon(ctx, c, status) {
		return
	}
	if status.RequireEncryption {
		f.ok("redirect", "migrations reach the daemon, and one that it cannot carry is refused")
	} else {
		f.ok("redirect", "migrations reach the daemon, and one that it cannot carry crosses in the clear, since require-encryption is off")
	}
	for _, p := range status.Redirect {
		if check := "redirect to " + p.Peer; p.Trouble == "" || p.Trouble == status.RedirectTrouble {
			f.ok(check, "for %v", p.Addresses)
		} else {
			f.add(check, Warn, strings.Replace(p.Trouble, "; "+p.Remedy, "", 1), cmp.Or(p.Remedy, "run `qrdma-proxy doctor` there"))
		}
	}
}

// wayToDaemon makes its own proof, since the firewall may have changed since the daemon's last.
func (f *Findings) wayToDaemon(ctx context.Context, c *config.Config, status *daemon.Status) (open bool) {
	var addrs []netip.Addr
	for _, p := range status.Redirect {
		addrs = append(addrs, p.Addresses...)
	}
	err := redirect.Probe(ctx, addrs, c.RedirectPorts)
	if errors.Is(err, os.ErrPermission) { // only root can make the proof
		if err = nil; status.RedirectTrouble != "" {
			err = errors.New(status.RedirectTrouble)
		}
	}
	if err != nil {
		f.fail("redirect", err, "run this as root")
	}
	return err == nil
}

// Listed fails a host to which the daemon would carry no migration.
func (f *Findings) Listed(c *config.Config, peer config.Peer) {
	if c.Redirect && len(config.PeersNamed(c.Peers, peer.Name))+len(config.PeersNamed(c.Peers, peer.Host())) == 0 {
		f.add("peer "+peer.Name, Fail, "it is not in peers, so no migration to it is carried", "add it to peers, and run `systemctl reload qrdma-proxy`")
	}
}
