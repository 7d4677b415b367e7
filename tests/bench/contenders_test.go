package bench

import (
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// contender is one way to migrate.
type contender struct {
	name     string
	channels int
	// prepare readies all that listens, and returns what starts the migration.
	prepare func(*trial) (start func())
	// once is for a peer that takes so long that one run must do.
	once bool
	// compression is QEMU's multifd-compression, or "".
	compression string
	// capabilities are turned on in both QEMUs.
	capabilities []string
	// switchesToPostcopy does so at once, and times the destination's faults.
	switchesToPostcopy bool
}

func (c contender) named(name string) contender {
	c.name = name
	return c
}

func (c contender) runOnce() contender {
	c.once = true
	return c
}

func (c contender) withChannels(n int) contender {
	c.name, c.channels = fmt.Sprint(c.name, "-", n), n
	return c
}

// withPostcopyOn only allows postcopy, so the migration completes without it.
func (c contender) withPostcopyOn() contender {
	c.capabilities = []string{"postcopy-ram"}
	return c
}

// asProxmox has Proxmox's capabilities, and so no return path.
func (c contender) asProxmox() contender {
	c.capabilities = lab.ProxmoxCapabilities
	return c
}

func (c contender) inPostcopy() contender {
	c = c.withPostcopyOn()
	c.switchesToPostcopy = true
	return c
}

func (c contender) inPostcopyWithPreempt() contender {
	c = c.inPostcopy()
	c.name += "-preempt"
	c.capabilities = append(c.capabilities, "postcopy-preempt")
	return c
}

var (
	qemuRDMA              = rdmaWith("rdma", mib)
	qemuRDMAInLargeChunks = rdmaWith("rdma-large-chunks", largeChunk)
	qemuRDMAPinAll        = rdmaWith("rdma-pin-all", largeChunk, "rdma-pin-all")

	// encryptingProxies have certificates, and so the default. proxiesOverRDMA have none, and move
	// pages as on a trusted network: in the clear, as QEMU's rdma: does.
	encryptingProxies = contender{name: "encrypted", channels: 2, prepare: func(t *trial) func() {
		return throughProxies(t, "--transport", "rdma", "--tls-dir", t.certificates())
	}}
	proxiesOverRDMA = contender{name: "proxy", channels: 2, prepare: func(t *trial) func() { return throughProxies(t, "--transport", "rdma") }}

	plainProxiesOverRDMA = contender{name: "proxy-off", channels: 2, prepare: func(t *trial) func() {
		return throughProxies(t, "--transport", "rdma", "--compress", "off", "--delta-memory", "0")
	}}

	qemuZstd   = contender{name: "zstd", channels: 2, compression: "zstd", prepare: overQEMUsTCP}
	qemuXBZRLE = contender{name: "xbzrle", channels: 1, capabilities: []string{"xbzrle"}, prepare: overQEMUsTCP}
	// plainProxies neither compress nor leave out parts.
	plainProxies = proxies(2, "--compress", "off", "--delta-memory", "0").named("proxy-off")
)

const largeChunk = 32 * mib

func rdmaWith(name string, chunk int, capabilities ...string) contender {
	return contender{name: name, channels: 1, capabilities: capabilities, prepare: func(t *trial) func() {
		t.from.Set(lab.Args{"x-rdma-chunk-size": chunk})
		t.to.Set(lab.Args{"x-rdma-chunk-size": chunk})
		return overQEMUsRDMA(t)
	}}
}

func qemuTCP(channels int) contender {
	return contender{name: "qemu", channels: channels, prepare: overQEMUsTCP}
}

func proxies(channels int, flags ...string) contender {
	flags = append(flags, "--transport", "tcp")
	return contender{name: "proxy", channels: channels, prepare: func(t *trial) func() { return throughProxies(t, flags...) }}
}

// encrypted has certificates, and so the proxy's defaults.
func encrypted(channels int, flags ...string) contender {
	return contender{name: "encrypted", channels: channels, prepare: func(t *trial) func() {
		return throughProxies(t, append([]string{"--transport", "tcp", "--tls-dir", t.certificates()}, flags...)...)
	}}
}

func encryptedByQMP(channels int) contender {
	return contender{name: "encrypted-qmp", channels: channels, prepare: func(t *trial) func() {
		return throughProxiesByQMP(t, "--transport", "tcp", "--tls-dir", t.certificates())
	}}
}

func qemuWithTLS(channels int) contender {
	return contender{name: "qemu-tls", channels: channels, prepare: func(t *trial) func() {
		dir := t.certificates()
		for endpoint, vm := range map[string]*lab.VM{"client": t.from, "server": t.to} {
			id := "tls-" + filepath.Base(t.to.Dir)
			vm.Do("object-add", lab.Args{"qom-type": "tls-creds-x509", "id": id, "dir": dir, "endpoint": endpoint})
			vm.Set(lab.Args{"tls-creds": id})
		}
		return overQEMUsTCP(t)
	}}
}

// throughSSH is Proxmox's default way, with the fastest cipher of ssh.
var throughSSH = contender{name: "ssh", channels: 1, prepare: func(t *trial) func() {
	const firstPort = 20000
	ssh, port := lab.NewSSH(t), strconv.Itoa(firstPort+t.to.PID()%10000)
	ownRun := []string{"unshare", "--mount", "sh", "-c", `mount -t tmpfs tmpfs /run && exec "$@"`, "sh"}
	ssh.Serve(slices.Concat(t.link.destination, ownRun), net.JoinHostPort(t.link.host, port))
	lab.Start(t, slices.Concat(t.link.source, ssh.Command(), []string{"-c", "aes128-gcm@openssh.com", "-p", port,
		"-L", t.to.Path("out") + ":" + t.listenOnSocket(), "root@" + t.link.host, "echo online >&2; exec sleep 120"})...).AwaitLog("online")
	return t.migrateTo("unix:" + t.to.Path("out"))
}}

// encryptedFromTCP takes QEMU's stream as the redirect does.
var encryptedFromTCP = contender{name: "encrypted-tcp", channels: 1, prepare: func(t *trial) func() {
	flags := []string{"--transport", "tcp", "--tls-dir", t.certificates()}
	return throughProxiesFrom(t, "tcp:127.0.0.1:0", flags...)
}}

func overQEMUsTCP(t *trial) func() {
	t.to.Do("migrate-incoming", lab.Args{"uri": "tcp:" + t.link.anyPort()})
	var reply struct {
		Addresses []struct{ Port string } `json:"socket-address"`
	}
	lab.Check(t, t.to.Try("query-migrate", nil, &reply))
	return t.migrateTo("tcp:" + net.JoinHostPort(t.link.host, reply.Addresses[0].Port))
}

func overQEMUsRDMA(t *trial) func() {
	const firstPort = 20000 // QEMU cannot tell which port it was given
	uri := "rdma:" + net.JoinHostPort(t.link.host, strconv.Itoa(firstPort+t.to.PID()%10000))
	t.to.Do("migrate-incoming", lab.Args{"uri": uri})
	// After an rdma: migration, QEMU refuses multifd until it has begun one of another kind.
	t.Cleanup(func() {
		t.from.Do("cont", nil)
		t.from.SetCapabilities(false, "rdma-pin-all")
		_ = t.from.Try("migrate", lab.Args{"uri": "unix:" + t.to.Path("absent")}, nil)
		t.from.AwaitMigration("failed")
	})
	return t.migrateTo(uri)
}

// throughProxies is the daemon's way: both proxies listen, and QEMU comes to them.
func throughProxies(t *trial, flags ...string) func() {
	return throughProxiesFrom(t, "unix:"+t.to.Path("out"), flags...)
}

func throughProxiesFrom(t *trial, from string, flags ...string) func() {
	receiver, address := lab.Proxies{Both: flags, Prefix: t.link.destination, Listen: t.link.anyPort()}.StartReceiver(t, "--to", "unix:"+t.listenOnSocket())
	t.proxy = lab.Proxies{Both: flags, Prefix: t.link.source}.StartSender(t, address, "--from", from)
	t.sending, t.receiving = []*lab.Process{t.proxy}, []*lab.Process{receiver}
	return t.migrateTo(t.proxy.AwaitLog(`listening.* uri=(\S+)\n`))
}

func throughProxiesByQMP(t *trial, flags ...string) func() {
	receiver, address := lab.Proxies{Both: flags, Prefix: t.link.destination, Listen: t.link.anyPort()}.StartReceiver(t, "--qmp", t.to.QMP)
	t.receiving = []*lab.Process{receiver}
	return func() {
		t.proxy = lab.Proxies{Both: flags, Prefix: t.link.source}.StartSender(t, address, "--qmp", t.from.QMP)
		t.sending = []*lab.Process{t.proxy}
	}
}

func (t *trial) listenOnSocket() (path string) {
	t.to.Do("migrate-incoming", lab.Args{"uri": "unix:" + t.to.Path("in")})
	return t.to.Path("in")
}

func (t *trial) migrateTo(uri string) func() {
	return func() { t.from.Do("migrate", lab.Args{"uri": uri}) }
}

func (t *trial) certificates() (dir string) {
	t.encrypted = true
	lab.Run(t, lab.Binary, "certs", "--out", t.to.Path("pki"), t.link.host)
	return filepath.Join(t.to.Path("pki"), t.link.host)
}
