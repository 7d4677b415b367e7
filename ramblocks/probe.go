package ramblocks

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/qrdma/qrdma-proxy/stream"
)

const probeTimeout = 10 * time.Second

var errNoMatch = errors.New("it is not shared memory")

// Request says what to probe.
type Request struct {
	PID int
	// QEMU is the main channel to that process. It must have been given the stream
	// up to the end of the block list, and each multifd channel its greeting.
	// Afterwards, the next RAM record must name its block.
	QEMU     io.Writer
	Blocks   []stream.Block
	PageSize int
	// Mappings are the ones to consider, out of [SharedMappings]. The probe writes
	// to them, so leave out any that the source guest might be running on.
	Mappings []Mapping
	// Excluded gives the reason for each mapping that was left out.
	Excluded map[Mapping]string
}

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
// blocks. When it returns with any, QEMU has loaded all that it was given.
func Probe(ctx context.Context, request Request) ([]Result, error) {
	results := make([]Result, len(request.Blocks))
	files := backings{pid: request.PID}
	defer files.close()

	var probes []*probe
	var records []byte
	for i, block := range request.Blocks {
		p := &probe{Block: block, result: &results[i]}
		if p.choose(request, &files); len(p.candidates) > 0 {
			p.nonce = make([]byte, request.PageSize)
			rand.Read(p.nonce)
			probes, records = append(probes, p), stream.AppendPage(records, p.Name, 0, p.nonce)
		}
	}
	if len(probes) == 0 {
		return results, nil
	}
	if err := identify(ctx, request.QEMU, probes, records); err != nil {
		return nil, err
	}

	records = nil
	for _, p := range probes {
		if p.match == nil {
			records = stream.AppendZero(records, p.Name, 0) // its page may never be sent
		}
	}
	_, err := request.QEMU.Write(records)
	for _, p := range probes {
		if p.match != nil && err == nil {
			p.result.Reason = ""
			if p.result.Block, err = p.match.mapBlock(p.Size, request.PageSize); err != nil {
				err = fmt.Errorf("map block %q: %w", p.Name, err)
			}
		}
	}
	if err != nil {
		for _, r := range results {
			r.Block.Close()
		}
		return nil, err
	}
	return results, nil
}

// choose finds the files that could be the block. Size only narrows them down.
func (p *probe) choose(request Request, files *backings) {
	p.result.Reason = errNoMatch.Error()
	if strings.Contains(strings.TrimPrefix(p.Name, "/objects/"), "/") {
		// As with virtio-mem, whose unplugged ranges must stay unallocated.
		p.result.Reason = "it belongs to a device"
		return
	}
	const hostPage = 64 << 10 // a mapping is rounded up to the host's page size
	fits := func(m Mapping) bool { return m.Size >= p.Size && m.Size-p.Size < hostPage }
	for m, reason := range request.Excluded {
		if fits(m) {
			p.result.Reason = reason
			return // the probe could land in that mapping
		}
	}
	for _, m := range request.Mappings {
		if !fits(m) || p.Size < uint64(request.PageSize) {
			continue
		}
		b, err := files.get(m)
		if err != nil {
			p.result.Reason, p.candidates = err.Error(), nil
			return
		}
		p.candidates = append(p.candidates, b)
	}
}

// identify sends the nonces and matches each to its file.
func identify(ctx context.Context, qemu io.Writer, probes []*probe, nonces []byte) error {
	if _, err := qemu.Write(nonces); err != nil {
		return err
	}
	var first *probe
	if found, err := poll(ctx, func() bool {
		i := slices.IndexFunc(probes, (*probe).look)
		if i >= 0 {
			first = probes[i]
		}
		return i >= 0
	}); !found {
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
	for _, p := range probes {
		p.look()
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
