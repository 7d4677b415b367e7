package bench

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// The ways to copy a disk, both encrypted.
var disksByDaemons, disksWithTLS = contender{name: "encrypted"}, contender{name: "qemu-tls"}

// copyDisk has each contender migrate a paused domain of next to no memory, with a disk of noise, to a blank image.
func (s scene) copyDisk(b *testing.B) results {
	const image = "/dev/shm/disk" // each host has its own, and no device is measured
	f := newFleet(b, s.link)
	for _, host := range f.hosts {
		lab.Run(f, append(f.command(host, "sh -ec"), fmt.Sprintf("cp %s/pki/host%s/* /etc/libvirt/pki; chmod a+r /etc/libvirt/pki/*", f.dir, host))...)
	}
	lab.Run(f, f.command("a", "dd if=/dev/urandom of=%s bs=1M count=%d", image, s.guest.disk/mib)...)
	lab.Check(f, os.WriteFile(f.dir+"/disk.xml", fmt.Appendf(nil, `<domain type='qemu'>
  <name>disk</name><memory unit='MiB'>4</memory><os><type arch='x86_64' machine='pc'>hvm</type></os>
  <features><tcg><tb-cache unit='MiB'>16</tb-cache></tcg></features>
  <devices><controller type='usb' model='none'/><memballoon model='none'/>
    <disk type='file'><driver type='raw'/><source file='%s'/><target dev='vda' bus='virtio'/></disk></devices>
</domain>`, image), 0o644))
	want := lab.Run(f, f.command("a", "cksum %s", image)...)

	results := results{}
	for round := range *rounds {
		for i := range s.contenders {
			c := s.contenders[(round+i)%len(s.contenders)]
			// The image keeps its pages, or else the time is mostly what the kernel takes to find new ones.
			lab.Run(f, f.command("b", "dd if=/dev/zero of=%s bs=1M count=%d conv=notrunc", image, s.guest.disk/mib)...)
			lab.Run(f, f.command("a", "virsh create --paused %s/disk.xml", f.dir)...)
			command := f.command("a", "virsh migrate --live --copy-storage-all disk qemu+tcp://hostb/system")
			var took time.Duration
			if c.name == disksWithTLS.name {
				took = f.timed(slices.Concat(command, []string{"--tls"}))
			} else {
				took = f.throughDaemons(command)
			}
			results[c.name] = append(results[c.name], sample{totalTime: took.Seconds()})
			lab.Run(f, f.command("b", "virsh destroy disk")...)
			if got := lab.Run(f, f.command("b", "cksum %s", image)...); got != want {
				b.Fatalf("after %s, the disk's checksum is %s, not %s", c.name, got, want)
			}
		}
	}
	return results
}
