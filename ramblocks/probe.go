package ramblocks

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/ram/fault"
	"github.com/qrdma/qrdma-proxy/stream"
)

const probeTimeout = 10 * time.Second

// Request says what to probe.
type Request struct {
	// PID is the destination QEMU.
	PID int
	// QEMU is the main channel to that process. It must have been given the stream
	// up to the end of the block list, and each multifd channel its greeting.
	// Afterwards, the next RAM record must name its block.
	QEMU io.Writer
	// Blocks and PageSize are as the stream gives them.
	Blocks   []stream.Block
	PageSize int
	// Exclude returns why a mapping must not be written to, or "". It has to rule
	// out each one that the source guest might be running on. Nil excludes none.
	Exclude func(Mapping) (reason string)
	// Fence returns once QEMU has loaded all that it has been given, however long that
	// takes. Without one, a QEMU that is busy for 10 s seems to share no memory.
	Fence func(context.Context) error
}

// NotShared is the Reason of a block that is known to lie in no shared file.
const NotShared = "it is not shared memory"

// Result is the outcome for one block: a Block, or the Reason why there is none.
type Result struct {
	Block  *Block
	Reason string
}

// probe is one block under test.
type probe struct {
	stream.Block
	result     *Result
	nonce      []byte
	candidates []*backing
	match      *backing
}

// Probe returns a result for each block of the request. The caller closes the
// blocks. If there are any, QEMU has loaded the stream up to the block list, and
// the probe does not write to them again.
//
// The first page of each block that was probed is left as zeros. No other page is
// touched.
func Probe(ctx context.Context, request Request) ([]Result, error) {
	if request.Exclude == nil {
		request.Exclude = func(Mapping) string { return "" }
	}
	mappings, err := SharedMappings(request.PID)
	if err != nil {
		return nil, err
	}
	files := backings{pid: request.PID}
	defer files.close()

	results := make([]Result, len(request.Blocks))
	var probes []*probe
	for i, block := range request.Blocks {
		p := &probe{Block: block, result: &results[i]}
		if p.candidates, p.result.Reason = candidates(request, block, mappings, &files); len(p.candidates) > 0 {
			p.nonce = make([]byte, request.PageSize)
			rand.Read(p.nonce)
			probes = append(probes, p)
		}
	}
	if len(probes) == 0 {
		return results, nil
	}
	if err = identify(ctx, request, probes); err == nil {
		err = mapMatches(request.QEMU, probes)
	}
	if err != nil {
		for _, r := range results {
			r.Block.Close()
		}
		return nil, err
	}
	return results, nil
}

// candidates returns the files that could be the block, and the reason to give if
// none is. Size only narrows them down. The nonce could land in any mapping that
// fits, so a single one that must not be written to rules out the probe.
func candidates(request Request, block stream.Block, mappings []Mapping, files *backings) (found []*backing, reason string) {
	if strings.Contains(strings.TrimPrefix(block.Name, "/objects/"), "/") {
		// As with virtio-mem, whose unplugged ranges must stay unallocated.
		return nil, "it belongs to a device"
	}
	const hostPage = 64 << 10 // a mapping is rounded up to the host's page size
	for _, m := range mappings {
		if block.Size < uint64(request.PageSize) || m.Size < block.Size || m.Size-block.Size >= hostPage {
			continue
		}
		if reason := request.Exclude(m); reason != "" {
			return nil, reason
		}
		if slices.ContainsFunc(mappings, func(other Mapping) bool { return other != m && other.Overlaps(m) }) {
			return nil, fmt.Sprintf("QEMU maps a range of %s twice", m.Path)
		}
		b, err := files.get(m)
		if err != nil {
			return nil, err.Error()
		}
		found = append(found, b)
	}
	return found, NotShared
}

// mapMatches maps the blocks that were found, and takes every nonce out again: the
// stream may never send those pages.
func mapMatches(qemu io.Writer, probes []*probe) error {
	var records []byte
	for _, p := range probes {
		punched := p.match != nil && p.match.punchProbe(len(p.nonce))
		if p.match != nil {
			if block, err := p.match.mapBlock(p.Size); err != nil {
				p.result.Reason = fmt.Sprintf("%s cannot be mapped: %v", p.match.Path, err)
			} else {
				*p.result = Result{Block: block}
			}
		}
		if p.result.Block == nil {
			records = stream.AppendZero(records, p.Name, 0)
		} else if !punched {
			if err := fault.Guard(func() error { clear(p.result.Block.Memory[:len(p.nonce)]); return nil }); err != nil {
				return fmt.Errorf("block %q: %w", p.Name, err)
			}
		}
	}
	_, err := qemu.Write(records)
	return err
}

// identify sends the nonces and matches each to its file.
func identify(ctx context.Context, request Request, probes []*probe) error {
	var nonces []byte
	for _, p := range probes {
		nonces = stream.AppendPage(nonces, p.Name, 0, p.nonce)
	}
	_, err := request.QEMU.Write(nonces)
	if err == nil && request.Fence != nil {
		err = request.Fence(ctx)
	} else if err == nil {
		err = fenceInMemory(ctx, request.QEMU, probes)
	}
	for _, p := range probes {
		p.look()
	}
	return err
}

// fenceInMemory finds out through a block that matches when QEMU has loaded the nonces.
func fenceInMemory(ctx context.Context, qemu io.Writer, probes []*probe) error {
	var first *probe
	if found, err := poll(ctx, func() bool {
		i := slices.IndexFunc(probes, (*probe).look)
		if i >= 0 {
			first = probes[i]
		}
		return i >= 0
	}); !found {
		// Without a match there is no fence, so QEMU may merely be slow.
		for _, p := range probes {
			p.result.Reason = fmt.Sprintf("it is not shared memory, or QEMU has loaded nothing for %v", probeTimeout)
		}
		return err
	}

	// QEMU loads records in order, so once a fence shows, it is done with every
	// nonce. The fence is a single byte, so no part of it can land later.
	first.nonce[0]++
	if _, err := qemu.Write(stream.AppendDelta(nil, first.Name, 0, []byte{0, 1, first.nonce[0]})); err != nil {
		return err
	}
	if found, err := poll(ctx, first.look); err != nil {
		return err
	} else if !found {
		return fmt.Errorf("the destination QEMU has stopped loading for %v", probeTimeout)
	}
	return nil
}

// look says whether the nonce is in one of the candidates, and notes which.
func (p *probe) look() bool {
	page := make([]byte, len(p.nonce))
	p.match = nil
	for _, b := range p.candidates {
		// Unlike a load through a mapping, this does not allocate a hole.
		if _, err := b.file.ReadAt(page, int64(b.Offset)); err == nil && bytes.Equal(page, p.nonce) {
			p.match = b
		}
	}
	return p.match != nil
}

// poll says whether done became true within the probe's time.
func poll(ctx context.Context, done func() bool) (bool, error) {
	deadline := time.Now().Add(probeTimeout)
	for pause := 100 * time.Microsecond; !done(); pause = min(2*pause, 10*time.Millisecond) {
		if time.Now().After(deadline) {
			return false, nil
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return false, context.Cause(ctx)
		}
	}
	return true, nil
}
