package ram

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"os"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/ramblocks"
	"github.com/qrdma/qrdma-proxy/stream"
)

// minPrivate leaves firmware and tables to QEMU, which has filled them itself.
const minPrivate = 8 << 20

// Request says what to probe.
type Request struct {
	ramblocks.Request
	// Process was opened before the probe. So if a nonce shows through it, it is the QEMU
	// that has loaded the nonce.
	Process *proc.Process
	// Postcopy means that the migration may switch to postcopy.
	Postcopy bool
}

// Probe proves which memory backs each block: first the shared ones, and then those that
// are left. The caller closes the media.
func Probe(ctx context.Context, request Request) ([]Found, error) {
	results, err := ramblocks.Probe(ctx, request.Request)
	if err != nil {
		return nil, err
	}
	found := make([]Found, len(results))
	var trials []*trial
	for i, r := range results {
		switch found[i].Reason = r.Reason; {
		case r.Block != nil:
			found[i] = Mapped(r.Block, request.Process, request.Postcopy)
		case r.Reason != ramblocks.NotShared: // a nonce might land in the source's memory
		case request.Blocks[i].Size < minPrivate:
			found[i].Reason += ", and it is small"
		case request.Fence == nil:
			found[i].Reason += ", and the stream may lack section footers"
		default:
			trials = append(trials, &trial{Block: request.Blocks[i], found: &found[i]})
		}
	}
	if err := probePrivate(ctx, request, trials); err != nil {
		CloseAll(found)
		return nil, err
	}
	return found, nil
}

// trial is one block that may be private memory. QEMU loads a nonce into its first page and
// another into its last. They also lie in QEMU's input buffer, so they are never searched
// for: a candidate must have both, at just those two places.
type trial struct {
	stream.Block
	found      *Found
	candidates []uint64 // addresses
	nonces     []Piece
}

func probePrivate(ctx context.Context, request Request, trials []*trial) error {
	if len(trials) == 0 {
		return nil
	}
	qemu, err := request.Process.Memory()
	if err != nil {
		for _, t := range trials {
			t.found.Reason = mayNotWrite(err)
		}
		return nil
	}
	var records []byte
	areas := request.Process.PrivateAreas()
	for _, t := range trials {
		t.findCandidates(request.Process, areas)
		records = t.appendNonces(records, request.PageSize)
	}
	if len(records) == 0 {
		return nil
	}
	if _, err := request.QEMU.Write(records); err != nil {
		return err
	}
	if err := request.Fence(ctx); err != nil {
		return err
	}
	// The stream may never send those two pages, so each nonce is taken out again.
	records = nil
	for _, t := range trials {
		if t.conclude(ctx, request.Process, qemu); t.found.Medium != nil {
			continue
		}
		for _, nonce := range t.nonces {
			records = stream.AppendZero(records, t.Name, nonce.Offset)
		}
	}
	_, err = request.QEMU.Write(records)
	return cmp.Or(err, context.Cause(ctx))
}

func mayNotWrite(cause error) string {
	return fmt.Sprintf("it is private memory, and the proxy may not write to the destination QEMU (run it as root, or with CAP_SYS_PTRACE): %v", cause)
}

func (t *trial) findCandidates(process *proc.Process, areas []proc.Area) {
	pageSize := uint64(os.Getpagesize())
	size := (t.Size + pageSize - 1) / pageSize * pageSize
	t.found.Reason = "it is not shared memory, and no private mapping is proved to hold it"
	for _, a := range areas {
		switch {
		case a.End-a.Start < size || a.File != "" && a.End-a.Start > size:
		case process.IsBlank(a):
			t.candidates = append(t.candidates, a.End-size)
		default:
			t.found.Reason = fmt.Sprintf("it is a private mapping of a file, %s, whose old content would show through", a.File)
		}
	}
}

func (t *trial) appendNonces(records []byte, pageSize int) []byte {
	if len(t.candidates) == 0 {
		return records
	}
	for _, offset := range []uint64{0, (t.Size/uint64(pageSize) - 1) * uint64(pageSize)} {
		nonce := Piece{offset, make([]byte, pageSize)}
		rand.Read(nonce.Data)
		t.nonces = append(t.nonces, nonce)
		records = stream.AppendPage(records, t.Name, offset, nonce.Data)
	}
	return records
}

// conclude gives the block a medium, if just one candidate has its nonces. COLO would
// have them in its copy too.
func (t *trial) conclude(ctx context.Context, process *proc.Process, qemu *proc.Memory) {
	var matches []*private
	for _, address := range t.candidates {
		if p := (&private{qemu, address, t.Size}); t.shownBy(p) {
			matches = append(matches, p)
		}
	}
	if len(matches) != 1 {
		return
	}
	found := Found{Medium: matches[0], Reason: "it is private memory, which no NIC can write", Fresh: true}
	for _, nonce := range t.nonces {
		clear(nonce.Data)
	}
	err := found.Medium.Write(t.nonces)
	if err == nil {
		err = process.EachTouched(ctx, matches[0].address, t.Size, func(offset, length uint64) {
			found.Extents = append(found.Extents, ramblocks.Extent{Offset: offset, Length: length})
		})
	}
	if err != nil {
		found = Found{Reason: mayNotWrite(err)}
	}
	*t.found = found
}

func (t *trial) shownBy(p *private) bool {
	for _, nonce := range t.nonces {
		page := make([]byte, len(nonce.Data))
		if p.Read(nonce.Offset, page) != nil || !bytes.Equal(page, nonce.Data) {
			return false
		}
	}
	return true
}
