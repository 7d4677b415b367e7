package redirect

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

const (
	askInterval = 5 * time.Second
	// A peer that refuses connections is likely to be restarting, and one that takes no questions logs each as a failure.
	askAgainSoon, askAgainLate = time.Second, time.Minute
	// These bound what one peer can put into the rules.
	maxAddresses, maxOtherPorts = 64, 256
)

// peer is what is known of one.
type peer struct {
	// resolved come from the settings, and claimed from the peer itself.
	resolved, claimed []netip.Addr
	otherPorts        []uint16
	// answered is when its daemon last did. A peer counts as there until it has had time to.
	answered time.Time
	trouble  string
}

// PeerStatus is how the redirect stands for one peer. The JSON names are a promise to users.
type PeerStatus struct {
	Peer       string       `json:"peer"`
	Addresses  []netip.Addr `json:"addresses"`
	Redirected bool         `json:"redirected"`
	// Trouble is why its daemon has not answered.
	Trouble string `json:"trouble,omitempty"`
}

// follow asks a peer how it stands, until ctx ends.
func (r *Redirect) follow(ctx context.Context, p config.Peer) {
	for {
		answer, err := r.Ask(ctx, p)
		resolved := p.Resolve(ctx)
		if ctx.Err() != nil {
			return
		}
		r.mu.Lock()
		known := r.peers[p.Name]
		before := *known
		if len(resolved) > 0 {
			known.resolved = resolved
		}
		wait := askInterval
		known.trouble = ""
		switch {
		case err == nil:
			known.answered = time.Now()
			known.claimed = answer.Addresses[:min(len(answer.Addresses), maxAddresses)]
			known.otherPorts = answer.OtherPorts[:min(len(answer.OtherPorts), maxOtherPorts)]
		case errors.Is(err, session.ErrNoAnswers):
			known.answered, known.trouble, wait = time.Time{}, err.Error(), askAgainLate
		case errors.Is(err, syscall.ECONNREFUSED):
			known.trouble, wait = err.Error(), askAgainSoon
		default:
			known.trouble = err.Error()
		}
		now := *known
		r.mu.Unlock()

		switch {
		case err != nil && before.trouble == "":
			r.Log.Warn("a peer's daemon does not answer, so migrations to it are not carried", "peer", p.Name, "cause", err)
		case err == nil && before.trouble != "":
			r.Log.Info("a peer's daemon answers again", "peer", p.Name)
		}
		if err == nil && (before.trouble != "" || !slices.Equal(now.claimed, before.claimed) || !slices.Equal(now.otherPorts, before.otherPorts)) {
			r.hurry()
		}
		if notify.Sleep(ctx, wait) != nil {
			return
		}
	}
}

// owners returns whose each address is. The settings beat a peer's own claim. An address that this
// host has too, or that two peers claim, is nobody's: bridges such as virbr0 have the same everywhere.
func owners(peers map[string]*peer, own []netip.Addr) map[netip.Addr]string {
	claims, resolved := map[netip.Addr]string{}, map[netip.Addr]string{}
	for name, p := range peers {
		note := func(into map[netip.Addr]string, addrs []netip.Addr) {
			for _, addr := range addrs {
				addr = addr.Unmap().WithZone("")
				if other, taken := into[addr]; taken && other != name {
					into[addr] = ""
				} else if (addr.IsGlobalUnicast() || addr.IsLinkLocalUnicast()) && !slices.Contains(own, addr) {
					into[addr] = name
				}
			}
		}
		note(claims, p.claimed)
		note(resolved, p.resolved)
	}
	for addr, name := range resolved {
		if name != "" || claims[addr] == "" {
			claims[addr] = name
		}
	}
	return claims
}

// plan works out the rules, and notes whom they lead to.
func (r *Redirect) plan() rules {
	own := proc.Addresses()
	r.mu.Lock()
	defer r.mu.Unlock()
	next := rules{ports: r.settings.Ports}
	r.owners, r.leased = owners(r.peers, own), map[string]bool{}
	for name, p := range r.peers {
		// While a migration is carried, more of its channels may connect. Under the guard, a
		// draining daemon still takes a postcopy recovery, which has no other way.
		takesMore := !r.stopped && (!r.draining || r.settings.Guard)
		r.leased[name] = takesMore && time.Since(p.answered) < leaseTime || !r.stopped && r.Carrying(name)
	}
	for _, addr := range slices.SortedFunc(maps.Keys(r.owners), netip.Addr.Compare) {
		name := r.owners[addr]
		if r.settings.Guard && (name != "" || r.isConfigured(addr)) {
			next.guarded = append(next.guarded, addr)
		}
		if !r.leased[name] || addr.IsLinkLocalUnicast() { // a connection to loopback has lost its interface
			continue
		}
		next.peers = append(next.peers, addr)
		for _, port := range r.peers[name].otherPorts {
			if !r.settings.Guard { // there, a QEMU may have got the port since
				next.others = append(next.others, netip.AddrPortFrom(addr, port))
			}
		}
	}
	return next
}

// isConfigured says whether the settings give any peer an address. The caller holds mu.
func (r *Redirect) isConfigured(addr netip.Addr) bool {
	for _, p := range r.peers {
		if slices.Contains(p.resolved, addr) {
			return true
		}
	}
	return false
}

// addresses returns all that each peer has had, to be remembered.
func (r *Redirect) addresses() map[string][]netip.Addr {
	r.mu.Lock()
	defer r.mu.Unlock()
	all := map[string][]netip.Addr{}
	for name, p := range r.peers {
		all[name] = slices.Compact(slices.SortedFunc(slices.Values(slices.Concat(p.resolved, p.claimed)), netip.Addr.Compare))
	}
	return all
}

// Status returns how the redirect stands for each peer.
func (r *Redirect) Status() (all []PeerStatus) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.settings.Peers {
		status := PeerStatus{Peer: p.Name, Addresses: []netip.Addr{}, Trouble: cmp.Or(r.trouble, r.peers[p.Name].trouble)}
		for addr, name := range r.owners {
			if name == p.Name && !addr.IsLinkLocalUnicast() {
				status.Addresses = append(status.Addresses, addr)
			}
		}
		slices.SortFunc(status.Addresses, netip.Addr.Compare)
		status.Redirected = r.trouble == "" && r.leased[p.Name] && len(status.Addresses) > 0
		all = append(all, status)
	}
	return all
}
