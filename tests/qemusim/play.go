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
	conns := make([]Conn, 1+s.Multifd)
	for i := range conns {
		conn, err := dial()
		if err != nil {
			return nil, err
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		if conns[i] = conn; s.Obstacle == TLS {
			if conns[i], err = handshake(conn); err != nil {
				return nil, err
			}
		}
	}
	queues := make([]chan write, len(conns))
	for i, conn := range conns[1:] {
		queues[1+i] = make(chan write)
		group.Go(func() error {
			for w := range queues[1+i] {
				if len(w.data) == 0 {
					continue
				}
				if _, err := conn.Write(w.data); err != nil && !w.spare {
					return fmt.Errorf("multifd channel %d: %w", i, err)
				}
			}
			return nil
		})
	}
	loaded := make(chan struct{})
	if s.ReturnPath {
		group.Go(func() (err error) {
			replies, err = readReplies(conns[0], loaded)
			return err
		})
	}
	group.Go(func() error { return s.feed(ctx, conns[0], queues, loaded) })
	err = group.Wait()
	return replies, err
}

// feed is QEMU's migration thread.
func (s *Stream) feed(ctx context.Context, main Conn, queues []chan write, loaded <-chan struct{}) error {
	hand := func(queue chan write, w write) {
		select {
		case queue <- w:
		case <-ctx.Done():
		}
	}
	for _, queue := range queues[1:] {
		defer close(queue)
	}
	for _, w := range s.writes {
		for _, queue := range queues[1:] {
			if w.settle {
				hand(queue, write{}) // taken once the channel has written what it had
			}
		}
		if w.status == Entered {
			select {
			case <-loaded:
			case <-ctx.Done():
			}
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		} else if w.status != "" {
			if s.Reached != nil {
				s.Reached(w.status)
			}
		} else if w.channel > 0 {
			hand(queues[w.channel], w)
		} else if _, err := main.Write(w.data); err != nil {
			return fmt.Errorf("main channel: %w", err)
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

// readReplies closes loaded when the destination has loaded postcopy's package.
func readReplies(conn Conn, loaded chan<- struct{}) (replies []byte, err error) {
	for {
		var message [8]byte // PONG and SHUT both have four bytes of data
		if _, err := io.ReadFull(conn, message[:]); err != nil {
			return replies, fmt.Errorf("return path: %w", err)
		}
		if replies = append(replies, message[:]...); binary.BigEndian.Uint16(message[:]) != replyShut {
			if binary.BigEndian.Uint32(message[4:]) == pingPackageLoaded {
				close(loaded)
			}
			continue
		}
		if binary.BigEndian.Uint32(message[4:]) != 0 {
			return replies, errors.New("the destination reports a failure")
		}
		return replies, nil
	}
}
