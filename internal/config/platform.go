package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/host/pve"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
)

// This file has the settings whose defaults follow from the platform.

// The platforms.
const (
	Libvirt = "libvirt"
	Proxmox = "proxmox"
	QEMU    = "qemu"
)

const (
	autoPlatform = "auto"
	// ganetiFile is on each node of a Ganeti cluster, and ganetiPort is its default for migrations.
	ganetiFile, ganetiPort = "/var/lib/ganeti/ssconf_cluster_name", "8102"
)

// detectPlatform takes libvirt where it finds no other, since that may be in a container or start later.
func detectPlatform() string {
	if pve.IsHere() {
		return Proxmox
	} else if _, err := os.Stat(ganetiFile); err == nil {
		return QEMU
	}
	return Libvirt
}

// settlePlatform looks at the host only for the commands that belong to its daemon.
func (o origins) settlePlatform(c *Config, forDaemon bool) error {
	if c.Platform == autoPlatform {
		if c.Platform = Libvirt; forDaemon {
			c.Platform = detectPlatform()
		}
	}
	if c.Platform != Proxmox {
		return nil
	}
	cluster, fault := pve.Members()
	if !o.gives("name") {
		c.Name = cmp.Or(cluster.Name, c.Name)
	}
	if !o.gives("tls-dir") {
		c.node = cmp.Or(cluster.Name, c.Name)
	}
	if len(c.Peers) > 0 { // those have the usual port, so this host keeps it too
		return fault
	}
	if !o.gives("listen") {
		c.Listen = net.JoinHostPort("::", pve.DaemonPort)
	}
	for _, name := range slices.Sorted(maps.Keys(cluster.Nodes)) {
		address := net.JoinHostPort(cmp.Or(cluster.Nodes[name].Address, name), Peer{Address: c.Listen}.Port())
		fault = cmp.Or(fault, addPeer(c, Peer{Name: name, Address: address}))
	}
	return fault
}

// PlatformPorts returns the platform's own migration ports, as FIRST-LAST.
func (c *Config) PlatformPorts() string {
	switch c.Platform {
	case Proxmox:
		return pve.MigrationPorts
	case QEMU:
		return ganetiPort
	}
	return virt.MigrationPorts()
}

// settleRedirectPorts takes the platform's range for the daemon, unless another is given. A faulty range
// in qemu.conf matters only to the redirect, so it stops nothing else.
func (c *Config) settleRedirectPorts(forDaemon bool) (err error) {
	if !forDaemon || c.RedirectPorts != (Ports{}) {
		return nil
	}
	c.RedirectPorts, err = parsePorts(c.PlatformPorts())
	if err == nil {
		return nil
	}
	c.RedirectPorts, _ = parsePorts(virt.DefaultPortMin + "-" + virt.DefaultPortMax)
	if !c.Redirect {
		return nil
	}
	return fmt.Errorf("%s gives the migration ports %s, which is no range; set both migration_port_min and migration_port_max there",
		virt.ConfFile, virt.MigrationPorts())
}

// QEMUUser returns the name or number of the user as whom the platform runs QEMU, unless a guest has its own.
func (c *Config) QEMUUser() string {
	if c.Platform == Libvirt {
		return virt.QEMUUser()
	}
	return "root"
}

// NeedLibvirt refuses a command that has libvirt move guests, on another platform.
func (c *Config) NeedLibvirt() error {
	if c.Platform == Libvirt {
		return nil
	}
	return Errorf("this command needs libvirt, and the platform is %s; migrate with the platform's own commands, which the daemon carries", c.Platform)
}

// Certificate loads this host's for a role.
func (c *Config) Certificate(role certs.Role) (*certs.Identity, error) {
	if c.node == "" {
		return certs.Load(c.TLSDir, role)
	}
	identity, err := certs.LoadForBoth(pve.Certificate(c.node))
	if errors.Is(err, fs.ErrNotExist) {
		// It is not wrapped, since the usual remedy for missing certificates does not apply.
		err = advice.With(fmt.Errorf("the node has no certificate: %v", err), "start pve-cluster, or run `pvecm updatecerts`") //nolint:errorlint
	}
	return identity, err
}

// CertifiedAs returns the name that a peer's certificate must have. That of a Proxmox node may lack its addresses.
func (c *Config) CertifiedAs(p Peer) string {
	if c.node != "" && p.Name != "" {
		return p.Name
	}
	return p.Host()
}

// The names of the sockets in a host's folder under socket-dir.
const (
	SocketName = "sock"
	DisksName  = "disks"
)

// SocketPath returns where QEMU connects to migrate to a host. On that host, it is where QEMU listens.
func (c *Config) SocketPath(host string) string { return filepath.Join(c.SocketDir, host, SocketName) }

// DisksPath is [Config.SocketPath] for the copies of a guest's disks.
func (c *Config) DisksPath(host string) string { return filepath.Join(c.SocketDir, host, DisksName) }
