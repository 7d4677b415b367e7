// Package libvirt_test runs virsh between two or three hosts, each with a real libvirtd and
// a daemon. The tests share the hosts, so they run one at a time.
package libvirt_test

import (
	"bufio"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/digitalocean/go-libvirt"
	"github.com/digitalocean/go-libvirt/socket/dialers"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const MiB = lab.MiB

func TestMain(m *testing.M) {
	if !slices.Contains(os.Args, "-uuid") {
		lab.Main(m)
	} else if err := poseAsQEMU(); err != nil {
		log.Fatal(err)
	}
}

// lifeline keeps the hosts up until this process ends.
var lifeline *os.File

// hostsUp starts two hosts, and returns their folder.
var hostsUp = sync.OnceValues(func() (dir string, err error) {
	if dir, err = os.MkdirTemp("", "qrdma-hosts-"); err != nil {
		return "", err
	}
	hold := hostsScript(dir, "hold")
	hold.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // it cleans up after a Ctrl-C too
	if hold.Stdin, lifeline, err = os.Pipe(); err != nil {
		return "", err
	}
	output, err := hold.StdoutPipe()
	if err = errors.Join(err, hold.Start()); err != nil {
		return "", err
	}
	if _, err := bufio.NewReader(output).ReadString('\n'); err != nil {
		return "", fmt.Errorf("hosts: %w", hold.Wait())
	}
	return dir, nil
})

var thirdUp = sync.OnceValue(func() error {
	dir, _ := hostsUp()
	return hostsScript(dir, "third").Run()
})

func hostsScript(dir string, arguments ...string) *exec.Cmd {
	cmd := exec.Command(lab.Script("hosts"), arguments...)
	cmd.Env, cmd.Stderr = append(os.Environ(), "LAB_HOSTS_DIR="+dir), os.Stderr
	return cmd
}

// host is one of them, as one test uses it.
type host struct {
	t       *testing.T
	name    string
	init    int
	peer    *host
	cluster []*host
	libvirt *libvirt.Libvirt
	// dir is for the test's files. Both hosts see it, and it has their certificates.
	dir    string
	daemon *lab.Process
	// redirects means that the host's settings have redirect on, so that virsh gets no URI.
	redirects bool
}

// idleHosts returns two hosts with certificates, and without daemons.
func idleHosts(t *testing.T) (a, b *host) {
	t.Helper()
	all := idleCluster(t, "hosta", "hostb")
	return all[0], all[1]
}

// idleCluster makes each host the peer of the one before it.
func idleCluster(t *testing.T, names ...string) (all []*host) {
	t.Helper()
	lab.NeedRoot(t)
	for _, program := range []string{"libvirtd", "virsh", "qemu-system-x86_64", "ip", "nft"} {
		lab.NeedProgram(t, program)
	}
	labDir, err := hostsUp()
	if lab.Check(t, err); len(names) > 2 {
		lab.Check(t, thirdUp())
	}
	dir := lab.TempDir(t, "")
	lab.Run(t, append([]string{lab.Binary, "certs", "--out", dir + "/pki"}, names...)...)
	for _, name := range names {
		h := &host{t: t, name: name, dir: dir}
		pid, _ := os.ReadFile(filepath.Join(labDir, name, "pid"))
		_, err := fmt.Sscan(string(pid), &h.init)
		lab.Check(t, err)
		all = append(all, h)
	}
	for i, h := range all {
		h.peer, h.cluster = all[(i+1)%len(all)], all
		h.connect()
		t.Cleanup(h.tidy)
		h.configure()
		if _, err := os.Stat(h.path(emulatorPath)); err != nil {
			lab.Check(t, os.WriteFile(h.path(emulatorPath), []byte(emulator), 0o755))
		}
	}
	return all
}

func (h *host) tidy() {
	_ = h.libvirt.Disconnect()
	_ = os.RemoveAll(h.path("/run/qrdma"))
	if h.redirects { // a killed daemon leaves its rules and its routes
		h.run("ss", "--kill", "--tcp", "state", "fin-wait-1") // what the guard has stalled must not cross in the next test
		h.run(lab.Binary, "guard", "--lift")
		h.run("nft", "flush", "ruleset")
	}
}

// reboot ends all that runs on the host, and starts it as the packaged units would.
func (h *host) reboot() {
	h.t.Helper()
	h.daemon.Kill()
	dir, _ := hostsUp()
	lab.Check(h.t, hostsScript(dir, "reboot", strings.TrimPrefix(h.name, "host")).Run())
	h.connect()
	h.run(lab.Binary, "guard")
	h.restart()
}

func (h *host) connect() {
	h.t.Helper()
	conn, err := net.Dial("unix", h.path("/run/libvirt/libvirt-sock"))
	lab.Check(h.t, err)
	h.libvirt = libvirt.NewWithDialer(dialers.NewAlreadyConnected(conn))
	lab.Check(h.t, h.libvirt.ConnectToURI(libvirt.QEMUSystem))
}

// hosts returns the hosts with their daemons running.
func hosts(t *testing.T, settings ...string) (a, b *host) {
	t.Helper()
	a, b = idleHosts(t)
	a.serve(settings...)
	b.serve(settings...)
	return a, b
}

// path leads from outside to one of the host's files.
func (h *host) path(inside string) string { return fmt.Sprintf("/proc/%d/root%s", h.init, inside) }

// enter runs do on a thread whose sockets and children are the host's.
func (h *host) enter(do func()) error {
	result := make(chan error, 1)
	go func() {
		defer close(result)
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		process, err := unix.PidfdOpen(h.init, 0)
		if err == nil {
			defer unix.Close(process)
			err = errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(process, unix.CLONE_NEWNET|unix.CLONE_NEWNS|unix.CLONE_NEWPID|unix.CLONE_NEWUTS))
		}
		if err == nil {
			do()
		}
		result <- err
	}()
	return <-result
}

// The main thread cannot end, and /proc/self is its view, so enter must never get it.
func init() { runtime.LockOSThread() }

// start starts a command on the host.
func (h *host) start(command ...string) *lab.Process {
	h.t.Helper()
	return h.startFiltered(nil, command...)
}

// startFiltered is start under a filter of system calls, unless that is nil.
func (h *host) startFiltered(filter []unix.SockFilter, command ...string) (p *lab.Process) {
	h.t.Helper()
	cmd := exec.Command(command[0], command[1:]...)
	cmd.Env = append(os.Environ(), "LC_ALL=C", "QRDMA_CONFIG="+h.configFile())
	lab.Check(h.t, h.enter(func() {
		if filter != nil {
			lab.Check(h.t, applyFilter(filter))
		}
		p = lab.StartCmd(h.t, cmd)
	}))
	if p == nil {
		h.t.FailNow()
	}
	return p
}

// run runs a command that must succeed, and returns its output.
func (h *host) run(command ...string) string {
	h.t.Helper()
	p := h.start(command...)
	p.Expect(0)
	return p.Output()
}

// listen listens on an address of the host.
func (h *host) listen(address string) (listener net.Listener) {
	h.t.Helper()
	var err error
	entered := h.enter(func() { listener, err = net.Listen("tcp", address) })
	lab.Check(h.t, errors.Join(entered, err))
	return listener
}

// dial connects from the host to a numeric address.
func (h *host) dial(address string) (conn net.Conn, err error) {
	entered := h.enter(func() { conn, err = net.Dial("tcp", address) })
	return conn, errors.Join(entered, err)
}

func (h *host) ip() string {
	return map[string]string{"hosta": "192.0.2.1", "hostb": "192.0.2.2", "hostc": "192.0.2.67"}[h.name]
}

// address is where the host's daemon takes peers.
func (h *host) address() string { return h.ip() + ":49300" }

func (h *host) libvirtURI() string { return "qemu+tcp://" + h.name + "/system" }

// wire starts both daemons without certificates, with a link from h to its peer
// that fails on cue.
func (h *host) wire(settings ...string) *lab.Wire {
	h.t.Helper()
	// The wire is in front of the peer's daemon, since the redirect dials the address that QEMU has.
	const behind = "127.0.0.1:49300"
	w := lab.Splice(h.t, h.peer.listen(h.peer.ip()+":0"), func() (net.Conn, error) { return h.peer.dial(behind) })
	settings = append(settings, "tls-dir:", "insecure: true")
	h.peer.serve(append(settings, "listen: '[::]:49300'")...)
	h.serve(append(settings, fmt.Sprintf("peers: [{name: %s, address: %q, libvirt-uri: %q}]", h.peer.name, w.Address, h.peer.libvirtURI()))...)
	return w
}
