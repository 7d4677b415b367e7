// Package redirect has the kernel hand the daemon this host's connections to its peers' migration ports.
//
//	leases.go   which addresses are whose, and which peers' daemons answer
//	rules.go    the nftables table that follows from that
//	conn.go     a connection that has come in, and how to pass it on
//
// A peer's addresses are in the table on a lease, so a daemon that has died does no harm for long.
package redirect

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon/state"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const renewInterval = 2 * time.Second

// Settings are what a reload changes.
type Settings struct {
	On    bool
	Peers []config.Peer
	Ports config.Ports
	// Guard refuses the connections that are not redirected, even after the daemon has ended.
	Guard bool
}

// Redirect does nothing until it is configured to. One goroutine may call Configure and Close.
type Redirect struct {
	// Ask asks a peer how it stands.
	Ask func(context.Context, config.Peer) (rdmaproto.Answer, error)
	// Carrying says whether a migration to the peer is under way.
	Carrying func(peer string) bool
	// Take owns connections to one address, which are in the order of their arrival. The next
	// call for that address waits for it to return. peer is "" if the address is no longer one's.
	Take func(peer string, conns []*Conn)
	// AddressFile remembers the peers' addresses, so that the guard covers a peer that is down
	// when the daemon starts. It also shows that a table may have been left behind.
	AddressFile string
	Log         *slog.Logger

	listeners [len(families)]*net.TCPListener
	ports     [len(families)]uint16
	open      openConns
	accepting sync.WaitGroup
	// tending is the tasks that follow the settings, and urgent has them renew the rules now.
	tending    sync.WaitGroup
	endTending context.CancelFunc
	urgent     chan struct{}

	mu       sync.Mutex // guards the fields below
	settings Settings
	peers    map[string]*peer
	owners   map[netip.Addr]string
	leased   map[string]bool
	trouble  string // why the rules could not be renewed
	waiting  map[netip.AddrPort][]*Conn
	draining bool
	stopped  bool
}

func (r *Redirect) file() state.File[map[string][]netip.Addr] {
	return state.File[map[string][]netip.Addr]{Path: r.AddressFile, Version: 1}
}

// Configure returns once the rules follow the settings.
func (r *Redirect) Configure(s Settings) error {
	if !s.On {
		s = Settings{Ports: s.Ports}
	}
	if r.urgent == nil && !s.On {
		r.removeLeftovers()
		return nil
	} else if r.urgent == nil {
		if err := r.listen(); err != nil {
			return err
		}
	}
	r.stopTending()
	remembered, err := r.file().Load()
	if err != nil {
		r.Log.Warn("cannot read the peers' addresses", "cause", err)
	}
	r.adopt(s, remembered)
	if err := r.plan().apply(r.ports); err != nil {
		return err
	}
	// With the redirect turned off, the empty table stays, for the connections that came through it.
	if ctx, cancel := context.WithCancel(context.Background()); s.On {
		r.endTending = cancel
		r.tending.Go(func() { r.renew(ctx, !errors.Is(err, state.ErrLater)) })
		for _, p := range s.Peers {
			r.tending.Go(func() { r.follow(ctx, p) })
		}
	} else {
		cancel()
	}
	return nil
}

func (r *Redirect) adopt(s Settings, remembered map[string][]netip.Addr) {
	peers := map[string]*peer{}
	var lookups sync.WaitGroup
	for _, p := range s.Peers {
		known := &peer{claimed: remembered[p.Name], answered: time.Now()}
		peers[p.Name] = known
		lookups.Go(func() { known.resolved = p.Resolve(context.Background()) })
	}
	lookups.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.settings, r.peers = s, peers
}

// listen prefers privileged ports, which no user can take over while a dead daemon's leases run out.
func (r *Redirect) listen() error {
	var failures []error
	for i, f := range families {
		var err error
		for _, port := range []uint16{1002, 1003, 1004, 1005, 1006, 1007, 0} {
			if r.listeners[i], err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(f.loopback, port))); err == nil {
				r.ports[i] = r.listeners[i].Addr().(*net.TCPAddr).AddrPort().Port()
				r.accepting.Go(func() { r.accept(r.listeners[i]) })
				break
			}
		}
		if err != nil { // the host may lack one of the two IP versions
			failures = append(failures, err)
		}
	}
	if len(failures) == len(families) {
		return fmt.Errorf("redirect: %w", errors.Join(failures...))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.urgent = make(chan struct{}, 1)
	return nil
}

func (r *Redirect) hurry() {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case r.urgent <- struct{}{}:
	default:
	}
}

// renew keeps the rules in force until ctx ends.
func (r *Redirect) renew(ctx context.Context, maySave bool) {
	var saved map[string][]netip.Addr
	for {
		if now := r.addresses(); maySave && (saved == nil || !maps.EqualFunc(now, saved, slices.Equal)) {
			if err := r.file().Save(now); err != nil {
				r.Log.Warn("cannot save the peers' addresses", "cause", err)
			}
			saved = now
		}
		select {
		case <-ctx.Done():
			return
		case <-r.urgent:
		case <-time.After(renewInterval):
		}
		var trouble string
		if err := r.plan().apply(r.ports); err != nil {
			trouble = err.Error()
		}
		r.mu.Lock()
		if trouble != "" && r.trouble == "" {
			r.Log.Error("cannot renew the redirect", "cause", trouble)
		}
		r.trouble = trouble
		r.mu.Unlock()
	}
}

func (r *Redirect) accept(listener *net.TCPListener) {
	for {
		socket, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			r.Log.Error("cannot take a redirected connection", "cause", err)
			_ = notify.Sleep(context.Background(), 100*time.Millisecond) // descriptors may come free
			continue
		}
		dialled, err := originalDestination(socket)
		if err != nil || dialled.Addr().IsLoopback() { // it was made to this very port
			_ = socket.Close()
			continue
		}
		c := &Conn{TCPConn: socket, Dialled: dialled, open: &r.open}
		r.open.add(c)
		r.mu.Lock()
		if r.waiting == nil {
			r.waiting = map[netip.AddrPort][]*Conn{}
		}
		earlier, served := r.waiting[dialled]
		r.waiting[dialled] = append(earlier, c)
		r.mu.Unlock()
		if !served {
			r.accepting.Go(func() { r.serve(dialled) })
		}
	}
}

// serve keeps the connections to one address in order, which is how some QEMUs tell them apart.
func (r *Redirect) serve(dialled netip.AddrPort) {
	for {
		r.mu.Lock()
		conns, peer := r.waiting[dialled], r.owners[dialled.Addr()]
		r.waiting[dialled] = nil
		if len(conns) == 0 {
			delete(r.waiting, dialled)
		}
		r.mu.Unlock()
		if len(conns) == 0 {
			return
		}
		r.Take(peer, conns)
	}
}

// Drain ends the leases that no migration needs.
func (r *Redirect) Drain() {
	r.mu.Lock()
	r.draining = true
	r.mu.Unlock()
	r.hurry()
}

func (r *Redirect) stopTending() {
	if r.endTending != nil {
		r.endTending()
	}
	r.tending.Wait()
}

// Close removes the table, or all of it but the guard.
func (r *Redirect) Close() {
	if r.urgent == nil {
		return
	}
	r.stopTending()
	r.mu.Lock()
	r.stopped = true
	r.mu.Unlock()
	if !r.settings.Guard {
		r.removeTable()
	} else if err := r.plan().apply(r.ports); err != nil {
		r.Log.Error("cannot end the redirect", "cause", err)
	}
	for _, listener := range r.listeners {
		if listener != nil {
			_ = listener.Close()
		}
	}
	r.accepting.Wait()
}

// removeLeftovers is for a daemon whose last run had the redirect on, and may have left its guard.
func (r *Redirect) removeLeftovers() {
	if _, err := os.Stat(r.AddressFile); err == nil && r.removeTable() {
		_ = os.Remove(r.AddressFile)
	}
}

func (r *Redirect) removeTable() bool {
	err := removeTable()
	if err != nil {
		r.Log.Error("cannot end the redirect", "cause", err)
	}
	return err == nil
}
