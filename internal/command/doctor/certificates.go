package doctor

import (
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

func (f *Findings) certificates(ctx context.Context, c *config.Config) {
	const notice = 30 * 24 * time.Hour
	const install = "make certificates with `qrdma-proxy certs`, copy this host's folder to tls-dir, and reload"
	if c.Insecure {
		f.add("certificates", Warn, "insecure is set, so whoever reaches the port can write to an incoming guest", install)
		return
	}
	for _, role := range []certs.Role{certs.Server, certs.Client} {
		check := string(role) + " certificate"
		identity, err := c.Certificate(role)
		if err == nil {
			err = identity.Check()
		}
		if err != nil {
			f.fail(check, err, install)
			continue
		}
		cert := identity.Leaf()
		switch dialled := misnamed(ctx, c, cert); {
		case dialled != "" && role == certs.Server:
			f.add(check, Fail, fmt.Sprintf("it is for %v, and the peers dial this host as %q", certs.Names(cert), dialled),
				"copy this host's own folder to tls-dir, or issue its certificates for that name too")
		case dialled != "" && !namesThisHost(ctx, c, cert):
			f.add(check, Warn, fmt.Sprintf("it is for %v, which is not this host, so peers log and allow it under that name", certs.Names(cert)),
				"copy this host's own folder to tls-dir")
		case time.Until(cert.NotAfter) < notice:
			f.add(check, Warn, "it expires on "+cert.NotAfter.Format(time.DateOnly), certs.Renewal(cert))
		default:
			f.ok(check, "for %v, until %s", certs.Names(cert), cert.NotAfter.Format(time.DateOnly))
		}
	}
}

// misnamed returns a name by which peers dial this host and which the certificate lacks, or "".
// A host that is not among its own peers does not know those names, and takes any that leads to it.
func misnamed(ctx context.Context, c *config.Config, cert *x509.Certificate) string {
	own := slices.DeleteFunc(slices.Clone(c.Peers), func(p config.Peer) bool { return !c.IsSelf(ctx, p) })
	for _, p := range own {
		if !certs.IsFor(cert, c.CertifiedAs(p)) {
			return c.CertifiedAs(p)
		}
	}
	if len(own) == 0 && !namesThisHost(ctx, c, cert) {
		return c.Name
	}
	return ""
}

func namesThisHost(ctx context.Context, c *config.Config, cert *x509.Certificate) bool {
	hostName, _ := os.Hostname()
	return slices.ContainsFunc(certs.Names(cert), func(name string) bool {
		asPeer := config.Peer{Name: name, Address: net.JoinHostPort(name, config.DefaultPort)}
		return strings.HasPrefix(name, "*.") || strings.EqualFold(name, hostName) || c.IsSelf(ctx, asPeer) ||
			slices.ContainsFunc(asPeer.Resolve(ctx), proc.IsLocal)
	})
}
