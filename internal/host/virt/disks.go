package virt

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"

	"github.com/digitalocean/go-libvirt"
	"libvirt.org/go/libvirtxml"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// firstSafeQEMU is the first major release that can inactivate a disk twice.
const firstSafeQEMU = 10

// AbortsIfMigrated says whether a migration would make the named domain's QEMU abort.
//
// libvirt has an incoming QEMU leave its disks inactive until the guest runs. A
// migration inactivates them again, which fails an assertion before QEMU 10.0. libvirt
// gives such a domain the same state as one that was paused after it had run, so only
// QEMU's locks on its images tell the two apart. Without that evidence, the answer is no.
func (h Host) AbortsIfMigrated(ctx context.Context, name string) (bool, error) {
	var description libvirtxml.Domain
	var installed uint64
	err := h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		text, err := l.DomainGetXMLDesc(domain, 0)
		if err != nil {
			return err
		}
		installed, _ = l.ConnectGetVersion() // it fails on a host that lacks the default emulator
		return description.Unmarshal(text)
	})
	if err != nil || description.Devices == nil || !slices.ContainsFunc(description.Devices.Disks, isLockedWhenActive) {
		return false, err
	}
	major := loggedQEMU(name)
	if major == 0 {
		major = int(installed / 1e6)
	}
	if major == 0 || major >= firstSafeQEMU {
		return false, nil
	}
	domain, err := h.Domain(ctx, description.UUID)
	if err != nil || domain.Running {
		return false, err
	}
	active, err := hasActiveImage(domain.PID)
	return err == nil && !active, err
}

// isLockedWhenActive says whether a disk is a local image that QEMU writes to, or keeps
// others from writing to.
func isLockedWhenActive(disk libvirtxml.DomainDisk) bool {
	source := disk.Source
	if source == nil || disk.ReadOnly != nil && disk.Shareable != nil {
		return false
	}
	isFile := source.File != nil && source.File.File != ""
	isDevice := source.Block != nil && source.Block.Dev != ""
	return isFile || isDevice
}

var startLine = regexp.MustCompile(`starting up libvirt version: .*qemu version: (\d+)\.`)

// loggedQEMU returns the major release that the domain was last started with, or 0 if
// its log has been rotated. The installed QEMU may be another by now.
func loggedQEMU(name string) (major int) {
	log, _ := os.ReadFile(filepath.Join("/var/log/libvirt/qemu", name+".log"))
	for _, match := range startLine.FindAllSubmatch(log, -1) {
		major, _ = strconv.Atoi(string(match[1]))
	}
	return major
}

// lockLine has the first and last byte of a lock in /proc/PID/fdinfo, which procfs does not parse.
var lockLine = regexp.MustCompile(`(?m)^lock:.* (\d+) (\d+)$`)

// hasActiveImage says whether QEMU holds a lock that it drops while an image is inactive.
func hasActiveImage(qemu proc.PID) (bool, error) {
	// QEMU locks one byte of an image to write to it, and another to keep others from that.
	const writes, forbidsWrites = 101, 201
	dir := fmt.Sprintf("/proc/%d/fdinfo", qemu)
	descriptors, err := os.ReadDir(dir)
	if err != nil {
		return false, err
	}
	for _, descriptor := range descriptors {
		info, err := os.ReadFile(filepath.Join(dir, descriptor.Name()))
		if err != nil && !os.IsNotExist(err) {
			return false, err
		}
		for _, lock := range lockLine.FindAllSubmatch(info, -1) {
			first, _ := strconv.Atoi(string(lock[1]))
			last, _ := strconv.Atoi(string(lock[2]))
			covers := func(offset int) bool { return first <= offset && offset <= last }
			if covers(writes) || covers(forbidsWrites) {
				return true, nil
			}
		}
	}
	return false, nil
}
