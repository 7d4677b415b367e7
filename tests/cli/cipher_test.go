package cli

import (
	"encoding/json"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/cpu"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func build(t *testing.T, cgo, linkFlags string) string {
	binary := filepath.Join(lab.TempDir(t, ""), "qrdma-proxy")
	p := lab.Start(t, "env", "CGO_ENABLED="+cgo, "go", "build", "-C", lab.Root(), "-ldflags", linkFlags, "-o", binary, "./cmd/qrdma-proxy")
	p.WaitFor(20 * lab.Patience)
	p.Expect(0)
	return binary
}

func buildWithoutCgo(t *testing.T) string { return build(t, "0", "") }

func TestBuildsWithEitherCipherNameItAndUnderstandEachOther(t *testing.T) {
	lab.Long(t)
	if runtime.GOARCH != "amd64" || !cpu.X86.HasAVX2 {
		t.Skip("this CPU has only Go's cipher")
	}
	linkFlags := lab.Run(t, "sh", "-c", `"$0" 2>/dev/null`, filepath.Join(lab.Root(), "scripts/link-flags"))
	lab.Need(t, linkFlags != "", "intel-ipsec-mb, which scripts/link-flags unpacks")
	fast, portable := build(t, "1", strings.TrimSpace(linkFlags)), buildWithoutCgo(t)

	for _, c := range []struct{ binary, cipher, result, reason string }{
		{fast, "intel-ipsec-mb 2.", doctor.OK, ""},
		{portable, "Go", doctor.Warn, "CGO_ENABLED=0"},
	} {
		lab.Contains(t, lab.Run(t, c.binary, "version"), "AES-GCM: "+c.cipher)
		dir := lab.TempDir(t, "")
		p := lab.Start(t, "env", "QRDMA_CONFIG=/dev/null", c.binary, "doctor", "--json", "--insecure", "--socket-dir", dir+"/run", "--libvirt-socket", dir+"/absent")
		p.Expect(1) // there is no libvirt
		var output struct{ Findings doctor.Findings }
		lab.Check(t, json.Unmarshal([]byte(p.Output()), &output))
		i := slices.IndexFunc(output.Findings, func(f doctor.Finding) bool { return f.Check == "cipher" })
		if i < 0 || output.Findings[i].Result != c.result {
			t.Fatalf("the findings are %+v", output.Findings)
		}
		lab.Contains(t, output.Findings[i].Detail, "AES-GCM by "+c.cipher, c.reason)
	}

	pki := lab.TempDir(t, "")
	lab.Run(t, fast, "certs", "--out", pki, "127.0.0.1")
	proxies := lab.Proxies{Both: []string{"--tls-dir", pki + "/127.0.0.1", "--transport", "tcp"}}
	start := func(binary, verb string, flags ...string) *lab.Process {
		return lab.Start(t, append([]string{binary}, proxies.Command(verb, flags...)[1:]...)...)
	}
	from := lab.Guest{}.Boot(t)
	for _, pair := range [][2]string{{fast, portable}, {portable, fast}} {
		to := from.Guest.Await(t)
		receiver := start(pair[1], "receive", "--qmp", to.QMP, "--listen", "127.0.0.1:0")
		sender := start(pair[0], "send", "--qmp", from.QMP, "--peer", receiver.AwaitLog(`listening.* address=(\S+)\n`))
		if sent := lab.Completed(t, sender, receiver); !sent.Encrypted || sent.Reconnects > 0 || sent.BytesDirect == 0 {
			t.Errorf("the report is %s", sender.Output())
		}
		lab.Arrived(t, from, to)
		from = to
	}
}
