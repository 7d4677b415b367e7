package virt

import (
	"fmt"
	"net/url"
	"os"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

func TestTheNeedsOfADomain(t *testing.T) {
	needs, err := NeedsOf(`<domain><os><loader>/ovmf</loader><nvram>/moves</nvram></os><devices>
<disk type='file'><driver type='qcow2'/><source file='/top'/><backingStore type='file'><source file='/base'/><backingStore/></backingStore><target dev='vda'/></disk>
<disk type='volume'><source pool='p' volume='v'/><target dev='vdb'/><shareable/></disk>
<disk type='network'><source protocol='rbd' name='r'><auth><secret uuid='s'/></auth></source><target dev='vdc'/></disk>
<disk type='file' device='cdrom'><source file='/iso'/><target dev='sda'/><readonly/></disk>
<disk type='file' device='cdrom'><source file='/dropped' startupPolicy='optional'/><target dev='sdb'/><readonly/></disk>
<disk type='file' device='cdrom'><target dev='sdc'/><readonly/></disk>
<interface type='network'><source network='n'/><filterref filter='f'/></interface>
<interface type='bridge'><source bridge='br0'/></interface><interface type='direct'><source dev='br0'/></interface>
<serial type='file'><source path='/logs/console'/></serial></devices></domain>`)
	const want = "{[{vda {file /top} qcow2 false} {vdb {volume p/v}  true}] " +
		"[{file /ovmf} {file /base} {secret s} {file /iso} {network n} {network filter f} {interface br0} {file /logs}] [vda vdb vdc sda sdb sdc]}"
	if got := fmt.Sprint(needs); err != nil || got != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestTwoHostsShareADiskOnlyIfThatIsKnown(t *testing.T) {
	type supply = rdmaproto.Supply
	onNFS, local := supply{Storage: rdmaproto.SharedStorage, Inode: 7}, supply{Storage: "a:1", Inode: 7}
	for name, c := range map[string]struct {
		a, b        supply
		same, other bool
	}{
		"one file on NFS":               {onNFS, onNFS, true, false},
		"the host that exports it":      {local, onNFS, true, false},
		"two file servers":              {onNFS, supply{Storage: rdmaproto.SharedStorage, Inode: 8}, false, false},
		"hosts from one image":          {local, supply{Storage: "b:1", Inode: 7}, false, true},
		"one LUN":                       {supply{Storage: "naa.1"}, supply{Storage: "naa.1"}, true, false},
		"logical volumes of one name":   {supply{Storage: "LVM-1"}, supply{Storage: "LVM-2"}, false, true},
		"devices that have no identity": {supply{}, supply{}, false, false},
	} {
		if c.a.IsSame(c.b) != c.same || c.b.IsSame(c.a) != c.same || c.a.IsOther(c.b) != c.other {
			t.Errorf("%s: the same: %t, another: %t", name, c.a.IsSame(c.b), c.a.IsOther(c.b))
		}
	}
	dir := t.TempDir()
	if err := os.WriteFile(dir+"/wwid", []byte("naa.1\n"), 0o644); err != nil || deviceID(dir) != "naa.1" {
		t.Errorf("the device is %q, %v", deviceID(dir), err)
	}
}

func TestAnUntouchedGuestTakesRoom(t *testing.T) {
	for name, c := range map[string]struct {
		guest Memory
		want  uint64
	}{
		"private":       {Memory{Size: 20, Resident: 1}, 2},
		"shared":        {Memory{Size: 20, Resident: 20, Shared: true}, 4},
		"in huge pages": {Memory{Size: 20, Resident: 20, HugePages: true}, 21},
		"overcommitted": {Memory{Size: 40, Resident: 1}, 0},
	} {
		if room := roomFor([]Memory{c.guest}, 24, 21); room.Unpromised != c.want || room.Available != 21 {
			t.Errorf("%s: %+v", name, room)
		}
	}
}

func TestAURIStaysTextForSSH(t *testing.T) {
	uri, _ := url.Parse("qemu+ssh://admin@-oProxyCommand=x:2222/system?keyfile=/k&name=a'$(b)")
	const want = `[-T -e none -o BatchMode=yes -p 2222 -l admin -i /k -- -oProxyCommand=x virt-ssh-helper 'a'\''$(b)']`
	if got := fmt.Sprint(sshArguments(uri)); got != want {
		t.Errorf("got %s", got)
	}
}
