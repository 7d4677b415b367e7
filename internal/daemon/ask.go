package daemon

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	// A host that answers no SYN within these has no daemon. The shorter is for a port that is
	// not the platform's, where the connection is likely to be a network disk's, which must not wait long.
	connectTime, briefConnectTime = 4 * time.Second, 1500 * time.Millisecond
	// patience is for a daemon that is there, on a host that is short of CPU time. TCP gives a
	// connection up after two minutes.
	patience = 90 * time.Second
)

func ask(ctx context.Context, config session.Config, address string, question rdmaproto.Hello) (rdmaproto.Answer, error) {
	welcome, err := session.Ask(ctx, config, address, question)
	if err != nil {
		return rdmaproto.Answer{}, err
	}
	return *welcome.Answer, nil
}

// askAbout asks the daemon at the very address that was dialled what listens there. So a migration
// stays on the network that the operator has chosen, and no peer's claim can draw it elsewhere.
// The way has a peer as far as one could be told, even with an error.
func (d *Daemon) askAbout(ctx context.Context, s *settings, dialled netip.AddrPort) (by way, answer rdmaproto.Answer, err error) {
	by = way{port: &d.redirected, dialled: withoutZone(dialled)}
	limit := briefConnectTime
	if s.RedirectPorts.Has(dialled.Port()) {
		limit = connectTime
	}
	likely, ports := d.peers.guess(s, by.dialled.Addr())
	err = advice.With(errors.New("no other host is configured"), "list it in peers, and reload")
	for _, port := range ports {
		by.daemon = net.JoinHostPort(dialled.Addr().String(), port)
		for began := time.Now(); ; {
			by.peer, answer, err = s.askWhoever(ctx, by.daemon, limit, rdmaproto.Hello{Listener: by.dialled})
			slow := errors.Is(err, session.ErrSlow) || answer.Busy
			if !slow || time.Since(began) > patience || notify.Sleep(ctx, retryTime) != nil {
				break
			}
		}
		if err == nil {
			return by, answer, nil
		}
	}
	if by.peer = likely; likely == "" {
		cause, remedy := advice.Split(err)
		by.peer = dialled.Addr().String()
		if !errors.Is(err, errUnlisted) {
			remedy = "list that host in peers on both hosts, run the daemon there, and see that it listens on this address"
		}
		err = advice.With(errors.New(cause), "%s", remedy)
	}
	return by, answer, err
}

var errUnlisted = errors.New("is not among this host's peers")

// askWhoever lets the certificate say which peer is at an address. Without certificates, its own word does.
func (s *settings) askWhoever(ctx context.Context, address string, limit time.Duration, question rdmaproto.Hello) (peer string, answer rdmaproto.Answer, err error) {
	unlisted := func(names any) error {
		return advice.With(fmt.Errorf("the host is %q, which %w", names, errUnlisted), "add it to peers, and reload")
	}
	possible := s.Others
	settings := s.client(address)
	if s.identity != nil {
		settings.TLS = s.identity.ClientConfigFor(func(cert *x509.Certificate) error {
			possible = slices.DeleteFunc(slices.Clone(s.Others), func(p config.Peer) bool { return !certs.IsFor(cert, s.CertifiedAs(p)) })
			if len(possible) == 0 {
				return unlisted(certs.Names(cert))
			}
			return nil
		})
	}
	settings.Dial = dialWithin(limit)
	welcome, err := session.Ask(ctx, settings, address, question)
	if err != nil {
		return "", answer, err
	}
	// A wildcard certificate fits many peers, so the name that the host gives itself chooses among them.
	for _, name := range append(welcome.Aliases, welcome.Host) {
		if found := config.PeersNamed(possible, name); len(found) > 0 {
			return found[0].Name, *welcome.Answer, nil
		}
	}
	if s.identity == nil {
		return "", answer, unlisted(welcome.Host)
	}
	return possible[0].Name, *welcome.Answer, nil
}

func dialWithin(limit time.Duration) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, address string) (net.Conn, error) {
		conn, err := (&net.Dialer{Timeout: limit}).DialContext(ctx, "tcp", address)
		if os.IsTimeout(err) {
			err = advice.With(fmt.Errorf("no answer within %v", limit), "see that the host is up, and open the daemon's port in its firewall")
		}
		return conn, err
	}
}

// refusalBy is the error of a peer's answer that it will not carry a migration.
func refusalBy(peer string, answer rdmaproto.Answer) error {
	cause := fmt.Errorf("%s says: %s", peer, answer.Reason)
	return advice.With(cause, "%s", cmp.Or(session.Printable(answer.Remedy), "run `qrdma-proxy doctor` there"))
}
