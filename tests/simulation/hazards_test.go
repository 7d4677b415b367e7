package simulation

// Stripping pages out of QEMU's stream has 26 known hazards. Their tests are named
// TestHazardNN, here (S) and in package stream (P).
//
//	 1 sections without a length      P S    14 a stalled multifd channel        S
//	 2 switching to relay             P S    15 a write after the end of RAM     S
//	 3 a block that is half stripped    S    16 XBZRLE deltas                    S
//	 4 QEMU's map of received pages   P S    17 old content at the destination   S
//	 5 postcopy                       P S    18 pages that are never sent        S
//	 6 compression                    P S    19 the order of connections         S
//	 7 COLO, and RAM without an END   P S    20 probing QEMU's socket            S
//	 8 virtio-mem                     P S    21 "completed" means only written   S
//	 9 block names                    P      22 the end mark commits             S
//	10 resizable blocks                 S    23 queues add to downtime           S
//	11 CONTINUE                       P      24 checks that a write skips      P S
//	12 the main channel's buffer      P S    25 other work that a write skips
//	13 the barrier at a sync point    P S    26 persistent memory
//
// 25 asks nothing of the proxy that a model could show: guests that run on after a
// migration, in tests/qemu, are its test. For 26 the proxy syncs a DAX mapping before
// it confirms, and that is untested, for want of such a device. COLO that the stream
// does not announce (7) and QEMU's bandwidth cap (23) are known only through QMP.

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/stream"
	"github.com/qrdma/qrdma-proxy/tests/internal/memory"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// busy returns a guest with a shared block, whose pages go by RDMA WRITE, and a small one that is relayed.
func busy(change func(*qemusim.Config)) scenario {
	s := scenario{Backing: stale, Transport: session.RDMA, Registration: placement.Whole, Latency: time.Millisecond, Guest: qemusim.Config{
		Blocks: []qemusim.Block{{Name: "ram", Pages: 24, Shared: true}, {Name: "rom", Pages: 3}}, Rounds: 3, Zero: 40, Dirty: 80, ReturnPath: true,
	}}
	if change != nil {
		change(&s.Guest)
	}
	return s
}

func inPrivateMemory(g *qemusim.Config) { g.Blocks[0].Shared, g.Blocks[0].Private = false, true }

// mustComplete runs a scenario with some seeds, and returns the sum of their reports.
func mustComplete(t *testing.T, s scenario, prepare func(*world)) (sum report.Report) {
	t.Helper()
	for s.Guest.Seed = range uint64(4) {
		simulate(t, s, prepare, func(w *world) {
			judge(w)
			r := w.source.Report()
			sum.BytesDirect, sum.BytesZero, sum.BytesRelayed = sum.BytesDirect+r.BytesDirect, sum.BytesZero+r.BytesZero, sum.BytesRelayed+r.BytesRelayed
			sum.Blocks, sum.BytesSavedByCompression = r.Blocks, sum.BytesSavedByCompression+r.BytesSavedByCompression
		})
	}
	return sum
}

func mustStrip(t *testing.T, s scenario, prepare func(*world)) {
	t.Helper()
	if r := mustComplete(t, s, prepare); r.BytesDirect+r.BytesZero == 0 {
		t.Error("nothing was placed directly")
	}
}

func mustRelay(t *testing.T, s scenario) {
	t.Helper()
	s.Backing = holes
	if r := mustComplete(t, s, nil); r.BytesDirect+r.BytesZero > 0 {
		t.Error("pages were placed directly")
	}
}

func mustSwitch(t *testing.T, s scenario) {
	t.Helper()
	if r := mustComplete(t, s, nil); r.BytesDirect+r.BytesZero == 0 || r.Blocks[0].Placement != "relay" {
		t.Errorf("there was no switch from stripping to relaying: %+v", r)
	}
}

func eachStyle(t *testing.T, test func(t *testing.T, style qemusim.Style)) {
	for style, name := range []string{"10.0", "10.0 as 8.2", "10.0 as 8.0", "7.2"} {
		t.Run(name, func(t *testing.T) { test(t, qemusim.Style(style)) })
	}
}

func TestHazard01ASectionThatCannotBeParsedIsRelayed(t *testing.T) {
	mustRelay(t, busy(func(g *qemusim.Config) { g.Obstacle = qemusim.EarlyDevice }))
	mustRelay(t, busy(func(g *qemusim.Config) { g.Obstacle = qemusim.UnknownSection }))
	// With multifd, pages come before the section's header does.
	mustSwitch(t, busy(func(g *qemusim.Config) { g.Obstacle, g.Multifd = qemusim.UnknownSection, 2 }))
}

// judge wants QEMU to load no page itself, and to get each byte of the other sections.
func TestHazard01PagesArePlacedBesideTheSectionsThatAreKnown(t *testing.T) {
	for name, change := range map[string]func(*qemusim.Config){
		"dirty bitmaps":                     func(g *qemusim.Config) { g.Bitmaps = true },
		"VFIO devices":                      func(g *qemusim.Config) { g.VFIO = 3 },
		"those of QEMU 7.2":                 func(g *qemusim.Config) { g.VFIO, g.Style = 3, qemusim.QEMU72 },
		"those with their state on multifd": func(g *qemusim.Config) { g.VFIO, g.Multifd, g.DeviceState = 2, 2, true },
		"Proxmox's state":                   func(g *qemusim.Config) { g.Proxmox, g.Bitmaps = true, true },
		"sections that come before RAM's":   func(g *qemusim.Config) { g.VFIO, g.Proxmox, g.OthersFirst = 2, true, true },
	} {
		t.Run(name, func(t *testing.T) { mustStrip(t, busy(change), nil) })
	}
}

func TestHazard02TheSwitchToRelayingLosesNothing(t *testing.T) {
	mustSwitch(t, busy(func(g *qemusim.Config) { g.Obstacle, g.Blocks = qemusim.UnknownCommand, g.Blocks[:1] }))
	mustSwitch(t, busy(func(g *qemusim.Config) { g.Obstacle = qemusim.UnknownRecord }))
	eachStyle(t, func(t *testing.T, style qemusim.Style) {
		mustSwitch(t, busy(func(g *qemusim.Config) { g.Obstacle, g.Multifd, g.Style = qemusim.UnknownCommand, 3, style }))
	})
}

// judge counts the pages of a shared block that QEMU has loaded itself.
func TestHazard03NoRecordOfADirectBlockReachesQEMU(t *testing.T) {
	mustStrip(t, busy(func(g *qemusim.Config) { g.Zero = 100 }), nil)
}

func TestHazard04ARelayedZeroEntryClearsWhatWasPlaced(t *testing.T) {
	mustSwitch(t, busy(func(g *qemusim.Config) { g.Obstacle, g.Multifd, g.Zero = qemusim.UnknownCommand, 2, 60 }))
}

func TestHazard06CompressionPlacesNoData(t *testing.T) {
	for name, change := range map[string]func(*qemusim.Config){
		"compress":            func(g *qemusim.Config) { g.Obstacle = qemusim.CompressedPages },
		"multifd-compression": func(g *qemusim.Config) { g.Obstacle, g.Multifd = qemusim.CompressedPackets, 2 },
		"that in QEMU 7.2":    func(g *qemusim.Config) { g.Obstacle, g.Multifd, g.Style = qemusim.CompressedPackets, 2, qemusim.QEMU72 },
	} {
		t.Run(name, func(t *testing.T) {
			if r := mustComplete(t, busy(change), nil); r.BytesDirect > 0 || r.Blocks[0].Placement != "relay" {
				t.Errorf("it was not relayed: %+v", r)
			}
		})
	}
}

func TestHazard06CompressionAfterPlacedDataFailsSafely(t *testing.T) {
	simulate(t, busy(func(g *qemusim.Config) { g.Multifd = 1 }), func(w *world) {
		packets := 0
		w.meddle = func(channel int, data []byte) []byte {
			const flags, zlib = 11, 2
			if channel == 1 && len(data) > 4096 {
				if packets++; packets > 3 {
					data[flags] |= zlib
				}
			}
			return data
		}
	}, func(w *world) {
		if wantError(w, w.source.err, "after pages were placed directly"); w.ramUsed {
			w.t.Error("the destination QEMU has gone on to the devices")
		}
	})
}

func TestHazard07DevicesWaitForThePagesEvenWithoutAnEnd(t *testing.T) {
	mustStrip(t, busy(func(g *qemusim.Config) { g.Obstacle = qemusim.NoEnd }), nil)
}

// probes says whether the real probe would try a block against 1 MiB of shared memory.
func probes(t *testing.T, block stream.Block) bool {
	const size = 1 << 20
	fd, err := unix.MemfdCreate("ram", unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	if err := unix.Ftruncate(fd, size); err != nil {
		t.Fatal(err)
	}
	memory, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(memory) }()
	qemu, channel := io.Pipe()
	_ = qemu.Close()
	_, err = ramblocks.Probe(t.Context(), ramblocks.Request{PID: os.Getpid(), QEMU: channel, Blocks: []stream.Block{block}, PageSize: 4096})
	return errors.Is(err, io.ErrClosedPipe)
}

func TestHazard08ADevicesBlockIsLeftToQEMU(t *testing.T) {
	if probes(t, stream.Block{Name: "0000:00:02.0/vm0", Size: 1 << 20}) || !probes(t, stream.Block{Name: "/objects/vm0", Size: 1 << 20}) {
		t.Error("of a device's block and a backend's, just the second is to be probed")
	}
}

// judge also sees that the block list reaches QEMU unchanged.
func TestHazard10ABlockOfAnotherSizeIsLeftToQEMU(t *testing.T) {
	for size, want := range map[uint64]bool{1 << 19: false, 1 << 20: true, 1 << 21: false} {
		if probes(t, stream.Block{Name: "ram", Size: size}) != want {
			t.Errorf("probing a block of %d bytes is not %v", size, want)
		}
	}
}

// manyPages fill all rings and sockets within one epoch.
func manyPages(g *qemusim.Config) { g.Blocks[0].Pages, g.Rounds, g.Zero, g.Dirty = 250, 0, 0, 5 }

// The simulated QEMU holds each footer back until its next flush.
func TestHazard12PagesFlowWhileTheMainChannelHoldsAFooterBack(t *testing.T) {
	mustStrip(t, busy(func(g *qemusim.Config) { manyPages(g); g.Multifd = 1 }), nil)
}

// TestTheSeedsCatchABrokenProxy shows that this fails without the barrier.
func TestHazard13APagesVersionsLandInOrderAcrossChannels(t *testing.T) {
	eachStyle(t, func(t *testing.T, style qemusim.Style) {
		mustStrip(t, busy(func(g *qemusim.Config) { g.Multifd, g.Style, g.Dirty = 4, style, 100 }), nil)
	})
}

func TestHazard14AChannelIsReadUpToItsSyncWhileOthersWait(t *testing.T) {
	mustStrip(t, busy(func(g *qemusim.Config) { manyPages(g); g.Multifd, g.Style = 3, qemusim.QEMU72 }), nil)
}

func TestHazard15NothingIsWrittenAfterTheSeal(t *testing.T) {
	const afterSeal = "> bytes 0000000000000010 7e 00000002 00"
	misbehave(t, afterSeal, "not open to it", func(a *actor) error { return a.perform("> zero 0 0 00*4096") })
	misbehave(t, afterSeal, "not open to it", func(a *actor) error {
		err := a.perform("> staged 0 0 99*4096")
		a.pool.drain()
		return errors.Join(err, a.stream.CheckMemory(a.ram.blocks))
	})
}

func TestHazard15DeviceStateComesBesideOrBehindTheLastSync(t *testing.T) {
	for _, style := range []qemusim.Style{qemusim.QEMU10, qemusim.QEMU10Machine80} {
		mustStrip(t, busy(func(g *qemusim.Config) { g.Multifd, g.Style, g.DeviceState = 3, style, true }), nil)
	}
}

func TestHazard16ADeltaMeetsThePagesLastVersion(t *testing.T) {
	mustStrip(t, busy(func(g *qemusim.Config) { g.XBZRLE, g.Zero, g.Rounds = true, 5, 6 }), nil)
}

// eachMemory runs a test for each kind of memory that is placed directly.
func eachMemory(t *testing.T, s scenario, test func(*testing.T, scenario)) {
	t.Run("a named file", func(t *testing.T) { test(t, s) })
	s.Unnamed = true
	t.Run("a file without a name", func(t *testing.T) { test(t, s) })
	s.Guest.Blocks = slices.Clone(s.Guest.Blocks)
	inPrivateMemory(&s.Guest)
	t.Run("private memory", func(t *testing.T) { test(t, s) })
}

func TestHazard17ZeroPagesClearOldContent(t *testing.T) {
	eachMemory(t, busy(func(g *qemusim.Config) { g.Zero, g.Rounds, g.Multifd = 90, 0, 2 }), func(t *testing.T, s scenario) {
		for _, s.Backing = range []backing{stale, staleSpots} {
			mustStrip(t, s, nil)
		}
	})
}

// judge wants such a page cleared in a named file, and left as it is in fresh memory.
func TestHazard18PagesThatNeverComeHoldNothingOfAnotherGuest(t *testing.T) {
	eachMemory(t, busy(func(g *qemusim.Config) { g.Free, g.Dirty = 70, 5 }), func(t *testing.T, s scenario) { mustStrip(t, s, nil) })
}

// Without zero pages, deltas and checksums, no page gives the proxy a reason to read.
func TestHazard18NoSealReadsTheMemory(t *testing.T) {
	eachMemory(t, busy(func(g *qemusim.Config) { g.Free, g.Dirty, g.Zero = 70, 20, 0 }), func(t *testing.T, s scenario) {
		for _, s.Guest.Obstacle = range []qemusim.Obstacle{"", qemusim.UnknownCommand} {
			for _, s.Backing = range []backing{prealloc, stale} {
				simulate(t, s, nil, func(w *world) {
					judge(w)
					if placed, read := w.source.Report().BytesDirect, w.ram.access.read.Load(); placed == 0 || read > 0 {
						w.t.Errorf("%d bytes were placed, and %d were read from the first of them on", placed, read)
					}
				})
			}
		}
	})
}

// Only a page that holds data is stored to, so a hole under a zero page stays one.
func TestZeroPagesLeavePrivateMemorySparse(t *testing.T) {
	s := busy(func(g *qemusim.Config) { inPrivateMemory(g); g.Zero = 100 })
	s.Backing = holes
	simulate(t, s, nil, func(w *world) {
		judge(w)
		if touched := w.ram.access.private.Load() + w.ram.access.read.Load(); touched > 0 {
			w.t.Errorf("%d bytes were touched", touched)
		}
	})
}

// The simulated destination takes its first connection for the main channel.
func TestHazard19TheMainChannelConnectsFirstEvenIfItSpeaksLast(t *testing.T) {
	mustStrip(t, busy(func(g *qemusim.Config) { g.Multifd = 3 }), func(w *world) {
		w.meddle = func(channel int, data []byte) []byte {
			if channel == 0 && bytes.HasPrefix(data, []byte("QEVM")) {
				time.Sleep(time.Second)
			}
			return data
		}
	})
}

// Postcopy's preempt channel is silent too.
func TestHazard19AMultifdChannelThatIsSlowToGreetIsStillOne(t *testing.T) {
	s := busy(func(g *qemusim.Config) { g.Multifd = 3; g.EnablePostcopy(false, false) })
	s.From, s.Backing = handover.QMP, holes
	mustStrip(t, s, func(w *world) {
		w.meddle = func(channel int, data []byte) []byte {
			if channel == 2 && len(data) == stream.MultifdGreeting {
				time.Sleep(time.Second)
			}
			return data
		}
	})
}

func TestHazard20QEMUsSocketGetsOnlyTheMigrationsConnections(t *testing.T) {
	s := busy(func(g *qemusim.Config) { g.Multifd = 2 })
	for first, want := range map[string]int{"QEVM": 3, "GET ": 0} {
		simulate(t, s, func(w *world) {
			w.meddle = func(_ int, data []byte) []byte { return bytes.Replace(data, []byte("QEVM"), []byte(first), 1) }
		}, func(w *world) {
			if w.dials != want {
				w.t.Errorf("a stream that begins with %q makes %d connections, want %d", first, w.dials, want)
			}
		})
	}
}

func TestHazard21TheSourceQEMUsWordIsNotTaken(t *testing.T) {
	s := busy(func(g *qemusim.Config) { g.ReturnPath = false })
	s.Buffer = 1 << 20
	simulate(t, s, func(w *world) {
		w.atRAMEnd = func() {
			w.stop[killDestination]()
			time.Sleep(time.Second)
		}
	}, func(w *world) {
		if wantError(w, w.source.err, "if the source QEMU says completed, cont it"); w.played != nil {
			w.t.Errorf("the source QEMU has not completed: %v", w.played)
		}
	})
}

func TestHazard22AGuestThatMayHaveStartedIsNotLeftToTheSource(t *testing.T) {
	wantUnknown := func(w *world) {
		if w.checkSafe(); !w.started || !handover.IsUnknown(w.source.err) {
			w.t.Errorf("started is %v, and the source ends with %v", w.started, w.source.err)
		}
	}
	t.Run("the description is cut", func(t *testing.T) {
		simulate(t, busy(nil), func(w *world) {
			w.meddle = func(_ int, data []byte) []byte {
				cut, last := bytes.CutSuffix(data, []byte("[]}]}"))
				if last {
					time.AfterFunc(time.Second, w.stop[cancelMigration])
				}
				return cut
			}
		}, wantUnknown)
	})
	t.Run("the last reply is lost", func(t *testing.T) {
		s := busy(nil)
		s.Faults = []fault{{Kind: loseLink, From: started}}
		simulate(t, s, nil, wantUnknown)
	})
}

func TestHazard23ASlowLinkSlowsQEMUDown(t *testing.T) {
	s := busy(func(g *qemusim.Config) { manyPages(g); g.Rounds, g.Dirty = 3, 100 })
	s.Latency = 20 * time.Millisecond
	s.Buffer = 200 << 10
	var written, lead uint64
	simulate(t, s, func(w *world) {
		w.meddle = func(_ int, data []byte) []byte {
			lead = max(lead, written-min(written, w.dest.Direct.Load()+w.dest.Relayed.Load()))
			written += uint64(len(data))
			return data
		}
	}, judge)
	if limit := uint64(1 << 20); lead > limit || written < 3*lockedMemory {
		t.Errorf("QEMU was %d of %d bytes ahead, and the rings are sized by %d", lead, written, limit)
	}
}

func TestHazard24APeerReachesOnlyThePagesOfDirectBlocks(t *testing.T) {
	for line, reason := range map[string]string{
		"> staged 0 12288 99*4096":                  "not whole pages",
		"> staged 0 8192 99*8192":                   "not whole pages",
		"> staged 0 1 99*4096":                      "not whole pages",
		"> zero 0 18446744073709547520 00*8192":     "not whole pages",
		"> delta 0 8192 ff1f 02 9999":               "malformed",
		"> staged 1 0 99*4096":                      "not open to it",
		"> zero 2 0 00*4096":                        "not open to it",
		`> control {"type":"finish","id":9}`:        "out of turn",
		`> control {"type":"blocks","id":9}`:        "out of turn",
		`> control {"type":"open","id":9,"body":0}`: "malformed",
	} {
		t.Run(line, func(t *testing.T) { misbehave(t, "> staged", reason, func(a *actor) error { return a.perform(line) }) })
	}
	t.Run("before the table", func(t *testing.T) {
		misbehave(t, `"type":"blocks"`, "not open to it", func(a *actor) error { return a.perform("> zero 0 0 00*4096") })
	})
}

func TestPagesOfAnySizeArePlacedOrRelayed(t *testing.T) {
	for _, size := range []int{1 << 10, 2 << 10, 8 << 10, 64 << 10} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			s := busy(func(g *qemusim.Config) { g.PageSize, g.Multifd, g.Rounds, g.Blocks[0].Pages = size, 2, 1, 4 })
			if size < 4096 {
				mustStrip(t, s, nil)
				return
			}
			s.Backing, s.Buffer = holes, 200<<10
			simulate(t, s, nil, func(w *world) {
				if w.checkSafe(); w.source.err != nil || w.source.Report().BytesDirect > 0 {
					w.t.Errorf("it was not relayed: %+v", w.source.Report())
				}
			})
		})
	}
}

func TestVerifyCatchesAChangedPage(t *testing.T) {
	s := busy(nil)
	s.Verify = true
	simulate(t, s, func(w *world) { w.link.rdma.(*memory.Network).Tamper = func(data []byte) { data[7] ^= 1 } }, func(w *world) {
		if wantError(w, w.source.err, "verify"); w.ramUsed {
			w.t.Error("the destination QEMU has gone on to the devices")
		}
	})
}
