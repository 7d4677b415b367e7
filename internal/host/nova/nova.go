// Package nova knows where OpenStack's deployers turn QEMU's own TLS on. Under that TLS the
// daemon can neither place nor shrink a page, and so only costs.
package nova

import (
	"io/fs"

	"gopkg.in/ini.v1"
)

const (
	// Cost is what to tell an operator of that TLS.
	Cost = "QEMU encrypts the guest itself, so the daemons can only relay it, which is slower than QEMU alone"
	// precondition goes before each remedy, since a host without the daemon would send guests in the clear.
	precondition = "once all hosts run the daemon with redirect: true, "
)

// deployer is one way in which Nova is installed.
type deployer struct {
	// marker matches a path that only this deployer makes.
	marker string
	// files match Nova's settings, of which a later file overrides an earlier one.
	files  []string
	remedy string
}

var usualFiles = []string{"etc/nova/nova.conf", "etc/nova/nova-compute.conf", "etc/nova/nova.conf.d/*.conf"}

const sunbeam = "var/snap/openstack-hypervisor/common/etc/nova"

var deployers = []deployer{
	{
		marker: "openstack/venvs/nova-*", files: usualFiles,
		remedy: "give OpenStack-Ansible `nova_nova_conf_overrides: {libvirt: {live_migration_with_native_tls: false}}`, and leave nova_libvirtd_listen_tls on",
	},
	{
		marker: "var/lib/openstack", files: []string{"var/lib/openstack/config/nova/*.conf", "var/lib/openstack/nova/*.conf"},
		remedy: "set `edpm_nova_live_migration_native_tls: false` in the ansibleVars of Red Hat OpenStack's node set",
	},
	{
		marker: sunbeam, files: []string{sunbeam + "/nova.conf", sunbeam + "/nova.conf.d/*.conf"},
		remedy: "set `live_migration_with_native_tls = false` under [libvirt] in a file in /" + sunbeam + "/nova.conf.d, since Sunbeam has no switch for it",
	},
	{
		marker: "etc/kolla/nova-compute", files: []string{"etc/kolla/nova-compute/nova.conf"},
		remedy: "set `live_migration_with_native_tls = false` under [libvirt] in Kolla's config/nova.conf, and reconfigure",
	},
	{
		marker: "etc/nova", files: usualFiles,
		remedy: "set `live_migration_with_native_tls = false` under [libvirt] in nova.conf",
	},
}

// NativeTLS says whether the Nova of a host has QEMU encrypt migrations. The remedy is its
// deployer's, or else one for any platform.
func NativeTLS(root fs.FS) (remedy string, on bool) {
	for _, d := range deployers {
		if marked, _ := fs.Glob(root, d.marker); len(marked) > 0 && d.hasNativeTLS(root) {
			return precondition + d.remedy, true
		}
	}
	return precondition + "migrate without --tls, or turn the platform's TLS for migrations off", false
}

// hasNativeTLS passes over a file that it cannot read or parse.
func (d deployer) hasNativeTLS(root fs.FS) (on bool) {
	for _, pattern := range d.files {
		names, _ := fs.Glob(root, pattern)
		for _, name := range names {
			text, _ := fs.ReadFile(root, name)
			if file, err := ini.LoadSources(ini.LoadOptions{SkipUnrecognizableLines: true, InsensitiveSections: true}, text); err == nil {
				on = file.Section("libvirt").Key("live_migration_with_native_tls").MustBool(on)
			}
		}
	}
	return on
}
