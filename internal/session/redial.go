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
	attempt   uint32 // of its last join
	link      int    // counts from the lane's own link
	onRDMA    bool
	fruitless int
	connection
	keptOpen net.Conn // the socket of connection, if a break does not close it
}

func (d *dialled) closeKept() {
	if d.keptOpen != nil {
		_ = d.keptOpen.Close()
	}
}

func (s *Source) run(d *dialled, l *lane.Lane) {
	s.workers.Go(func() {
		defer d.closeKept()
		s.keep(l, d.connection, func(ctx context.Context, fruitless bool) (connection, error) {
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
		if !errors.Is(err, syscall.ECONNREFUSED) || d.onRDMA {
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

// redialRDMA returns why RDMA is given up, or else how the dial has gone.
func (s *Source) redialRDMA(ctx context.Context, d *dialled) (givenUp, err error) {
	// rdma_cm repeats a lost request only after 4 s, and a stopped guest does not wait so long. The
	// guest may also stop during a dial, which is then given up.
	broken := d.conn != nil
	isLate := func() bool { return broken && (s.switchover || s.placingEnded && isPool(d.id)) }
	ctx, giveUp := context.WithCancel(ctx)
	defer giveUp()
	go func() {
		_ = s.state.Wait(ctx, isLate) // the dial has ended otherwise
		giveUp()
	}()
	s.state.Lock()
	late := isLate()
	s.state.Unlock()
	switch {
	case late:
		return errors.New("an RDMA connection has broken in the switchover"), nil
	case !s.mayFallBack():
		return nil, s.dialRDMA(ctx, d)
	case d.fruitless >= maxFruitless:
		return errors.New("RDMA connections keep breaking"), nil
	case s.dialRDMA(ctx, d) == nil:
		return nil, nil
	}
	// RDMA is to blame only if it fails while the peer answers on TCP.
	if err := s.ping(ctx); err != nil {
		return nil, err
	}
	if err = s.dialRDMA(ctx, d); ctx.Err() != nil {
		return nil, err
	}
	return err, nil
}

func (s *Source) dialOnce(ctx context.Context, d *dialled, patience time.Duration) error {
	if d.onRDMA {
		givenUp, err := s.redialRDMA(ctx, d)
		if givenUp == nil {
			return err
		}
		s.Log.Warn("a lane goes on over TCP, not RDMA", "reason", givenUp)
		s.setTransport(TCP, fellBack)
		d.onRDMA = false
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
	conn := s.overTCP(stream, d.id, d.attempt)
	if d.id == controlLane && s.timeout.isDefault {
		d.closeKept()
		d.keptOpen = conn.KeepOpen()
	}
	d.connection = s.newConnection(conn, 0)
}

// dialRDMA tries each link once. Lanes start on different links, which spreads them.
func (s *Source) dialRDMA(ctx context.Context, d *dialled) (err error) {
	for range s.links {
		link := s.links[(d.id%rdmaproto.FirstPoolLane+d.link)%len(s.links)]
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
	if s.EncryptsRDMA {
		s.encrypt(conn, d.id, d.attempt)
	}
	d.connection = s.newConnection(conn, int(binary.BigEndian.Uint16(answer)))
	return nil
}

func (s *Source) join(d *dialled) []byte {
	d.attempt = s.joins.Add(1)
	return rdmaproto.Join{Lane: uint16(d.id), Attempt: d.attempt, Session: s.id}.Sign(s.secret)
}
