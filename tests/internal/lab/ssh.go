package lab

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

// SSH is one key, with which a real sshd names itself and root logs in to it.
type SSH struct {
	t   testing.TB
	dir string
}

// NewSSH makes the key.
func NewSSH(t testing.TB) SSH {
	t.Helper()
	NeedRoot(t)
	s := SSH{t, TempDir(t, "")}
	Run(t, NeedProgram(t, "ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", s.dir+"/key")
	public, err := os.ReadFile(s.dir + "/key.pub")
	Check(t, err)
	Check(t, os.WriteFile(s.dir+"/known_hosts", append([]byte("* "), public...), 0o600))
	users, err := os.ReadFile("/etc/passwd")
	Check(t, err)
	_, others, _ := strings.Cut(string(users), "\n")
	Check(t, os.WriteFile(s.dir+"/passwd", fmt.Appendf(nil, "root:*:0:0::%s:/bin/sh\n%ssshd:*:65533:65533::/:/bin/false\n", s.dir, others), 0o644))
	return s
}

// Serve starts sshd on an address. The prefix must lead to a mount namespace whose /run is its own.
func (s SSH) Serve(prefix []string, address string) {
	s.t.Helper()
	const script = `mount --bind "$0" /etc/passwd && mkdir -p /run/sshd && exec "$@"`
	item := Item(s.t, "sshd")
	Start(s.t, append(prefix[:len(prefix):len(prefix)], "unshare", "--mount", "sh", "-c", script, s.dir+"/passwd",
		"env", "LD_LIBRARY_PATH="+item+"/usr/lib/x86_64-linux-gnu", item+"/usr/sbin/sshd", "-De", "-f", os.DevNull, "-h", s.dir+"/key",
		"-o", "ListenAddress="+address, "-o", "AuthorizedKeysFile="+s.dir+"/key.pub", "-o", "StrictModes=no", "-o", "PidFile=none")...).AwaitLog("listening")
}

// Command returns the beginning of an ssh command that logs in without any other file.
func (s SSH) Command() []string {
	return []string{NeedProgram(s.t, "ssh"), "-F", os.DevNull, "-i", s.dir + "/key", "-o", "BatchMode=yes", "-o", "UserKnownHostsFile=" + s.dir + "/known_hosts"}
}
