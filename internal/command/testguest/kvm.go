package testguest

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
)

// TryKVM says why a QEMU cannot run the guest with that value of -accel, or returns nil. A nested KVM
// may open and then fail on some instruction, so only the guest's own sweeps tell. It leaves files in dir.
func TryKVM(ctx context.Context, program, accel, dir string) error {
	if _, err := os.Stat("/dev/kvm"); err != nil {
		return err
	}
	bios, serial := filepath.Join(dir, "trial.bios"), filepath.Join(dir, "trial.serial")
	if err := os.WriteFile(bios, Load{}.Image(), 0o600); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	qemu := exec.CommandContext(ctx, program, "-machine", "pc", "-accel", accel, "-m", "8", "-nodefaults", "-display", "none",
		"-bios", filepath.Base(bios), "-serial", "file:"+filepath.Base(serial))
	qemu.Dir, qemu.SysProcAttr = dir, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	swept := make(chan error, 1)
	go func() {
		swept <- AwaitSweeps(ctx, serial, 2)
		stop()
	}()
	output, exit := qemu.CombinedOutput()
	stop()
	if err := <-swept; err != nil {
		return fmt.Errorf("the guest does not run under KVM: %s", cmp.Or(string(bytes.TrimSpace(output)), fmt.Sprint(exit)))
	}
	return nil
}
