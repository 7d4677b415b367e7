package nova

import (
	"strings"
	"testing"
	"testing/fstest"
)

func TestTheRemedyIsThatOfTheDeployerWhichHasTheTLSOn(t *testing.T) {
	const on, off = "[libvirt]\nlive_migration_with_native_tls = True\n", "[libvirt]\nlive_migration_with_native_tls = false\n"
	for name, c := range map[string]struct {
		files  map[string]string
		remedy string
	}{
		"no Nova":               {},
		"Nova's default":        {files: map[string]string{"etc/nova/nova.conf": "[libvirt]\n#live_migration_with_native_tls = true\n"}},
		"in another section":    {files: map[string]string{"etc/nova/nova.conf": "[DEFAULT]\nlive_migration_with_native_tls = true\n[libvirt]\n"}},
		"by hand":               {map[string]string{"etc/nova/nova.conf": on}, "in nova.conf"},
		"as an editor saves it": {map[string]string{"etc/nova/nova.conf": "\ufeff[libvirt]\r\nlive_migration_with_native_tls='yes' \r\n"}, "in nova.conf"},
		"a file without it":     {map[string]string{"etc/nova/nova.conf": on, "etc/nova/nova-compute.conf": "[libvirt]\nvirt_type=kvm\n"}, "in nova.conf"},
		"overridden":            {files: map[string]string{"etc/nova/nova.conf": on, "etc/nova/nova.conf.d/mine.conf": off}},
		"OpenStack-Ansible":     {map[string]string{"openstack/venvs/nova-30.0.0/bin/nova-compute": "", "etc/nova/nova.conf": on}, "nova_nova_conf_overrides"},
		"Red Hat":               {map[string]string{"var/lib/openstack/nova/01-nova.conf": off, "var/lib/openstack/nova/02-host.conf": on}, "edpm_nova_live_migration_native_tls"},
		"Red Hat, earlier":      {map[string]string{"var/lib/openstack/config/nova/02-host.conf": on}, "edpm_nova_live_migration_native_tls"},
		"Sunbeam":               {map[string]string{sunbeam + "/nova.conf": on}, "Sunbeam"},
		"Sunbeam, overridden":   {files: map[string]string{sunbeam + "/nova.conf": on, sunbeam + "/nova.conf.d/mine.conf": off}},
		"Kolla":                 {map[string]string{"etc/kolla/nova-compute/nova.conf": on}, "Kolla"},
	} {
		root := fstest.MapFS{}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if remedy, isOn := NativeTLS(root); isOn != (c.remedy != "") || !strings.Contains(remedy, c.remedy) {
			t.Errorf("%s: got %v and %q, want %q", name, isOn, remedy, c.remedy)
		}
	}
}
