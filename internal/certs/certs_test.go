package certs

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// whileFixturesHold runs a test on a clock that stands at a day on which all the
// certificates in testdata are valid.
func whileFixturesHold(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(time.Until(time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)))
			test(t)
		})
	})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want an error with %q", err, part)
	}
}

func copyOf(t *testing.T, fixture string) string {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS(filepath.Join("testdata", fixture))))
	return dir
}

func load(t *testing.T, dir string, role Role) *Identity {
	t.Helper()
	id, err := Load(dir, role)
	check(t, err)
	return id
}

// handshake has a source dial a destination as host, and returns each side's verdict.
func handshake(t *testing.T, sourceDir, destinationDir, host string) (source, destination error) {
	t.Helper()
	near, far := net.Pipe()
	client := tls.Client(near, load(t, sourceDir, Client).ClientConfig(host))
	server := tls.Server(far, load(t, destinationDir, Server).ServerConfig())
	// A pipe has no buffer, so an alert may find the other side still writing.
	check(t, errors.Join(near.SetDeadline(time.Now().Add(time.Minute)), far.SetDeadline(time.Now().Add(time.Minute))))
	verdict := make(chan error)
	go func() {
		err := server.Handshake()
		_ = far.Close()
		verdict <- err
	}()
	source = client.Handshake()
	_, _ = io.Copy(io.Discard, near)
	return source, <-verdict
}

func accepted(t *testing.T, sourceDir, destinationDir, host string) {
	t.Helper()
	if source, destination := handshake(t, sourceDir, destinationDir, host); source != nil || destination != nil {
		t.Errorf("dialled as %q, the source says %v and the destination %v", host, source, destination)
	}
}

func issue(t *testing.T, dir string, names ...string) string {
	t.Helper()
	authority, _, err := OpenAuthority(dir, true)
	check(t, err)
	host, err := authority.Issue(names, time.Now().Add(48*time.Hour), false)
	check(t, err)
	return host
}

// The folder v1 is what release 1.0.0 made. Users keep such folders: never change it.
func TestExistingFoldersWork(t *testing.T) {
	all := []string{"hostb", "HOSTB.example.org", "192.0.2.2", "2001:db8:0::2", "2001:db8::2%eth0"}
	for fixture, hosts := range map[string][]string{"v1/hostb": all, "certtool": all, "openssl": {"hostb", "HOSTB"}} {
		whileFixturesHold(t, fixture, func(t *testing.T) {
			dir := filepath.Join("testdata", fixture)
			for _, host := range hosts {
				accepted(t, dir, dir, host)
			}
			for _, host := range []string{"hosta", "hostb.example.com", "192.0.2.1", ""} {
				source, _ := handshake(t, dir, dir, host)
				wantError(t, source, `not "`+host+`"`)
			}
			check(t, load(t, dir, Server).Check())
			check(t, load(t, dir, Client).Check())
			check(t, Allow(load(t, dir, Client).Leaf(), []string{"hostb"}))
		})
	}
}

func TestAnExistingCAIssuesForNewHosts(t *testing.T) {
	whileFixturesHold(t, "v1", func(t *testing.T) {
		dir := copyOf(t, "v1")
		old, added := filepath.Join(dir, "hostb"), issue(t, dir, "hostc")
		accepted(t, old, added, "hostc")
		accepted(t, added, old, "hostb")
	})
}

func TestTheLayoutStaysThatOfVersion1(t *testing.T) {
	list := func(dir string) (files []string) {
		check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, _ fs.DirEntry, err error) error {
			files = append(files, name)
			return err
		}))
		return files
	}
	dir := filepath.Join(t.TempDir(), "new", "pki")
	issue(t, dir, "hostb", "192.0.2.2")
	files := list(dir)
	if want := list("testdata/v1"); !slices.Equal(files, want) {
		t.Errorf("made %q, want %q", files, want)
	}
	for _, name := range files {
		info, err := os.Stat(filepath.Join(dir, name))
		check(t, err)
		if strings.HasSuffix(name, "-key.pem") && info.Mode() != 0o600 || strings.HasSuffix(name, "-cert.pem") && info.Mode() != 0o644 {
			t.Errorf("%s has the mode %v", name, info.Mode())
		}
	}
}

func TestARevokedCertificateIsRefused(t *testing.T) {
	for _, fixture := range []string{"certtool", "openssl"} {
		whileFixturesHold(t, fixture, func(t *testing.T) {
			informed, ignorant := copyOf(t, fixture), copyOf(t, fixture)
			check(t, os.Symlink("revoked.pem", filepath.Join(informed, caCRLFile)))
			_, destination := handshake(t, ignorant, informed, "hostb")
			wantError(t, destination, "has been revoked")
			accepted(t, informed, ignorant, "hostb") // the list does not have the server's
		})
	}
}

func TestCertificatesHoldFromYesterdayUntilTheirEnd(t *testing.T) {
	whileFixturesHold(t, "two days", func(t *testing.T) {
		id := load(t, issue(t, t.TempDir(), "hosta"), Server)
		if age := time.Since(id.Leaf().NotBefore); age != 24*time.Hour {
			t.Errorf("it began %v ago", age)
		}
		time.Sleep(47 * time.Hour)
		check(t, id.Check())
		time.Sleep(2 * time.Hour)
		wantError(t, id.Check(), "expired")
	})
}

func TestACertificateServesOnlyItsRole(t *testing.T) {
	dir := issue(t, t.TempDir(), "hosta")
	check(t, os.Rename(filepath.Join(dir, Server.certFile()), filepath.Join(dir, Client.certFile())))
	check(t, os.Rename(filepath.Join(dir, Server.keyFile()), filepath.Join(dir, Client.keyFile())))
	wantError(t, load(t, dir, Client).Check(), "incompatible key usage")
}

func TestTwoCAsInOneFileAreBothTrusted(t *testing.T) {
	whileFixturesHold(t, "as during a change of CA", func(t *testing.T) {
		a, b := copyOf(t, "certtool"), copyOf(t, "v1/hostb")
		source, _ := handshake(t, a, b, "hostb")
		wantError(t, source, "unknown authority")
		both := slices.Concat(read(t, a, caCertFile), read(t, b, caCertFile))
		write(t, a, caCertFile, both)
		write(t, b, caCertFile, both)
		accepted(t, a, b, "hostb")
		accepted(t, b, a, "hostb")
	})
}

func TestACommonNameDoesNotEscapeNameConstraints(t *testing.T) {
	dir := t.TempDir()
	end := time.Now().Add(time.Hour)
	ca := &x509.Certificate{Subject: pkix.Name{CommonName: "CA"}, NotAfter: end, IsCA: true, KeyUsage: x509.KeyUsageCertSign,
		PermittedDNSDomains: []string{"example.org"}}
	check(t, (&Authority{cert: ca}).sign(ca, filepath.Join(dir, caCertFile), filepath.Join(dir, caKeyFile)))
	check(t, load(t, issue(t, dir, "hosta.example.org"), Client).Check())

	authority, _, err := OpenAuthority(dir, true)
	check(t, err)
	outsider := &x509.Certificate{Subject: pkix.Name{CommonName: "hosta.example.com"}, NotAfter: end}
	check(t, authority.sign(outsider, filepath.Join(dir, Client.certFile()), filepath.Join(dir, Client.keyFile())))
	wantError(t, load(t, dir, Client).Check(), "name constraints")
}

func read(t *testing.T, dir, name string) []byte {
	text, err := os.ReadFile(filepath.Join(dir, name))
	check(t, err)
	return text
}

func write(t *testing.T, dir, name string, text []byte) {
	check(t, os.WriteFile(filepath.Join(dir, name), text, 0o600))
}

func TestABadFolderIsExplained(t *testing.T) {
	list := string(read(t, "testdata/certtool", "revoked.pem"))
	for name, c := range map[string]struct{ file, text, want string }{
		"an empty CA":           {caCertFile, "", "ca-cert.pem holds no PEM certificate"},
		"another's key":         {"server-key.pem", string(read(t, "testdata/certtool", "client-key.pem")), "does not match"},
		"a key with passphrase": {"server-key.pem", "-----BEGIN ENCRYPTED PRIVATE KEY-----\nAAAA\n-----END ENCRYPTED PRIVATE KEY-----\n", "passphrase"},
		"an empty list":         {caCRLFile, "", "holds no PEM revocation list"},
		"a second list cut off": {caCRLFile, list + list[:len(list)-100], "damaged"},
		"a certificate as list": {caCRLFile, string(read(t, "testdata/certtool", caCertFile)), "CERTIFICATE block that is not a revocation list"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := copyOf(t, "certtool")
			write(t, dir, c.file, []byte(c.text))
			_, err := Load(dir, Server)
			wantError(t, err, c.want)
		})
	}
	t.Run("a link to a list that is gone", func(t *testing.T) {
		dir := copyOf(t, "certtool")
		check(t, os.Symlink("gone", filepath.Join(dir, caCRLFile)))
		_, err := Load(dir, Server)
		wantError(t, err, "read the revocation list")
	})
}

func TestFilesWithCRLFWork(t *testing.T) {
	whileFixturesHold(t, "certtool", func(t *testing.T) {
		dir := copyOf(t, "certtool")
		for _, name := range []string{caCertFile, Server.certFile(), Server.keyFile()} {
			write(t, dir, name, []byte(strings.ReplaceAll(string(read(t, dir, name)), "\n", "\r\n")))
		}
		accepted(t, dir, dir, "hostb")
	})
}

func TestOnlyRenewReplacesCertificates(t *testing.T) {
	dir := t.TempDir()
	host := issue(t, dir, "hosta")
	first := load(t, host, Server).Leaf()
	authority, made, err := OpenAuthority(dir, true)
	if check(t, err); made {
		t.Error("the CA was made again")
	}
	_, err = authority.Issue([]string{"hosta"}, first.NotAfter, false)
	if wantError(t, err, "--renew"); !load(t, host, Server).Leaf().Equal(first) {
		t.Error("the certificate has changed without renew")
	}
	_, err = authority.Issue([]string{"hosta", "::1"}, first.NotAfter, true)
	check(t, err)
	if names := Names(load(t, host, Server).Leaf()); !slices.Equal(names, []string{"hosta", "::1"}) {
		t.Errorf("the new certificate is for %q", names)
	}
}

func TestAnUnfitCAIsNeitherUsedNorReplaced(t *testing.T) {
	whileFixturesHold(t, "no key, no CA, expired", func(t *testing.T) {
		dir := copyOf(t, "v1")
		host := filepath.Join(dir, "hostb")
		_, _, err := OpenAuthority(host, true)
		wantError(t, err, "name the CA's own folder")

		write(t, host, caCertFile, read(t, host, Server.certFile()))
		write(t, host, caKeyFile, read(t, host, Server.keyFile()))
		_, _, err = OpenAuthority(host, true)
		wantError(t, err, "not a CA's certificate")

		time.Sleep(authorityLifetime)
		_, _, err = OpenAuthority(dir, true)
		wantError(t, err, "expired on 2046-")
	})
}

func TestNamesCannotLeaveTheFolder(t *testing.T) {
	for _, name := range []string{"", "..", "../hosta", "/etc", "a b", "-a", "*.example.org", "hostb:49300", "hôte"} {
		wantError(t, CheckNames([]string{"hosta", name}), "neither a host name nor an IP address")
	}
}

func TestAllow(t *testing.T) {
	cert := &x509.Certificate{Subject: pkix.Name{CommonName: "common"}, DNSNames: []string{"A.rack1.example.org"}, IPAddresses: []net.IP{{192, 0, 2, 1}}}
	for pattern, want := range map[string]bool{
		"a.rack1.example.org": true, "*.example.org": true, "192.0.2.*": true, "[ab].rack?.example.org": true,
		"common": false, "a": false, "example.org": false, "*.example.com": false, "192.0.2.10": false,
	} {
		if err := Allow(cert, []string{"other", pattern}); (err == nil) != want {
			t.Errorf("%q: got %v", pattern, err)
		}
	}
}
