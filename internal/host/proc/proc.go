// Package proc finds the QEMU process behind a socket, and asks /proc about it.
package proc

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// PID is a process. 0 is one that is not known, and yields no facts.
type PID int

// Arguments returns the process's command line.
func (p PID) Arguments() []string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p))
	return strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
}

// IsQEMU says whether the program is named as QEMU's builds are. That tells QEMU
// from a relay in between; it is not authentication.
func (p PID) IsQEMU() bool {
	args := p.Arguments()
	name := filepath.Base(args[0])
	if strings.HasPrefix(name, "ld-") { // started through the dynamic loader
		return slices.ContainsFunc(args, func(arg string) bool { return strings.HasPrefix(filepath.Base(arg), "qemu-") })
	}
	return strings.Contains(name, "qemu") || strings.Contains(name, "kvm")
}

func (p PID) option(name string) (args []string, index int) {
	args = p.Arguments()
	return args, slices.IndexFunc(args, func(arg string) bool { return arg == "-"+name || arg == "--"+name })
}

// StartsPaused says whether QEMU has -S, and so runs no guest until it is told to.
func (p PID) StartsPaused() bool {
	_, i := p.option("S")
	return i > 0
}

// UUID returns QEMU's -uuid, or "".
func (p PID) UUID() string {
	if args, i := p.option("uuid"); i > 0 && i+1 < len(args) {
		return args[i+1]
	}
	return ""
}

// stat returns a process's state and parent.
func (p PID) stat() (state string, parent PID) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p))
	_, _ = fmt.Sscan(string(text[bytes.LastIndexByte(text, ')')+1:]), &state, &parent)
	return state, parent
}

// Alive says whether the process exists and has not exited.
func (p PID) Alive() bool {
	state, _ := p.stat()
	return state != "" && state != "Z" && state != "X"
}

// QEMUAncestor returns the nearest ancestor of this process that is a QEMU.
func QEMUAncestor() PID {
	p := PID(os.Getppid())
	for p > 1 && !p.IsQEMU() {
		_, p = p.stat()
	}
	if !p.IsQEMU() {
		return 0
	}
	return p
}

// PrivateDir makes a temporary folder that only this process and p can use.
func (p PID) PrivateDir() (string, error) {
	dir, err := os.MkdirTemp("", "qrdma-")
	if err != nil {
		return "", err
	}
	return dir, p.Give(dir)
}

// Give makes p's user the owner of a file, if this process is root.
func (p PID) Give(path string) error {
	info, err := os.Stat(fmt.Sprintf("/proc/%d/task", p))
	if err != nil || os.Geteuid() != 0 {
		return nil //nolint:nilerr // without a known owner, the file stays this user's
	}
	return os.Lchown(path, int(info.Sys().(*syscall.Stat_t).Uid), -1)
}

// BootID tells this running kernel from any other.
func BootID() string {
	text, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(text))
}
