package libvirt_test

import (
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// stock returns a domain as virt-install 4.1 makes it for Debian 11, but for SPICE and sound,
// which need modules of QEMU. Above all, it has no memoryBacking.
func (h *host) stock() spec {
	return spec{
		backing:  plain,
		machine:  "q35",
		features: "<acpi/><apic/><vmport state='off'/>",
		builtIn: "<controller type='usb' model='qemu-xhci' ports='15'/><memballoon model='virtio'/>" +
			"<controller type='pci' model='pcie-root'/>" + strings.Repeat("<controller type='pci' model='pcie-root-port'/>", 14),
		// The disk is read-only, since libvirt takes a writable image for shared only on a network file system.
		devices: h.sharedDisk("<readonly/>") + `
			<interface type='user'><model type='virtio'/></interface>
			<channel type='unix'><source mode='bind'/><target type='virtio' name='org.qemu.guest_agent.0'/></channel>
			<input type='tablet' bus='usb'/>
			<video><model type='virtio'/></video>
			<rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>`,
		more: `<vcpu>2</vcpu>
			<clock offset='utc'>
				<timer name='rtc' tickpolicy='catchup'/><timer name='pit' tickpolicy='delay'/><timer name='hpet' present='no'/>
			</clock>
			<pm><suspend-to-mem enabled='no'/><suspend-to-disk enabled='no'/></pm>`,
	}
}

// placedPrivately checks that the daemon has written the guest's RAM, and left the video RAM to QEMU.
func placedPrivately(t *testing.T, r report.Report) {
	t.Helper()
	lab.Placed(t, r, "pc.ram", rdmaproto.Staged, "it is private memory")
	lab.Placed(t, r, "0000:00:01.0/vga.vram", rdmaproto.Relay, "belongs to a device")
}

// QEMU runs as libvirt's user here, so the daemon writes to another user's process.
func TestADomainOfVirtInstallIsPlacedDirectly(t *testing.T) {
	lab.Long(t)
	a, _ := hosts(t)
	g := a.boot(a.stock())
	for _, way := range [][]string{nil, {"--parallel"}} {
		r := g.migrate(way...)
		g.placedDirectly(r)
		placedPrivately(t, r)
	}
}

func TestADomainOfVirtInstallIsPlacedDirectlyWithPostcopy(t *testing.T) {
	a, _ := hosts(t)
	s := a.stock()
	s.more += asRoot
	g := a.boot(s)

	t.Log("postcopy begins")
	virsh := g.startPostcopy()
	g.hurryPostcopy()
	r := g.arrives(virsh)
	placedPrivately(t, r)
	g.placedUntilPostcopy(r)

	t.Log("precopy completes")
	r = g.migrate("--postcopy")
	placedPrivately(t, r)
	g.placedDirectly(r)
}
