package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/host/nova"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

// qemusTLS goes by the settings, and where those tell nothing, by the latest guest that has moved.
func (f *Findings) qemusTLS(status *daemon.Status) {
	const check = "QEMU's own TLS"
	var latest report.Report
	if status != nil {
		for _, r := range status.Migrations {
			if r.Status == report.Completed && r.Started.After(latest.Started) {
				latest = r
			}
		}
	}
	remedy, on := nova.NativeTLS(os.DirFS("/"))
	switch {
	case virt.ForcesTLS():
		f.add(check, Warn, nova.Cost, remedy+", and remove migrate_tls_force from qemu.conf")
	case on || strings.HasPrefix(latest.Advice, nova.Cost):
		f.add(check, Warn, nova.Cost, remedy)
	}
}

// login is for a libvirt that asks for one.
func (f *Findings) login(ctx context.Context, libvirt virt.Host) {
	const check = "libvirt's login"
	if err := libvirt.CheckLogin(ctx); err != nil {
		f.add(check, Warn, fmt.Sprintf("the daemon carries migrations, but can neither abort one that is tunnelled in the clear nor apply max-downtime: %v", err), virt.LoginRemedy)
	} else {
		f.ok(check, "virsh can make it, for what the daemon has to change")
	}
}

// takesGuests checks what migrate and evacuate need of a peer beyond the link. A platform may
// reach the peer's libvirt in its own way, so the caller says what result a fault has.
func (f *Findings) takesGuests(ctx context.Context, c *config.Config, peer config.Peer, result string) {
	client, _ := c.Client() // it has worked just now
	answer, err := daemon.AskPeer(ctx, client(peer.Address), peer)
	if err != nil { // it is a `receive`, or the redirect's check tells of it
		return
	}
	if answer.Cordoned {
		f.add("peer "+peer.Name, result, "it is cordoned, and takes no guests", "run `qrdma-proxy uncordon` or `restore` there")
	}
	if c.Platform != config.Libvirt {
		return
	} else if _, err := c.Libvirt().Version(ctx); err != nil { // another check tells of that
		return
	}
	check := "libvirt of " + peer.Name
	err = c.Libvirt().IsApartFrom(ctx, virt.Remote(peer.Libvirt()))
	if peer.LibvirtURI != "" {
		result = Fail
	}
	switch {
	case err == nil:
		f.ok(check, "it answers at %s", peer.Libvirt())
	case errors.Is(err, errors.ErrUnsupported):
		f.add(check, Warn, fmt.Sprintf("%v, so migrate and evacuate check less and move no autostart, and restore does not work", err),
			"give the peer a libvirt-uri by ssh, or by tls without SASL and with a subjectAltName in its certificate")
	default:
		cause, remedy := advice.Split(err)
		f.add(check, result, cause, cmp.Or(remedy, ConnectionRemedy("this host", peer)))
	}
}

// ConnectionRemedy is for a host that does not reach a peer's libvirt.
func ConnectionRemedy(from string, to config.Peer) string {
	how := "mend that"
	if strings.Contains(to.Libvirt(), "ssh:") {
		how = "mend root's ssh keys and known_hosts until that needs no input and no agent"
	}
	return fmt.Sprintf("run `virsh -c %s list` as root on %s and %s, or give %s another libvirt-uri in peers", to.Libvirt(), from, how, to.Name)
}
