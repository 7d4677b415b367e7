// Package proc finds the QEMU process behind a socket, and asks /proc about it.
package proc

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"

	"github.com/qrdma/qrdma-proxy/internal/advice"
)

// PID is a process. 0 is one that is not known, and yields no facts.
type PID int

// All returns the processes that there are, the youngest mostly last.
func All() []PID { return numbersIn[PID]("/proc") }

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
	return isQEMUName(name)
}

func isQEMUName(name string) bool {
	return name != "virtqemud" && (strings.Contains(name, "qemu") || strings.Contains(name, "kvm"))
}

func (p PID) option(name string) (args []string, index int) {
	args = p.Arguments()
	return args, slices.IndexFunc(args, func(arg string) bool { return arg == "-"+name || arg == "--"+name })
}

// Has says whether QEMU's command line has an option, which is named without its dash.
func (p PID) Has(option string) bool {
	_, i := p.option(option)
	return i > 0
}

// UUID returns QEMU's -uuid, or "".
func (p PID) UUID() string { return p.value("uuid") }

// RunsDomain says whether QEMU's -name is the one that libvirt gives the named domain.
func (p PID) RunsDomain(name string) bool {
	return strings.HasPrefix(p.value("name")+",", "guest="+strings.ReplaceAll(name, ",", ",,")+",")
}

func (p PID) value(option string) string {
	if args, i := p.option(option); i > 0 && i+1 < len(args) {
		return args[i+1]
	}
	return ""
}

func (p PID) proc() procfs.Proc {
	process, _ := procfs.NewProc(int(p)) // what is asked of one that has gone fails
	return process
}

// Resident returns the process's memory, swapped out or not, or 0 if that cannot be read.
func (p PID) Resident() uint64 {
	status, _ := p.proc().NewStatus()
	return status.VmRSS + status.VmSwap
}

// User returns the user as whom the process makes its sockets.
func (p PID) User() (uid uint32, known bool) {
	status, err := p.proc().NewStatus()
	const fileSystem = 3
	return uint32(status.UIDs[fileSystem]), err == nil
}

// QEMUAncestor returns the nearest ancestor of this process that is a QEMU.
func QEMUAncestor() PID {
	p := PID(os.Getppid())
	for p > 1 && !p.IsQEMU() {
		stat, _ := p.proc().Stat()
		p = PID(stat.PPID)
	}
	if !p.IsQEMU() {
		return 0
	}
	return p
}

// MaxSocketPath is the length of the longest path by which a unix socket can be bound or dialled.
const MaxSocketPath = len(syscall.RawSockaddrUnix{}.Path) - 1

// TempDirFor makes a temporary folder in which a socket of the given name can be used. The path is
// absolute, since QEMU has its own working folder. It is in TMPDIR, or in /tmp if that is too long.
func TempDirFor(prefix, socket string) (string, error) {
	const randomPart, shortParent = "4294967295", "/tmp"
	parent, err := filepath.Abs(os.TempDir())
	if err != nil {
		return "", err
	}
	remedy := "set TMPDIR to a folder that the proxy may write to"
	if excess := len(filepath.Join(parent, prefix+randomPart, socket)) - MaxSocketPath; excess > 0 {
		remedy += fmt.Sprintf(", with a path of at most %d bytes", len(parent)-excess)
		parent = shortParent
	}
	dir, err := os.MkdirTemp(parent, prefix)
	if err != nil {
		return "", advice.With(fmt.Errorf("make a folder for sockets: %w", err), "%s", remedy)
	}
	return dir, nil
}

// PrivateDir makes a temporary folder for the named socket, which only this process and p can use.
func (p PID) PrivateDir(socket string) (string, error) {
	dir, err := TempDirFor("qrdma-", socket)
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

// Shortage returns the true cause of err if this process is out of descriptors, and
// else nil. Such a failure would otherwise look like QEMU's.
func Shortage(err error) error {
	file, short := os.Open(os.DevNull)
	_ = file.Close()
	for _, cause := range []error{err, short} {
		if errors.Is(cause, syscall.EMFILE) || errors.Is(cause, syscall.ENFILE) {
			return fmt.Errorf("the proxy has run out of file descriptors (%w); raise its LimitNOFILE or ulimit -n, or use fewer channels", cause)
		}
	}
	return nil
}

// BootID tells this running kernel from any other.
func BootID() string {
	text, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(text))
}
