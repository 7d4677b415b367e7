package session

import (
	"cmp"
	"context"
	"crypto/tls"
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

// exportSecret sets what RDMA connections are encrypted with. stream is the session's first connection.
func (s *Session) exportSecret(stream net.Conn) (err error) {
	secure, ok := stream.(*tls.Conn)
	if !ok {
		return errors.New("RDMA cannot be encrypted without certificates")
	}
	state := secure.ConnectionState()
	s.rdmaSecret, err = state.ExportKeyingMaterial("EXPORTER-qrdma-proxy lanes", s.id[:], 32)
	return err
}

// EncryptsRDMA says whether RDMA lanes are encrypted, so that no page can be written in place.
func (s *Session) EncryptsRDMA() bool { return s.encrypts }

// protect encrypts an RDMA connection, if the session does. The source makes each attempt of a
// lane once, and the destination takes it once, so no two connections have the same keys.
func (s *Session) protect(conn fabric.Conn, lane int, attempt uint32) fabric.Conn {
	if !s.EncryptsRDMA() {
		return conn
	}
	return fabric.Encrypt(conn, s.rdmaSecret, fmt.Sprint(lane, " ", attempt), !s.accepts)
}

// listenForRDMA puts its addresses into the welcome.
func (s *Destination) listenForRDMA(stream net.Conn, w *rdmaproto.Welcome) (err error) {
	if w.Encrypt = s.Config.RequireEncryption || s.Hello.Encrypt; w.Encrypt {
		if err := s.exportSecret(stream); err != nil {
			return err
		}
		s.encrypts = true
	}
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
	return nil
}

func (s *Source) connectRDMA(ctx context.Context) (err error) {
	if len(s.Welcome.RDMA) == 0 {
		return errors.New("at the destination: " + Printable(s.Welcome.NoRDMA))
	} else if s.config.RequireEncryption && !s.EncryptsRDMA() {
		return errors.New("require-encryption is set, and the peer offers only unencrypted RDMA")
	}
	options := s.fabricOptions(&s.config)
	if options.RoundTrip, err = s.RoundTrip(ctx); err != nil {
		return err
	}
	if s.links, err = s.config.RDMA.Links(s.Welcome.RDMA, options); err != nil {
		return err
	}
	first := &dialled{id: bulkLane(0)}
	if err := s.dialRDMA(ctx, first); err != nil {
		return err
	}
	s.Rate = first.rate * uint64(len(s.links))
	s.Window = options.Window(s.Rate)
	s.setTransport(RDMA, "")
	s.Link.RDMA.Store(true)
	// It runs from now on: the peer expects heartbeats, however long QEMU takes to begin.
	s.firstBulk = newLane(first.id, lane.Discard, s.Link)
	s.run(first, s.firstBulk)
	return nil
}

// RoundTrip times the way to the peer. The first try also pays for waking it.
func (s *Source) RoundTrip(ctx context.Context) (least time.Duration, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, handshakeTimeout, errors.New("the peer proxy does not answer"))
	defer cancel()
	for try := 0; try < 2 && err == nil; try++ {
		began := time.Now()
		err = s.Call(ctx, rdmaproto.Ping{}, nil)
		took := time.Since(began)
		least = min(cmp.Or(least, took), took)
	}
	return least, err
}

// Pinnable returns how much more this process should pin for its RDMA lanes.
func (s *Source) Pinnable() uint64 { return s.config.RDMA.Pinnable() }

// Memory is what a source gives to the bytes on their way, when that many lanes share the link.
type Memory struct {
	// Rings is for all rings together, and Ring for one lane's.
	Rings, Ring int
	// Road is what a lane asks for, once it has many bytes that cannot be written in place.
	Road int
}

// Memory follows the path's window. lanes is 0 if the main channel is alone.
func (s *Source) Memory(lanes int) Memory {
	// The usual sizes leave the rest of 64 MiB for channels that come unannounced.
	const usualRings, usualRing, usualRoad = 48 << 20, 8 << 20, 4 << 20
	bound, sharing := s.config.maxWindow(), uint64(max(1, lanes))
	rings := min(max(usualRings, s.Window), bound)
	if len(s.links) > 0 { // half of the limit is for the connections' own buffers
		rings = min(rings, s.Pinnable()/2)
	}
	return Memory{
		Rings: int(rings),
		Ring:  int(min(max(usualRing, s.Window/sharing), rings/uint64(lanes+1))),
		Road:  int(min(max(usualRoad, s.Window/sharing), bound/sharing)),
	}
}
