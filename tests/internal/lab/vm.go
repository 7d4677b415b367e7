package lab

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
)

// Busy is the usual load of the tiny guest.
var Busy = testguest.Load{Hot: 2 * MiB, Rate: 32 * MiB, Cold: 16 * MiB}

// Restless is a load that keeps a migration going for as long as Prolong says.
var Restless = testguest.Load{Hot: 4 * MiB, Rate: 32 * MiB, Cold: 4 * MiB}

// The usual values of a guest's Backend.
const (
	Shared  = "memory-backend-memfd,share=on"
	Private = "memory-backend-ram"
	// PrivateFile is memory that the proxies relay.
	PrivateFile = "memory-backend-file,share=off,mem-path={dir}/ram"
)

// Guest describes a virtual machine. The zero value is the tiny guest, busy in
// 64 MiB of shared memory, on QEMU 10.0.
type Guest struct {
	QEMU    string // "7.2", "10.0" or "11.1"
	Arch    string
	Machine string
	Size    int
	// Backend is the -object for RAM, without id and size. "none" leaves that to Args.
	Backend string
	Load    testguest.Load
	// Linux runs Debian's kernel in place of the tiny guest.
	Linux bool
	// Work runs one of the loads of tests/lab/real-guest.py in its place, which needs 1 GiB.
	Work string
	// Args are more options. In them and in Backend, {dir} is the VM's own folder on tmpfs.
	Args []string
	// Prefix is a command that runs QEMU.
	Prefix []string

	accel string // "" for TCG
}

// UnderKVM returns the guest with that value of -accel. Not every machine has KVM, so without it the test is skipped, in CI too.
func (g Guest) UnderKVM(t testing.TB, accel string) Guest {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	defer cancel()
	if err := testguest.TryKVM(ctx, Emulator(t, g.release(), "x86_64"), accel, TempDir(t, "")); err != nil {
		t.Skipf("needs -accel %s: %v", accel, err)
	}
	g.accel = accel
	return g
}

func (g Guest) release() string { return cmp.Or(g.QEMU, "10.0") }

// VM is a QEMU.
type VM struct {
	*Process
	*monitor
	Guest Guest
	Dir   string
	// QMP is the socket for a proxy. The VM's own methods use another.
	QMP string
}

// Start starts a QEMU for the guest, with more options. It refuses to run a guest whose
// writes QEMU would lose.
func (g Guest) Start(t testing.TB, more ...string) *VM {
	t.Helper()
	vm := &VM{Guest: g, Dir: TempDir(t, "/dev/shm")}
	vm.QMP = vm.Path("proxy.qmp")
	size := cmp.Or(g.Size, 64*MiB+OddSize)
	args := []string{"-machine", cmp.Or(g.Machine, "pc-i440fx-7.2"), "-accel", cmp.Or(g.accel, "tcg,tb-size=64"), "-m", fmt.Sprint(size, "B"),
		"-nodefaults", "-display", "none", "-serial", "file:{dir}/serial",
		"-qmp", "unix:{dir}/proxy.qmp,server=on,wait=off", "-qmp", "unix:{dir}/test.qmp,server=on,wait=off"}
	if g.Backend != "none" {
		args = append(args, "-machine", "memory-backend=ram", "-object", fmt.Sprintf("%s,id=ram,size=%d", cmp.Or(g.Backend, Shared), size))
	}
	if g.Linux || g.Work != "" {
		kernel, initrd := Item(t, "linux-guest"), Item(t, "linux-guest")
		if g.Work != "" {
			initrd = Item(t, "real-guest")
		}
		// On a busy host, the kernel's check of its timer fails, and it hangs as it boots.
		args = append(args, "-kernel", kernel+"/vmlinuz", "-initrd", initrd+"/initrd", "-serial", "file:{dir}/console",
			"-append", "console=ttyS1 quiet panic=-1 mitigations=off no_timer_check memhp_default_state=online_movable work="+g.Work, "-no-reboot")
	} else if g.Arch == "" {
		Check(t, os.WriteFile(vm.Path("bios"), cmp.Or(g.Load, Busy).Image(), 0o644))
		args = append(args, "-bios", "{dir}/bios")
	}
	command := slices.Concat(g.Prefix, []string{Emulator(t, g.release(), cmp.Or(g.Arch, "x86_64"))}, args, g.Args, more)
	for i := range command {
		command[i] = strings.ReplaceAll(command[i], "{dir}", vm.Dir)
	}
	vm.Process = StartCmd(t, exec.Command(command[0], command[1:]...))
	Eventually(t, "QEMU to start", func() bool {
		conn, err := net.Dial("unix", vm.Path("test.qmp"))
		if err == nil {
			vm.monitor = newMonitor(conn)
			t.Cleanup(func() { _ = conn.Close() })
		} else if vm.Exited() {
			t.Fatal("QEMU did not start")
		}
		return err == nil
	})
	vm.Do("qmp_capabilities", Args{"enable": []string{"oob"}})
	if !slices.Contains(command, "-S") {
		vm.refuseUntrackedWrites()
	}
	return vm
}

// Boot starts the guest, and waits for it to run.
func (g Guest) Boot(t testing.TB) *VM {
	t.Helper()
	vm := g.Start(t)
	vm.AwaitRunning()
	// A QEMU that has answered its monitor early also announces its first start, which is no resumption.
	vm.State()
	vm.forget("RESUME")
	return vm
}

// Emulator returns the program of a QEMU release.
func Emulator(t testing.TB, release, arch string) string {
	t.Helper()
	item := "qemu-" + release
	if arch != "x86_64" && arch != "aarch64" {
		item += "-more"
	}
	return filepath.Join(Item(t, item), "bin/qemu-system-"+arch)
}

// Path returns a path in the VM's folder.
func (vm *VM) Path(name string) string { return filepath.Join(vm.Dir, name) }

// Try runs a QMP command.
func (vm *VM) Try(command string, arguments Args, result any) error {
	return vm.call(command, arguments, result)
}

// Do runs a QMP command that must succeed.
func (vm *VM) Do(command string, arguments Args) {
	vm.t.Helper()
	if command == "cont" {
		vm.refuseUntrackedWrites()
	}
	Check(vm.t, vm.call(command, arguments, nil))
}

// DoOutOfBand is Do for a QEMU whose main loop may be stuck.
func (vm *VM) DoOutOfBand(command string, arguments Args) {
	vm.t.Helper()
	Check(vm.t, vm.send("exec-oob", command, arguments, nil))
}

// Human runs a command of the human monitor.
func (vm *VM) Human(line string) (output string) {
	vm.t.Helper()
	Check(vm.t, vm.call("human-monitor-command", Args{"command-line": line}, &output))
	return output
}

// Enable turns migration capabilities on.
func (vm *VM) Enable(capabilities ...string) {
	vm.t.Helper()
	vm.SetCapabilities(true, capabilities...)
}

// ProxmoxCapabilities are those that Proxmox VE turns on. They leave QEMU one channel, and no return path.
var ProxmoxCapabilities = []string{"auto-converge", "xbzrle", "dirty-bitmaps"}

// SetCapabilities turns migration capabilities on or off.
func (vm *VM) SetCapabilities(state bool, capabilities ...string) {
	vm.t.Helper()
	list := []Args{}
	for _, name := range capabilities {
		list = append(list, Args{"capability": name, "state": state})
	}
	vm.Do("migrate-set-capabilities", Args{"capabilities": list})
}

// Set sets migration parameters.
func (vm *VM) Set(parameters Args) { vm.t.Helper(); vm.Do("migrate-set-parameters", parameters) }

// Prolong keeps the migration of a Restless guest from converging. QEMU sends in
// bursts of 100 ms, and would catch up with the guest if a pass fitted in one.
func (vm *VM) Prolong() {
	vm.t.Helper()
	vm.Set(Args{"downtime-limit": 1, "max-bandwidth": 8 * MiB})
}

// Converge ends Prolong. Any goroutine may call it.
func (vm *VM) Converge() {
	_ = vm.Try("migrate-set-parameters", Args{"downtime-limit": 2000, "max-bandwidth": 1024 * MiB}, nil) // QEMU may have been killed
}

// AwaitPass waits for the migration to reach a pass with the guest still running.
func (vm *VM) AwaitPass(pass int) {
	vm.t.Helper()
	Eventually(vm.t, fmt.Sprint("pass ", pass), func() bool {
		info := vm.Migration()
		if info.Ended() {
			vm.t.Fatalf("the migration is %s before pass %d", info.Status, pass)
		}
		return info.RAM.Pass >= pass
	})
}

// State returns the run state, or "gone".
func (vm *VM) State() string {
	var reply struct{ Status string }
	if vm.call("query-status", nil, &reply) != nil {
		return "gone"
	}
	return reply.Status
}

// AwaitState waits for a run state.
func (vm *VM) AwaitState(state string) {
	vm.t.Helper()
	Eventually(vm.t, "the guest to be "+state, func() bool { return vm.State() == state })
}

// MigrationInfo is part of the reply to query-migrate.
type MigrationInfo struct {
	Status string
	Error  string `json:"error-desc"`
	RAM    struct {
		Transferred uint64
		Pass        int `json:"dirty-sync-count"`
	}
	XBZRLE   struct{ Pages int } `json:"xbzrle-cache"`
	Throttle int                 `json:"cpu-throttle-percentage"`
}

// Ended says whether the migration is over, for better or worse.
func (i MigrationInfo) Ended() bool {
	return i.Status == "completed" || i.Status == "failed" || i.Status == "cancelled"
}

// Migration returns the state of the migration.
func (vm *VM) Migration() (info MigrationInfo) {
	vm.t.Helper()
	Check(vm.t, vm.call("query-migrate", nil, &info))
	return info
}

// AwaitMigration waits for the migration to have a status.
func (vm *VM) AwaitMigration(status string) {
	vm.t.Helper()
	Eventually(vm.t, "the migration to be "+status, func() bool {
		info := vm.Migration()
		if info.Status == "failed" && status != "failed" {
			vm.t.Fatal("the migration failed: " + info.Error)
		}
		return info.Status == status
	})
}

// AwaitRunning waits until the guest has checked all the memory that it watches.
func (vm *VM) AwaitRunning() {
	vm.t.Helper()
	patience := Patience
	// These need many seconds of a processor that others may be using. A nested KVM emulates each instruction of the BIOS.
	if vm.Guest.Linux || vm.Guest.Work != "" || vm.Guest.accel != "" {
		patience *= 5
	}
	awaitGuest(vm.t, vm.Path("serial"), patience)
}

// AwaitGuest is AwaitRunning for a guest whose serial port goes to a file.
func AwaitGuest(t testing.TB, serial string) {
	t.Helper()
	awaitGuest(t, serial, Patience)
}

func awaitGuest(t testing.TB, serial string, patience time.Duration) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	Check(t, testguest.AwaitSweeps(ctx, serial, 2))
}
