package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// breaking is a connection that breaks once so many bytes have crossed it, both ways together.
type breaking struct {
	net.Conn
	left  int
	cause error
}

func (b *breaking) Read(p []byte) (int, error) {
	if b.left == 0 {
		_ = b.Close()
		return 0, b.cause
	}
	n, err := b.Conn.Read(p[:min(len(p), b.left)])
	b.left -= n
	return n, err
}

func (b *breaking) Write(p []byte) (int, error) {
	n, err := b.Conn.Write(p[:min(len(p), b.left)])
	if b.left -= n; n < len(p) {
		_ = b.Close()
		return n, syscall.EPIPE
	}
	return n, err
}

// breakFirst makes the first connections of config break after so many bytes.
func breakFirst(config Config, connections, bytes int, cause error) Config {
	dial := config.Dial
	var dials atomic.Int32
	config.Dial = func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := dial(ctx, address)
		if err == nil && int(dials.Add(1)) <= connections {
			conn = &breaking{conn, bytes, cause}
		}
		return conn, err
	}
	return config
}

// admitting is a daemon's server, which takes a while to admit a session and would admit any number.
type admitting struct {
	sessions chan *Destination
	refusal  error
}

func newAdmitting(t *testing.T) (*admitting, Config) {
	a := &admitting{sessions: make(chan *Destination, 16)}
	return a, serveOnLink(t, &Server{Admit: a.admit, Answer: func(context.Context, rdmaproto.Hello) rdmaproto.Answer { return rdmaproto.Answer{} }})
}

func (a *admitting) admit(_ context.Context, s *Destination) (Handler, error) {
	time.Sleep(time.Second)
	if a.refusal != nil {
		return nil, a.refusal
	}
	a.sessions <- s
	return untilFailure{new(pair), s}, nil
}

type untilFailure struct {
	*pair
	session *Destination
}

func (u untilFailure) Run(context.Context) {
	<-u.session.Context().Done()
	u.session.Close()
}

// greetingSizes returns how many bytes a hello takes, and how many with its welcome.
func greetingSizes(t *testing.T) (hello, both int) {
	synctest.Test(t, func(t *testing.T) {
		_, config := newAdmitting(t)
		conn, _ := config.Dial(t.Context(), "")
		const plenty = 1 << 20
		counted := &breaking{conn, plenty, io.EOF}
		_ = rdmaproto.WriteGreeting(counted, rdmaproto.Hello{
			Offer: rdmaproto.NewOffer(), Nonce: make([]byte, nonceSize), Attempt: 1, Transport: TCP,
			ResumeTimeoutMS: config.ResumeTimeout.Milliseconds(), ResumeTimeoutIsDefault: true,
		})
		hello = plenty - counted.left
		if _, err := rdmaproto.ReadGreeting[rdmaproto.Welcome](counted); err != nil {
			t.Fatal(err)
		}
		both = plenty - counted.left
		_ = conn.Close()
	})
	return hello, both
}

func TestAHandshakeOutlastsABreakAtAnyByte(t *testing.T) {
	_, size := greetingSizes(t)
	for at := range size {
		cause := []error{io.EOF, syscall.ECONNRESET}[at%2]
		synctest.Test(t, func(t *testing.T) {
			server, config := newAdmitting(t)
			source, err := Dial(t.Context(), breakFirst(config, 1+at%3, at, cause), "peer:1", rdmaproto.Hello{}, quiet)
			if err != nil {
				t.Fatalf("after %d bytes: %v", at, err)
			}
			defer source.Close()
			time.Sleep(closedWait.limit + time.Second)
			if len(server.sessions) != 1 || source.Status().Reconnects != 1 {
				t.Fatalf("after %d bytes, %d sessions were admitted, and the source has %+v", at, len(server.sessions), source.Status())
			}
			(&pair{t: t, source: source, destination: <-server.sessions}).works()
		})
	}
}

func TestAHelloThatComesAgainWaitsForTheFirstsAdmission(t *testing.T) {
	for name, refusal := range map[string]error{"admitted": nil, "refused": errors.New("no such domain")} {
		hello, _ := greetingSizes(t)
		inBubble(t, name, func(t *testing.T) {
			server, config := newAdmitting(t)
			server.refusal = refusal
			began := time.Now()
			source, err := Dial(t.Context(), breakFirst(config, 1, hello, io.EOF), "peer:1", rdmaproto.Hello{}, quiet)
			if refusal != nil {
				wantText(t, fmt.Sprint(err), "refused: no such domain")
			} else if err != nil {
				t.Fatal(err)
			} else {
				defer source.Close()
			}
			if took := time.Since(began); took > 2*time.Second || len(server.sessions) > 1 {
				t.Errorf("it took %v, and %d sessions", took, len(server.sessions))
			}
		})
	}
}

func TestAQuestionOutlastsAReset(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, config := newAdmitting(t)
		if _, err := Ask(t.Context(), breakFirst(config, 2, 10, io.EOF), "peer:1", rdmaproto.Hello{}); err != nil {
			t.Error(err)
		}
	})
}

func TestAHelloThatWasOvertakenDisplacesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, config := newAdmitting(t)
		source, err := Dial(t.Context(), breakFirst(config, 1, 0, io.EOF), "peer:1", rdmaproto.Hello{}, quiet)
		if err != nil {
			t.Fatal(err)
		}
		defer source.Close()
		destination := <-server.sessions
		late := destination.Hello
		late.Attempt--
		_, _, err = config.greet(t.Context(), "peer:1", late)
		wantText(t, fmt.Sprint(err), "a later hello")
		(&pair{t: t, source: source, destination: destination}).works()
		if n := destination.Status().Reconnects; n > 0 {
			t.Errorf("the destination has reconnected %d times", n)
		}
	})
}

func TestADestinationGivesUpOnASourceThatNeverGotTheWelcome(t *testing.T) {
	hello, _ := greetingSizes(t)
	synctest.Test(t, func(t *testing.T) {
		server, config := newAdmitting(t)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, err := Dial(ctx, breakFirst(config, 1, hello, io.EOF), "peer:1", rdmaproto.Hello{}, quiet); err == nil {
			t.Fatal("it has connected")
		}
		(&pair{t: t}).givesUp(&(<-server.sessions).Session, time.Now(), closedWait.limit, "its connection was closed")
	})
}

func TestForHowLongAHelloIsRepeated(t *testing.T) {
	hangUp := playedPeer(func(net.Conn) {}).Dial
	for name, c := range map[string]struct {
		config      Config
		hello       rdmaproto.Hello
		first, then error // nil is a peer that hangs up
		after       time.Duration
	}{
		"by default":                   {config: byDefault, after: 30 * time.Second},
		"as the operator says":         {config: explicit(time.Minute), after: time.Minute},
		"never":                        {config: explicit(0)},
		"for a check":                  {config: byDefault, hello: rdmaproto.Hello{Check: true}, after: 2 * time.Second},
		"through an outage":            {config: byDefault, then: syscall.EHOSTUNREACH, after: 30 * time.Second},
		"when the peer has gone":       {config: byDefault, then: syscall.ECONNREFUSED, after: 5 * time.Second},
		"when nothing listens":         {config: byDefault, first: syscall.ECONNREFUSED},
		"when the connecting is reset": {config: byDefault, first: syscall.ECONNRESET, after: 30 * time.Second},
	} {
		inBubble(t, name, func(t *testing.T) {
			next := c.first
			c.config.Transport = TCP
			c.config.Dial = func(ctx context.Context, address string) (net.Conn, error) {
				err := next
				if next = c.then; err != nil {
					return nil, err
				}
				return hangUp(ctx, address)
			}
			began := time.Now()
			_, err := Dial(t.Context(), c.config, "peer:1", c.hello, quiet)
			if took := time.Since(began); err == nil || took < c.after || took > c.after+min(c.after, maxBackoff) {
				t.Errorf("after %v: %v", took, err)
			}
		})
	}
}
