package certs

import (
	"bytes"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// serial names a certificate as a revocation list does.
type serial struct{ issuer, number string }

func serialOf(cert *x509.Certificate) serial {
	var issuer pkix.RDNSequence
	_, _ = asn1.Unmarshal(cert.RawIssuer, &issuer) // it has been parsed once already
	return serial{issuer.String(), cert.SerialNumber.String()}
}

// loadRevocations reads an optional file of lists. Their signatures and dates are
// not checked: the file is as trusted as the CA's beside it, and only takes away.
func loadRevocations(file string) (map[serial]bool, error) {
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) && !exists(file) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the revocation list: %v", err) //nolint:errorlint // a dangling link is not a lack of certificates
	}
	revoked, lists := map[serial]bool{}, 0
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		list, err := x509.ParseDERCRL(block.Bytes) //nolint:staticcheck // its successor refuses version 1, which openssl writes
		if err != nil {
			return nil, fmt.Errorf("%s holds a %s block that is not a revocation list", file, block.Type)
		}
		lists++
		for _, entry := range list.TBSCertList.RevokedCertificates {
			revoked[serial{list.TBSCertList.Issuer.String(), entry.SerialNumber.String()}] = true
		}
	}
	// pem.Decode passes over a damaged block in silence.
	if lists == 0 || lists != bytes.Count(text, []byte("-----BEGIN ")) {
		return nil, fmt.Errorf("%s is damaged, or holds no PEM revocation list", file)
	}
	return revoked, nil
}
