package cli

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// startUnlimited starts a command in dir, with no limit on its core files.
func startUnlimited(t *testing.T, dir string, command ...string) *lab.Process {
	cmd := exec.Command(lab.NeedProgram(t, "prlimit"), append([]string{"--core=unlimited"}, command...)...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "QRDMA_CONFIG=/dev/null")
	return lab.StartCmd(t, cmd)
}

func ending(p *lab.Process) syscall.WaitStatus {
	p.Wait()
	return p.Cmd.ProcessState.Sys().(syscall.WaitStatus)
}

// The wait status tells of a core wherever core_pattern sends it, be that a file or a program.
func TestNoCrashWritesACore(t *testing.T) {
	lab.NeedRoot(t)
	control := startUnlimited(t, lab.TempDir(t, ""), "sh", "-c", "kill -QUIT $$")
	if !ending(control).CoreDump() {
		t.Skip("this host dumps no cores")
	}
	for _, user := range []string{"0", "65534"} {
		for _, line := range []string{
			"serve --listen 127.0.0.1:0 --socket-dir {dir}/run --libvirt-socket {dir}/none",
			"send --peer 127.0.0.1:1 --from unix:{dir}/from",
			"receive --listen 127.0.0.1:0 --to unix:{dir}/to",
		} {
			t.Run(strings.Fields(line)[0]+" as user "+user, func(t *testing.T) {
				t.Parallel() // A keeper takes 10 s to crash, since Go waits for answers to a SIGQUIT that it ignores.
				dir := lab.TempDir(t, "")
				as := []string{lab.NeedProgram(t, "setpriv"), "--reuid", user, "--regid", user, "--clear-groups", lab.Binary}
				proxy := startUnlimited(t, dir, slices.Concat(as, strings.Fields(strings.ReplaceAll(line, "{dir}", dir)+" --insecure"))...)
				proxy.AwaitLog("listening")
				if strings.HasPrefix(line, "serve") {
					crashKeeper(t, proxy)
				}
				proxy.Signal(syscall.SIGQUIT)
				if status := ending(proxy); status.Signal() != syscall.SIGABRT || status.CoreDump() {
					t.Errorf("the proxy has ended by %v, with a core: %v", status.Signal(), status.CoreDump())
				}
				lab.Contains(t, proxy.Log(), "goroutine 1 ")
			})
		}
	}
}

func findKeeper(t *testing.T, proxy *lab.Process) (pid int) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", proxy.PID()))
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for child := range strings.FieldsSeq(string(children)) {
			if name, _ := os.ReadFile("/proc/" + child + "/comm"); string(name) == "qrdma-keeper\n" {
				pid, _ = strconv.Atoi(child)
			}
		}
	}
	if pid == 0 {
		t.Fatal("no child of the proxy is called qrdma-keeper")
	}
	return pid
}

// crashKeeper reads the keeper's wait status from its zombie, which an idle proxy does not reap.
func crashKeeper(t *testing.T, proxy *lab.Process) {
	pid := findKeeper(t, proxy)
	lab.Check(t, syscall.Kill(pid, syscall.SIGABRT))
	var fields []string
	lab.Eventually(t, "the keeper to end", func() bool {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		lab.Check(t, err)
		fields = strings.Fields(string(stat))
		const state, threads = 2, 19
		return fields[state] == "Z" && fields[threads] == "1"
	})
	const exitCode = 51
	code, err := strconv.Atoi(fields[exitCode])
	lab.Check(t, err)
	if status := syscall.WaitStatus(code); status.Signal() != syscall.SIGABRT || status.CoreDump() {
		t.Errorf("the keeper has ended by %v, with a core: %v", status.Signal(), status.CoreDump())
	}
}
