package source

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

var zeros [64 << 10]byte

// pumpMultifd carries one multifd channel.
func (c *channel) pumpMultifd(ctx context.Context) error {
	m := c.migration
	// The destination QEMU loads nothing, not even the probe, before all greetings.
	if err := c.relayExactly(ctx, stream.MultifdGreeting); err != nil {
		return err
	}
	if err := c.sendBytes(ctx); err != nil {
		return err
	}
	if err := m.state.Wait(ctx, func() bool { return m.agreed }); err != nil {
		return err
	}
	if m.placing.parser == nil {
		return c.relayRest(ctx, nil)
	}
	c.startPlacing()
	parser := stream.NewPacketParser(m.placing.parser)
	for {
		packet, err := parser.Next(c.ring.unread())
		switch {
		case errors.Is(err, stream.ErrShort):
			if err = c.fill(ctx, true); isEnd(err) && len(c.ring.unread()) == 0 {
				return c.endAfterSeal(ctx)
			}
		case err != nil:
			return c.giveUpParsing(ctx, err)
		default:
			c.ring.consume(len(packet.Raw))
			err = c.carryPacket(ctx, parser, packet)
		}
		if err != nil {
			return err
		}
	}
}

func (c *channel) carryPacket(ctx context.Context, parser *stream.PacketParser, packet stream.Packet) (err error) {
	hasPages := packet.Normal+packet.Zero > 0
	if hasPages {
		c.turnsBack(packet.Block, packet.Offset(0))
	}
	if hasPages && c.isDirect(packet.Block) {
		err = c.placePacket(ctx, packet)
		if packet.Sync {
			c.relayCopy(parser.WithoutPages())
		}
	} else {
		err = c.relayPacket(ctx, parser, packet)
	}
	switch {
	case err != nil:
		return err
	case packet.Sync:
		return c.sync(ctx)
	}
	return c.step(ctx)
}

func (c *channel) placePacket(ctx context.Context, packet stream.Packet) error {
	pageSize := c.migration.placing.pageSize
	for i := range packet.Normal + packet.Zero {
		r := stream.Record{Kind: stream.Zero, Block: packet.Block, Offset: packet.Offset(i)}
		if i < packet.Normal {
			for len(c.ring.unread()) < pageSize {
				if err := c.fill(ctx, false); err != nil {
					return err
				}
			}
			page := c.ring.unread()[:pageSize]
			r.Kind, r.Raw, r.Data = stream.Page, page, page
			if isEdge := i == 0 || i == packet.Normal-1; isEdge && c.gate.twins.seen(edge{r.Block, r.Offset, i > 0}) {
				c.ring.consume(pageSize)
				continue
			}
		}
		if err := c.place(ctx, r); err != nil {
			return err
		}
	}
	return nil
}

// relayPacket passes a packet on. QEMU would not clear a page that it has not
// loaded itself, so zeros that may cover directly placed data go as data.
func (c *channel) relayPacket(ctx context.Context, parser *stream.PacketParser, packet stream.Packet) error {
	p, header, padding := &c.migration.placing, packet.Raw, 0
	for i := range packet.Zero {
		if packet.Offset(packet.Normal+i) < p.dataEnd[packet.Block] {
			header, padding = parser.WithZerosAsData(packet), packet.Zero*p.pageSize
			break
		}
	}
	c.relayCopy(header)
	if err := c.relayExactly(ctx, packet.Payload); err != nil {
		return err
	}
	for ; padding > 0; padding -= len(zeros) {
		c.relay(zeros[:min(padding, len(zeros))])
	}
	return nil
}

// giveUpParsing switches to relaying. Zero pages can no longer be rewritten then,
// so it is safe only if no data has been placed.
func (c *channel) giveUpParsing(ctx context.Context, cause error) error {
	m := c.migration
	if errors.Is(cause, stream.ErrCompressed) && m.destination.Parameters["multifd-compression"] == "none" {
		return errors.New("the source QEMU has multifd-compression on, and the destination has not; set it there too, or use send --qmp")
	}
	if c.direct != nil {
		if err := c.seal(ctx, rdmaproto.Seal{Relay: cause.Error()}, nil); err != nil {
			return err
		}
	}
	if slices.Max(m.placing.dataEnd) > 0 {
		return fmt.Errorf("%w, after pages were placed directly; start the migration again, and do not change its settings meanwhile", cause)
	}
	return c.relayRest(ctx, nil)
}

func (c *channel) endAfterSeal(ctx context.Context) error {
	if cut, err := c.gate.end(ctx); err != nil {
		return err
	} else if cut {
		return io.EOF
	}
	return c.end(ctx)
}
