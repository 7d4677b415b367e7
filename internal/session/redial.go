package session

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/fabric/tcp"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	rdmaTimeout = 5 * time.Second
	// A dial that went out while the link was down may never be answered, so the
	// first ones of an outage are given up early.
	firstRedialTimeout = time.Second
	// firstDialTimeout leaves a new lane time for a second try, even at switchover.
	firstDialTimeout = 2 * time.Second
	minBackoff       = 10 * time.Millisecond
	maxBackoff       = 250 * time.Millisecond
	// maxFruitless is how many useless RDMA connections a lane makes before TCP.
	maxFruitless = 2
)

// dialled is a lane's latest connection, and how to make the next.
type dialled struct {
	id        int
	attempt   uint32
	link      int // counts from the lane's own link
	onTCP     bool
	fruitless int
	rate      uint64 // of the last RDMA port
	connection
	keptOpen net.Conn // the socket of connection, if a break does not close it
}

func (d *dialled) closeKept() {
	if d.keptOpen != nil {
		_ = d.keptOpen.Close()
	}
}

// Lanes are the lanes of one QEMU channel.
type Lanes struct {
	// Bulk carries the channel until its pages are all placed.
	Bulk *lane.Lane
	// Rest carries what follows, and the replies. Under TCP it is Bulk itself.
	Rest *lane.Lane
}

// Connect dials a channel's lanes. What the peer sends on them goes to sink.
func (s *Source) Connect(ctx context.Context, channel int, sink lane.Sink) (Lanes, error) {
	rest, err := s.connectLane(ctx, tcpLane(channel), sink, s.Link)
	lanes := Lanes{rest, rest}
	switch {
	case err != nil || len(s.links) == 0 || s.needless(bulkLane(channel)):
	case channel == 0:
		lanes.Bulk = s.firstBulk
	default:
		lanes.Bulk, err = s.connectLane(ctx, bulkLane(channel), sink, s.Link)
	}
	return lanes, err
}

// ConnectUrgent is Connect for a channel whose pages the guest waits for. They are never
// placed, and wait neither for a worker nor for this side's cap.
func (s *Source) ConnectUrgent(ctx context.Context, channel int, sink lane.Sink) (Lanes, error) {
	l, err := s.connectLane(ctx, tcpLane(channel), sink, nil)
	return Lanes{l, l}, err
}

// ConnectStripe dials one more lane for the pages of the main channel. Stripes take the
// numbers of the last channels, which a migration without multifd never opens.
func (s *Source) ConnectStripe(ctx context.Context, index int) (*lane.Lane, error) {
	channel := rdmaproto.MaxChannels - 1 - index
	if len(s.links) == 0 {
		return s.connectLane(ctx, tcpLane(channel), lane.Discard, s.Link)
	}
	return s.connectLane(ctx, bulkLane(channel), lane.Discard, s.Link)
}

// Links returns the number of RDMA paths to the peer.
func (s *Source) Links() int { return len(s.links) }

func newLane(id int, sink lane.Sink, link *lane.Link) *lane.Lane {
	l := lane.New(sink)
	l.Number, l.Link = id, link
	return l
}

func (s *Source) connectLane(ctx context.Context, id int, sink lane.Sink, link *lane.Link) (*lane.Lane, error) {
	d := &dialled{id: id}
	if err := s.redial(ctx, d, true); err != nil {
		return nil, s.explain(id, err)
	}
	l := newLane(id, sink, link)
	s.run(d, l)
	return l, nil
}

// RetireBulk says that the peer is about to close the bulk lanes.
func (s *Source) RetireBulk() { s.state.Update(func() { s.bulkRetired = true }) }

func (s *Source) run(d *dialled, l *lane.Lane) {
	s.workers.Go(func() {
		defer d.closeKept()
		s.keep(d.id, l, d.connection, func(ctx context.Context, fruitless bool) (connection, error) {
			if fruitless {
				d.fruitless, d.link = d.fruitless+1, d.link+1
				_ = notify.Sleep(ctx, maxBackoff) // redial sees the end of ctx
			} else {
				d.fruitless = 0
			}
			err := s.redial(ctx, d, false)
			return d.connection, err
		})
	})
}

// redial tries until it has a connection, the peer refuses or is gone, or ctx ends.
// A lane's first connection gets as long as a broken one would, and at least one try.
func (s *Source) redial(ctx context.Context, d *dialled, first bool) error {
	began := time.Now()
	refusedSince := began // every dial from then on was refused
	patience := firstRedialTimeout
	if first && s.timeout.limit == 0 { // it has only one try
		patience = handshakeTimeout
	} else if first {
		patience = firstDialTimeout
	}
	for backoff := minBackoff; ; backoff = min(2*backoff, maxBackoff) {
		err := s.dialOnce(ctx, d, patience)
		if err == nil {
			return nil
		}
		allowed := s.allowedWait(wait{})
		if errors.As(err, new(*fabric.Rejected)) || first && allowed.limit == 0 {
			return fmt.Errorf("connect to the peer proxy: %w", err)
		}
		if first && time.Since(began) >= allowed.limit {
			return allowed.expired(err)
		}
		// A refusal by RDMA says nothing about the port that the proxy listens on.
		if !errors.Is(err, syscall.ECONNREFUSED) || isBulk(d.id) {
			refusedSince = time.Now()
		} else if s.timeout.isDefault && time.Since(refusedSince) >= refusedWait.limit {
			return refusedWait.expired(syscall.ECONNREFUSED)
		}
		if ended := notify.Sleep(ctx, backoff); ended != nil {
			if errors.Is(err, ended) || errors.Is(err, context.DeadlineExceeded) {
				return ended
			}
			return fmt.Errorf("%w (last try: %v)", ended, err) //nolint:errorlint // only the cause is to be matched
		}
		if errors.Is(err, context.DeadlineExceeded) {
			patience = min(patience+firstRedialTimeout/2, handshakeTimeout)
		}
	}
}

func (s *Source) dialOnce(ctx context.Context, d *dialled, patience time.Duration) error {
	if isBulk(d.id) && !d.onTCP {
		err := errors.New("RDMA connections keep breaking")
		if d.fruitless < maxFruitless || !s.mayFallBack() {
			if err = s.dialRDMA(ctx, d); err == nil || !s.mayFallBack() {
				return err
			}
			// RDMA is to blame only if it fails while the peer answers on TCP.
			if err := s.Call(ctx, rdmaproto.Ping{}, nil); err != nil {
				return err
			}
			if err = s.dialRDMA(ctx, d); err == nil || ctx.Err() != nil {
				return err
			}
		}
		s.Log.Warn("a lane goes on over TCP, not RDMA", "reason", err)
		s.setTransport(TCP, fellBack)
		s.Link.RDMA.Store(false)
		d.onTCP = true
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	stream, _, err := s.config.greet(ctx, s.address, rdmaproto.Hello{Join: s.join(d)})
	if err == nil {
		s.useTCP(d, stream)
	}
	return err
}

// useTCP makes stream the lane's connection. A control connection stays open after
// it has broken, until the next one is made or the session ends. Otherwise a silence
// in one direction would look like this proxy's death, and bring on [closedWait].
func (s *Source) useTCP(d *dialled, stream net.Conn) {
	conn := tcp.New(stream, nil, &s.Counters)
	if d.id == controlLane && s.timeout.isDefault {
		d.closeKept()
		d.keptOpen = conn.KeepOpen()
	}
	d.connection = s.newConnection(conn, 0)
}

// dialRDMA tries each link once. Lanes start on different links, which stripes them.
func (s *Source) dialRDMA(ctx context.Context, d *dialled) (err error) {
	for range s.links {
		link := s.links[(channelOf(d.id)+d.link)%len(s.links)]
		if err = s.dialLink(ctx, d, link); err == nil {
			return nil
		}
		err = fmt.Errorf("%v: %w", link, err)
		if d.link++; len(s.links) > 1 && ctx.Err() == nil {
			s.Log.Warn("a link does not connect", "cause", err)
		}
	}
	return err
}

func (s *Source) dialLink(ctx context.Context, d *dialled, link fabric.Link) error {
	ctx, cancel := context.WithTimeout(ctx, rdmaTimeout)
	defer cancel()
	conn, answer, err := link.Dial(ctx, s.join(d))
	if err != nil {
		return err
	}
	if len(answer) < 2 {
		conn.Close()
		return rdmaproto.ErrNotProxy
	}
	if rated, ok := conn.(fabric.Rated); ok {
		d.rate = rated.Rate()
	}
	d.connection = s.newConnection(s.protect(conn, d.id, d.attempt), int(binary.BigEndian.Uint16(answer)))
	return nil
}

func (s *Source) join(d *dialled) []byte {
	d.attempt++
	return rdmaproto.Join{Lane: uint16(d.id), Attempt: d.attempt, Session: s.id}.Sign(s.secret)
}
