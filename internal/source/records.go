package source

import (
	"context"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/stream"
)

// pumpMain carries the main channel from the end of its prologue.
func (c *channel) pumpMain(ctx context.Context, pro *prologue) error {
	m, encoder := c.migration, stream.NewEncoder(pro.parser)
	last, opaque := stream.Record{Kind: stream.Opaque}, pro.opaque
	var err error
	if pro.blockList != nil {
		last, err = c.pumpRAM(ctx, pro.parser, encoder)
		opaque = pro.parser.Facts().Opaque
	}
	if err == nil {
		err = c.commit(ctx, last, opaque)
	}
	var packaged bool
	if err == nil && pro.blockList != nil {
		packaged, err = c.pumpDevices(ctx, pro.parser, encoder, last)
	}
	if err != nil {
		return err
	}
	if packaged || c.Kind == stream.ChannelRecovery {
		m.inPostcopy.Store(true)
	}
	if m.loop.Is((*handover.Source).ConfirmsArrival) {
		return c.endAfterArrival(ctx)
	}
	noteTail := m.notices.noteTail
	if !pro.answered || packaged && pro.parser.Facts().ReturnPath { // the tail can tell no more
		noteTail = nil
	}
	if err := c.relayRest(ctx, noteTail); err != nil {
		return err
	}
	m.noteEnd()
	return nil
}

// noteEnd tells the machine that QEMU has closed the main channel, and says whether its stream is whole.
func (m *Migration) noteEnd() (whole bool) {
	m.replies.end()
	ending := handover.StreamCut
	if whole = m.notices.tail.Whole(); whole {
		ending = handover.StreamEnded
	}
	_ = m.loop.Send(handover.Event{Kind: ending, Cause: m.cut()}) // the source refuses no event
	return whole
}

// next returns the main channel's next record, which is still in the ring.
func (c *channel) next(ctx context.Context, parser *stream.Parser) (stream.Record, error) {
	for {
		if r, err := parser.Next(c.ring.unread()); err == nil {
			return r, nil
		}
		if err := c.fill(ctx, true); err != nil {
			return stream.Record{}, err
		}
	}
}

// nextUntilData is next, and before the first page of data sees whether those after it can be
// parsed. QEMU's compress sends the first of a block as it is, and none should be placed then.
func (c *channel) nextUntilData(ctx context.Context, parser *stream.Parser) (stream.Record, error) {
	before := *parser
	r, err := c.next(ctx, parser)
	if err != nil || r.Kind != stream.Page || c.direct == nil || c.syncs() {
		return r, err
	}
	ahead := *parser
	*parser = before // a read may move the record, so it is parsed again
	for at := len(r.Raw); at < stream.MaxRecord/2; at += len(r.Raw) {
		if r, err = ahead.Next(c.ring.unread()[at:]); err != nil {
			err = c.fill(ctx, false)
		} else if r.Kind == stream.Opaque {
			err = c.seal(ctx, rdmaproto.Seal{Relay: ahead.Facts().Opaque}, nil)
		}
		if err != nil {
			return r, err
		}
		if r.Kind != 0 && r.Kind != stream.Zero {
			break
		}
	}
	return c.next(ctx, parser)
}

// pumpRAM carries the main channel up to the record that may complete the guest.
func (c *channel) pumpRAM(ctx context.Context, parser *stream.Parser, encoder *stream.Encoder) (stream.Record, error) {
	c.startPlacing()
	var stopped, hasData bool
	for {
		var r stream.Record
		var err error
		if hasData {
			r, err = c.next(ctx, parser)
		} else {
			r, err = c.nextUntilData(ctx, parser)
			hasData = r.Kind == stream.Page
		}
		if err != nil {
			return r, err
		}
		if r.Kind == stream.Page || r.Kind == stream.Zero || r.Kind == stream.Delta {
			if err := c.carryPage(ctx, encoder, r); err != nil {
				return r, err
			}
			continue
		}
		if !stopped && parser.Facts().Stopped {
			stopped = true
			c.migration.loop.Note(handover.GuestStopped)
		}
		if r.Kind == stream.End || r.Kind == stream.Package || r.Kind == stream.Opaque {
			return r, nil
		}
		if err := c.carryFraming(ctx, encoder, r); err != nil {
			return r, err
		}
	}
}

func (c *channel) carryPage(ctx context.Context, encoder *stream.Encoder, r stream.Record) error {
	if c.turnsBack(r.Block, r.Offset) && c.direct != nil {
		if err := c.sendPages(ctx, 0); err != nil {
			return err
		}
		c.pool.Barrier()
	}
	if c.isDirect(r.Block) {
		return c.place(ctx, r)
	}
	c.keep(encoder, r)
	return c.step(ctx)
}

// carryFraming lets a record wait for the next batch, unless QEMU may wait for it.
// Beside multifd channels, the main one has an empty section every few milliseconds.
func (c *channel) carryFraming(ctx context.Context, encoder *stream.Encoder, r stream.Record) error {
	switch {
	case r.Sync:
		return c.carryMarker(ctx, encoder, r)
	case r.Kind == stream.Pause:
		c.mark()
	case r.Kind == stream.Discard && !c.discarding: // a page that landed later would outlive its discard
		c.discarding = true
		if err := c.seal(ctx, rdmaproto.Seal{}, c.markRest); err != nil {
			return err
		}
	}
	urgent := c.urgent || r.Kind == stream.Command || r.Kind == stream.Discard
	c.keep(encoder, r)
	c.urgent = urgent
	return c.step(ctx)
}

// carryMarker passes a sync marker on, and then lets the multifd channels go on.
func (c *channel) carryMarker(ctx context.Context, encoder *stream.Encoder, r stream.Record) error {
	if err := c.sync(ctx); err != nil {
		return err
	}
	if r.Kind == stream.Pause {
		c.mark()
	}
	c.keep(encoder, r)
	if !c.syncs() {
		return nil
	}
	defer c.gate.pass()
	return c.sendBytes(ctx)
}

// commit keeps the record that may complete the guest from the destination QEMU, until every
// page is placed and both machines know of it. opaque says why nothing more can be parsed, if that is so.
func (c *channel) commit(ctx context.Context, last stream.Record, opaque string) error {
	m := c.migration
	if last.Sync {
		if err := c.sync(ctx); err != nil {
			return err
		}
	}
	if last.Kind == stream.Package {
		m.loop.Note(handover.PostcopyOffered)
	}
	request, meanwhile := rdmaproto.Seal{Relay: opaque, Commit: true, Postcopy: last.Kind == stream.Package}, c.markRest
	if last.Kind == stream.End { // no more of RAM can come, by postcopy or otherwise
		request.Relay, meanwhile = "", nil
	}
	if err := c.seal(ctx, request, meanwhile); err != nil {
		return err
	}
	if last.Kind == stream.Opaque {
		m.loop.Note(handover.SealedBlind)
	} else {
		m.loop.Note(handover.Sealed)
	}
	return nil
}

// pumpDevices carries r and what follows it for as long as that can be parsed. That is
// far enough to say whether postcopy has begun.
func (c *channel) pumpDevices(ctx context.Context, parser *stream.Parser, encoder *stream.Encoder, r stream.Record) (packaged bool, err error) {
	m := c.migration
	for {
		packaged = packaged || r.Kind == stream.Package
		m.notices.noteTail(r.Raw)
		c.keep(encoder, r)
		if r.Kind == stream.Opaque {
			break
		}
		if err = c.step(ctx); err == nil {
			r, err = c.next(ctx, parser)
		}
		if err == nil && r.Kind == stream.Package { // for dirty bitmaps, it comes after the end of RAM
			err = c.commit(ctx, r, "")
		}
		if err != nil {
			return packaged, err
		}
	}
	if packaged {
		m.readRunState()
	}
	if packaged && m.Host.Control() != handover.QMP {
		m.replies.awaitPostcopy(m.notices.tail.LastPing())
	}
	return packaged, nil
}

// keep leaves a record in the stream.
func (c *channel) keep(encoder *stream.Encoder, r stream.Record) {
	head, rest := encoder.Keep(r)
	c.relayCopy(head)
	c.relay(rest)
	c.ring.consume(len(r.Raw))
}
