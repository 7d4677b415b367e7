package certs

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

const (
	authorityLifetime = 20 * 365 * 24 * time.Hour
	// clockSkew lets a host whose clock is behind use a new certificate.
	clockSkew = 24 * time.Hour
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._-]*$`)

// Authority is a CA, and the folder that holds it.
type Authority struct {
	dir  string
	cert *x509.Certificate
	key  crypto.PrivateKey
}

// OpenAuthority returns the CA in dir, which it may make if there is none.
func OpenAuthority(dir string, mayMake bool) (a *Authority, made bool, err error) {
	certFile, keyFile := filepath.Join(dir, caCertFile), filepath.Join(dir, caKeyFile)
	made = !exists(certFile) && !exists(keyFile)
	if made && !mayMake {
		return nil, false, fmt.Errorf("%s has no CA, and no peer would trust the certificates of a new one; "+
			"run this where the first certificates were made, and give --out the folder that has %s", dir, caKeyFile)
	} else if made {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return nil, false, err
		}
		template := &x509.Certificate{
			Subject: pkix.Name{CommonName: "qrdma-proxy CA " + rand.Text()[:8]}, NotAfter: time.Now().Add(authorityLifetime),
			IsCA: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		}
		if err := (&Authority{cert: template}).sign(template, certFile, keyFile); err != nil {
			return nil, false, err
		}
	}
	pair, err := loadPair(dir, caCertFile, caKeyFile)
	switch {
	case err != nil:
		return nil, false, fmt.Errorf("%w; name the CA's own folder, or a new one", err)
	case !pair.Leaf.IsCA:
		return nil, false, fmt.Errorf("%s is not a CA's certificate; name a new folder", certFile)
	case time.Now().After(pair.Leaf.NotAfter):
		return nil, false, fmt.Errorf("the CA in %s expired on %s; name a new folder", dir, pair.Leaf.NotAfter.Format(time.DateOnly))
	}
	return &Authority{dir, pair.Leaf, pair.PrivateKey}, made, nil
}

// NotAfter returns when the CA ends, and its hosts' certificates with it.
func (a *Authority) NotAfter() time.Time { return a.cert.NotAfter }

func exists(file string) bool {
	_, err := os.Lstat(file)
	return !errors.Is(err, fs.ErrNotExist)
}

// CheckNames says why a host cannot have these names.
func CheckNames(names []string) error {
	for _, name := range names {
		if net.ParseIP(name) == nil && !namePattern.MatchString(name) {
			return fmt.Errorf("%q is neither a host name nor an IP address", name)
		}
	}
	return nil
}

// Issue fills a host's folder, which is called by the first of its names, and
// returns that. With renew, it replaces the certificates there. Peers dial a host by any of its
// names, so one that is given alone keeps the others.
func (a *Authority) Issue(names []string, notAfter time.Time, renew bool) (string, error) {
	if err := CheckNames(names); err != nil {
		return "", err
	}
	dir := filepath.Join(a.dir, names[0])
	if !renew && (exists(filepath.Join(dir, Server.keyFile())) || exists(filepath.Join(dir, Client.keyFile()))) {
		return "", fmt.Errorf("%s has certificates already; --renew replaces them", dir)
	}
	if old, err := loadPair(dir, Server.certFile(), Server.keyFile()); err == nil && len(names) == 1 {
		names = append(names, slices.DeleteFunc(Names(old.Leaf), func(name string) bool { return strings.EqualFold(name, names[0]) })...)
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	for _, role := range []Role{Server, Client} {
		template := &x509.Certificate{
			Subject: pkix.Name{CommonName: names[0]}, NotAfter: notAfter,
			KeyUsage:    x509.KeyUsageDigitalSignature | x509.KeyUsageKeyEncipherment, // QEMU insists on both
			ExtKeyUsage: []x509.ExtKeyUsage{role.usage()},
		}
		for _, name := range names {
			if ip := net.ParseIP(name); ip != nil {
				template.IPAddresses = append(template.IPAddresses, ip)
			} else {
				template.DNSNames = append(template.DNSNames, name)
			}
		}
		if err := a.sign(template, filepath.Join(dir, role.certFile()), filepath.Join(dir, role.keyFile())); err != nil {
			return "", err
		}
	}
	return dir, writePEM(filepath.Join(dir, caCertFile), "CERTIFICATE", a.cert.Raw, 0o644)
}

// sign makes a key and its certificate. An authority without a key signs itself.
func (a *Authority) sign(template *x509.Certificate, certFile, keyFile string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	signer := a.key
	if signer == nil {
		signer = key
	}
	template.NotBefore, template.BasicConstraintsValid = time.Now().Add(-clockSkew), true
	cert, err := x509.CreateCertificate(rand.Reader, template, a.cert, key.Public(), signer)
	if err != nil {
		return err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	if err := writePEM(keyFile, "PRIVATE KEY", private, 0o600); err != nil {
		return err
	}
	return writePEM(certFile, "CERTIFICATE", cert, 0o644)
}

// writePEM replaces a file in one step.
func writePEM(file, kind string, der []byte, mode fs.FileMode) error {
	temporary, err := os.CreateTemp(filepath.Dir(file), ".new-")
	if err != nil {
		return err
	}
	defer os.Remove(temporary.Name())
	if err := errors.Join(pem.Encode(temporary, &pem.Block{Type: kind, Bytes: der}), temporary.Chmod(mode), temporary.Sync(), temporary.Close()); err != nil {
		return err
	}
	return os.Rename(temporary.Name(), file)
}
