package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// helpers are for the faults below, which run in a folder with pki/hosta to pki/hostc, and other/hosta.
const helpers = `set -e
ip link set lo up
replace() { printf '%b\n' "$2" >"$(basename "$1")" && mount --bind "$(basename "$1")" "$1"; }
replace /etc/hosts '127.0.0.1 hosta\n127.0.0.2 hostb alias'
replace /etc/nsswitch.conf 'hosts: files'
filter() { nft "add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c $*"; }
reissue() {
	openssl req -new -key pki/hosta/client-key.pem -subj /CN=hosta -addext subjectAltName=DNS:hosta -addext "$2" |
		openssl x509 -req -CA pki/ca-cert.pem -CAkey pki/ca-key.pem -copy_extensions copy -days "$1" -out pki/hosta/client-cert.pem
}
`

// Each case has a network of its own, with a daemon as hostb, and doctor as hosta.
func TestEachFailureHasItsOwnCauseAndRemedy(t *testing.T) {
	lab.NeedRoot(t)
	for _, program := range []string{"nft", "openssl", "socat"} {
		lab.NeedProgram(t, program)
	}
	const peer, server, client = "peer ", "server certificate", "client certificate"
	const clientUse = "extendedKeyUsage=clientAuth"
	for _, c := range []struct {
		name, fault, daemon, doctor string
		check, cause, remedy        string
	}{
		{"a name that does not resolve", "", "", "--peer hostc", peer, "does not resolve", "/etc/hosts"},
		{"no DNS", "echo 'hosts: files dns' >/etc/nsswitch.conf; replace /etc/resolv.conf 'nameserver 127.0.0.1'", "", "--peer hostc", peer, "DNS gives no answer", "resolver"},
		{"no route", "", "", "--peer 192.0.2.9", peer, "unreachable", "no route"},
		{"a link-local address without its interface", "", "", "--peer fe80::2", peer, "invalid argument", "%eth0"},
		{"no daemon", "", "", "--peer hostb:49301", peer, "connection refused", "start qrdma-proxy"},
		{"a firewall that drops", "filter tcp dport 49300 drop", "", "", peer, "no answer within", "firewall"},
		{"a firewall that rejects", "filter tcp dport 49300 reject with icmpx admin-prohibited", "", "", peer, "no route to host", "firewall rejects"},
		{"an MTU black hole in the handshake", "filter meta length gt 1000 drop", "", "", peer, "large packets get lost", "same MTU"},
		{"an MTU black hole for pages", "filter meta length gt 8000 drop", "", "", peer, "pages do not", "same MTU"},
		{"another service", "socat TCP-LISTEN:22 'SYSTEM:echo SSH-2.0-other; cat' &", "", "--peer hostb:22", peer, "not a qrdma-proxy", "port that its proxy listens on"},
		{"a mute service", "socat -u TCP-LISTEN:80 /dev/null &", "", "--peer hostb:80", peer, "has taken the connection", "stopped or overloaded"},
		{"a peer without certificates", "", "--insecure", "", peer, "runs with --insecure", "--tls-dir"},
		{"a wrong CA", "cp other/hosta/* pki/hosta", "", "", peer, "unknown authority", "one CA"},
		{"a CA that only this side knows", "cp other/hosta/client-* pki/hosta; cat other/ca-cert.pem >>pki/hosta/ca-cert.pem", "", "", peer, "refused this side's certificate", "lacks this side's CA"},
		{"a wrong name", "", "", "--peer alias", peer, `not "alias"`, "one of those names"},
		{"a source that is not allowed", "", "--tls-dir pki/hostb --allowed-peers hostc", "", peer, "allowed-peers", "add one of those names"},
		{"transports that differ", "", "", "--transport rdma", peer, "the destination's transport is tcp", "transport: auto"},
		{"another host's certificates", "cp pki/hostc/* pki/hosta", "", "", server, `dial this host as "hosta"`, "this host's own folder"},
		{"no client usage", "reissue 9 extendedKeyUsage=serverAuth", "", "", client, "not for a TLS client", "clientAuth"},
		{"no client usage, at the peer", "reissue 9 extendedKeyUsage=serverAuth", "", "", peer, "not for a TLS client", "clientAuth"},
		{"an expired certificate", "reissue -1 " + clientUse, "", "", client, "expired on", "--renew"},
		{"another certificate's key", "cp pki/hostb/client-key.pem pki/hosta", "", "", client, "does not match", "together"},
		{"a key with a passphrase", "openssl pkey -in other/hosta/client-key.pem -aes128 -passout pass:word -out pki/hosta/client-key.pem", "", "", client, "passphrase", "openssl pkey"},
		{"a binary CA file", "openssl x509 -in pki/ca-cert.pem -outform der -out pki/hosta/ca-cert.pem", "", "", client, "no PEM certificate", "-inform der"},
		{"a damaged revocation list", "echo damaged >pki/hosta/ca-crl.pem", "", "", client, "ca-crl.pem", "remove the file"},
		{"a missing file", "rm pki/hosta/server-key.pem", "", "", server, "no such file", "qrdma-proxy certs"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			dir := lab.TempDir(t, "")
			lab.Run(t, lab.Binary, "certs", "--out", dir+"/pki", "hosta", "hostb", "hostc")
			lab.Run(t, lab.Binary, "certs", "--out", dir+"/other", "hosta")
			common := fmt.Sprintf("--config /dev/null --transport tcp --libvirt-socket %s/absent --socket-dir %[1]s/run", dir)
			serve := fmt.Sprintf("cd %s\n%s%s\nexec %s serve --name hostb %s %s", dir, helpers, c.fault, lab.Binary, common, cmp.Or(c.daemon, "--tls-dir pki/hostb"))
			daemon := lab.Start(t, "unshare", "--net", "--mount", "--pid", "--kill-child", "sh", "-c", serve)
			daemon.AwaitLog("msg=listening")
			examine := fmt.Sprintf("nsenter --net --mount --target %d %s doctor --json --name hosta --tls-dir %s/pki/hosta --peer hostb %s %s", daemon.PID(), lab.Binary, dir, common, c.doctor)
			p := lab.Start(t, strings.Fields(examine)...)
			p.Expect(1)
			var output struct{ Findings doctor.Findings }
			lab.Check(t, json.Unmarshal([]byte(p.Output()), &output))
			i := slices.IndexFunc(output.Findings, func(f doctor.Finding) bool { return strings.HasPrefix(f.Check, c.check) && f.Result == doctor.Fail })
			if i < 0 {
				t.Fatalf("the findings are %+v", output.Findings)
			}
			found := output.Findings[i]
			if !strings.Contains(found.Detail, c.cause) || !strings.Contains(found.Remedy, c.remedy) || strings.Contains(found.Remedy, "firewall") != strings.Contains(c.name, "firewall") {
				t.Errorf("the finding is %+v", found)
			}
		})
	}
}

func TestADaemonThatCannotStartSaysWhatToChange(t *testing.T) {
	lab.NeedRoot(t)
	for _, c := range []struct{ without, flags, says string }{
		{"net_admin", "--redirect", "redirect needs CAP_NET_ADMIN"},
		{"net_bind_service", "--listen :80", "a port above 1023"},
		{"kill", "--listen 192.0.2.9:49300", "an address that this host has"},
		{"kill", "--metrics-listen :49300", "stop what `ss -ltnp` shows"},
	} {
		serve := fmt.Sprintf("ip link set lo up && exec setpriv --bounding-set -%s %s serve --config /dev/null --insecure --socket-dir %s %s", c.without, lab.Binary, lab.TempDir(t, ""), c.flags)
		lab.Start(t, "unshare", "--net", "sh", "-c", serve).Expect(1, c.says)
	}
}
