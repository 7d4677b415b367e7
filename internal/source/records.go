package source

import (
	"context"

	"github.com/qrdma/qrdma-proxy/stream"
)

// pumpRecords carries the main channel from the block list to the end of what can
// be parsed, and leaves the migration committed.
func (c *channel) pumpRecords(ctx context.Context, parser *stream.Parser) error {
	m, encoder, pageSize := c.migration, stream.NewEncoder(parser), parser.Facts().PageSize
	for {
		r, err := parser.Next(c.ring.unread())
		switch {
		case err != nil:
			err = c.fill(ctx, true)
		case r.Kind == stream.Page || r.Kind == stream.Zero || r.Kind == stream.Delta:
			err = c.carryPage(ctx, encoder, r, pageSize)
		case r.Kind == stream.End || r.Kind == stream.Opaque:
			return c.carryLast(ctx, encoder, r, parser.Facts().Opaque)
		default:
			m.progress.noteFacts(parser.Facts())
			err = c.carryFraming(ctx, encoder, r)
		}
		if err != nil {
			return err
		}
	}
}

func (c *channel) carryPage(ctx context.Context, encoder *stream.Encoder, r stream.Record, pageSize int) error {
	// The peer applies some versions of a page later than a WRITE lands, so two of
	// them must never be on their way at once.
	if c.turnsBack(r.Block, r.Offset) && c.strips != nil {
		if err := c.drain(ctx); err != nil {
			return err
		}
	}
	switch {
	case !c.isDirect(r.Block):
		c.keep(encoder, r)
		return c.step(ctx)
	case r.Kind == stream.Zero:
		c.addZero(r.Block, r.Offset, pageSize)
	case r.Kind == stream.Page:
		c.addPage(r.Block, r.Offset, r.Data)
		c.migration.placing.noteData(r.Block, r.Offset)
	default:
		c.addDelta(r.Block, r.Offset, r.Data)
		c.migration.placing.noteData(r.Block, r.Offset)
	}
	c.ring.consume(len(r.Raw))
	return c.step(ctx)
}

// carryFraming lets a record wait for the next batch, unless QEMU may wait for it.
// Beside multifd channels, the main one has an empty section every few milliseconds.
func (c *channel) carryFraming(ctx context.Context, encoder *stream.Encoder, r stream.Record) error {
	if r.Sync {
		return c.carryMarker(ctx, encoder, r)
	}
	urgent := c.urgent || r.Kind == stream.Command
	c.keep(encoder, r)
	c.urgent = urgent
	return c.step(ctx)
}

// carryMarker passes a sync marker on once the destination QEMU has each multifd
// channel's. QEMU 7.2 waits for those with its monitor blocked, and for ever if
// the migration fails meanwhile.
func (c *channel) carryMarker(ctx context.Context, encoder *stream.Encoder, r stream.Record) error {
	if err := c.sync(ctx); err != nil {
		return err
	}
	p := c.migration.placing
	if c.keep(encoder, r); p.needsNoSync(c) {
		return nil
	}
	defer p.barrier.Update(func() { p.arrived, p.epoch = 0, p.epoch+1 })
	return c.flush(ctx)
}

// carryLast holds back the end of the RAM section, or whatever cannot be parsed,
// until every page is placed.
func (c *channel) carryLast(ctx context.Context, encoder *stream.Encoder, r stream.Record, opaque string) error {
	if r.Sync {
		if err := c.sync(ctx); err != nil {
			return err
		}
	}
	if err := c.idling(ctx, func() error { return c.migration.seal(ctx, opaque, true) }); err != nil {
		return err
	}
	c.keep(encoder, r)
	return nil
}

// keep leaves a record in the stream.
func (c *channel) keep(encoder *stream.Encoder, r stream.Record) {
	head, rest := encoder.Keep(r)
	c.relayCopy(head)
	c.relay(rest)
	c.ring.consume(len(r.Raw))
}
