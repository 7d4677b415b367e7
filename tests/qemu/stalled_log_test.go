package qemu_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// fullPipe returns the path of a pipe that is full, and that nobody reads.
func fullPipe(t *testing.T) string {
	path := filepath.Join(lab.TempDir(t, ""), "log")
	lab.Check(t, syscall.Mkfifo(path, 0o666))
	fd, err := syscall.Open(path, syscall.O_RDWR|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	lab.Check(t, err)
	t.Cleanup(func() { _ = syscall.Close(fd) })
	for err == nil {
		_, err = syscall.Write(fd, make([]byte, os.Getpagesize()))
	}
	return path
}

func TestALogThatNobodyReadsHoldsUpNothing(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		redirect string
		stdio    bool
	}{
		"send's standard error":   {redirect: "2>"},
		"both of send's outputs":  {redirect: "&>"},
		"that of send from stdio": {redirect: "2>", stdio: true},
	} {
		run(t, name, func(t *testing.T) {
			g, p := small(lab.Guest{}), lab.Proxies{}
			from, to := g.Boot(t), g.Await(t)
			receiver, address := p.StartReceiver(t, "--qmp", to.QMP)
			wire := lab.NewWire(t, address)
			wire.At(lab.Seal, wire.Reset)
			redirect := " " + c.redirect + fullPipe(t)
			if c.stdio {
				from.Do("migrate", lab.Args{"uri": "exec:exec " + strings.Join(p.Command("send", "--from", "stdio", "--peer", wire.Address), " ") + redirect})
				from.AwaitMigration("completed")
			} else {
				p.Prefix = []string{"bash", "-c", `exec "$@"` + redirect, "bash"}
				p.StartSender(t, wire.Address, "--qmp", from.QMP).Expect(0)
			}
			receiver.Expect(0, linkBack)
			lab.Arrived(t, from, to)
		})
	}
}
