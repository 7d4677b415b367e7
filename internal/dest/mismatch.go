package dest

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/stream"
)

// checkSizes names a block that QEMU would refuse, since QEMU says so only in its
// own log. Without QMP that is a guess, and is kept in case QEMU does fail.
func (m *Migration) checkSizes(probe ramblocks.Request, shared []ramblocks.Mapping) error {
	m.state.Lock()
	defer m.state.Unlock()
	if m.prepared.BlockSizes == nil {
		sizes := proc.PID(probe.PID).LikelyBlockSizes()
		for _, mapping := range shared {
			sizes = append(sizes, mapping.Size)
		}
		m.hint = guessMismatch(probe.Blocks, sizes)
	}
	for _, b := range probe.Blocks {
		if size, known := m.prepared.BlockSizes[strings.TrimPrefix(b.Name, "/objects/")]; known && size != b.Size {
			return errors.New(describeMismatch(b, "has", size))
		}
	}
	return nil
}

// checkMachine keeps a hint if a channel's next bytes open a stream of another machine
// type. QEMU is about to exit then, and says why only in its log.
func (m *Migration) checkMachine(c *channel, next []byte) {
	m.state.Lock()
	defer m.state.Unlock()
	if c.fed > 0 {
		return
	}
	var parser stream.Parser
	_, _ = parser.Next(next) // without a header, there is no machine type
	if source, own := parser.Facts().Machine, m.prepared.Machine; source != "" && own != "" && source != own {
		m.hint = fmt.Sprintf("the machine type is %q at the source and %q at the destination; start the destination with the source's -machine", source, own)
	}
}

func describeMismatch(b stream.Block, has string, size uint64) string {
	return fmt.Sprintf("RAM block %q has %s (%d bytes) at the source and %s %s (%d bytes) at the destination; give both QEMUs the same memory",
		b.Name, humanize.IBytes(b.Size), b.Size, has, humanize.IBytes(size), size)
}

func guessMismatch(blocks []stream.Block, sizes []uint64) string {
	const smallest = 8 << 20 // below this, too much else looks like RAM
	var missing []stream.Block
	for _, b := range blocks {
		if i := slices.Index(sizes, b.Size); i >= 0 {
			sizes = slices.Delete(sizes, i, i+1)
		} else if b.Size >= smallest {
			missing = append(missing, b)
		}
	}
	if len(missing) == 0 || len(sizes) == 0 {
		return ""
	}
	distance := func(size uint64) uint64 { return max(size, missing[0].Size) * 100 / min(size, missing[0].Size) }
	return describeMismatch(missing[0], "seems to have", slices.MinFunc(sizes, func(a, b uint64) int { return int(distance(a)) - int(distance(b)) }))
}
