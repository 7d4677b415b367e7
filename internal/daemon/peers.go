package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon/redirect"
	"github.com/qrdma/qrdma-proxy/internal/daemon/state"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	// Each peer is asked at askInterval, or less often where that would be more than one question in each askSpacing.
	askInterval, askSpacing = 5 * time.Second, 100 * time.Millisecond
	probeInterval           = 5 * time.Second
	// maxAddresses bounds what one peer can claim.
	maxAddresses = 64
)

// PeerStatus is how the redirect stands for one peer. The JSON names are a promise to users.
type PeerStatus struct {
	Peer       string       `json:"peer"`
	Addresses  []netip.Addr `json:"addresses"`
	Redirected bool         `json:"redirected"`
	// Trouble is why its daemon has not answered, and Remedy is the end of that text which says what to do.
	Trouble string `json:"trouble,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
}

// peers is what the daemon knows of the way to each. No migration's way depends on it: it is for
// the status and the metrics, and says only at which port to look for a daemon.
type peers struct {
	following sync.WaitGroup
	stop      context.CancelFunc

	mu    sync.Mutex // guards the fields below
	known map[string]*peerState
	own   error // why no migration can reach this daemon
}

type peerState struct {
	// resolved come from the settings, and claimed from the peer itself.
	resolved, claimed []netip.Addr
	trouble           error
	// asked is false until the first question has had its answer, or has failed.
	asked bool
}

func (p *peerState) addresses() []netip.Addr {
	return slices.Compact(slices.SortedFunc(slices.Values(slices.Concat(p.resolved, p.claimed)), netip.Addr.Compare))
}

func (ps *peers) stopFollowing() {
	if ps.stop != nil {
		ps.stop()
	}
	ps.following.Wait()
	ps.mu.Lock()
	defer ps.mu.Unlock()
	ps.known, ps.own = nil, nil
}

// followPeers keeps asking each peer and, for the redirect, proving this host's own way, until stopFollowing.
func (d *Daemon) followPeers(s *settings) {
	// The addresses outlive a restart, so that a peer which is down then can still be named.
	file := state.File[map[string][]netip.Addr]{Path: stateFile(s.Config, "addresses.json"), Version: 1}
	remembered, err := file.Load()
	if err != nil {
		d.log.Warn("cannot read the peers' addresses", "cause", err)
	}
	known := map[string]*peerState{}
	var lookups sync.WaitGroup
	for _, p := range s.Others {
		peer := &peerState{claimed: remembered[p.Name]}
		known[p.Name] = peer
		lookups.Go(func() { peer.resolved = p.Resolve(context.Background()) })
	}
	lookups.Wait()
	ps := &d.peers
	ps.mu.Lock()
	ps.known = known
	ps.mu.Unlock()

	ctx, stop := context.WithCancel(context.Background())
	ps.stop = stop
	for i, p := range s.Others {
		ps.following.Go(func() {
			if notify.Sleep(ctx, time.Duration(i)*askSpacing) == nil {
				d.followPeer(ctx, s, p, known[p.Name])
			}
		})
	}
	if !s.Redirect {
		return
	}
	ps.following.Go(func() {
		for maySave := !errors.Is(err, state.ErrLater); ctx.Err() == nil; _ = notify.Tick(ctx, probeInterval) {
			now := ps.addresses()
			d.probe(ctx, s, slices.Concat(slices.Collect(maps.Values(now))...))
			if maySave && !maps.EqualFunc(now, remembered, slices.Equal) {
				if err := file.Save(now); err != nil {
					d.log.Warn("cannot save the peers' addresses", "cause", err)
				}
				remembered = now
			}
		}
	})
}

func (d *Daemon) probe(ctx context.Context, s *settings, addrs []netip.Addr) {
	err := redirect.Probe(ctx, slices.DeleteFunc(addrs, proc.Local()), s.RedirectPorts)
	d.peers.mu.Lock()
	defer d.peers.mu.Unlock()
	switch {
	case ctx.Err() != nil:
		return
	case err != nil && d.peers.own == nil:
		d.log.Error("migrations cannot reach the daemon", "cause", err)
	case err == nil && d.peers.own != nil:
		d.log.Info("migrations can reach the daemon again")
	}
	d.peers.own = err
}

func (d *Daemon) followPeer(ctx context.Context, s *settings, p config.Peer, known *peerState) {
	interval := max(askInterval, time.Duration(len(s.Others))*askSpacing)
	for {
		answer, err := AskPeer(ctx, s.client(p.Address), p)
		resolved := p.Resolve(ctx)
		if ctx.Err() != nil {
			return
		}
		d.peers.mu.Lock()
		before := known.trouble
		if known.trouble, known.asked = err, true; len(resolved) > 0 {
			known.resolved = resolved
		}
		if len(answer.Addresses) > 0 {
			known.claimed = answer.Addresses[:min(len(answer.Addresses), maxAddresses)]
		}
		d.peers.mu.Unlock()

		switch {
		case err != nil && before == nil:
			d.log.Warn("a peer's daemon does not answer, so migrations to it are not carried", "peer", p.Name, "cause", err)
		case err == nil && before != nil:
			d.log.Info("a peer's daemon answers again", "peer", p.Name)
		}
		wait := interval
		if errors.Is(err, syscall.ECONNREFUSED) { // it is likely to be restarting
			wait /= 5
		}
		if notify.Sleep(ctx, wait) != nil {
			return
		}
	}
}

// AskPeer asks a peer how it stands. Where its libvirt takes migrations at another address, its daemon must answer there too.
func AskPeer(ctx context.Context, settings session.Config, p config.Peer) (rdmaproto.Answer, error) {
	answer, err := ask(ctx, settings, p.Address, rdmaproto.Hello{})
	if err != nil || answer.MigrationHost == "" || answer.MigrationHost == p.Host() {
		return answer, err
	}
	if _, err := ask(ctx, settings, net.JoinHostPort(answer.MigrationHost, p.Port()), rdmaproto.Hello{}); err != nil {
		cause, _ := advice.Split(err)
		return answer, advice.With(fmt.Errorf("its libvirt takes migrations at %q, where its daemon does not answer: %s", answer.MigrationHost, cause),
			"have the daemon there listen on that address too, and open its port on that network")
	}
	return answer, nil
}

func (ps *peers) addresses() map[string][]netip.Addr {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	all := map[string][]netip.Addr{}
	for name, p := range ps.known {
		all[name] = p.addresses()
	}
	return all
}

// guess returns the peer that an address is likely to be, or "", and the ports at which to look for
// its daemon, the likeliest first. The settings beat a peer's own claim.
func (ps *peers) guess(s *settings, addr netip.Addr) (name string, ports []string) {
	const maxPorts = 4
	ps.mu.Lock()
	defer ps.mu.Unlock()
	rank := func(p config.Peer) int {
		switch known := cmp.Or(ps.known[p.Name], new(peerState)); {
		case slices.Contains(known.resolved, addr):
			return 0
		case slices.Contains(known.claimed, addr):
			return 1
		}
		return 2
	}
	ranked := slices.SortedStableFunc(slices.Values(s.Others), func(a, b config.Peer) int { return rank(a) - rank(b) })
	for _, p := range ranked {
		if !slices.Contains(ports, p.Port()) && len(ports) < maxPorts {
			ports = append(ports, p.Port())
		}
	}
	if len(ranked) > 0 && rank(ranked[0]) < 2 {
		name = ranked[0].Name
	}
	return name, ports
}

func (ps *peers) ownTrouble() string {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.own == nil {
		return ""
	}
	return ps.own.Error()
}

// health says of each peer that has been asked whether its daemon has answered.
func (ps *peers) health() map[string]bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	up := map[string]bool{}
	for name, p := range ps.known {
		if p.asked {
			up[name] = p.trouble == nil
		}
	}
	return up
}

// peerStatus returns none if the redirect is off.
func (d *Daemon) peerStatus() (all []PeerStatus) {
	s := d.settings.Load()
	isOwn := proc.Local() // bridges such as virbr0 have the same address everywhere
	d.peers.mu.Lock()
	defer d.peers.mu.Unlock()
	for _, p := range s.Others {
		known := d.peers.known[p.Name]
		if known == nil || !s.Redirect {
			continue
		}
		trouble := cmp.Or(d.peers.own, known.trouble)
		status := PeerStatus{Peer: p.Name, Addresses: append([]netip.Addr{}, slices.DeleteFunc(known.addresses(), isOwn)...), Redirected: trouble == nil}
		if trouble != nil {
			status.Trouble = trouble.Error()
			_, status.Remedy = advice.Split(trouble)
		}
		all = append(all, status)
	}
	return all
}
