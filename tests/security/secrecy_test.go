package security

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func TestGuestMemoryShowsOnTheWireOnlyWhenInsecure(t *testing.T) {
	t.Parallel()
	const secretSize = lab.MiB
	pattern := []byte("a guest's secret")
	secret := filepath.Join(lab.TempDir(t, ""), "secret")
	lab.Check(t, os.WriteFile(secret, bytes.Repeat(pattern, secretSize/len(pattern)), 0o644))
	own := newAuthority(t).host("host")

	for _, c := range []struct {
		name, backend, channels string
		placement               rdmaproto.Placement
	}{
		{"shared memory", lab.Shared, "2", rdmaproto.Staged},
		{"private memory on one channel", lab.Private, "1", rdmaproto.Staged},
		{"relayed memory", lab.PrivateFile, "2", rdmaproto.Relay},
	} {
		for encrypted, flags := range map[bool][]string{true: with(own, "--require-encryption"), false: {"--transport", "tcp"}} {
			t.Run(fmt.Sprint(c.name, " encrypted ", encrypted), func(t *testing.T) {
				guest, proxies := small, lab.Proxies{Both: flags, Send: []string{"--channels", c.channels, "--compress", "off"}}
				guest.Backend = c.backend
				from, to := guest.Start(t, "-device", "loader,force-raw=on,addr=0x800000,file="+secret), guest.Await(t)
				from.AwaitRunning()
				receiver, address := proxies.StartReceiver(t, "--qmp", to.QMP)
				var carried, shown atomic.Int64
				wire := lab.NewWire(t, address)
				wire.Tamper(func(next []byte) {
					carried.Add(int64(len(next)))
					shown.Add(int64(bytes.Count(next, pattern) * len(pattern)))
				})
				sent := lab.Completed(t, proxies.StartSender(t, wire.Address, "--qmp", from.QMP), receiver)
				lab.Placed(t, sent, "ram", c.placement, "")
				lab.Arrived(t, from, to)

				if carried.Load() < secretSize || encrypted && shown.Load() > 0 || !encrypted && shown.Load() < secretSize*9/10 {
					t.Errorf("%d of the %d bytes on the wire were the secret's", shown.Load(), carried.Load())
				}
				if sent.Encrypted != encrypted || receiver.Report().Encrypted != encrypted {
					t.Errorf("the reports say encrypted: %v and %v", sent.Encrypted, receiver.Report().Encrypted)
				}
			})
		}
	}
}

// QEMU checks its certificates' purposes and chain when it loads them.
func TestQEMUTakesTheProxysCertificates(t *testing.T) {
	t.Parallel()
	own := newAuthority(t).host("host")
	vm := small.Start(t, "-S")
	for _, endpoint := range []string{"server", "client"} {
		vm.Do("object-add", lab.Args{"qom-type": "tls-creds-x509", "id": endpoint, "endpoint": endpoint, "dir": own, "verify-peer": true})
	}
}
