package placement

import (
	"errors"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const gib = 1 << 30

func usualFacts() facts {
	return facts{size: 8 * gib, fileSystem: "tmpfs", pinnable: true, rdma: true, budget: 1 << 60, budgetWhy: "max-pinned",
		limits: fabric.Limits{OnDemand: true, Regions: 1 << 20, RegionSize: 1 << 60}}
}

func TestThePlacementOfABlock(t *testing.T) {
	refusal := errors.New("no")
	onDisk := func(f *facts) { f.fileSystem, f.pinnable = "ext4", false }
	for _, c := range []struct {
		name      string
		change    func(*facts)
		placement rdmaproto.Placement
		reason    string
		chunk     uint64
		ahead     int
	}{
		{"TCP", func(f *facts) { f.rdma = false }, rdmaproto.Staged, "the transport is TCP", 0, 0},
		{"a block with holes", func(*facts) {}, rdmaproto.Pinned, "where densely filled", mib, 0},
		{"a small resident block", func(f *facts) { f.resident, f.size = true, gib/4 }, rdmaproto.Pinned, "chunks of 4.0 MiB", 4 * mib, 8},
		{"a large resident block", func(f *facts) { f.resident, f.size = true, 1024*gib }, rdmaproto.Pinned, "chunks of 128 MiB", 128 * mib, 8},
		{"a resident block on a fast link", func(f *facts) { f.resident, f.size, f.limits.Rate = true, 64*gib, 400e9/8 }, rdmaproto.Pinned, "chunks of 32 MiB", 32 * mib, 8},
		{"a resident block on many cores", func(f *facts) { f.resident, f.cores = true, 64 }, rdmaproto.Pinned, "chunks of 4.0 MiB", 4 * mib, 32},
		{"encrypted", func(f *facts) { f.encrypted, f.Registration = true, Whole }, rdmaproto.Staged, "RDMA is encrypted", 0, 0},
		{"a small budget", func(f *facts) { f.budget = 4 * mib }, rdmaproto.Pinned, "max-pinned allows only 4.0 MiB at a time", mib / 2, 0},
		{"no budget", func(f *facts) { f.budget = 0 }, rdmaproto.ODP, "max-pinned allows only 0 B", mib, 0},
		{"a chunk above the budget", func(f *facts) { f.budget, f.ChunkSize = mib, 2*mib }, rdmaproto.ODP, "max-pinned allows only", 2 * mib, 0},
		{"chunk", func(f *facts) { f.Registration, f.ChunkSize = Chunk, 2*mib }, rdmaproto.Pinned, "chunks of 2.0 MiB", 2 * mib, 4},
		{"whole", func(f *facts) { f.Registration = Whole }, rdmaproto.Pinned, "registered whole", gib, 0},
		{"whole, above the budget", func(f *facts) { f.Registration, f.budget = Whole, gib }, rdmaproto.Pinned, "allows only 1.0 GiB at a time", mib, 8},
		{"whole, above the device's limit", func(f *facts) { f.Registration, f.limits.RegionSize = Whole, mib/2 }, rdmaproto.Pinned, "chunks of 512 KiB", mib / 2, 16},
		{"odp", func(f *facts) { f.Registration = ODP }, rdmaproto.ODP, "registration is set to odp", mib, 0},
		{"staged", func(f *facts) { f.Registration = Staged }, rdmaproto.Staged, "registration is set to staged", 0, 0},
		{"a file on a disk", onDisk, rdmaproto.ODP, "a file on ext4 cannot be pinned safely", mib, 0},
		{"a file on a disk, whole", func(f *facts) { onDisk(f); f.Registration = Whole }, rdmaproto.ODP, "ext4", mib, 0},
		{"a file on a disk, without ODP", func(f *facts) { onDisk(f); f.limits.OnDemand = false }, rdmaproto.Staged, "safely, and the device has no on-demand paging", 0, 0},
		{"pinning refused", func(f *facts) { f.pinRefused = refusal }, rdmaproto.ODP, "pinning was refused (no)", mib, 0},
		{"both refused", func(f *facts) { f.pinRefused, f.odpRefused = refusal, refusal }, rdmaproto.Staged, "(no), and on-demand paging was refused (no)", 0, 0},
	} {
		f := usualFacts()
		c.change(&f)
		if b := plan(f); b.Placement != c.placement || !strings.Contains(b.Reason, c.reason) || b.ChunkSize != c.chunk || b.Ahead != c.ahead {
			t.Errorf("%s: %+v", c.name, b)
		}
	}
}

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

func TestEveryPlanIsSafeAndOneThatTheSourceTakes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	size := func(unit uint64, bits int) uint64 { return unit * (1 + random.Uint64N(1<<random.IntN(bits))) }
	for range 20000 {
		f := facts{size: size(4096, 30), pinnable: random.IntN(4) > 0, resident: random.IntN(2) == 0, rdma: true, budget: size(1, 42) - 1,
			limits: fabric.Limits{OnDemand: random.IntN(2) == 0, RegionSize: size(1, 50)}}
		f.Registration, f.ChunkSize = pick(random, "", Auto, Whole, Chunk, ODP, Staged), pick(random, 0, size(MinChunk, 16))
		b := plan(f)
		b.Size = f.size
		_, err := NewRouter(rdmaproto.Table{Blocks: []rdmaproto.Block{b}}, 0)
		automatic := f.Registration == "" || f.Registration == Auto
		for fault, found := range map[string]bool{
			"the source refuses it":            err != nil,
			"it has no reason":                 b.Reason == "",
			"it pins what must not be":         b.Placement == rdmaproto.Pinned && !f.pinnable,
			"its chunks can never be pinned":   b.Placement == rdmaproto.Pinned && min(b.ChunkSize, f.size) > min(f.budget, f.limits.RegionSize),
			"it looks ahead beyond the budget": uint64(b.Ahead)*b.ChunkSize > f.budget,
			"the device has no ODP":            b.Placement == rdmaproto.ODP && !f.limits.OnDemand,
			"it would fill holes":              b.Placement == rdmaproto.Pinned && automatic && !f.resident && (b.Ahead > 0 || b.Threshold < b.ChunkSize*7/8),
		} {
			if found {
				t.Fatalf("%s:\n%+v\n%+v", fault, f, b)
			}
		}
	}
}

func TestMergingSettings(t *testing.T) {
	type pinning = rdmaproto.Pinning
	low, high := new(uint64(1)), new(uint64(2))
	for _, c := range []struct{ own, peer, want pinning }{
		{pinning{Registration: Auto}, pinning{Registration: Whole, ChunkSize: mib + 1, MaxPinned: low}, pinning{Registration: Whole, ChunkSize: mib, MaxPinned: low}},
		{pinning{Registration: Staged, ChunkSize: mib, MaxPinned: low}, pinning{Registration: Whole, ChunkSize: gib, MaxPinned: high}, pinning{Registration: Staged, ChunkSize: mib, MaxPinned: low}},
		{pinning{MaxPinned: high}, pinning{MaxPinned: low}, pinning{MaxPinned: low}},
		{pinning{MaxPinned: high}, pinning{}, pinning{MaxPinned: high}},
	} {
		if got := Merge(c.own, c.peer); !reflect.DeepEqual(got, c.want) {
			t.Errorf("%+v and %+v give %+v", c.own, c.peer, got)
		}
	}
}
