package bench

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// contender is one way to migrate.
type contender struct {
	name     string
	channels int
	// prepare readies all that listens, and returns what starts the migration.
	prepare func(*trial) (start func())
	// discards means that no page arrives.
	discards bool
	// capabilities are turned on in both QEMUs.
	capabilities []string
	// intoShared gives the destination shared memory, whatever the source has.
	intoShared bool
	// switchesToPostcopy does so at once, and times the destination's faults.
	switchesToPostcopy bool
}

func (c contender) named(name string) contender {
	c.name = name
	return c
}

func (c contender) withSharedDestination() contender {
	c.name += "-shared"
	c.intoShared = true
	return c
}

// withPostcopyOn only allows postcopy, so the migration completes without it.
func (c contender) withPostcopyOn() contender {
	c.capabilities = []string{"postcopy-ram"}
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
	qemuRDMA       = contender{name: "rdma", channels: 1, prepare: overQEMUsRDMA}
	qemuRDMAPinAll = contender{name: "rdma-pin-all", channels: 1, prepare: func(t *trial) func() {
		t.from.Enable("rdma-pin-all")
		t.to.Enable("rdma-pin-all")
		return overQEMUsRDMA(t)
	}}

	proxiesOverRDMA = contender{name: "proxy", channels: 2, prepare: func(t *trial) func() { return throughProxies(t, "--transport", "rdma") }}
	proxiesByQMP    = contender{name: "proxy-qmp", channels: 2, prepare: throughProxiesByQMP}

	proxyThatDiscards = contender{name: "proxy", channels: 2, discards: true, prepare: func(t *trial) func() {
		t.proxy = t.startPart(discardingProxies, t.to.Path("out"), t.listenOnSocket())
		t.calls = t.countCalls(t.proxy)
		return t.migrateTo("unix:" + t.to.Path("out"))
	}}
	bareSink = contender{name: "sink", channels: 2, discards: true, prepare: func(t *trial) func() {
		t.calls = t.countCalls(t.startPart(sink, t.to.Path("out"), "3"))
		return t.migrateTo("unix:" + t.to.Path("out"))
	}}
)

func qemuTCP(channels int) contender {
	return contender{name: "qemu", channels: channels, prepare: overQEMUsTCP}
}

func proxies(channels int) contender {
	return contender{name: "proxy", channels: channels, prepare: func(t *trial) func() { return throughProxies(t, "--transport", "tcp") }}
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

func proxiesWithTLS(channels int) contender {
	return contender{name: "proxy", channels: channels, prepare: func(t *trial) func() {
		return throughProxies(t, "--transport", "tcp", "--tls-dir", t.certificates())
	}}
}

// relays has a socat on each host for each connection.
func relays(channels int) contender {
	return contender{name: "socat", channels: channels, prepare: func(t *trial) func() {
		socat := []string{lab.NeedProgram(t, "socat"), "-d", "-d", "-b", "262144"}
		receiver := lab.Start(t, append(socat, "TCP-LISTEN:0,fork,bind="+t.link.host, "UNIX-CONNECT:"+t.listenOnSocket())...)
		sender := lab.Start(t, append(socat, "UNIX-LISTEN:"+t.to.Path("out")+",fork", "TCP:"+receiver.AwaitLog(`listening on AF=\d+ (\S+)\n`))...)
		sender.AwaitLog("listening on")
		t.sending, t.receiving, t.forks = []*lab.Process{sender}, []*lab.Process{receiver}, true
		return t.migrateTo("unix:" + t.to.Path("out"))
	}}
}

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
	return t.migrateTo(uri)
}

// throughProxies is the daemon's way: both proxies listen, and QEMU comes to them.
func throughProxies(t *trial, flags ...string) func() {
	receiver, address := lab.Proxies{Both: flags, Prefix: t.link.destination, Listen: t.link.anyPort()}.StartReceiver(t, "--to", "unix:"+t.listenOnSocket())
	t.proxy = lab.Proxies{Both: flags, Prefix: t.link.source}.StartSender(t, address, "--from", "unix:"+t.to.Path("out"))
	t.proxy.AwaitLog("listening")
	t.sending, t.receiving = []*lab.Process{t.proxy}, []*lab.Process{receiver}
	return t.migrateTo("unix:" + t.to.Path("out"))
}

func throughProxiesByQMP(t *trial) func() {
	p := lab.Proxies{Both: []string{"--transport", "tcp"}}
	receiver, address := p.StartReceiver(t, "--qmp", t.to.QMP)
	t.receiving = []*lab.Process{receiver}
	return func() {
		t.proxy = p.StartSender(t, address, "--qmp", t.from.QMP)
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
	lab.Run(t, lab.Binary, "certs", "--out", t.to.Path("pki"), t.link.host)
	return filepath.Join(t.to.Path("pki"), t.link.host)
}

// startPart runs this program as a stand-in on the source's side.
func (t *trial) startPart(part string, arguments ...string) *lab.Process {
	self, err := os.Executable()
	lab.Check(t, err)
	cmd := exec.Command(self, arguments...)
	cmd.Env = append(os.Environ(), partVariable+"="+part)
	p := lab.StartCmd(t, cmd)
	p.AwaitLog("listening")
	t.sending = append(t.sending, p)
	return p
}

// awaitForks ends the relays once their children have, whose time is theirs then.
func (t *trial) awaitForks() {
	for _, p := range slices.Concat(t.sending, t.receiving) {
		lab.Eventually(t, "the relays to end", func() bool {
			children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", p.PID()))
			lab.Check(t, err)
			return strings.TrimSpace(string(children)) == ""
		})
		p.Kill()
	}
}
