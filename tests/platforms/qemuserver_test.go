package platforms_test

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// This file imitates Proxmox VE 9: its cluster's files, and the steps of qemu-server's migration in their order.

// As on a real node, a certificate is only for a server, and lacks the migration network. This one lacks the other address too.
const issueNodeCertificate = `cd /etc/pve
cp "$0/ca.pem" pve-root-ca.pem
openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout "nodes/$1/pve-ssl.key" -subj "/OU=PVE Cluster Node/CN=$1.example.org" \
	-addext extendedKeyUsage=serverAuth -addext "subjectAltName=IP:127.0.0.1,DNS:localhost,DNS:$1,DNS:$1.example.org" |
	openssl x509 -req -CA "$0/ca.pem" -CAkey "$0/ca.key" -copy_extensions copy -days 90 -out "nodes/$1/pve-ssl.pem"`

// As Proxmox's firewall does within a cluster, this lets in ssh and the migration ports.
const clusterFirewall = `add table inet firewall { chain in { type filter hook input priority 0; policy drop;
	iif lo accept; ct state established,related accept; tcp dport { 22, 60000-60050 } accept; }; }`

type cluster struct {
	t    *testing.T
	a, b *host
	ssh  lab.SSH
}

// newCluster sets each node's daemon up as the docs say.
func newCluster(t *testing.T) cluster {
	a, b := newHosts(t)
	c := cluster{t, a, b, lab.NewSSH(t)}
	lab.Run(t, lab.NeedProgram(t, "openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "90",
		"-subj", "/CN=Proxmox Virtual Environment", "-keyout", a.dir+"/ca.key", "-out", a.dir+"/ca.pem")
	for _, h := range []*host{a, b} {
		h.run("mkdir", "-p", "/etc/pve/nodes/"+h.name, "/run/qemu-server")
		h.run("sh", "-ec", issueNodeCertificate, h.dir, h.name)
		h.run("nft", clusterFirewall)
		h.knowsMembers(a, b)
		h.write("/etc/qrdma/qrdma.yaml", "redirect: true\n")
		c.ssh.Serve(h.prefix(), "0.0.0.0")
		h.serve()
	}
	return c
}

func (h *host) knowsMembers(members ...*host) {
	nodes := `"later": { "id": 9, "online": 0}`
	for i, m := range members {
		nodes += fmt.Sprintf(",\n  %q: { \"id\": %d, \"online\": 1, \"ip\": %q}", m.name, i+1, m.ip)
	}
	h.write("/etc/pve/.next", fmt.Sprintf("{\n\"nodename\": %q,\n\"version\": 4,\n\"cluster\": { \"name\": \"lab\", \"quorate\": 1 },\n\"nodelist\": {\n%s\n}\n}\n", h.name, nodes))
	h.run("mv", "/etc/pve/.next", "/etc/pve/.members")
}

// vm is a guest on its way from one node to the other.
type vm struct {
	cluster
	id         string
	node, peer *host
	from, to   *lab.VM
	disk       []byte // nil on shared storage
	tunnel     *lab.Process
	// uri is where the memory goes, and server where the disk does.
	uri    string
	server lab.Args
}

// The hosts share their processes, so the VMs of all tests differ.
var lastVMID atomic.Int32

func (c cluster) boot(disk []byte) *vm {
	v := &vm{cluster: c, id: strconv.Itoa(100 + int(lastVMID.Add(1))), node: c.a, peer: c.b, disk: disk}
	v.from = v.guest(c.a, disk).Boot(c.t)
	return v
}

func (v *vm) guest(h *host, disk []byte) lab.Guest {
	g := h.small("-name", "web,debug-threads=on", "-pidfile", "/var/run/qemu-server/"+v.id+".pid")
	if v.disk != nil {
		g.Args = append(g.Args, h.disk(disk)...)
	}
	return g
}

func (v *vm) sockets() []string {
	paths := []string{"/run/qemu-server/" + v.id + ".migrate"}
	if v.disk != nil {
		paths = append(paths, "/run/qemu-server/"+v.id+"_nbd.migrate")
	}
	return paths
}

// prepare starts the VM on the other node, and then the tunnel to that.
func (v *vm) prepare(secure bool) {
	var forwards []string
	ip, sockets := v.peer.migrationIP, v.sockets()
	if secure {
		v.uri = "unix:" + sockets[0]
		v.to = v.guest(v.peer, nil).Start(v.t, "-incoming", v.uri, "-S")
		for _, path := range sockets {
			forwards = append(forwards, "-L", path+":"+path)
			_ = os.Remove(v.node.path(path))
		}
	} else {
		v.uri = "tcp:" + ip + ":60000"
		v.to = v.guest(v.peer, nil).Await(v.t)
		v.to.Do("migrate-incoming", lab.Args{"uri": v.uri})
	}
	if v.disk != nil && secure {
		v.server = lab.Args{"type": "unix", "path": sockets[1]}
		export(v.to, lab.Args{"type": "unix", "data": lab.Args{"path": sockets[1]}}, "drive-scsi0")
	} else if v.disk != nil {
		v.server = inet(ip, "60001")
		exportOnPort(v.to, ip, "60001", "drive-scsi0")
	}
	v.to.Enable(lab.ProxmoxCapabilities...)
	v.tunnel = v.node.start(slices.Concat(v.ssh.Command(), []string{"-e", "none", "-o", "HostKeyAlias=" + v.peer.name, "root@" + ip, "-o ExitOnForwardFailure=yes"},
		forwards, []string{"echo tunnel online >&2; exec sleep infinity"})...)
	v.tunnel.AwaitLog("tunnel online")
}

// begin copies the disk, and then starts the migration.
func (v *vm) begin() {
	if v.disk != nil {
		lab.Check(v.t, mirror(v.t, v.from, v.server, "drive-scsi0"))
	}
	v.from.Enable(lab.ProxmoxCapabilities...)
	v.from.Do("migrate", lab.Args{"uri": v.uri})
}

// end goes by the source's status alone. After "completed", it stops the source whatever has become of the destination.
func (v *vm) end() (moved bool) {
	var info lab.MigrationInfo
	lab.Eventually(v.t, "the migration to end", func() bool {
		info = v.from.Migration()
		return info.Ended()
	})
	if moved = info.Status == "completed"; moved {
		if v.disk != nil {
			endMirror(v.t, v.from)
			v.to.Do("nbd-server-stop", nil)
			v.peer.hasDisk(v.disk)
		}
		lab.Arrived(v.t, v.from, v.to)
	} else {
		v.to.Kill()
		v.from.AwaitRunning()
	}
	v.tunnel.Kill()
	for _, h := range []*host{v.node, v.peer} {
		h.run(append([]string{"rm", "-f"}, v.sockets()...)...)
	}
	if moved {
		v.node, v.peer, v.from = v.peer, v.node, v.to
	}
	return moved
}

func (v *vm) migrate(secure bool) (moved bool) {
	v.prepare(secure)
	v.begin()
	return v.end()
}
