package libvirt_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// migrateByNova has Debian's Nova move the guest, with more lines in the section libvirt of nova.conf.
func (g *guest) migrateByNova(settings string, disks ...string) {
	h, t := g.on, g.on.t
	t.Helper()
	conf := filepath.Join(h.dir, "nova.conf")
	lab.Check(t, os.WriteFile(conf, []byte("[libvirt]\nvirt_type = qemu\n"+settings), 0o644))
	g.hurry()
	script := filepath.Join(lab.Root(), "tests/libvirt/testdata/nova_migrate.py")
	r := g.arrives(h.start(append([]string{"/usr/bin/python3", script, conf, g.name, h.peer.name}, disks...)...))
	g.placedDirectly(r)
	placedPrivately(t, r)
}

func TestUnmodifiedNovaMigratesThroughTheDaemons(t *testing.T) {
	lab.Long(t)
	_, err := os.Stat("/usr/lib/python3/dist-packages/nova")
	lab.Need(t, err == nil, "python3-nova")
	a, b := hosts(t, redirectOn)
	s := a.stock()
	s.more += asRoot

	g := a.boot(s)
	t.Log("with Nova's defaults, and as Kolla sets it up")
	g.migrateByNova("")
	g.migrateByNova("live_migration_inbound_addr = " + a.ip() + "\nlive_migration_permit_post_copy = true")

	t.Log("block migration")
	disk := a.newDisk("vdb")
	s.devices += disk.xml
	a.boot(s).migrateByNova("live_migration_permit_auto_converge = true", "vdb")
	disk.isOn(b)
	if got := b.metrics()[`qrdma_bytes_total{kind="disk",role="destination"}`]; got < diskSize {
		t.Errorf("only %v bytes of the disk have gone through the daemons", got)
	}
}
