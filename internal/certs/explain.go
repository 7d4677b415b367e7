package certs

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/advice"
)

// Renewal says how to replace a host's certificate. Only the machine that has the CA's key can.
func Renewal(cert *x509.Certificate) string {
	host := cert.Subject.CommonName
	if CheckNames([]string{host}) != nil { // a peer's text must not become a command
		host = "HOST"
	}
	return fmt.Sprintf("where the CA's folder is, run `qrdma-proxy certs --renew --out CA-FOLDER %s`, copy the folder that it names to that host's tls-dir, and reload", host)
}

// explainChain gives the reason why a role's certificate does not verify, and what to do about it.
func explainChain(err error, leaf *x509.Certificate, role Role) error {
	var invalid x509.CertificateInvalidError
	errors.As(err, &invalid)
	file := role.certFile()
	switch cert := invalid.Cert; {
	case errors.As(err, new(x509.UnknownAuthorityError)):
		return advice.With(fmt.Errorf("the certificate of %q is signed by an unknown authority, %q", leaf.Subject, leaf.Issuer),
			"%s must be signed by this side's CA: give all hosts certificates of one CA, or add the other to %s", file, caCertFile)
	case cert == nil:
	case invalid.Reason == x509.IncompatibleUsage:
		return advice.With(fmt.Errorf("the certificate of %q has an incompatible key usage: it is not for a TLS %s", leaf.Subject, role),
			"QEMU may overlook that, but %s must be issued with the extended key usage %sAuth (certtool: tls_www_%[2]s), or with none", file, role)
	case invalid.Reason != x509.Expired:
	case time.Now().Before(cert.NotBefore):
		return advice.With(fmt.Errorf("the certificate of %q is not valid before %s", cert.Subject, cert.NotBefore.Format(time.RFC3339)),
			"set the clock of this host, or of the one that issued the certificate")
	case cert != leaf:
		return advice.With(fmt.Errorf("the CA %q expired on %s", cert.Subject, cert.NotAfter.Format(time.DateOnly)),
			"make a new CA and new certificates for all hosts, with `qrdma-proxy certs --out NEW-DIR HOST...`")
	default:
		return advice.With(fmt.Errorf("the certificate of %q expired on %s", cert.Subject, cert.NotAfter.Format(time.DateOnly)),
			"%s must be renewed: %s", file, Renewal(leaf))
	}
	return advice.With(err, "%s must be issued anew: %s", file, Renewal(leaf))
}

var encryptedKey = regexp.MustCompile(`BEGIN ENCRYPTED PRIVATE KEY|Proc-Type: 4,ENCRYPTED`)

// explainPair does the same for a certificate and a key that do not load.
func explainPair(err error, dir, certFile, keyFile string) error {
	key, _ := os.ReadFile(filepath.Join(dir, keyFile))
	switch {
	case errors.As(err, new(*fs.PathError)):
		return explainRead(err)
	case encryptedKey.Match(key):
		return advice.With(errors.New("the key has a passphrase"), "store it without one, as `openssl pkey` does")
	case strings.Contains(err.Error(), "does not match"): // crypto/tls has no type for this
		return advice.With(err, "copy the two files together, from the same host's folder")
	}
	return advice.With(err, "both must be PEM files, %s with the certificate and %s with its key", certFile, keyFile)
}

// explainRead leaves a missing file to the caller, who knows whether it can do without.
func explainRead(err error) error {
	if errors.Is(err, fs.ErrPermission) {
		return advice.With(err, "run this as root, or as the owner of the certificates")
	}
	return err
}
