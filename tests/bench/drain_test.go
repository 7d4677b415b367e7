package bench

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The ways to empty a host.
var evacuate, virshLoop = contender{name: "evacuate"}, contender{name: "virsh-loop"}

// fleet is the two hosts of tests/lab/hosts, and the paused real guests on the first of them.
type fleet struct {
	testing.TB
	dir     string
	hosts   [2]string
	domains []string
}

// drain has each contender move all guests to the other host, from which the next one starts.
func (s scene) drain(b *testing.B) results {
	f := newFleet(b, s.link)
	f.populate(s.guest)
	want := f.checksums()
	results := results{}
	for round := range *rounds {
		for i := range s.contenders {
			c := s.contenders[(round+i)%len(s.contenders)]
			move := f.loopOverVirsh
			if c.name == evacuate.name {
				move = f.evacuate
			}
			results[c.name] = append(results[c.name], sample{totalTime: move().Seconds()})
			slices.Reverse(f.hosts[:])
			if got := f.checksums(); !slices.Equal(got, want) {
				b.Fatalf("after %s, the RAM's checksums are %x, not %x", c.name, got, want)
			}
		}
	}
	return results
}

func newFleet(t testing.TB, kind linkKind) *fleet {
	lab.NeedRoot(t)
	f := &fleet{TB: t, dir: lab.TempDir(t, ""), hosts: [2]string{"a", "b"}}
	lab.Run(t, f.script("up")...)
	t.Cleanup(func() { lab.Run(t, f.script("down")...) })
	lab.Run(t, lab.Binary, "certs", "--out", f.dir+"/pki", "hosta", "hostb")
	for _, host := range f.hosts {
		if kind != loopback {
			kind.shape(t, f.script("exec", host))
		}
	}
	return f
}

func (f *fleet) script(arguments ...string) []string {
	return append([]string{"env", "LAB_HOSTS_DIR=" + f.dir + "/hosts", lab.Script("hosts")}, arguments...)
}

// command runs a command line on a host.
func (f *fleet) command(host, format string, arguments ...any) []string {
	return append(f.script("exec", host), strings.Fields(fmt.Sprintf(format, arguments...))...)
}

// path leads from outside to a file of the host that has the guests.
func (f *fleet) path(inside string) string {
	return "/proc/" + f.firstWord(f.dir+"/hosts/host"+f.hosts[0]+"/pid") + "/root" + inside
}

func (f *fleet) firstWord(file string) string {
	text, err := os.ReadFile(file)
	lab.Check(f, err)
	return strings.Fields(string(text))[0]
}

// populate boots one guest, which takes a minute, and restores it under several names.
func (f *fleet) populate(g guest) {
	const uuid, serial = "00000000-0000-4000-8000-00000000000", "/var/log/libvirt/real0.serial"
	lab.Run(f, "install", "-m", "644", "-t", f.dir, lab.Item(f, "linux-guest")+"/vmlinuz", lab.Item(f, "real-guest")+"/initrd")
	lab.Check(f, os.WriteFile(f.dir+"/real.xml", fmt.Appendf(nil, `<domain type='qemu'>
  <name>real0</name><uuid>%s0</uuid><memory unit='B'>%d</memory>
  <os><type arch='x86_64' machine='pc'>hvm</type><kernel>%s/vmlinuz</kernel><initrd>%[3]s/initrd</initrd>
    <cmdline>quiet mitigations=off no_timer_check work=%s</cmdline></os>
  <features><acpi/><tcg><tb-cache unit='MiB'>64</tb-cache></tcg></features>
  <devices><controller type='usb' model='none'/><memballoon model='none'/><serial type='file'><source path='%s'/></serial></devices>
  <seclabel type='static' model='dac' relabel='no'><label>+0:+0</label></seclabel>
</domain>`, uuid, g.size, f.dir, g.work, serial), 0o644))
	lab.Run(f, f.command("a", "virsh create %s/real.xml", f.dir)...)
	ready := f.command("a", "sh -c")
	if lab.Start(f, append(ready, "until grep -q '[.][.]$' "+serial+"; do sleep 1; done")...).WaitFor(10*lab.Patience) != 0 {
		f.Fatal("the guest has not started")
	}
	saved := f.dir + "/saved"
	lab.Run(f, f.command("a", "virsh save real0 %s", saved)...)
	image, err := os.OpenFile(saved, os.O_RDWR, 0)
	lab.Check(f, err)
	defer image.Close()
	head := make([]byte, 16<<10) // it has the domain's XML, in which libvirt lets nobody change these two
	_, err = io.ReadFull(image, head)
	lab.Check(f, err)
	for i := range g.copies {
		name := fmt.Sprint("real", i)
		_, err := image.WriteAt(bytes.ReplaceAll(bytes.ReplaceAll(head, []byte("real0"), []byte(name)), []byte(uuid+"0"), fmt.Append(nil, uuid, i)), 0)
		lab.Check(f, err)
		lab.Run(f, f.command("a", "virsh restore --paused %s", saved)...)
		f.domains = append(f.domains, name)
	}
}

// checksums reads each guest's RAM, which is the one mapping of a GiB in its QEMU.
func (f *fleet) checksums() (sums []uint32) {
	for _, name := range f.domains {
		process := f.path("/proc/" + f.firstWord(f.path("/run/libvirt/qemu/"+name+".pid")))
		mappings, err := os.ReadFile(process + "/maps")
		lab.Check(f, err)
		var start, end int64
		for line := range strings.Lines(string(mappings)) {
			if _, _ = fmt.Sscanf(line, "%x-%x", &start, &end); end-start == gib {
				break
			}
		}
		memory, err := os.Open(process + "/mem")
		lab.Check(f, err)
		sum := crc32.NewIEEE()
		_, err = io.CopyN(sum, io.NewSectionReader(memory, start, end-start), gib)
		lab.Check(f, err)
		lab.Check(f, memory.Close())
		sums = append(sums, sum.Sum32())
	}
	return sums
}

func (f *fleet) loopOverVirsh() time.Duration {
	began := time.Now()
	for _, name := range f.domains {
		lab.Run(f, f.command(f.hosts[0], "virsh migrate --live --parallel %s qemu+tcp://host%s/system", name, f.hosts[1])...)
	}
	return time.Since(began)
}

func (f *fleet) evacuate() time.Duration {
	from, to := f.hosts[0], f.hosts[1]
	return f.throughDaemons(f.command(from, "%s evacuate host%s --only * --config %s --destination-uri qemu+tcp://host%[2]s/system", lab.Binary, to, f.settings(from)))
}

func (f *fleet) settings(host string) string { return fmt.Sprintf("%s/%s.yaml", f.dir, host) }

func (f *fleet) timed(command []string) time.Duration {
	began := time.Now()
	lab.Run(f, command...)
	return time.Since(began)
}

// throughDaemons times a command under daemons as the README sets them up, which run only meanwhile.
// Their guard goes with them, since it would reset the other contender's migrations.
func (f *fleet) throughDaemons(command []string) time.Duration {
	for _, host := range f.hosts {
		text := fmt.Sprintf("tls-dir: %s/pki/host%s\npeers: [hosta, hostb]\nredirect: true\n", f.dir, host)
		lab.Check(f, os.WriteFile(f.settings(host), []byte(text), 0o644))
		serve := "echo $$ >/run/daemon.pid; exec " + lab.Binary + " serve --config " + f.settings(host)
		daemon := lab.Start(f, append(f.command(host, "sh -c"), serve)...)
		daemon.AwaitLog("listening")
		defer lab.Run(f, f.command(host, "%s guard --lift --config %s", lab.Binary, f.settings(host))...)
		defer daemon.Expect(0, "migration completed")
		defer lab.Run(f, append(f.command(host, "sh -c"), "kill $(cat /run/daemon.pid)")...)
	}
	return f.timed(command)
}
