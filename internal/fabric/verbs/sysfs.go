//go:build cgo

package verbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/qrdma/qrdma-proxy/internal/fabric/numa"
)

const sysfs = "/sys/class/infiniband"

// Names implements [Library].
func (System) Names() (names []string, err error) {
	entries, err := os.ReadDir(sysfs)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return names, err
}

func readPort(device string, port int, file string) string {
	text, _ := os.ReadFile(filepath.Join(sysfs, device, "ports", fmt.Sprint(port), file)) // not every kind has each file
	return strings.TrimSpace(string(text))
}

// rateOf reads a text such as "100 Gb/sec (4X EDR)". The kernel knows speeds that an older
// libibverbs does not.
func rateOf(device string, port int) uint64 {
	var gigabits float64
	_, _ = fmt.Sscan(readPort(device, port, "rate"), &gigabits)
	return uint64(gigabits * 1e9 / 8)
}

// nodeOf also asks the port's interface, since a software device has no node of its own.
func nodeOf(device string, port int) numa.Node {
	return numa.Of(filepath.Join(sysfs, device, "device"), filepath.Join("/sys/class/net", readPort(device, port, "gid_attrs/ndevs/0"), "device"))
}
