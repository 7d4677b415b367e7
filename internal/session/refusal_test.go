package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// serveOnLink runs server until the test ends, and returns the settings of a source that reaches it.
func serveOnLink(t *testing.T, server *Server) Config {
	l := &link{backlog: make(chan net.Conn, 1024), closed: make(chan struct{})}
	server.Log = quiet
	server.Config = func() Config {
		config := byDefault
		config.Transport, config.Host, config.Aliases = TCP, "hostb", []string{"b\n"}
		return config
	}
	var served sync.WaitGroup
	served.Go(func() { server.Serve(context.Background(), l) })
	t.Cleanup(func() {
		l.set(refusing)
		_ = l.Close()
		served.Wait()
	})
	config := byDefault
	config.Transport, config.Dial = TCP, l.dial
	return config
}

// playedPeer returns the settings of a source whose peer reads the hello, and then does as play says.
func playedPeer(play func(net.Conn)) Config {
	config := byDefault
	config.Transport = TCP
	config.Dial = func(context.Context, string) (net.Conn, error) {
		near, far := net.Pipe()
		go func() {
			defer func() { _ = far.Close() }()
			if _, err := rdmaproto.ReadGreeting[rdmaproto.Hello](far); err == nil {
				play(far)
			}
		}()
		return near, nil
	}
	return config
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q lacks %q", text, part)
		}
	}
}

func TestASourceOfAnotherVersionIsRefused(t *testing.T) {
	for version, older := range map[int]string{1: "source", 4: "destination"} {
		for kind, hello := range map[string]rdmaproto.Hello{"session": {}, "check": {Check: true}, "question": {Ask: true}, "lane": {Join: []byte{1}}} {
			inBubble(t, fmt.Sprint(kind, " of version ", version), func(t *testing.T) {
				config := serveOnLink(t, &Server{
					Admit: func(context.Context, *Destination) (Handler, error) {
						return nil, errors.New("it has been let through")
					},
				})
				conn, _ := config.Dial(t.Context(), "")
				hello.Offer = rdmaproto.Offer{MinVersion: version, MaxVersion: version}
				if err := rdmaproto.WriteGreeting(conn, hello); err != nil {
					t.Fatal(err)
				}
				welcome, _ := rdmaproto.ReadGreeting[rdmaproto.Welcome](conn)
				_ = conn.Close()
				wantText(t, welcome.Refusal, fmt.Sprint("source speaks protocol version ", version), "destination version 3", older+" needs an upgrade")
				if welcome.Offer != (rdmaproto.Offer{}) {
					t.Errorf("the refusal offers %+v", welcome.Offer)
				}
			})
		}
	}
}

func TestADestinationOfAnotherVersionIsRefused(t *testing.T) {
	first, third := rdmaproto.Offer{MinVersion: 1, MaxVersion: 1}, rdmaproto.Offer{MinVersion: 4, MaxVersion: 4}
	for name, c := range map[string]struct {
		welcome rdmaproto.Welcome
		want    string
	}{
		"it refuses":       {rdmaproto.Welcome{Offer: first, Refusal: "no"}, "version 1, so the destination needs an upgrade"},
		"it answers":       {rdmaproto.Welcome{Offer: first, Answer: new(rdmaproto.Answer)}, "version 1, so the destination needs an upgrade"},
		"it welcomes":      {rdmaproto.Welcome{Offer: third, Session: make([]byte, 8), Secret: make([]byte, 32)}, "version 4, so the source needs an upgrade"},
		"it tells its own": {refuse(versionsDiffer(rdmaproto.NewOffer(), third)), "version 4, so the source needs an upgrade"},
	} {
		inBubble(t, name, func(t *testing.T) {
			config := playedPeer(func(conn net.Conn) { _ = rdmaproto.WriteGreeting(conn, c.welcome) })
			_, asked := Ask(t.Context(), config, "peer:1", rdmaproto.Hello{})
			_, dialled := Dial(t.Context(), config, "peer:1", rdmaproto.Hello{}, quiet)
			_, checked := Dial(t.Context(), config, "peer:1", rdmaproto.Hello{Check: true}, quiet)
			for _, err := range []error{asked, dialled, checked} {
				wantText(t, fmt.Sprint(err), "source speaks protocol version 3", c.want)
			}
		})
	}
}

func TestARefusalArrivesWithItsRemedyAndWhetherToWait(t *testing.T) {
	for name, c := range map[string]struct {
		err           error
		cause, remedy string
	}{
		"no remedy": {errors.New("one; two"), "one; two", ""},
		"a remedy":  {advice.With(errors.New("one; two"), "three; 100%%"), "one; two", "three; 100%"},
		"busy":      {advice.With(fmt.Errorf("full: %w", ErrBusy), "wait"), "full: the peer is busy", "wait"},
	} {
		inBubble(t, name, func(t *testing.T) {
			config := serveOnLink(t, &Server{Admit: func(context.Context, *Destination) (Handler, error) { return nil, c.err }})
			began := time.Now()
			_, err := Dial(t.Context(), config, "peer:1", rdmaproto.Hello{}, quiet)
			if cause, remedy := advice.Split(err); cause != "peer peer:1: the peer refused: "+c.cause || remedy != c.remedy {
				t.Errorf("got %q and %q", cause, remedy)
			}
			if errors.Is(err, ErrBusy) != (name == "busy") || errors.Is(err, ErrSlow) || time.Since(began) > 0 {
				t.Errorf("after %v, got %#v", time.Since(began), err)
			}
		})
	}
}

func TestAnAnswerNamesThePeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := serveOnLink(t, &Server{Answer: func(context.Context, rdmaproto.Hello) rdmaproto.Answer {
			time.Sleep(handshakeTimeout - time.Second)
			return rdmaproto.Answer{Room: 3}
		}})
		welcome, err := Ask(t.Context(), config, "peer:1", rdmaproto.Hello{})
		if err != nil || welcome.Host != "hostb" || !slices.Equal(welcome.Aliases, []string{"b?"}) || welcome.Answer.Room != 3 {
			t.Errorf("got %+v, %v", welcome, err)
		}
	})
}

func TestOnlyAPeerThatHasTakenTheConnectionIsSlow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		config := playedPeer(func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) })
		if _, err := Ask(t.Context(), config, "peer:1", rdmaproto.Hello{}); !errors.Is(err, ErrSlow) {
			t.Errorf("a silent peer gives %v", err)
		}
		config.Dial = func(ctx context.Context, _ string) (net.Conn, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		if _, err := Ask(t.Context(), config, "peer:1", rdmaproto.Hello{}); err == nil || errors.Is(err, ErrSlow) {
			t.Errorf("an absent peer gives %v", err)
		}
	})
}

func TestTheSettingsOfEitherSideHold(t *testing.T) {
	chosen := Config{Verify: true, DeltaMemory: new(uint64(0))}
	for name, sides := range map[string][2]Config{"neither": {}, "source": {chosen, {}}, "destination": {{}, chosen}} {
		inBubble(t, name, func(t *testing.T) {
			s := newPair(t, sides[0], sides[1]).source
			if want := name != "neither"; s.Pool.Verify != want || s.WholePages != want {
				t.Errorf("verify is %t, and whole pages %t", s.Pool.Verify, s.WholePages)
			}
		})
	}
	for _, c := range [][3]string{
		{"", "", lane.Auto}, {lane.Auto, lane.Fast, lane.Fast}, {lane.Strong, lane.Fast, lane.Strong},
		{lane.Off, lane.Fast, lane.Off}, {lane.Strong, lane.Off, lane.Off},
	} {
		inBubble(t, fmt.Sprintf("compress %q and %q", c[0], c[1]), func(t *testing.T) {
			s := newPair(t, Config{Compress: c[0]}, Config{Compress: c[1]}).source
			if got := agreeCompression(c[0], s.Welcome.Compress); got != c[2] {
				t.Errorf("got %q, want %q", got, c[2])
			}
		})
	}
}
