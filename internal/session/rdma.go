package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// maxLocals bounds the RDMA addresses of a hello that count.
const maxLocals = 64

func (s *Session) fabricOptions(config *Config) fabric.Options {
	return fabric.Options{
		Counters: &s.Counters, Log: s.Log, StrictOrdering: config.StrictOrdering,
		MaxWindow: config.maxWindow(),
	}
}

// listenForRDMA puts its addresses into the welcome.
func (s *Destination) listenForRDMA(stream net.Conn, w *rdmaproto.Welcome) (err error) {
	if w.Encrypt = s.Config.RequireEncryption || s.Hello.Encrypt; w.Encrypt && !s.secure {
		return errors.New("RDMA cannot be encrypted without certificates")
	}
	s.EncryptsRDMA = w.Encrypt
	local, _ := netip.ParseAddrPort(stream.LocalAddr().String())
	peers := s.Hello.RDMA[:min(len(s.Hello.RDMA), maxLocals)]
	if remote, err := netip.ParseAddrPort(stream.RemoteAddr().String()); err == nil && len(peers) == 0 {
		peers = []netip.Addr{remote.Addr().Unmap()}
	}
	options := s.fabricOptions(&s.Config)
	options.StrictOrdering = options.StrictOrdering || s.Hello.StrictOrdering
	if s.listener, err = s.Config.RDMA.Listen(local.Addr(), peers, options); err == nil {
		w.RDMA = s.listener.Addrs()
	}
	return err
}

// tryRDMA settles the transport before either QEMU is touched.
func (s *Source) tryRDMA(ctx context.Context) error {
	err := s.connectRDMA(ctx)
	if err == nil {
		return nil
	}
	s.links, s.Window = nil, 0
	if !s.mayFallBack() {
		err = fmt.Errorf("cannot use RDMA: %w; --transport auto would use TCP", err)
		s.Abort(rdmaproto.Failure{Cause: err.Error(), SourceKeepsGuest: true})
		return err
	}
	s.setTransport(TCP, err.Error())
	s.Log.Warn("using TCP, not RDMA", "reason", err)
	// The peer may have accepted a dial that has failed here, and then waits for that lane.
	return s.GrowPool(ctx, min(1, len(s.Welcome.RDMA)))
}

func (s *Source) connectRDMA(ctx context.Context) (err error) {
	if len(s.Welcome.RDMA) == 0 {
		return errors.New("at the destination: " + Printable(s.Welcome.NoRDMA))
	} else if s.config.RequireEncryption && !s.EncryptsRDMA {
		return errors.New("require-encryption is set, and the peer offers only unencrypted RDMA")
	}
	options := s.fabricOptions(&s.config)
	if options.RoundTrip, err = s.RoundTrip(ctx); err != nil {
		return err
	}
	if s.links, err = s.config.RDMA.Links(s.Welcome.RDMA, options); err != nil {
		return err
	}
	first := &dialled{id: rdmaproto.FirstPoolLane, onRDMA: true}
	if err := s.dialRDMA(ctx, first); err != nil {
		return err
	}
	if card, ok := first.conn.(fabric.Card); ok {
		s.Rate = card.Rate() * uint64(len(s.links))
	}
	s.Window = options.Window(s.Rate)
	s.setTransport(RDMA, "")
	// It runs from now on: the peer expects heartbeats, however long QEMU takes to begin.
	l := &lane.Lane{Number: first.id, Link: s.Link}
	s.run(first, l)
	s.Pool.Add(l)
	return nil
}

// RoundTrip times the way to the peer. The first try also pays for waking it.
func (s *Source) RoundTrip(ctx context.Context) (least time.Duration, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, handshakeTimeout, errors.New("the peer proxy does not answer"))
	defer cancel()
	for try := 0; try < 2 && err == nil; try++ {
		began := time.Now()
		err = s.ping(ctx)
		took := time.Since(began)
		least = min(cmp.Or(least, took), took)
	}
	return least, err
}
