package virt

import (
	"cmp"
	"net/netip"
	"os"
	"os/user"
	"regexp"
	"strings"
)

// ConfFile is the config file of libvirt's QEMU driver. Only tests change it.
var ConfFile = "/etc/libvirt/qemu.conf"

// confToken matches a comment, a string, or an assignment of a string or a number. Comments and
// the strings in lists are matched too, so that no text inside them passes for an assignment.
var confToken = regexp.MustCompile(`#[^\r\n]*|` + confString + `|(\w+)[ \t]*=[ \t]*(?:(` + confString + `)|\+?0*(\d+))`)

const confString = `"""(?s:.*?)"""|"[^"\r\n]*"|'[^'\r\n]*'`

// setting returns a value from qemu.conf, or "". libvirt is not asked, since it may start later.
// Of two assignments to one name, libvirt takes the first.
func setting(name string) string {
	text, _ := os.ReadFile(ConfFile)
	for _, token := range confToken.FindAllStringSubmatch(string(text), -1) {
		if token[1] == name {
			return strings.Trim(token[2], `"'`) + token[3]
		}
	}
	return ""
}

// QEMUUser returns the name or number of the user that libvirt runs QEMU as.
func QEMUUser() string {
	if name := setting("user"); name != "" {
		return strings.TrimPrefix(name, "+") // A plus marks a number.
	}
	for _, name := range []string{"libvirt-qemu", "qemu"} {
		if _, err := user.Lookup(name); err == nil {
			return name
		}
	}
	return "root"
}

// ForcesTLS says whether libvirt refuses a migration that has neither QEMU's own TLS nor a tunnel.
func ForcesTLS() bool { return setting("migrate_tls_force") == "1" }

// These are libvirt's migration ports where qemu.conf sets none.
const (
	DefaultPortMin = "49152"
	DefaultPortMax = "49215"
)

// MigrationPorts returns the range on which libvirt has incoming QEMUs listen, as FIRST-LAST.
func MigrationPorts() string {
	return cmp.Or(setting("migration_port_min"), DefaultPortMin) + "-" + cmp.Or(setting("migration_port_max"), DefaultPortMax)
}

// MigrationHost returns the name or address at which libvirt has sources dial this host's
// incoming QEMUs, without brackets. It is "" where qemu.conf leaves that to the host's name.
func MigrationHost() string {
	if host := setting("migration_host"); host != "" {
		return strings.Trim(host, "[]")
	}
	address := strings.Trim(setting("migration_address"), "[]")
	if ip, err := netip.ParseAddr(address); err == nil && ip.Unmap().IsUnspecified() {
		return ""
	}
	return address
}
