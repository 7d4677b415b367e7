package compat_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The destination's file is a used one, so a page that nobody clears shows.
func TestSettingsThatChangeTheStream(t *testing.T) {
	t.Parallel()
	const uuid = "0f6c3a52-7d1e-4b0a-9c55-2e8d41b7a903"
	newer := releases[1:]
	for _, c := range []struct {
		name       string
		releases   []string // the first is CI's
		args       []string
		enable     []string
		parameters lab.Args
		channels   int
		relay      string // why the block is relayed, or "*" if there is no block list to go by
	}{
		{name: "zero pages in multifd packets", releases: newer, enable: []string{"multifd"}, parameters: lab.Args{"zero-page-detection": "multifd"}},
		{name: "zero pages on the main channel", releases: newer, enable: []string{"multifd"}, parameters: lab.Args{"zero-page-detection": "legacy"}},
		{name: "zero pages as data", releases: newer, parameters: lab.Args{"zero-page-detection": "none"}},
		{name: "a sync after each section", releases: newer, args: []string{"-global", "migration.multifd-flush-after-each-section=on"}},
		{name: "one channel", releases: releases, channels: 1},
		{name: "sixteen channels", releases: releases, channels: 16},
		{name: "validate-uuid", releases: releases, args: []string{"-uuid", uuid}, enable: []string{"validate-uuid"}},
		{name: "switchover-ack", releases: []string{"11.1", "10.0"}, enable: []string{"return-path", "switchover-ack"}},
		{name: "auto-converge", releases: releases, enable: []string{"auto-converge"}},
		{name: "zero-copy-send", releases: []string{"10.0", "7.2", "11.1"}, enable: []string{"multifd", "zero-copy-send"}},
		{name: "rdma-pin-all", releases: releases, enable: []string{"rdma-pin-all"}},
		{name: "no description of the devices", releases: releases, args: []string{"-machine", "suppress-vmdesc=on"}},
		{name: "no run state", releases: releases, args: []string{"-global", "migration.store-global-state=off"}},
		{name: "no footers", releases: releases, args: []string{"-global", "migration.send-section-footer=off"}, relay: "no footer"},
		{name: "no configuration", releases: []string{"7.2"}, args: []string{"-global", "migration.send-configuration=off"}, relay: "*"},
		{name: "zlib", releases: []string{"11.1", "10.0", "7.2"}, parameters: lab.Args{"multifd-compression": "zlib"}, relay: "compression"},
		// QEMU 11.1 loses pages then, without proxies too.
		{name: "postcopy that never begins", releases: []string{"10.0", "7.2"}, enable: []string{"postcopy-ram"}},
		{name: "block migration", releases: []string{"7.2"}, args: []string{"-drive", "if=virtio,driver=null-co,size=1M,read-zeroes=on"}, enable: []string{"block"}, relay: "*"},
	} {
		for i, release := range c.releases {
			run(t, c.name+" on QEMU "+release, func(t *testing.T) {
				if longUnless(t, i == 0); slices.Contains(c.enable, "postcopy-ram") {
					lab.NeedRoot(t) // for userfaultfd
				}
				g := small(release, "pc", c.args...)
				from, to := g.Boot(t), onFile(g, usedFile(t, smallSize), "on").Await(t)
				if from.Enable(c.enable...); c.parameters != nil {
					from.Set(c.parameters)
				}
				switch r := migrate(t, channels(c.channels), from, to); c.relay {
				case "":
					direct(t, r, "ram")
				case "*":
					relayed(t, r)
				default:
					lab.Placed(t, r, "ram", rdmaproto.Relay, c.relay)
				}
			})
		}
	}
}

func TestPostcopyBeginsBetweenReleases(t *testing.T) {
	t.Parallel()
	for _, c := range [][2]string{{"7.2", "10.0"}, {"10.0", "11.1"}, {"11.1", "10.0"}} {
		for name, backend := range map[string]string{"shared": lab.Shared, "private": lab.Private} {
			run(t, fmt.Sprint("from QEMU ", c[0], " to ", c[1], " in ", name, " memory"), func(t *testing.T) {
				longUnless(t, c[0] == "7.2" && backend == lab.Private)
				lab.NeedRoot(t) // for userfaultfd
				guest := func(release string) lab.Guest {
					g := small(release, "pc-q35-7.2", "-cpu", "qemu64")
					g.Backend, g.Load.Hot = backend, 4*MiB
					return g
				}
				from, to := guest(c[0]).Boot(t), guest(c[1]).Await(t)
				from.Enable("postcopy-ram")
				prolong(from)
				sender, receiver := lab.Proxies{}.Start(t, from, to)
				lab.Eventually(t, "a whole pass", func() bool { return from.Migration().RAM.Transferred > 8*MiB })
				from.Do("migrate-start-postcopy", nil)
				r := lab.Completed(t, sender, receiver)
				lab.Placed(t, r, "ram", rdmaproto.Staged, "")
				if r.BytesDirect < 4*MiB || from.Event("MIGRATIONpostcopy-active").IsZero() {
					t.Errorf("postcopy has not begun, or only %d bytes were placed directly", r.BytesDirect)
				}
				lab.Arrived(t, from, to)
			})
		}
	}
}

func TestXBZRLEDeltasLandOnTheRightVersions(t *testing.T) {
	t.Parallel()
	for _, c := range [][2]string{{"7.2", "10.0"}, {"10.0", "11.1"}, {"11.1", "11.1"}} {
		run(t, fmt.Sprint("from QEMU ", c[0], " to ", c[1]), func(t *testing.T) {
			longUnless(t, c[0] == "7.2")
			from, to := small(c[0], "").Boot(t), onFile(small(c[1], ""), usedFile(t, smallSize), "on").Await(t)
			from.Enable("xbzrle")
			// A cache of half the hot pages mixes deltas with whole pages.
			from.Set(lab.Args{"downtime-limit": 1, "max-bandwidth": 2 * MiB, "xbzrle-cache-size": MiB / 2})
			sender, receiver := lab.Proxies{}.Start(t, from, to)
			lab.Eventually(t, "deltas", func() bool { return from.Migration().XBZRLE.Pages > 200 || sender.Exited() })
			converge(t, from, sender)
			if direct(t, lab.Completed(t, sender, receiver), "ram"); from.Migration().XBZRLE.Pages == 0 {
				t.Error("QEMU sent no delta")
			}
			lab.Arrived(t, from, to)
		})
	}
}

func TestPauseBeforeSwitchoverWaitsForTheUser(t *testing.T) {
	t.Parallel()
	g := small("10.0", "pc")
	from, to := g.Boot(t), g.Await(t)
	from.Enable("pause-before-switchover")
	sender, receiver := lab.Proxies{}.Start(t, from, to)
	from.AwaitMigration("pre-switchover")
	from.Do("migrate-continue", lab.Args{"state": "pre-switchover"})
	direct(t, lab.Completed(t, sender, receiver), "ram")
	lab.Arrived(t, from, to)
}

func bitmapSum(t *testing.T, vm *lab.VM) string {
	t.Helper()
	var reply struct{ SHA256 string }
	lab.Check(t, vm.Try("x-debug-block-dirty-bitmap-sha256", lab.Args{"node": "disk", "name": "backup"}, &reply))
	return reply.SHA256
}

func TestDirtyBitmapsDoNotKeepRAMFromBeingPlaced(t *testing.T) {
	t.Parallel()
	eachRelease(t, []string{"11.1"}, func(t *testing.T, release string) {
		for _, way := range []string{"one channel", "multifd", "postcopy"} {
			run(t, "by "+way, func(t *testing.T) {
				postcopy := way == "postcopy"
				g := small(release, "pc", "-blockdev", "null-co,node-name=disk,size=4294967296")
				from, to := g.Boot(t), g.Await(t)
				// QEMU begins postcopy only for a bitmap that does not fit in the downtime.
				granularity := map[bool]int{false: 4 * MiB, true: 512}[postcopy]
				from.Do("block-dirty-bitmap-add", lab.Args{"node": "disk", "name": "backup", "granularity": granularity})
				clean := bitmapSum(t, from)
				for _, at := range []string{"0", "3M", "1G", "4095M"} {
					from.Human(`qemu-io disk "write ` + at + ` 70k"`)
				}
				want := bitmapSum(t, from)
				from.Enable("dirty-bitmaps")
				if way == "multifd" {
					useMultifd(from, 2)
				} else if postcopy {
					prolong(from)
				}
				if postcopy && release == "7.2" { // which, by itself, leaves out the last pass of RAM then
					from.Do("stop", nil)
				}
				sender, receiver := lab.Proxies{}.Start(t, from, to)
				if postcopy {
					from.AwaitMigration("active")
					from.Do("migrate-start-postcopy", nil)
				}
				direct(t, lab.Completed(t, sender, receiver), "ram")
				if got := bitmapSum(t, to); got != want || got == clean {
					t.Errorf("the bitmap's sum is %s, want %s", got, want)
				}
				if began := !from.Event("MIGRATIONpostcopy-active").IsZero(); began != postcopy {
					t.Errorf("postcopy has begun: %v", began)
				}
				lab.SameRAM(t, from, to)
				to.Do("cont", nil)
				to.AwaitRunning()
			})
		}
	})
}

// Such a "migration" leaves the source running.
func TestABackgroundSnapshotNeverRunsTwice(t *testing.T) {
	t.Parallel()
	lab.NeedRoot(t) // for userfaultfd
	g := small("10.0", "pc")
	from, to := g.Boot(t), g.Start(t, "-incoming", "defer")
	from.Enable("background-snapshot")
	sender, _ := lab.Proxies{}.Start(t, from, to)
	sender.Expect(1, "background-snapshot")
	if from.AwaitRunning(); to.State() != "inmigrate" {
		t.Errorf("the destination is %s", to.State())
	}
}
