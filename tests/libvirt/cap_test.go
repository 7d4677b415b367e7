package libvirt_test

import "testing"

// Under the cap, neither guest would arrive within the test's patience.
func TestAReloadLiftsTheCapOfMigrationsUnderWay(t *testing.T) {
	a, _ := hosts(t, "max-bandwidth: 64KiB", "compress: off")
	guests := []*guest{a.boot(spec{}), a.boot(spec{})}
	first, second := guests[0].startMigration(), guests[1].startMigration("--parallel")
	guests[0].awaitPages(first, "")
	guests[1].awaitPages(second, "")
	for _, g := range guests {
		if r := a.latest(g); r.BytesWire > uint64(r.TotalMS)*64<<10/1000+256<<10 {
			t.Errorf("%d bytes have crossed in %d ms", r.BytesWire, r.TotalMS)
		}
	}
	a.reload("reloaded")
	a.peer.reload("reloaded")
	guests[0].placedDirectly(guests[0].arrives(first))
	guests[1].placedDirectly(guests[1].arrives(second))
}
