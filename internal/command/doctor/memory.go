package doctor

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

// memory says who will write a domain's pages at the destination. A NIC does so only
// where neither host requires encryption.
func (f *Findings) memory(c *config.Config, m virt.Memory) {
	check, size := "domain "+m.Domain, humanize.IBytes(m.Size)
	writer := "a NIC can write"
	if c.RequireEncryption || c.Transport == session.TCP {
		writer = "the destination daemon writes"
	}
	switch {
	case m.PrivateFile:
		f.add(check, Warn, "its memory is not shared, but a private mapping of a file, so it is relayed and gains nothing",
			"remove <source> and <access> from its <memoryBacking>, and memAccess from its cells, or else set <access mode='shared'/>; then start it anew")
	case !m.Shared:
		f.ok(check, "%s of private memory, which the destination daemon writes", size)
	case m.Constrained && !m.Immediate:
		f.add(check, Warn, "it has memory limits or NUMA binding, and shared pages that the daemon touches first are charged to the daemon",
			"add <allocation mode='immediate'/> to its <memoryBacking>")
	case m.HugePages:
		f.ok(check, "%s of shared memory in huge pages, which %s", size, writer)
	default:
		f.ok(check, "%s of shared memory, which %s; it gets no KSM, and no transparent huge pages unless shmem_enabled allows them", size, writer)
	}
}

// rightToWrite judges the daemon, or this process if none answers. It says nothing
// where the capabilities cannot be read, and it cannot see what AppArmor or SELinux forbid.
func (f *Findings) rightToWrite(c *config.Config) {
	who, pid := "the daemon", int(proc.UnixListener(filepath.Join(c.SocketDir, "control.sock")))
	if pid == 0 {
		who, pid = "this process", os.Getpid()
	}
	process, err := procfs.NewProc(pid)
	if err != nil {
		return
	}
	status, err := process.NewStatus()
	if err != nil {
		return
	}
	scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope") // a kernel without Yama has none
	f.rightToTrace(who, status.CapEff&(1<<unix.CAP_SYS_PTRACE) != 0, strings.TrimSpace(string(scope)))
}

// rightToTrace takes whether a process has CAP_SYS_PTRACE, and Yama's ptrace_scope.
func (f *Findings) rightToTrace(who string, capable bool, scope string) {
	const check, remedy = "private memory", "run the proxy as root or with CAP_SYS_PTRACE, as the packaged service does"
	switch {
	case scope == "3":
		f.add(check, Warn, "kernel.yama.ptrace_scope is 3, so no process may write to a QEMU, and private memory that arrives here is relayed",
			"set it to 2 or less, which takes a reboot")
	case capable:
		f.ok(check, "%s may write QEMU's memory", who)
	case scope == "1" || scope == "2":
		f.add(check, Warn, who+" lacks CAP_SYS_PTRACE, which Yama requires, so private memory that arrives here is relayed", remedy)
	default:
		f.add(check, Warn, who+" lacks CAP_SYS_PTRACE, so it may write only to QEMUs of its own user", remedy)
	}
}
