package qemusim

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"golang.org/x/sync/errgroup"
)

// Play sends the stream as QEMU does: it blocks on a full channel, and holds back
// what QEMU would not have flushed. It closes the channels when the migration has
// completed or failed, or when ctx ends, and returns what came on the return path.
func (s *Stream) Play(ctx context.Context, dial func() (Conn, error)) (replies []byte, err error) {
	group, ctx := errgroup.WithContext(ctx)
	open := connections{ctx: ctx, open: dial}
	defer open.close()
	p := &player{Stream: s, dial: open.next, conns: make([]Conn, 2+s.Multifd), loaded: make(chan struct{}), requested: make(chan struct{})}
	for i := range s.firstChannels() {
		if err := p.connect(i); err != nil {
			return nil, err
		}
	}
	p.queues = make([]chan write, len(p.conns))
	for i := 1; i < len(p.queues); i++ {
		p.queues[i] = make(chan write)
		group.Go(func() error { return p.serve(ctx, i) })
	}
	if s.ReturnPath {
		group.Go(func() (err error) {
			replies, err = p.readReplies()
			return err
		})
	}
	group.Go(func() error { return p.feed(ctx) })
	err = group.Wait()
	return replies, err
}

// player is a source QEMU.
type player struct {
	*Stream
	dial func() (Conn, error)
	// By channel. The last is the preempt channel, which may never connect.
	conns  []Conn
	queues []chan write
	// These are closed when the destination has loaded postcopy's package, and has asked for a page.
	loaded, requested chan struct{}
}

func (p *player) connect(channel int) (err error) {
	p.conns[channel], err = p.dial()
	if err == nil && p.Obstacle == TLS {
		p.conns[channel], err = handshake(p.conns[channel])
	}
	return err
}

// serve is the thread of a channel beside the main one.
func (p *player) serve(ctx context.Context, channel int) error {
	for w := range p.queues[channel] {
		if w.requested {
			select {
			case <-p.requested:
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		if len(w.data) == 0 {
			continue
		}
		if _, err := p.conns[channel].Write(w.data); err != nil && !w.spare {
			return fmt.Errorf("channel %d: %w", channel, err)
		}
	}
	return nil
}

// feed is QEMU's migration thread.
func (p *player) feed(ctx context.Context) error {
	hand := func(queue chan write, w write) {
		select {
		case queue <- w:
		case <-ctx.Done():
		}
	}
	for _, queue := range p.queues[1:] {
		defer close(queue)
	}
	for _, w := range p.writes {
		for _, queue := range p.queues[1:] {
			if w.settle {
				hand(queue, write{}) // taken once the channel has written what it had
			}
		}
		if w.status == Entered {
			select {
			case <-p.loaded:
			case <-ctx.Done():
			}
		}
		var err error
		switch {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case w.status != "":
			if p.Reached != nil {
				p.Reached(w.status)
			}
		case w.connect:
			err = p.connect(w.channel)
		case w.channel > 0:
			hand(p.queues[w.channel], w)
		default:
			_, err = p.conns[0].Write(w.data)
		}
		if err != nil {
			return fmt.Errorf("channel %d: %w", w.channel, err)
		}
	}
	return nil
}

// handshake is the client's side of the stand-in for TLS.
func handshake(conn Conn) (Conn, error) {
	_, err := io.WriteString(conn, tlsHello)
	if err == nil {
		_, err = io.ReadFull(conn, make([]byte, len(tlsHello)))
	}
	return scrambled{conn}, err
}

// readReplies reads the return path up to the destination's last word.
func (p *player) readReplies() (replies []byte, err error) {
	for {
		message := make([]byte, 4)
		if _, err = io.ReadFull(p.conns[0], message); err == nil {
			message = append(message, make([]byte, binary.BigEndian.Uint16(message[2:]))...)
			_, err = io.ReadFull(p.conns[0], message[4:])
		}
		if err != nil {
			return replies, fmt.Errorf("return path: %w", err)
		}
		replies = append(replies, message...)
		switch typ, value := binary.BigEndian.Uint16(message), binary.BigEndian.Uint32(message[4:]); {
		case typ == replyRequest:
			close(p.requested)
		case typ == replyPong && value == pingPackageLoaded:
			close(p.loaded)
		case typ == replyShut && value != 0:
			return replies, errors.New("the destination reports a failure")
		case typ == replyShut:
			return replies, nil
		}
	}
}
