package verbs_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/memlock"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// outcome is what a migration has done, by its report and by the kernel's counts.
type outcome struct {
	report.Report
	resident                  uint64 // of the destination's RAM
	sourcePin, destinationPin uint64 // the highest VmPin seen
}

// move migrates a paused guest on two channels, and compares its RAM.
func move(t *testing.T, p lab.Proxies, from, to *lab.VM) outcome {
	t.Helper()
	p.Send = append([]string{"--channels", "2"}, p.Send...)
	receiver, address := p.StartReceiver(t, "--qmp", to.QMP)
	wire := lab.NewWire(t, address)
	seal := wire.HoldAt(lab.Message("seal"))
	sender := p.StartSender(t, wire.Address, "--qmp", from.QMP)
	sourcePeak, destinationPeak := sender.Peak("VmPin"), receiver.Peak("VmPin")
	var o outcome
	// Samples may be few, so one is taken while all is still pinned.
	seal.Do(t, func() { o.sourcePin, o.destinationPin = sender.Memory("VmPin"), receiver.Memory("VmPin") })
	o = outcome{lab.Completed(t, sender, receiver), to.Resident(), max(o.sourcePin, sourcePeak()), max(o.destinationPin, destinationPeak())}
	lab.SameRAM(t, from, to)
	t.Logf("%s; %d KiB resident; VmPin %d KiB at the source, %d KiB at the destination", summary(o.Report), o.resident>>10, o.sourcePin>>10, o.destinationPin>>10)
	return o
}

func between(t *testing.T, what string, value, least, most uint64) {
	t.Helper()
	if value < least || value > most {
		t.Errorf("%s: %d is not between %d and %d", what, value, least, most)
	}
}

func TestVerbsRegistration(t *testing.T) {
	d := labDevice(t)
	const scattered, little = 4, MiB / 2 // pages, each in a chunk of its own; other data
	onDemand, onDemandBytes := rdmaproto.Staged, uint64(0)
	if d.hasODP(t) {
		onDemand, onDemandBytes = rdmaproto.ODP, dataSize
	}
	for _, c := range []struct {
		name, flags      string
		long             bool
		placement        rdmaproto.Placement
		reason           string
		written          uint64 // at least, or exactly 0
		pinned, resident uint64 // at most
	}{
		{"auto keeps a sparse guest sparse", "", false, rdmaproto.Pinned, "where densely filled", dataSize / 4, dataSize, dataSize + little},
		{"whole pins it all", "--registration whole", true, rdmaproto.Pinned, "registered whole", dataSize + scattered*page, guestSize, guestSize},
		{"chunk pins each chunk that has data", "--registration chunk --chunk-size 256KiB", true, rdmaproto.Pinned, "chunks of 256 KiB", dataSize + scattered*page, guestSize, guestSize},
		{"odp pins nothing", "--registration odp", true, onDemand, "registration is set to odp", onDemandBytes / 4, 0, dataSize + little},
		{"staged writes nothing", "--registration staged", true, rdmaproto.Staged, "registration is set to staged", 0, 0, dataSize + little},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.long {
				lab.Long(t)
			}
			from := paused(t, lab.Guest{})
			for i := range uint64(scattered) {
				lab.Fill(t, from, dataStart+dataSize+(2*i+1)*MiB, page)
			}
			o := move(t, d.plainProxies(strings.Fields(c.flags)...), from, from.Guest.Await(t))
			lab.Placed(t, o.Report, "ram", c.placement, c.reason)
			lab.MostlyDirect(t, o.Report)
			between(t, "bytes written", o.BytesRDMA, c.written, 8*c.written)
			between(t, "bytes pinned", o.PeakPinnedBytes, min(c.pinned, c.written), c.pinned)
			between(t, "bytes resident", o.resident, dataSize, c.resident)
			// Adjacent pages merge. Each message from the peer answers one of the source's and takes a
			// receive, and how many of those there are depends on the machine's speed alone.
			if c.written > 0 {
				between(t, "work requests that are WRITEs", o.WorkRequests-min(o.WorkRequests, 2*o.Completions), 0, dataSize/page/4)
			}
		})
	}
}

// full starts a paused guest that has noise in all its RAM above the first MiB.
func full(t *testing.T, g lab.Guest) *lab.VM {
	vm := g.Start(t, "-S")
	lab.Fill(t, vm, MiB, uint64(g.Size)-MiB)
	return vm
}

// eachSize runs test on a guest of twice the budget, and on a large one.
func eachSize(t *testing.T, small int, test func(t *testing.T, size int)) {
	t.Run(fmt.Sprint(small/MiB, " MiB"), func(t *testing.T) { test(t, small) })
	t.Run("256 MiB", func(t *testing.T) {
		lab.Long(t)
		test(t, 256*MiB)
	})
}

func TestVerbsMaxPinned(t *testing.T) {
	d := labDevice(t)
	lab.Long(t)
	eachSize(t, 32*MiB, func(t *testing.T, size int) {
		const budget, buffers = 16 * MiB, 2 * 700 << 10 // the slots of two lanes, which a small window keeps small
		p := d.plainProxies("--registration", "chunk")
		p.Send = []string{"--max-window", "4MiB"}
		p.Receive = []string{"--max-pinned", "16MiB"}
		from := full(t, lab.Guest{Size: size, Backend: prealloc})
		o := move(t, p, from, from.Guest.Await(t))
		lab.Placed(t, o.Report, "ram", rdmaproto.Pinned, "max-pinned allows only 16 MiB")
		between(t, "VmPin", o.destinationPin, budget/2, budget+buffers)
		between(t, "bytes pinned", o.PeakPinnedBytes, budget/2, budget)
		between(t, "bytes written", o.BytesRDMA, uint64(size)/2, 2*uint64(size))
	})
}

func TestVerbsLockedMemoryLimit(t *testing.T) {
	d := labDevice(t)
	info, err := os.Stat(lab.Item(t, "qemu-10.0"))
	lab.Check(t, err)
	user := "65534"
	if owner := info.Sys().(*syscall.Stat_t).Uid; owner != 0 { // the lab may be in a private home
		user = fmt.Sprint(owner)
	}
	limited := func(t *testing.T, limit, size int) outcome {
		p := d.proxies()
		p.Prefix = []string{"prlimit", fmt.Sprint("--memlock=", limit), "setpriv", "--reuid", user, "--regid", user, "--clear-groups"}
		if limit == 0 {
			p.Both = nil
		}
		from := full(t, lab.Guest{Size: size, Machine: "pc", Prefix: p.Prefix})
		return move(t, p, from, from.Guest.Await(t))
	}
	eachSize(t, 16*MiB, func(t *testing.T, size int) {
		const usual = 8 * MiB
		o := limited(t, usual, size)
		lab.Placed(t, o.Report, "ram", rdmaproto.Pinned, "the locked-memory limit allows only")
		between(t, "VmPin at the source", o.sourcePin, MiB, usual)
		between(t, "VmPin at the destination", o.destinationPin, usual/2, usual)
		between(t, "bytes written", o.BytesRDMA, uint64(size)/2, 2*uint64(size))
	})
	t.Run("with a limit of 0 it uses TCP", func(t *testing.T) {
		lab.Long(t)
		lab.Contains(t, limited(t, 0, 8*MiB).TransportReason, "the locked-memory limit is 0 KiB; raise LimitMEMLOCK")
	})
}

func TestVerbsMigrationsShareOneBudget(t *testing.T) {
	d := labDevice(t)
	noLeaks(t)
	const size, limit = 4 * MiB, 6 * MiB
	var budget placement.Budget
	var registrars []*placement.Registrar
	var buffers uint64
	for range 2 {
		domains := []fabric.Domain{fabrictest.Listen(t, new(rdma.Provider), d.addr).Connect(t).Domain}
		r := placement.NewRegistrar(rdmaproto.Pinning{Registration: placement.Chunk, ChunkSize: MiB, MaxPinned: new(uint64(limit))},
			&budget, func() []fabric.Domain { return domains })
		r.Table([]rdmaproto.Block{{Size: size}}, []ramblocks.Result{{Block: &ramblocks.Block{Memory: fabrictest.Memory(t, size), FileSystem: "tmpfs"}}})
		registrars, buffers = append(registrars, r), memlock.Pinned()
	}
	for _, r := range registrars {
		_, err := r.Register(rdmaproto.Register{Want: []rdmaproto.Chunk{{Index: 0}, {Index: 1}, {Index: 2}, {Index: 3}}})
		lab.Check(t, err)
	}
	between(t, "VmPin with both", memlock.Pinned()-buffers, limit, limit)
	lab.Check(t, registrars[0].Close())
	between(t, "VmPin with the second", memlock.Pinned()-buffers, limit-size, limit-size)
	lab.Check(t, registrars[1].Close())
}

func TestVerbsBackingFiles(t *testing.T) {
	d := labDevice(t)
	sh(t, "mkfs.ext4 -qF -b 4096 -O ^has_journal /dev/pmem0")
	check := func(t *testing.T, r report.Report, reason string) {
		if d.hasODP(t) {
			lab.Placed(t, r, "ram", rdmaproto.ODP, reason)
			between(t, "bytes written", r.BytesRDMA, dataSize/4, 2*dataSize)
		} else {
			lab.Placed(t, r, "ram", rdmaproto.Staged, reason+", and the device has no on-demand paging")
			between(t, "bytes written", r.BytesRDMA, 0, 0)
		}
		lab.MostlyDirect(t, r)
		between(t, "bytes pinned", r.PeakPinnedBytes, 0, 0)
	}
	onFile := func(t *testing.T, mount, options string) *lab.VM {
		file := filepath.Join(lab.TempDir(t, lab.Mount(t, "-o", mount, "/dev/pmem0")), "ram")
		return lab.Guest{Size: guestSize, Machine: "pc", Backend: "memory-backend-file,share=on,mem-path=" + file + options}.Await(t)
	}
	t.Run("on ext4", func(t *testing.T) {
		check(t, move(t, d.proxies(), paused(t, lab.Guest{}), onFile(t, "rw", "")).Report, "a file on ext4 cannot be pinned safely")
	})
	t.Run("on DAX, flushed before the guest may run", func(t *testing.T) {
		from, to := paused(t, lab.Guest{}), onFile(t, "dax", ",pmem=on")
		tracing := lab.Mount(t, "-t", "tracefs", "tracefs")
		lab.Check(t, os.WriteFile(tracing+"/events/fs_dax/dax_writeback_range_done/enable", []byte("1"), 0))
		receiver, address := d.proxies().StartReceiver(t, "--qmp", to.QMP)
		wire := lab.NewWire(t, address)
		finish := wire.HoldAt(lab.Message("finish"))
		sender := d.proxies().StartSender(t, wire.Address, "--qmp", from.QMP)
		finish.Do(t, func() {
			trace, err := os.ReadFile(tracing + "/trace")
			lab.Check(t, err)
			lab.Contains(t, string(trace), filepath.Base(lab.Binary)+"-") // a task is NAME-PID
		})
		check(t, lab.Completed(t, sender, receiver), "a file on ext4 with DAX cannot be pinned safely")
		lab.SameRAM(t, from, to)
	})
}
