// Package qemusim stands in for QEMU in tests. [Generate] makes the stream of a
// guest that keeps writing to its memory, [Stream.Play] sends that as a source
// QEMU does, and a [Loader] takes it as a destination QEMU does.
//
// It shares no code with package stream, so that each checks the other. It is a
// model: what only a real QEMU can show is tested in tests/qemu.
package qemusim

import (
	"fmt"
	"math/rand/v2"
)

// Block is a RAM block.
type Block struct {
	Name  string
	Pages int
	// Shared means that the destination keeps it in shared memory.
	Shared bool
	// Private means that it keeps it in private memory to which a proxy may write.
	Private bool
	// Huge means that its host pages have [HugePage] bytes. Otherwise they are the guest's pages.
	Huge bool
}

// HugePage is far smaller than a real one, so that a small guest can have several.
const HugePage = 16 << 10

// Style is how a QEMU and its machine type use multifd.
type Style int

// The styles.
const (
	QEMU10          Style = iota // a FLUSH when the scan wraps; zero pages in packets
	QEMU10Machine82              // a FLUSH when the scan wraps; zero pages on the main channel
	QEMU10Machine80              // each EOS is a sync point; zero pages on the main channel
	QEMU72                       // as the last, and SYNC packets may have pages
)

// Obstacle is something in a stream that a proxy cannot strip around.
type Obstacle string

// The obstacles that show before the block list, or with it.
const (
	TLS           Obstacle = "TLS" // scrambled, not encrypted
	EarlyDevice   Obstacle = "a device before RAM"
	UnknownConfig Obstacle = "an unknown configuration field"
	IgnoreShared  Obstacle = "x-ignore-shared"
)

// The obstacles that show once stripping may have begun.
const (
	UnknownSection    Obstacle = "an unknown iterative section"
	UnknownCommand    Obstacle = "an unknown command"
	UnknownRecord     Obstacle = "an unknown kind of page record" // without multifd
	CompressedPages   Obstacle = "compressed pages"               // without multifd; framed, not deflated
	CompressedPackets Obstacle = "multifd compression"            // with multifd; framed, not deflated
	NoEnd             Obstacle = "RAM without an END"             // as in a background snapshot
)

// Early says whether the obstacle rules out stripping from the start.
func (o Obstacle) Early() bool {
	return o == TLS || o == EarlyDevice || o == UnknownConfig || o == IgnoreShared
}

// Config describes a migration. Only Blocks must be set.
type Config struct {
	Seed     uint64
	PageSize int // 0 means 4096
	Blocks   []Block
	// Multifd is the number of channels beside the main one.
	Multifd int
	Style   Style
	// Rounds is how often the guest writes to its memory during the migration.
	Rounds int
	// Of 100 pages, how many are zero, are written in a round, and are left out of
	// the first pass as free. With postcopy, QEMU leaves none out.
	Zero, Dirty, Free int

	// Lifelike makes pages compress, change in a few places, and go back to what they once held.
	Lifelike bool

	XBZRLE      bool // without multifd
	ReturnPath  bool
	Bitmaps     bool // a dirty-bitmap section runs beside RAM's
	DeviceState bool // device state goes on the multifd channels, beside or behind the last pages
	VFIO        int  // devices, each with a section beside RAM's
	Proxmox     bool // the state of its backups has a section
	// OthersFirst puts the sections of those two before RAM's. QEMU has them behind it,
	// but only because it registers RAM first.
	OthersFirst bool
	Obstacle    Obstacle
	Paused      bool // the guest is not running

	// Postcopy means that postcopy-ram is on. [Config.EnablePostcopy] sets it and the next.
	Postcopy bool
	// EntersPostcopy makes the last pages come by postcopy, as on QEMU 11.1.
	EntersPostcopy bool
	// SwitchesEarly makes that begin within the first pass.
	SwitchesEarly bool
	// Preempt adds the channel for the pages that the destination asks for. It connects
	// as postcopy begins, or with the main channel in the style QEMU72.
	Preempt bool
}

// EnablePostcopy turns postcopy-ram on, and takes out what QEMU does not allow beside it.
func (c *Config) EnablePostcopy(enters, preempt bool) {
	c.Postcopy, c.EntersPostcopy, c.Preempt = true, enters, preempt
	c.ReturnPath, c.DeviceState, c.Free = true, false, 0
	if c.Style != QEMU72 {
		c.VFIO = 0
	} else if enters || preempt {
		c.Multifd = 0
	}
	if c.Obstacle.Early() || c.Obstacle == NoEnd || c.Obstacle == CompressedPages || c.Obstacle == CompressedPackets && c.Multifd == 0 {
		c.Obstacle = ""
	}
}

// Random returns a small migration that seed decides.
func Random(seed uint64) Config {
	r := rand.New(rand.NewPCG(seed, 0))
	c := Config{
		Seed:       seed,
		PageSize:   pick(r, 4096, 4096, 4096, 1024, 2048),
		Multifd:    pick(r, 0, 0, 0, 1, 2, 2, 3, 4),
		Style:      pick(r, QEMU10, QEMU10, QEMU10, QEMU10Machine82, QEMU10Machine80, QEMU72, QEMU72),
		Rounds:     r.IntN(6),
		Zero:       pick(r, 0, 5, 30, 30, 80),
		Dirty:      pick(r, 5, 20, 50, 100),
		Free:       pick(r, 0, 0, 0, 20),
		ReturnPath: r.IntN(2) == 0,
		Bitmaps:    r.IntN(8) == 0,
	}
	c.XBZRLE = c.Multifd == 0 && r.IntN(2) == 0
	c.DeviceState = c.Multifd > 0 && c.Style != QEMU72 && r.IntN(6) == 0
	for i := range 1 + r.IntN(3) {
		b := Block{Name: fmt.Sprint("ram", i), Pages: 1 + r.IntN(pick(r, 4, 20, 50)), Shared: r.IntN(3) > 0, Huge: r.IntN(5) == 0}
		b.Private = !b.Shared
		if inHuge := HugePage / c.PageSize; b.Huge {
			b.Pages += inHuge - 1 - (b.Pages-1)%inHuge
		}
		c.Blocks = append(c.Blocks, b)
	}
	for i := range r.IntN(3) {
		c.Blocks = append(c.Blocks, Block{Name: fmt.Sprint("rom", i), Pages: 1 + r.IntN(6)})
	}
	r.Shuffle(len(c.Blocks), func(i, j int) { c.Blocks[i], c.Blocks[j] = c.Blocks[j], c.Blocks[i] })

	inPages := pick(r, CompressedPages, UnknownRecord)
	if c.Multifd > 0 {
		inPages = CompressedPackets
	}
	switch r.IntN(12) {
	case 0:
		c.Obstacle = pick(r, TLS, EarlyDevice, UnknownConfig, IgnoreShared)
	case 1, 2, 3:
		c.Obstacle = pick(r, UnknownSection, UnknownCommand, UnknownCommand, inPages, inPages, NoEnd)
	}
	c.VFIO, c.Proxmox, c.OthersFirst = pick(r, 0, 0, 0, 0, 0, 0, 1, 3), r.IntN(6) == 0, r.IntN(3) == 0
	c.SwitchesEarly = r.IntN(3) == 0
	if r.IntN(4) == 0 {
		c.EnablePostcopy(r.IntN(4) > 0, r.IntN(2) == 0)
	}
	return c
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func (c Config) pageSize() int {
	if c.PageSize == 0 {
		return 4096
	}
	return c.PageSize
}

// Size returns the bytes of the numbered block.
func (c Config) Size(block int) int { return c.Blocks[block].Pages * c.pageSize() }

// NewMemory returns zeroed memory for each block.
func (c Config) NewMemory() [][]byte {
	memory := make([][]byte, len(c.Blocks))
	for i := range memory {
		memory[i] = make([]byte, c.Size(i))
	}
	return memory
}

func (c Config) syncsByFlush() bool {
	return c.Multifd > 0 && (c.Style == QEMU10 || c.Style == QEMU10Machine82)
}

func (c Config) hostPage(block int) int {
	if c.Blocks[block].Huge {
		return HugePage
	}
	return c.pageSize()
}

func (c Config) preemptChannel() int { return 1 + c.Multifd }

func (c Config) preemptsFromTheStart() bool { return c.Preempt && c.Style == QEMU72 }

// firstChannels is how many connect before the stream begins.
func (c Config) firstChannels() int {
	if c.preemptsFromTheStart() {
		return 2 + c.Multifd
	}
	return 1 + c.Multifd
}

func (c Config) packetSlots() int { return 512 << 10 / c.pageSize() }
