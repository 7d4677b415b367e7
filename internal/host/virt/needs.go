package virt

import (
	"cmp"
	"path/filepath"
	"slices"

	"libvirt.org/go/libvirtxml"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Disk is one that the guest writes to, on a file, a device or a volume.
type Disk struct {
	// Target is its name in the domain, such as vda.
	Target string
	Image  rdmaproto.Need
	// Format is that of the image, such as raw or qcow2.
	Format string
	// Shareable means that other guests may use it at the same time.
	Shareable bool
}

// Needs is what a domain needs of the host that is to run it.
type Needs struct {
	// Disks can be copied, and Others must be there already.
	Disks  []Disk
	Others []rdmaproto.Need
	// Targets names all disks, those on the network and the read-only ones too.
	Targets []string
}

// NeedsOf reads a domain's XML.
func NeedsOf(description string) (n Needs, err error) {
	var d libvirtxml.Domain
	if err := d.Unmarshal(description); err != nil {
		return n, err
	}
	if d.OS != nil {
		n.add(rdmaproto.NeedFile, d.OS.Kernel, d.OS.Initrd, d.OS.DTB, orZero(d.OS.Loader).Path)
	}
	devices := orZero(d.Devices)
	for _, disk := range devices.Disks {
		n.addDisk(disk)
	}
	for _, nic := range devices.Interfaces {
		source := orZero(nic.Source)
		n.add(rdmaproto.NeedNetwork, orZero(source.Network).Network)
		n.add(rdmaproto.NeedInterface, orZero(source.Bridge).Bridge, orZero(source.Direct).Dev)
		n.add(rdmaproto.NeedFilter, orZero(nic.FilterRef).Filter)
	}
	for _, folder := range devices.Filesystems {
		n.add(rdmaproto.NeedFile, orZero(orZero(folder.Source).Mount).Dir)
	}
	for _, serial := range devices.Serials {
		if log := orZero(orZero(serial.Source).File).Path; log != "" {
			n.add(rdmaproto.NeedFile, filepath.Dir(log))
		}
	}
	return n, nil
}

// orZero reads an element that the XML may lack.
func orZero[T any](element *T) T { return *cmp.Or(element, new(T)) }

func (n *Needs) add(kind rdmaproto.NeedKind, names ...string) {
	for _, name := range names {
		if need := (rdmaproto.Need{Kind: kind, Name: name}); name != "" && !slices.Contains(n.Others, need) {
			n.Others = append(n.Others, need)
		}
	}
}

func (n *Needs) addDisk(disk libvirtxml.DomainDisk) {
	source, target := orZero(disk.Source), orZero(disk.Target).Dev
	n.Targets = append(n.Targets, target)
	switch image := imageOf(source); {
	case image.Name == "":
	case source.StartupPolicy == "optional" || source.StartupPolicy == "requisite": // a migration drops it if it is missing
	case disk.ReadOnly != nil:
		n.add(image.Kind, image.Name)
	default:
		n.Disks = append(n.Disks, Disk{Target: target, Image: image, Format: orZero(disk.Driver).Type, Shareable: disk.Shareable != nil})
	}
	for base := disk.BackingStore; base != nil; base = base.BackingStore {
		image := imageOf(orZero(base.Source))
		n.add(image.Kind, image.Name)
	}
	for _, auth := range []*libvirtxml.DomainDiskAuth{disk.Auth, orZero(source.Network).Auth} {
		n.add(rdmaproto.NeedSecret, orZero(orZero(auth).Secret).UUID)
	}
	for _, secret := range slices.Concat(orZero(disk.Encryption).Secrets, orZero(source.Encryption).Secrets) {
		n.add(rdmaproto.NeedSecret, secret.UUID)
	}
}

// imageOf returns a need without a name for a disk that is empty, or on the network.
func imageOf(source libvirtxml.DomainDiskSource) rdmaproto.Need {
	if volume := orZero(source.Volume); volume.Volume != "" {
		return rdmaproto.Need{Kind: rdmaproto.NeedVolume, Name: volume.Pool + "/" + volume.Volume}
	}
	return rdmaproto.Need{Kind: rdmaproto.NeedFile, Name: cmp.Or(orZero(source.File).File, orZero(source.Block).Dev, orZero(source.Dir).Dir)}
}
