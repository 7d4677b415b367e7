package simulation

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/nic"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// scenario is one migration and all that befalls it. Only Guest must be set.
type scenario struct {
	Guest   qemusim.Config
	Backing backing
	// Unnamed means that no earlier guest can have used the files of the shared blocks.
	Unnamed bool
	// Who controls each QEMU. libvirt controls both or neither.
	From, To handover.Control
	// Held means that the destination QEMU has -S, where that is not implied.
	Held bool

	Transport string
	// NIC, if set, takes the place of the in-memory fabric, and of Devices, Limits and Refuse.
	NIC *nic.Settings
	// Encrypt is the side that requires encryption. With "neither", only TCP is encrypted, and with "" nothing is.
	Encrypt      string
	Devices      int
	Registration string
	ChunkSize    uint64
	MaxPinned    uint64 // 0 for no limit
	Limits       fabric.Limits
	Refuse       refusal
	Verify       bool
	PoolSize     int // 0 for the default
	// Compress is the source's way, DeltaMemory its table's size, and Cap its max-bandwidth.
	Compress    string
	DeltaMemory *uint64
	Cap         uint64

	Latency    time.Duration // the usual delay; single lanes and posts take many times that
	Buffer     int           // of a socket
	ShortReads bool
	// SetUp is how long the source QEMU takes from connecting to its block list.
	SetUp  time.Duration
	Faults []fault
}

// backing is what the destination's shared and private memory holds at first.
type backing string

const (
	holes      backing = ""
	prealloc   backing = "prealloc"
	stale      backing = "stale"
	staleSpots backing = "stale between holes"
)

// refusal is which registrations the device refuses.
type refusal string

const (
	refusesNothing refusal = ""
	refusesPinning refusal = "pinning"
	refusesAll     refusal = "all"
	refusesSome    refusal = "some, for want of memory"
)

// fault strikes once the link has carried so many posts since a milestone.
type fault struct {
	Kind  kind
	From  milestone
	After int
	// Some means that it strikes some connections, and not all.
	Some bool
}

type milestone string

const (
	opened    milestone = "opened" // the destination QEMU has a connection
	probed    milestone = "probed"
	pooling   milestone = "pooling"   // the pool has carried pages
	switching milestone = "switching" // the destination QEMU begins to discard pages
	ramEnded  milestone = "RAM ended"
	stopped   milestone = "stopped"   // the source QEMU has stopped the guest
	packaged  milestone = "packaged"  // the destination QEMU is in postcopy
	started   milestone = "started"   // the destination QEMU has all of the guest
	continued milestone = "continued" // it has been told by QMP to run the guest
)

type kind string

// A migration must survive these, unless they outlast the wait at switchover.
const (
	reset       kind = "reset"
	strand      kind = "strand" // only the source is told, and old writes land late
	silence     kind = "silence"
	cutPoolLane kind = "cut a lane of the pool"
	outage      kind = "outage"     // a reset, and for a while no new connections
	blackHole   kind = "black hole" // silence for longer than it takes to notice, and no new connections
	loseDevice  kind = "lose a device"
	loseRDMA    kind = "lose all devices"
)

// After these it may fail, but safely.
const (
	loseLink        kind = "lose the link"
	stopSource      kind = "stop the source proxy"
	stopDestination kind = "stop the destination proxy"
	cancelMigration kind = "cancel in QEMU"
	killDestination kind = "kill the destination QEMU"
)

var fatal = []kind{loseLink, stopSource, stopDestination, cancelMigration, killDestination}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func randomScenario(seed uint64) scenario {
	r := rand.New(rand.NewPCG(seed, 2))
	const chunk = placement.MinChunk
	s := scenario{
		Guest:        qemusim.Random(seed),
		Backing:      pick(r, holes, prealloc, stale, staleSpots),
		Transport:    pick(r, session.Auto, session.Auto, session.RDMA, session.TCP),
		Devices:      pick(r, 1, 1, 2, 3),
		Registration: pick(r, placement.Auto, placement.Auto, placement.Whole, placement.Chunk, placement.Chunk, placement.ODP, placement.Staged),
		ChunkSize:    pick[uint64](r, 0, chunk, chunk, 2*chunk),
		MaxPinned:    pick[uint64](r, 0, 0, 1, chunk, 2*chunk, 4*chunk),
		Limits:       fabric.Limits{OnDemand: r.IntN(3) > 0, Regions: pick(r, 4, 8, 1000, 1000), RegionSize: pick[uint64](r, chunk, 1<<30, 1<<30)},
		Refuse:       pick(r, refusesNothing, refusesNothing, refusesNothing, refusesNothing, refusesPinning, refusesAll, refusesSome),
		Verify:       r.IntN(6) == 0,
		Latency:      pick(r, 10*time.Microsecond, 200*time.Microsecond, 2*time.Millisecond),
		Buffer:       pick(r, 8<<10, 32<<10, 200<<10),
		ShortReads:   r.IntN(2) == 0,
		Unnamed:      r.IntN(3) == 0,
		PoolSize:     pick(r, 0, 0, 2, 4, 8),
	}
	if r.IntN(50) == 0 {
		s.SetUp = resumeTimeout + 10*time.Second
	}
	if r.IntN(200) == 0 {
		s.addLargeBlock(r.IntN(4) > 0)
	}
	if s.Guest.Obstacle.Early() {
		s.Backing = holes // QEMU alone leaves old content in the pages that it is not sent
	}

	kinds := []kind{reset, reset, strand, strand, silence, outage, blackHole}
	if s.Transport == session.Auto {
		kinds = append(kinds, loseRDMA, loseDevice)
	} else if s.Devices > 1 {
		kinds = append(kinds, loseDevice)
	}
	for range pick(r, 0, 1, 1, 2, 3, 6) {
		s.Faults = append(s.Faults, randomFault(r, kinds...))
	}
	if r.IntN(6) == 0 {
		s.Faults = append(s.Faults, randomFault(r, fatal...))
	}
	for range pick(r, 0, 0, 1, 3) {
		s.Faults = append(s.Faults, fault{Kind: cutPoolLane, From: pooling, After: r.IntN(pick(r, 5, 50))})
	}
	if r.IntN(2) == 0 {
		s.addHosts(r)
	}
	s.addRareCases(rand.New(rand.NewPCG(seed, 3)))
	s.addShrinking(rand.New(rand.NewPCG(seed, 4)))
	s.addNIC(rand.New(rand.NewPCG(seed, 5)))
	return s
}

// addLargeBlock sends enough for the largest ring to wrap.
func (s *scenario) addLargeBlock(shared bool) {
	s.Guest.Blocks = append(s.Guest.Blocks, qemusim.Block{Name: fmt.Sprint("large", len(s.Guest.Blocks)), Pages: 600, Shared: shared})
	s.Guest.Rounds, s.Guest.Dirty, s.Guest.Multifd = 3, 100, min(s.Guest.Multifd, 1)
	s.Buffer = 200 << 10
}

// addNIC runs some migrations on the real engine, and encrypts some.
func (s *scenario) addNIC(r *rand.Rand) {
	if s.Devices == 1 && s.Transport != session.TCP && r.IntN(2) == 0 {
		s.NIC = &nic.Settings{Profile: pick(r, nic.Profiles...), Rate: pick[uint64](r, 1, 100) * gigabit, LockedMemory: pick[uint64](r, 0, 8*mib)}
	}
	if r.IntN(16) == 0 {
		s.Encrypt = pick(r, "source", "destination")
	} else if r.IntN(16) == 0 || s.Transport == session.TCP && r.IntN(8) == 0 {
		s.Encrypt = "neither"
	}
}

// addShrinking gives half of the guests pages that can be made smaller, and a reason to do so.
func (s *scenario) addShrinking(r *rand.Rand) {
	const tinyTable = 1200 // eight pages
	if s.Guest.Lifelike = r.IntN(2) == 0; !s.Guest.Lifelike {
		return
	}
	s.Compress = pick(r, lane.Auto, lane.Auto, lane.Off, lane.Fast, lane.Fast, lane.Fast, lane.Strong)
	s.DeltaMemory = pick(r, nil, new(uint64(0)), new(uint64(tinyTable)), new(uint64(1<<20)), new(uint64(1<<20)), new(uint64(1<<20)))
	if s.Compress == lane.Auto || s.Compress == lane.Off {
		s.Cap = pick[uint64](r, 0, 1<<20, 4<<20)
	}
}

// addRareCases brings together what chance alone too seldom does for every safeguard to be needed.
func (s *scenario) addRareCases(r *rand.Rand) {
	switch g := &s.Guest; {
	case g.Obstacle != "":
	case g.Multifd > 0 && g.EntersPostcopy && r.IntN(2) == 0:
		// Multifd channels run ahead of the main one, so a switch to relaying finds their pages unmarked.
		g.Obstacle = pick(r, qemusim.UnknownSection, qemusim.UnknownSection, qemusim.UnknownCommand, qemusim.CompressedPackets)
		g.Dirty = 5
	case g.Multifd > 0 && r.IntN(12) == 0: // zero entries are relayed over placed data
		g.Obstacle, g.Style, g.Zero, g.Dirty, g.Rounds = qemusim.UnknownCommand, qemusim.QEMU10, 30, 50, 3
	case !g.Postcopy && r.IntN(25) == 0: // old content lies under pages that never come
		g.Free, g.Dirty, s.Backing = 50, 5, stale
	}
	// The destination has run the guest, and its word of that is lost.
	if s.From == handover.QMP && s.To == handover.QMP && r.IntN(6) == 0 {
		s.Faults = append(s.Faults, fault{Kind: loseLink, From: continued})
	}
	// RDMA is lost when pages have been written by it, and others are still to come.
	if s.Transport == session.Auto && r.IntN(12) == 0 {
		s.Registration, s.MaxPinned, s.Refuse = placement.Whole, 0, refusesNothing
		s.Faults = append(s.Faults, fault{Kind: loseRDMA, From: probed, After: 20 + r.IntN(60)})
	}
	// A silent lane must replay its pages after the others have gone round the small ring of RDMA.
	if s.Guest.Multifd == 0 && s.Guest.Obstacle == "" && r.IntN(30) == 0 {
		s.addLargeBlock(true)
		s.Guest.Dirty, s.Guest.Zero, s.Guest.Free = 5, 0, 0 // one dense pass, whose damage no later one mends
		s.Transport, s.Devices, s.PoolSize = session.Auto, 2, pick(r, 2, 4)
		s.Faults = append(s.Faults, fault{Kind: silence, From: pooling, After: r.IntN(20), Some: true})
	}
}

// addHosts has somebody control the QEMUs, and aims more faults at the hand-over.
func (s *scenario) addHosts(r *rand.Rand) {
	s.From, s.To, s.Held = pick(r, handover.Bare, handover.QMP, handover.QMP), pick(r, handover.Bare, handover.QMP, handover.QMP), r.IntN(3) == 0
	if r.IntN(4) == 0 {
		s.From, s.To = handover.Libvirt, handover.Libvirt
	}
	g := &s.Guest
	g.Paused = r.IntN(6) == 0
	g.ReturnPath = g.ReturnPath || s.From != handover.Bare && s.holds()
	if r.IntN(6) == 0 {
		g.EnablePostcopy(true, r.IntN(2) == 0)
	}
	if s.compresses() && s.From == handover.QMP {
		s.Backing = holes // it is relayed from the start
	}
	if r.IntN(2) == 0 {
		s.Faults = append(s.Faults, fault{Kind: pick(r, append(fatal, loseLink, loseLink)...), From: pick(r, stopped, stopped, stopped, switching, started, started), After: r.IntN(pick(r, 6, 30))})
	} else if g.EntersPostcopy && r.IntN(2) == 0 {
		s.Faults = append(s.Faults, fault{Kind: loseLink, From: packaged, After: r.IntN(2)})
	}
}

func (s scenario) compresses() bool {
	return s.Guest.Obstacle == qemusim.CompressedPackets || s.Guest.Obstacle == qemusim.CompressedPages
}

// placesThroughout says whether nothing stands in the way of direct placement.
func (s scenario) placesThroughout() bool {
	return s.Guest.Obstacle == ""
}

// holds says whether the destination QEMU waits to be told to run the guest.
func (s scenario) holds() bool { return s.Held || s.To != handover.Bare }

func randomFault(r *rand.Rand, kinds ...kind) fault {
	f := fault{Kind: pick(r, kinds...), From: pick(r, opened, opened, probed, probed, probed, ramEnded, started), Some: r.IntN(2) == 0}
	if f.After = r.IntN(pick(r, 20, 100, 300)); f.From == ramEnded || f.From == started {
		f.After = r.IntN(12)
	}
	return f
}

func (s scenario) pinning() rdmaproto.Pinning {
	p := rdmaproto.Pinning{Registration: s.Registration, ChunkSize: s.ChunkSize}
	if s.MaxPinned > 0 {
		p.MaxPinned = &s.MaxPinned
	}
	return p
}
