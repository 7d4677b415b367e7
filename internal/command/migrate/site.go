package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// site is a host as the commands reach it: this one, or a peer.
type site struct {
	config.Peer
	config  *config.Config
	libvirt virt.Host
	isLocal bool
	// connects means that a migration's source has been seen to reach its destination's libvirt. One goroutine may use it.
	connects bool
}

func localSite(c *config.Config) *site {
	return &site{Peer: config.Peer{Name: c.Name}, config: c, libvirt: c.Libvirt().InFull(), isLocal: true}
}

// peerSite takes the URI of the peer's libvirt, or "" for that of the settings.
func peerSite(c *config.Config, peer config.Peer, uri string) *site {
	peer.LibvirtURI = cmp.Or(uri, peer.Libvirt())
	return &site{Peer: peer, config: c, libvirt: virt.Remote(peer.LibvirtURI)}
}

// ask puts a question to the site's daemon.
func (s *site) ask(ctx context.Context, question rdmaproto.Hello) (rdmaproto.Answer, error) {
	if s.isLocal {
		return daemon.AskLocal(ctx, s.config.SocketDir, question)
	}
	client, err := s.config.Client()
	if err != nil {
		return rdmaproto.Answer{}, err
	}
	welcome, err := session.Ask(ctx, client(s.Address), s.Address, question)
	if err != nil {
		return rdmaproto.Answer{}, err
	}
	return *welcome.Answer, nil
}

// standing asks how the site's daemon stands.
func (s *site) standing(ctx context.Context) (rdmaproto.Answer, error) {
	if s.isLocal {
		return s.ask(ctx, rdmaproto.Hello{})
	}
	client, err := s.config.Client()
	if err != nil {
		return rdmaproto.Answer{}, err
	}
	return daemon.AskPeer(ctx, client(s.Address), s.Peer)
}

// survey returns the site's free memory, and a supply for each need.
func (s *site) survey(ctx context.Context, needs []rdmaproto.Need) (rdmaproto.Answer, error) {
	answer, err := s.ask(ctx, rdmaproto.Hello{Survey: true, Needs: needs})
	switch {
	case err != nil:
	case answer.Reason != "":
		err = advice.With(fmt.Errorf("%s says: %s", s.Name, answer.Reason), "%s", cmp.Or(session.Printable(answer.Remedy), "run `qrdma-proxy doctor` there"))
	case len(answer.Supplies) != len(needs):
		err = fmt.Errorf("%s has answered %d of %d questions; install the same release on both hosts", s.Name, len(answer.Supplies), len(needs))
	}
	return answer, err
}

// route is the way from one site to another. One of the two is this host.
type route struct{ from, to *site }

func (r route) peer() *site {
	if r.from.isLocal {
		return r.to
	}
	return r.from
}

// destination returns how the source knows the destination, and whether its daemon redirects.
func (r route) destination(ctx context.Context) (to config.Peer, redirects bool, err error) {
	answer, err := r.from.standing(ctx)
	switch {
	case err != nil:
		return to, false, passing{err}
	case r.from.isLocal:
		return r.to.Peer, answer.Redirects, nil
	case answer.Asker == nil:
		return to, false, advice.With(fmt.Errorf("%s has no peer named %s", r.from.Name, r.to.Name), "add this host to peers there, and reload")
	}
	to = config.Peer(*answer.Asker)
	to.LibvirtURI = cmp.Or(r.to.config.DestinationURI, to.LibvirtURI, withHost(r.from.LibvirtURI, to.Host()))
	return to, answer.Redirects, nil
}

// withHost returns the URI by which another host is reached in the same way.
func withHost(uri, host string) string {
	u, err := url.Parse(uri)
	if err != nil {
		return uri
	}
	port := u.Port()
	if u.Host = net.JoinHostPort(host, port); port == "" {
		u.Host = u.Host[:len(u.Host)-1]
	}
	return u.String()
}

// errPassing is matched by an error that a later try may not meet.
var errPassing = errors.New("the cause may pass")

type passing struct{ error }

func (p passing) Unwrap() []error { return []error{p.error, errPassing} }

// sinceOrNow returns a time that is set at the first call.
func sinceOrNow(since *time.Time) time.Time {
	if since.IsZero() {
		*since = time.Now()
	}
	return *since
}
