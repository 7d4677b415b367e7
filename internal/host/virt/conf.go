package virt

import (
	"cmp"
	"os"
	"os/user"
	"regexp"
)

// setting returns a value from qemu.conf, or "". libvirt is not asked, since it may start later.
func setting(name string) string {
	text, _ := os.ReadFile("/etc/libvirt/qemu.conf")
	lines := regexp.MustCompile(`(?m)^\s*`+name+`\s*=\s*(?:["']\+?([^"']+)["']|(\d+))`).FindAllSubmatch(text, -1)
	if lines == nil {
		return ""
	}
	last := lines[len(lines)-1]
	return string(last[1]) + string(last[2])
}

// QEMUUser returns the name or number of the user that libvirt runs QEMU as.
func QEMUUser() string {
	if name := setting("user"); name != "" {
		return name
	}
	for _, name := range []string{"libvirt-qemu", "qemu"} {
		if _, err := user.Lookup(name); err == nil {
			return name
		}
	}
	return "root"
}

// MigrationPorts returns the range on which libvirt has incoming QEMUs listen, as FIRST-LAST.
func MigrationPorts() string {
	return cmp.Or(setting("migration_port_min"), "49152") + "-" + cmp.Or(setting("migration_port_max"), "49215")
}
