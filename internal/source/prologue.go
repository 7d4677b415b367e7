package source

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

const (
	maxPrologue = 1 << 20
	// QEMU sends the block list as soon as it has set up, which takes seconds for a
	// large guest.
	prologueTimeout = 2 * time.Minute
)

// prologue is the main channel up to the block list. It is read before the
// destination QEMU is touched, because it tells how to prepare that.
type prologue struct {
	parser    *stream.Parser
	before    []byte
	blockList []byte // nil if the stream is opaque before it
	opaque    string // says why then
	fence     rdmaproto.Fence
	// answered means that the destination QEMU will report on the return path.
	answered bool
}

func (c *channel) readPrologue(ctx context.Context) (*prologue, error) {
	p := &prologue{parser: &stream.Parser{FollowPostcopy: true}}
	switch c.Kind {
	case stream.ChannelTLS:
		p.opaque = "QEMU's own TLS is enabled"
	case stream.ChannelRecovery:
		p.opaque, p.answered = "the stream resumes a postcopy migration", true
	case stream.ChannelMain:
		defer context.AfterFunc(ctx, c.interrupt)()
		if err := p.read(c); ctx.Err() != nil {
			return nil, context.Cause(ctx)
		} else if err != nil {
			return nil, err
		}
	default:
		return nil, fmt.Errorf("the input is not a QEMU migration stream: it begins with %q", c.Head)
	}
	return p, nil
}

// read leaves what it has read beyond the prologue in c.Head.
func (p *prologue) read(c *channel) error {
	buffer := c.Head
	c.Head = nil
	peek := func(parser *stream.Parser) (stream.Record, error) {
		for {
			if r, err := parser.Next(buffer); err == nil {
				return r, nil
			}
			buffer = slices.Grow(buffer, minRead)
			n, err := c.Read(buffer[len(buffer):cap(buffer)])
			if err != nil {
				return stream.Record{}, err
			}
			buffer = buffer[:len(buffer)+n]
		}
	}
	var header []byte // the record before the block list, which is its section's header
	for preamble := 0; ; {
		r, err := peek(p.parser)
		if err != nil {
			return err
		}
		buffer = buffer[len(r.Raw):]
		switch {
		case r.Kind == stream.BlockList:
			// QEMU sends the next record with the list. Unless it is a FLUSH, each end of a section is a sync point.
			next, err := peek(new(*p.parser))
			if err != nil {
				return err
			}
			p.blockList = r.Raw
			p.fence = rdmaproto.Fence{Section: binary.BigEndian.Uint32(header[1:]), Sync: next.Kind != stream.Flush}
		case r.Kind == stream.Opaque:
			p.opaque = p.parser.Facts().Opaque
		case len(p.before) > maxPrologue:
			p.before, p.opaque = append(p.before, r.Raw...), "the block list comes too late"
		default:
			header, p.before = r.Raw, append(p.before, r.Raw...)
			if r.Kind == stream.Preamble {
				preamble = len(p.before)
			}
			continue
		}
		// Whether or not the source wants to hear the result, the proxies do.
		p.answered = preamble > 0
		if p.answered && !p.parser.Facts().ReturnPath {
			p.before = slices.Insert(p.before, preamble, stream.AppendOpenReturnPath(nil)...)
		}
		c.Head = buffer
		return nil
	}
}
