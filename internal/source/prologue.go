package source

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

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
	// answered means that the destination QEMU will report on the return path.
	answered bool
}

func (c *channel) readPrologue(ctx context.Context) (*prologue, error) {
	p := &prologue{parser: new(stream.Parser)}
	switch c.Kind {
	case stream.ChannelTLS:
		p.opaque = "QEMU's own TLS is enabled"
	case stream.ChannelRecovery:
		p.opaque, p.answered = "the stream resumes a postcopy migration", true
	case stream.ChannelMain:
		ctx, cancel := context.WithTimeoutCause(ctx, prologueTimeout, fmt.Errorf("the source QEMU sent no block list within %v", prologueTimeout))
		defer cancel()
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

func (c *channel) interrupt() { _ = c.Conn.SetDeadline(time.Unix(1, 0)) }

// read leaves what it has read beyond the prologue in c.Head.
func (p *prologue) read(c *channel) error {
	buffer := c.Head
	c.Head = nil
	for preamble := 0; ; {
		r, err := p.parser.Next(buffer)
		if err != nil {
			buffer = slices.Grow(buffer, minRead)
			n, err := c.read(buffer[len(buffer):cap(buffer)])
			if buffer = buffer[:len(buffer)+n]; err != nil {
				return err
			}
			continue
		}
		buffer = buffer[len(r.Raw):]
		switch {
		case r.Kind == stream.BlockList:
			p.blockList = r.Raw
		case r.Kind == stream.Opaque:
			p.opaque = p.parser.Facts().Opaque
		case len(p.before) > maxPrologue:
			p.before, p.opaque = append(p.before, r.Raw...), "the block list comes too late"
		default:
			if p.before = append(p.before, r.Raw...); r.Kind == stream.Preamble {
				preamble = len(p.before)
			}
			continue
		}
		// Whether or not the source wants to hear the result, the proxies do.
		if p.answered = preamble > 0; p.answered && !p.parser.Facts().ReturnPath {
			p.before = slices.Insert(p.before, preamble, stream.AppendOpenReturnPath(nil)...)
		}
		c.Head = buffer
		return nil
	}
}

var errCut = errors.New("the source QEMU's stream ended early: its migration was cancelled or has failed, or QEMU has exited")

// isEnd says whether QEMU has closed a channel.
func isEnd(err error) bool {
	return err == io.EOF //nolint:errorlint // a wrapped one is the link's, not QEMU's
}

// explainCut names the end of input where the stream is not complete.
func explainCut(err error) error {
	if isEnd(err) {
		return errCut
	}
	return err
}
