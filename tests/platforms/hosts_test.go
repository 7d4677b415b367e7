// Package platforms_test carries the migrations of hosts that have no libvirt. Each test has two
// hosts of its own, which are a network and a mount namespace each, with their own /run and /etc.
package platforms_test

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

const MiB = lab.MiB

func TestMain(m *testing.M) { lab.Main(m) }

type host struct {
	t        *testing.T
	name, ip string
	// migrationIP is on a second network.
	migrationIP string
	holder      *lab.Process
	daemon      *lab.Process
	dir         string
}

const setUpHost = `mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/etc /run/work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work overlay /etc
mkdir -p /etc/qrdma
echo '192.0.2.1 hosta\n192.0.2.2 hostb' >/etc/hosts
hostname "$0"
ip link set lo up
nft add table inet test '{ chain in { type filter hook prerouting priority -500; }; }'
echo ready >&2
exec sleep infinity`

func newHosts(t *testing.T) (a, b *host) {
	t.Helper()
	lab.NeedRoot(t)
	lab.NeedProgram(t, "nft")
	dir := lab.TempDir(t, "")
	var hosts [2]*host
	for i, name := range []string{"hosta", "hostb"} {
		h := &host{t: t, name: name, ip: fmt.Sprint("192.0.2.", i+1), migrationIP: fmt.Sprint("198.51.100.", i+1), dir: dir}
		h.holder = lab.Start(t, "unshare", "--net", "--mount", "--uts", "sh", "-ec", setUpHost, name)
		h.holder.AwaitLog("ready")
		hosts[i] = h
	}
	a, b = hosts[0], hosts[1]
	a.run("ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", strconv.Itoa(b.holder.PID()))
	for _, h := range hosts {
		h.run("sh", "-ec", `ip address add "$0/24" dev eth0; ip address add "$1/24" dev eth0; ip link set eth0 up`, h.ip, h.migrationIP)
	}
	return a, b
}

// prefix runs a command on the host, in the same process.
func (h *host) prefix() []string {
	return []string{"nsenter", "--net", "--mount", "--uts", "--target", strconv.Itoa(h.holder.PID())}
}

func (h *host) start(command ...string) *lab.Process {
	h.t.Helper()
	return lab.Start(h.t, slices.Concat(h.prefix(), command)...)
}

func (h *host) run(command ...string) string {
	h.t.Helper()
	return lab.Run(h.t, slices.Concat(h.prefix(), command)...)
}

// path leads from outside to one of the host's files.
func (h *host) path(inside string) string {
	return fmt.Sprintf("/proc/%d/root%s", h.holder.PID(), inside)
}

func (h *host) write(file, text string) {
	h.t.Helper()
	lab.Check(h.t, os.WriteFile(h.path(file), []byte(text), 0o644))
}

// serve starts the daemon, with the packaged unit's capabilities.
func (h *host) serve() {
	h.t.Helper()
	h.daemon = h.start("setpriv", "--no-new-privs", "--bounding-set=-all,+sys_ptrace,+dac_override,+net_admin,+net_raw,+chown,+fowner", lab.Binary, "serve")
	h.daemon.AwaitLog("msg=listening")
}

func (h *host) status() daemon.Status {
	h.t.Helper()
	status, err := daemon.ReadStatus(context.Background(), h.path("/run/qrdma"))
	lab.Check(h.t, err)
	return status
}

// row waits for the nth row of the history, checks its status and the parts of its error, and returns it.
func (h *host) row(n int, status string, parts ...string) report.Report {
	h.t.Helper()
	var ended []report.Report
	lab.Eventually(h.t, fmt.Sprint("row ", n, " of ", h.name), func() bool {
		ended = slices.DeleteFunc(h.status().Migrations, func(r report.Report) bool { return r.Status == report.Running })
		return len(ended) >= n
	})
	r := ended[len(ended)-n]
	if r.Status != status {
		h.t.Fatalf("row %d of %s is not %s: %+v", n, h.name, status, r)
	}
	lab.Contains(h.t, r.Error, parts...)
	return r
}

// carried is row for a migration that was placed and encrypted.
func (h *host) carried(n int, guest string) report.Report {
	h.t.Helper()
	r := h.row(n, report.Completed)
	if lab.MostlyDirect(h.t, r); !r.Encrypted || r.Guest != guest {
		h.t.Errorf("%s has not carried %s encrypted: %+v", h.name, guest, r)
	}
	return r
}

// count returns what tells how many bytes have come to some ports from the other host.
func (h *host) count(ports string) (bytes func() int) {
	h.run("nft", "add rule inet test in iif eth0 tcp dport "+ports+" counter")
	counter := regexp.MustCompile(`dport ` + ports + ` counter packets \d+ bytes (\d+)`)
	return func() int {
		n, err := strconv.Atoi(counter.FindStringSubmatch(h.run("nft", "list chain inet test in"))[1])
		lab.Check(h.t, err)
		return n
	}
}

// handshakes is more than a few connections take that are reset before any page or sector.
const handshakes = 4096

// small is a guest that is quick to move and to compare.
func (h *host) small(options ...string) lab.Guest {
	return lab.Guest{Size: 16*MiB + lab.OddSize, Load: lab.Restless, Backend: lab.Private, Prefix: h.prefix(), Args: options}
}

const diskSize = 8 * MiB

// disk makes the image of the host's one disk, which is called drive-scsi0, and returns its options.
func (h *host) disk(data []byte) []string {
	file := fmt.Sprintf("%s/%s.img", h.dir, h.name)
	lab.Check(h.t, os.WriteFile(file, data, 0o666))
	lab.Check(h.t, os.Truncate(file, diskSize))
	return []string{"-blockdev", "file,node-name=drive-scsi0,filename=" + file, "-device", "virtio-blk,drive=drive-scsi0,share-rw=on"}
}

func (h *host) hasDisk(data []byte) {
	h.t.Helper()
	if copied, err := os.ReadFile(fmt.Sprintf("%s/%s.img", h.dir, h.name)); err != nil || !slices.Equal(copied, data) {
		h.t.Errorf("the disk on %s differs: %v", h.name, err)
	}
}

func diskData() (data []byte) {
	for len(data) < diskSize {
		data = fmt.Appendf(data, "the sector at %d\n", len(data))
	}
	return data[:diskSize]
}

// export has a QEMU serve its disk under a name.
func export(vm *lab.VM, address lab.Args, name string) {
	vm.Do("nbd-server-start", lab.Args{"addr": address})
	vm.Do("block-export-add", lab.Args{"type": "nbd", "id": "export", "name": name, "node-name": "drive-scsi0", "writable": true})
}

// mirror copies a QEMU's disk to an NBD server, and returns once the copy keeps up.
func mirror(t *testing.T, vm *lab.VM, server lab.Args, name string) error {
	if err := vm.Try("blockdev-add", lab.Args{"driver": "nbd", "node-name": "copy", "server": server, "export": name}, nil); err != nil {
		return err
	}
	vm.Do("blockdev-mirror", lab.Args{"job-id": "mirror", "device": "drive-scsi0", "target": "copy", "sync": "full"})
	lab.Eventually(t, "the copy to be ready", func() bool { return !vm.Event("BLOCK_JOB_READY").IsZero() })
	return nil
}

func endMirror(t *testing.T, vm *lab.VM) {
	vm.Do("block-job-cancel", lab.Args{"device": "mirror"})
	lab.Eventually(t, "the copy to end", func() bool { return vm.Try("blockdev-del", lab.Args{"node-name": "copy"}, nil) == nil })
}
