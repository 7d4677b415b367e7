package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/qrdma/qrdma-proxy/internal/host/pve"
)

// onNode makes this host a node of Proxmox VE, whose .members has a text unless that is empty.
func onNode(t *testing.T, members string) {
	usual := pve.Dir
	t.Cleanup(func() { pve.Dir = usual })
	if pve.Dir = t.TempDir(); members != "" {
		same(t, os.WriteFile(filepath.Join(pve.Dir, ".members"), []byte(members), 0o644), nil)
	}
}

const threeNodes = `{"nodename": "pve2", "version": 7, "cluster": {"name": "c", "quorate": 1}, "nodelist": {
	"pve2": {"id": 2, "online": 1, "ip": "192.0.2.2"}, "pve1": {"id": 1, "online": 1, "ip": "2001:db8::1"}, "pve3": {"id": 3, "online": 0}}}`

func TestAProxmoxNodeTakesItsSettingsFromTheCluster(t *testing.T) {
	onNode(t, threeNodes)
	c := given{file: "platform: Proxmox"}.mustLoad(t)
	same(t, []string{c.Platform, c.Name, c.Listen, c.RedirectPorts.String()}, []string{Proxmox, "pve2", "[::]:60050", "60000-60049"})
	same(t, c.Peers, []Peer{{Name: "pve1", Address: "[2001:db8::1]:60050"}, {Name: "pve2", Address: "192.0.2.2:60050"}, {Name: "pve3", Address: "pve3:60050"}})
	same(t, c.CertifiedAs(c.Peers[0]), "pve1")
	same(t, detectPlatform(), Proxmox)
}

func TestTheSettingsBeatTheCluster(t *testing.T) {
	onNode(t, threeNodes)
	c := given{file: "platform: proxmox\nlisten: '[::]:7'\ntls-dir: /pki"}.mustLoad(t)
	same(t, c.CertifiedAs(c.Peers[1])+" "+c.Peers[1].Port(), "192.0.2.2 7")
	c = given{file: "platform: proxmox\npeers: [pve1]"}.mustLoad(t)
	same(t, []string{c.Listen, c.Peers[0].Address}, []string{"[::]:49300", "pve1:49300"})
	same(t, given{file: "platform: libvirt"}.mustLoad(t), defaults())
}

func TestANodeThatIsAloneOrStillBootingHasNoPeers(t *testing.T) {
	for _, members := range []string{"", `{"nodename": "pve2", "version": 0}`} {
		onNode(t, members)
		same(t, len(given{file: "platform: proxmox"}.mustLoad(t).Peers), 0)
	}
	onNode(t, `{"nodename": `)
	_, err := given{file: "platform: proxmox"}.load(t)
	refused(t, err, ".members")
}

func TestPlainQEMUsHaveGanetisPort(t *testing.T) {
	same(t, given{file: "platform: qemu"}.mustLoad(t).RedirectPorts, Ports{8102, 8102})
}
