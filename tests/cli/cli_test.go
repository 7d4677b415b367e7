// Package cli tests the command line's contract, without guests.
package cli

import (
	"net"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// start runs the proxy in dir, with a line that is split at spaces and in which {dir}
// stands for that folder. It never reads this machine's own config file.
func start(t *testing.T, dir, line string, env ...string) *lab.Process {
	t.Helper()
	cmd := exec.Command(lab.Binary, strings.Fields(strings.ReplaceAll(line, "{dir}", dir))...)
	cmd.Dir, cmd.Env = dir, append(append(os.Environ(), "QRDMA_CONFIG=/dev/null"), env...)
	return lab.StartCmd(t, cmd)
}

func output(t *testing.T, line string) string {
	t.Helper()
	p := start(t, "/", line)
	p.Expect(0)
	return p.Output()
}

func TestWrongUsageExitsWith2AndSaysWhatIsRight(t *testing.T) {
	dir := lab.TempDir(t, "")
	lab.Check(t, os.WriteFile(dir+"/typo.yaml", []byte("name: a\nlisen: x\n"), 0o644))
	const send, serve = "send --insecure --peer 127.0.0.1:0 ", "serve --insecure --listen 127.0.0.1:0 --socket-dir {dir}/run "
	for line, says := range map[string]string{
		"sned":                              "Did you mean this?\n\tsend",
		"send":                              "--peer HOST:PORT is required",
		"send hostb":                        "Usage: qrdma-proxy send --peer HOST:PORT",
		"send --per x":                      "did you mean --peer?",
		"send -peer x":                      "did you mean --peer?",
		"send --peer":                       "flag needs an argument: --peer",
		"send --peer ::1:2:x --qmp q":       "an IPv6 address goes in brackets",
		send:                                "give either --qmp SOCKET or --from URI",
		send + "--qmp q --from stdio":       "give either --qmp SOCKET or --from URI",
		send + "--from stdio --channels 2":  "--channels needs --qmp",
		send + "--from /run/sock":           "not one of unix:PATH, tcp:HOST:PORT, stdio",
		send + "--qmp q --channels 0":       `--channels: "0" is not a number from 1 to 255`,
		send + "--qmp q --transport roce":   "not one of auto, rdma, tcp",
		send + "--qmp q --max-pinned lots":  "not a size such as",
		send + "--qmp q --resume-timeout x": "not a duration such as",
		send + "--qmp q --verify=ture":      `did you mean "true"?`,
		send + "--qmp q --tls-dir pki":      "contradict each other",
		"receive --insecure":                "give either --qmp SOCKET or --to URI",
		"receive --qmp q --listen 49300":    "did you mean :49300?",
		serve + "--config none.yaml":        "none.yaml: no such file",
		serve + "--config typo.yaml":        `typo.yaml:2: unknown key "lisen"; did you mean "listen"?`,
		serve + "--socket-owner no-such":    `no user or group "no-such"`,
		"migrate vm1":                       "Usage: qrdma-proxy migrate DOMAIN PEER",
		"migrate vm1 hostb":                 `there is no peer "hostb"`,
		"certs":                             "Usage: qrdma-proxy certs HOST",
		"certs hosta ../hostb":              `"../hostb" is neither a host name nor an IP address`,
		"certs --days 0 hosta":              "--days: 0 is not a number from 1",
		"completion csh":                    "bash|zsh|fish",
		"version now":                       "Usage: qrdma-proxy version",
	} {
		t.Run(line, func(t *testing.T) {
			p := start(t, dir, line)
			if p.Expect(2, says); p.Output() != "" {
				t.Errorf("standard output has %q", p.Output())
			}
		})
	}
	if left, _ := os.ReadDir(dir); len(left) != 1 {
		t.Errorf("wrong usage has left files: %v", left)
	}
	start(t, dir, send+"--qmp q", "QRDMA_TRANSPORT=tpc").Expect(2, "QRDMA_TRANSPORT", `did you mean "tcp"?`)
}

func TestAFailureExitsWith1AndStillGivesTheReport(t *testing.T) {
	dir := lab.TempDir(t, "")
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	lab.Check(t, err)
	defer taken.Close()
	for line, says := range map[string]string{
		"send --peer 127.0.0.1:0 --qmp none":                       "start QEMU with -qmp",
		"send --peer 127.0.0.1:0 --from unix:none/sock":            "--from: listen",
		"receive --listen 127.0.0.1:0 --qmp none":                  "start QEMU with -qmp",
		"receive --to unix:none --listen " + taken.Addr().String(): "address already in use",
	} {
		p := start(t, dir, line+" --insecure --json")
		if p.Expect(1, says); p.Report().Status != "failed" || !strings.Contains(p.Report().Error, says) {
			t.Errorf("%s: the report is %s", line, p.Output())
		}
	}
	start(t, dir, "status --socket-dir {dir}").Expect(1, "the daemon does not answer")
}

func TestListeningMeansThatConnectionsAreTaken(t *testing.T) {
	const send = "send --peer 127.0.0.1:0 --from "
	for line, c := range map[string]struct {
		network, pattern string
		afterSIGTERM     int
	}{
		"receive --listen 127.0.0.1:0 --to unix:none":       {"tcp", `address=(\S+)`, 1},
		"serve --listen 127.0.0.1:0 --socket-dir {dir}/run": {"tcp", `address=(\S+)`, 0},
		send + "tcp:127.0.0.1:0":                            {"tcp", `uri=tcp:(\S+)`, 1},
		send + "unix:{dir}/sock":                            {"unix", `uri=unix:(\S+)`, 1},
	} {
		t.Run(line, func(t *testing.T) {
			p := start(t, lab.TempDir(t, ""), line+" --insecure")
			conn, err := net.Dial(c.network, p.AwaitLog(`listening.* `+c.pattern+`\s`))
			lab.Check(t, err)
			defer conn.Close()
			p.Signal(syscall.SIGTERM)
			if p.Expect(c.afterSIGTERM); p.Output() != "" {
				t.Errorf("standard output has %q", p.Output())
			}
		})
	}
}

func TestVirshsOtherFlagsAreExplained(t *testing.T) {
	start(t, lab.TempDir(t, ""), "migrate vm1 hostb --tls").Expect(2, "unknown flag: --tls", "the daemons encrypt")
	start(t, lab.TempDir(t, ""), "send --from stdio --peer hostb --max-downtime 1s").Expect(2, "--max-downtime needs --qmp")
}

// A remedy such as "set transport: tcp" is followed by adding a line.
func TestAnyKeyMayBeAppendedToTheShippedConfig(t *testing.T) {
	shipped, err := os.ReadFile(lab.Root() + "/configs/qrdma.yaml")
	lab.Check(t, err)
	if set := regexp.MustCompile(`(?m)^[^#\n].*`).Find(shipped); set != nil {
		t.Errorf("it sets %q, which could then not be added", set)
	}
	dir := lab.TempDir(t, "")
	lab.Check(t, os.WriteFile(dir+"/qrdma.yaml", append(shipped, "transport: tcp\n"...), 0o644))
	doctor := start(t, dir, "doctor --config qrdma.yaml --insecure --socket-dir {dir}/run --libvirt-socket {dir}/none")
	doctor.Expect(1)
	lab.Contains(t, doctor.Output(), "the transport is tcp")
}

func TestLogFormatAndLevel(t *testing.T) {
	const receive = "receive --insecure --listen 127.0.0.1:0 --to unix:none "
	start(t, lab.TempDir(t, ""), receive+"--log-format json").AwaitLog(`^\{"time":".*","level":"INFO","msg":"listening.*\}\n`)
	quiet := start(t, lab.TempDir(t, ""), "serve --insecure --listen 127.0.0.1:0 --socket-dir {dir}/run --log-level error")
	lab.Eventually(t, "the daemon", func() bool { return start(t, quiet.Cmd.Dir, "status --socket-dir {dir}/run").Wait() == 0 })
	quiet.Signal(syscall.SIGTERM)
	if quiet.Expect(0); strings.Contains(quiet.Log(), "draining") {
		t.Errorf("the level error has let through %s", quiet.Log())
	}
}

func TestVersion(t *testing.T) {
	text := output(t, "version")
	release := regexp.MustCompile(`^qrdma-proxy (\d+\.\d+\.\d+(?:\+g[0-9a-f]{12}(?:\.dirty)?)?)\nprotocol: \d+\n`).FindStringSubmatch(text)
	if release == nil || strings.Contains(text, "transports: rdma, tcp\n") != rdma.Built {
		t.Fatalf("version says:\n%s", text)
	}
	lab.Contains(t, output(t, "--version"), release[1])
}

func TestCertsAddsAndRenewsHosts(t *testing.T) {
	dir := lab.TempDir(t, "")
	run := func(line string, code int, says ...string) *lab.Process {
		p := start(t, dir, line)
		p.Expect(code, says...)
		return p
	}
	lab.Contains(t, run("certs hosta,192.0.2.1", 0).Output(), "Made a CA in pki", "copy it to /etc/qrdma/pki on hosta")
	if text := run("certs hostb --days 36500", 0).Output(); strings.Contains(text, "Made a CA") {
		t.Errorf("the second run says %s", text)
	}
	run("certs hosta", 1, "--renew")
	run("certs hosta --renew --days 5", 0)

	t.Log("doctor's remedy is followed to the letter: first in the wrong folder, which makes no CA")
	doctor := run("doctor --name hosta --tls-dir pki/hosta --socket-dir {dir}/run --libvirt-socket {dir}/none", 1)
	remedy := regexp.MustCompile("`qrdma-proxy (certs --renew [^`]*)`").FindStringSubmatch(doctor.Output())[1]
	run(strings.Replace(remedy, "CA-FOLDER", "elsewhere", 1), 1, "elsewhere has no CA")
	run(strings.Replace(remedy, "CA-FOLDER", "pki", 1), 0)
	renewed, err := certs.Load(dir+"/pki/hosta", certs.Server)
	lab.Check(t, err)
	if _, err := os.Stat(dir + "/elsewhere"); err == nil || !certs.IsFor(renewed.Leaf(), "192.0.2.1") || time.Until(renewed.Expiry()) < 1000*24*time.Hour {
		t.Errorf("a second CA is made, or the certificate is for %v until %v", certs.Names(renewed.Leaf()), renewed.Expiry())
	}

	authority, _, err := certs.OpenAuthority(dir+"/pki", true)
	lab.Check(t, err)
	identity, err := certs.Load(dir+"/pki/hostb", certs.Server)
	lab.Check(t, err)
	lab.Check(t, identity.Check())
	if end := identity.Leaf().NotAfter; !end.Equal(authority.NotAfter()) {
		t.Errorf("the certificate ends at %v, and its CA at %v", end, authority.NotAfter())
	}
}

func TestABuildWithoutCgoUsesTCPAndSaysSo(t *testing.T) {
	lab.Long(t)
	lab.NeedProgram(t, "qemu-system-x86_64")
	binary := buildWithoutCgo(t)
	lab.Contains(t, lab.Run(t, binary, "version"), "tcp only", "CGO_ENABLED=0")

	demo := lab.Start(t, binary, "demo", "--json")
	demo.Expect(0, "its memory is intact")
	if r := demo.Report(); r.Transport != "tcp" || !strings.Contains(r.TransportReason, "CGO_ENABLED=0") {
		t.Errorf("the report is %s", demo.Output())
	}
	lab.MostlyDirect(t, demo.Report())
	lab.Start(t, binary, "demo", "--transport", "rdma").Expect(1, "CGO_ENABLED=0")
}
