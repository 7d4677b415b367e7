// Package certs reads and makes certificate folders, laid out as QEMU's.
package certs

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
)

// Role is one end of a session, and the start of its files' names.
type Role string

// The roles.
const (
	Server Role = "server" // the destination
	Client Role = "client" // the source
)

const (
	caCertFile = "ca-cert.pem"
	caKeyFile  = "ca-key.pem"
	caCRLFile  = "ca-crl.pem"
)

func (r Role) certFile() string { return string(r) + "-cert.pem" }
func (r Role) keyFile() string  { return string(r) + "-key.pem" }

func (r Role) usage() x509.ExtKeyUsage {
	if r == Server {
		return x509.ExtKeyUsageServerAuth
	}
	return x509.ExtKeyUsageClientAuth
}

// Identity is one role's certificate, and whom it trusts.
type Identity struct {
	own  tls.Certificate
	role Role
	// clientRole is the one that a client's certificate must be for.
	clientRole Role
	roots      *x509.CertPool
	revoked    map[serial]bool
}

// Load reads a role's files from a folder.
func Load(dir string, role Role) (id *Identity, err error) {
	if id, err = loadFiles(filepath.Join(dir, caCertFile), dir, role.certFile(), role.keyFile()); err != nil {
		return nil, err
	}
	id.role = role
	if id.revoked, err = loadRevocations(filepath.Join(dir, caCRLFile)); err != nil {
		return nil, advice.With(err, "copy the CA's list there again, or remove the file if nothing is revoked")
	}
	return id, nil
}

// LoadForBoth reads the files of a host whose CA issues only servers' certificates. Those then serve for clients too.
// The key is in the certificate's folder.
func LoadForBoth(ca, cert, key string) (*Identity, error) {
	id, err := loadFiles(ca, filepath.Dir(cert), filepath.Base(cert), filepath.Base(key))
	if err == nil {
		id.role, id.clientRole = Server, Server
	}
	return id, err
}

func loadFiles(ca, dir, certFile, keyFile string) (*Identity, error) {
	id := &Identity{clientRole: Client, roots: x509.NewCertPool()}
	authorities, err := os.ReadFile(ca)
	if err != nil {
		return nil, explainRead(err)
	}
	if !id.roots.AppendCertsFromPEM(authorities) {
		return nil, advice.With(fmt.Errorf("%s holds no PEM certificate", ca),
			"copy the CA's certificate there; `openssl x509 -inform der` converts a binary one")
	}
	if id.own, err = loadPair(dir, certFile, keyFile); err != nil {
		return nil, err
	}
	return id, nil
}

func loadPair(dir, certFile, keyFile string) (tls.Certificate, error) {
	pair, err := tls.LoadX509KeyPair(filepath.Join(dir, certFile), filepath.Join(dir, keyFile))
	if err == nil {
		return pair, nil
	}
	return pair, fmt.Errorf("load %s and %s from %s: %w", certFile, keyFile, dir, explainPair(err, dir, certFile, keyFile))
}

// Leaf returns the identity's own certificate.
func (id *Identity) Leaf() *x509.Certificate { return id.own.Leaf }

// Expiry returns when the identity's certificate ends or, if that is sooner, one of its issuers'.
func (id *Identity) Expiry() time.Time {
	end := id.own.Leaf.NotAfter
	options := x509.VerifyOptions{Roots: id.roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}
	for _, der := range id.own.Certificate[1:] {
		if cert, err := x509.ParseCertificate(der); err == nil {
			options.Intermediates.AddCert(cert)
		}
	}
	chains, err := id.own.Leaf.Verify(options)
	if invalid, is := errors.AsType[x509.CertificateInvalidError](err); is && invalid.Reason == x509.Expired {
		chains = [][]*x509.Certificate{{invalid.Cert}}
	}
	for _, cert := range slices.Concat(chains[:min(len(chains), 1)]...) {
		if cert.NotAfter.Before(end) {
			end = cert.NotAfter
		}
	}
	return end
}

// Check says why a peer that has the same CA would refuse this identity.
func (id *Identity) Check() error {
	var chain []*x509.Certificate
	for _, der := range id.own.Certificate {
		cert, err := x509.ParseCertificate(der)
		if err != nil {
			return err
		}
		chain = append(chain, cert)
	}
	return id.verify(chain, id.role)
}

func (id *Identity) verify(chain []*x509.Certificate, role Role) error {
	options := x509.VerifyOptions{Roots: id.roots, Intermediates: x509.NewCertPool(), KeyUsages: []x509.ExtKeyUsage{role.usage()}}
	for _, cert := range chain[1:] {
		options.Intermediates.AddCert(cert)
	}
	verified, err := chain[0].Verify(options)
	if err != nil {
		return explainChain(err, chain[0], role)
	}
	for _, cert := range slices.Concat(verified...) {
		if id.revoked[serialOf(cert)] {
			return advice.With(fmt.Errorf("the certificate of %q has been revoked", cert.Subject), "%s must be replaced: %s", role.certFile(), Renewal(chain[0]))
		}
		// Verify holds only alternative names to a CA's name constraints.
		if !hasAlternativeNames(chain[0]) && constrainsNames(cert) {
			return advice.With(fmt.Errorf("the certificate of %q needs an alternative name, since its CA has name constraints", chain[0].Subject),
				"%s must be issued with the host's DNS name", role.certFile())
		}
	}
	return nil
}

func hasAlternativeNames(cert *x509.Certificate) bool {
	return len(cert.DNSNames)+len(cert.IPAddresses) > 0
}

func constrainsNames(ca *x509.Certificate) bool {
	return len(ca.PermittedDNSDomains)+len(ca.ExcludedDNSDomains)+len(ca.PermittedIPRanges)+len(ca.ExcludedIPRanges) > 0
}

// ServerConfig requires a client certificate from a trusted CA.
func (id *Identity) ServerConfig() *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{id.own}, SessionTicketsDisabled: true,
		ClientAuth:       tls.RequireAnyClientCert,
		VerifyConnection: func(state tls.ConnectionState) error { return id.verify(state.PeerCertificates, id.clientRole) },
	}
}

// ClientConfig requires a server certificate from a trusted CA that names host.
func (id *Identity) ClientConfig(host string) *tls.Config {
	return id.ClientConfigFor(func(cert *x509.Certificate) error {
		if IsFor(cert, host) {
			return nil
		}
		return advice.With(fmt.Errorf("the certificate is for %q, not %q", Names(cert), host),
			"dial the host by one of those names, or its server-cert.pem must be issued for this one too")
	})
}

// ClientConfigFor requires a server certificate from a trusted CA that check accepts.
func (id *Identity) ClientConfigFor(check func(*x509.Certificate) error) *tls.Config {
	return &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{id.own},
		// Go's own check would refuse libvirt's older certificates, which name the
		// host only in the common name. VerifyConnection does all of it instead.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			err := id.verify(state.PeerCertificates, Server)
			if err == nil {
				err = check(state.PeerCertificates[0])
			}
			if err != nil {
				return fmt.Errorf("its certificate is refused: %w", err)
			}
			return nil
		},
	}
}

// IsFor says whether a certificate names a host.
func IsFor(cert *x509.Certificate, host string) bool {
	host, _, _ = strings.Cut(strings.TrimSuffix(host, "."), "%")
	return cert.VerifyHostname(host) == nil || host != "" && slices.Contains(Names(cert), strings.ToLower(host))
}

// Names returns whom a certificate is for: its alternative names or, if it has
// none, its common name.
func Names(cert *x509.Certificate) (names []string) {
	if !hasAlternativeNames(cert) {
		return []string{strings.ToLower(cert.Subject.CommonName)}
	}
	for _, name := range cert.DNSNames {
		names = append(names, strings.ToLower(name))
	}
	for _, ip := range cert.IPAddresses {
		names = append(names, ip.String())
	}
	return names
}

// Allow refuses a certificate none of whose names matches one of the patterns.
func Allow(cert *x509.Certificate, patterns []string) error {
	for _, name := range Names(cert) {
		for _, pattern := range patterns {
			if matches, _ := path.Match(pattern, name); matches {
				return nil
			}
		}
	}
	return advice.With(fmt.Errorf("the source's certificate is for %q, which is not in the destination's allowed-peers", Names(cert)),
		"add one of those names there, and reload")
}
