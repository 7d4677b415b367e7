package virt

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const zfsMagic = 0x2fc12fc1

// localFileSystems are those that only one kernel can have mounted.
var localFileSystems = []int64{unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.TMPFS_MAGIC, zfsMagic}

// fileSupply looks at a file as libvirt sees it. The daemon's unit hides /home, and has a /tmp of its own.
func (h Host) fileSupply(path string) (supply rdmaproto.Supply) {
	root, err := unix.Open(fmt.Sprintf("/proc/%d/root", h.Driver()), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return supply
	}
	defer unix.Close(root)
	// O_PATH opens no device and waits for no FIFO.
	file, err := unix.Openat2(root, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT})
	if err != nil {
		return rdmaproto.Supply{Missing: errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR)}
	}
	defer unix.Close(file)
	var info unix.Stat_t
	var system unix.Statfs_t
	if unix.Fstat(file, &info) != nil || unix.Fstatfs(file, &system) != nil {
		return supply
	}
	switch info.Mode & unix.S_IFMT {
	case unix.S_IFBLK:
		supply.Storage = deviceID(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(info.Rdev), unix.Minor(info.Rdev)))
	case unix.S_IFREG:
		supply.Storage, supply.Inode = rdmaproto.SharedStorage, info.Ino
		supply.Size, supply.VirtualSize = uint64(info.Size), virtualSize(fmt.Sprintf("/proc/self/fd/%d", file))
		if slices.Contains(localFileSystems, system.Type) {
			supply.Storage = fmt.Sprintf("%s:%d", proc.BootID(), info.Dev)
		}
	}
	return supply
}

// deviceID takes a block device's folder in sysfs. It returns the name that the device has on every
// host that sees it: that of a logical volume, a multipath map, an NVMe namespace or a SCSI unit.
func deviceID(dir string) string {
	for _, name := range []string{"dm/uuid", "wwid", "device/wwid"} {
		if id, _ := os.ReadFile(dir + "/" + name); len(bytes.TrimSpace(id)) > 0 {
			return string(bytes.TrimSpace(id))
		}
	}
	return ""
}

// virtualSize returns 0 unless a file begins as a qcow2 image does.
func virtualSize(path string) uint64 {
	const magic, sizeAt = "QFI\xfb", 24
	file, err := os.Open(path)
	if err != nil {
		return 0
	}
	defer file.Close()
	header := make([]byte, sizeAt+8)
	if _, err := io.ReadFull(file, header); err != nil || !bytes.HasPrefix(header, []byte(magic)) {
		return 0
	}
	return binary.BigEndian.Uint64(header[sizeAt:])
}
