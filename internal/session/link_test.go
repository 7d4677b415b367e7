package session

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// condition is what a link does to traffic.
type condition int32

const (
	up            condition = iota
	silent                  // nothing crosses, not even a close
	oneWay                  // nothing reaches the source
	oneWayNoDials           // nor does a dial complete, as with real TCP
	down                    // connections are closed, and so are new ones
	refusing                // connections are closed, and new ones refused
)

// link is a network of pipes, and the destination's listener on it.
type link struct {
	condition atomic.Int32
	backlog   chan net.Conn
	closed    chan struct{}

	mu    sync.Mutex // guards conns
	conns []net.Conn
}

func (l *link) is(c condition) bool { return l.condition.Load() == int32(c) }

func (l *link) set(c condition) {
	l.condition.Store(int32(c))
	if c < down {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, conn := range l.conns {
		_ = conn.Close()
	}
	l.conns = nil
}

func (l *link) dial(context.Context, string) (net.Conn, error) {
	if l.is(refusing) {
		return nil, syscall.ECONNREFUSED
	}
	source, near := net.Pipe()
	if l.is(down) {
		time.AfterFunc(time.Millisecond, func() { _ = near.Close() })
		return source, nil
	}
	far, destination := net.Pipe()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns = append(l.conns, near, far)
	unanswered := l.is(oneWayNoDials)
	go carry(near, far, func() bool { return l.is(silent) || unanswered })
	go carry(far, near, func() bool { return l.is(silent) || l.is(oneWay) || l.is(oneWayNoDials) })
	l.backlog <- socket{destination}
	return source, nil
}

// socket fails a write to a closed peer as TCP does. A write may find the close before a read does.
type socket struct{ net.Conn }

func (s socket) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	if errors.Is(err, io.ErrClosedPipe) {
		err = syscall.EPIPE
	}
	return n, err
}

// carry passes bytes and the close on. Once it has lost any, it loses all.
func carry(from, to net.Conn, loses func() bool) {
	buffer := make([]byte, 64<<10)
	for lost := false; ; {
		n, err := from.Read(buffer)
		lost = lost || loses()
		if err != nil {
			if !lost {
				_ = to.Close()
			}
			return
		}
		if !lost {
			_, _ = to.Write(buffer[:n])
		}
	}
}

func (l *link) Accept() (net.Conn, error) {
	select {
	case conn := <-l.backlog:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *link) Close() error   { close(l.closed); return nil }
func (l *link) Addr() net.Addr { return nil }

// pair is both ends of a session, in a bubble of virtual time. It is also the
// destination's handler, which goes on when serving ends, as one in postcopy does.
type pair struct {
	t           *testing.T
	link        *link
	source      *Source
	destination *Destination
	endServing  context.CancelFunc
}

var (
	byDefault = Config{ResumeTimeout: 5 * time.Minute, ResumeTimeoutIsDefault: true}
	quiet     = slog.New(slog.DiscardHandler)
)

func explicit(timeout time.Duration) Config { return Config{ResumeTimeout: timeout} }

func newPair(t *testing.T, source, destination Config) *pair {
	p := &pair{t: t, link: &link{backlog: make(chan net.Conn, 1024), closed: make(chan struct{})}}
	destination.Transport = TCP
	server := &Server{Config: func() Config { return destination }, Log: quiet}
	server.Admit = func(_ context.Context, s *Destination) (Handler, error) {
		p.destination = s
		return p, nil
	}
	var serving context.Context
	serving, p.endServing = context.WithCancel(context.Background())
	var served sync.WaitGroup
	served.Go(func() { server.Serve(serving, p.link) })
	t.Cleanup(func() {
		p.link.set(refusing)
		_ = p.link.Close()
		served.Wait()
	})
	var err error
	if p.source, err = p.dial(source); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.source.Close)
	time.Sleep(1100 * time.Millisecond) // heartbeats begin, and faults fall between two
	return p
}

func (p *pair) dial(config Config) (*Source, error) {
	config.Transport, config.Dial = TCP, p.link.dial
	return Dial(p.t.Context(), config, "peer:1", rdmaproto.Hello{}, quiet)
}

func (p *pair) Describe(*rdmaproto.Welcome) {}
func (p *pair) Stream(int) lane.Sink        { return nil }
func (p *pair) Pages() lane.PageSink        { return nil }

func (p *pair) Run(context.Context) {
	<-p.link.closed
	p.destination.Close()
}

// works checks that neither end has given up, and that they hear each other.
func (p *pair) works() {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), time.Minute)
	defer cancel()
	for name, s := range map[string]*Session{"source": &p.source.Session, "destination": &p.destination.Session} {
		if err := s.ping(ctx); err != nil || s.Context().Err() != nil {
			p.t.Fatalf("the %s's ping gives %v, and its session %v", name, err, context.Cause(s.Context()))
		}
	}
}

// givesUp checks that s fails with text, between after and a second later.
func (p *pair) givesUp(s *Session, began time.Time, after time.Duration, text string) {
	p.t.Helper()
	select {
	case <-s.Context().Done():
	case <-time.After(24 * time.Hour):
		p.t.Fatal("it never gives up")
	}
	took, err := time.Since(began), context.Cause(s.Context())
	if took < after || took > after+time.Second || !strings.Contains(err.Error(), text) {
		p.t.Errorf("it gave up after %v with %q, not after %v with %q", took, err, after, text)
	}
}
