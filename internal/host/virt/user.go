package virt

import (
	"os"
	"os/user"
	"regexp"
)

var userSetting = regexp.MustCompile(`(?m)^\s*user\s*=\s*["']\+?([^"']+)["']`)

// QEMUUser returns the name or number of the user that libvirt runs QEMU as. It
// does not ask libvirt, which may start later.
func QEMUUser() string {
	text, _ := os.ReadFile("/etc/libvirt/qemu.conf")
	if settings := userSetting.FindAllSubmatch(text, -1); settings != nil {
		return string(settings[len(settings)-1][1])
	}
	for _, name := range []string{"libvirt-qemu", "qemu"} {
		if _, err := user.Lookup(name); err == nil {
			return name
		}
	}
	return "root"
}
