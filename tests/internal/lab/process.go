package lab

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/report"
)

// Process is a program that ends with the test at the latest.
type Process struct {
	t              testing.TB
	Cmd            *exec.Cmd
	stdout, stderr transcript
	done           chan struct{}
}

type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (w *transcript) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.Write(p)
}

func (w *transcript) String() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.text.String()
}

// Start starts a command. If the test fails, its log is shown.
func Start(t testing.TB, command ...string) *Process {
	t.Helper()
	return StartCmd(t, exec.Command(command[0], command[1:]...))
}

// StartCmd is Start for a command that has been set up.
func StartCmd(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, Cmd: cmd, done: make(chan struct{})}
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &p.stdout, &p.stderr, time.Second
	if cmd.SysProcAttr == nil || !cmd.SysProcAttr.Setsid { // a session is a group too
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	}
	Check(t, cmd.Start())
	go func() {
		_ = cmd.Wait() // Wait gives the code
		close(p.done)
	}()
	t.Cleanup(func() {
		if p.Kill(); t.Failed() && p.Log() != "" {
			t.Logf("%.200s:\n%s%.2000s", strings.Join(cmd.Args, " "), p.Log(), p.Output())
		}
	})
	return p
}

// PID returns the process's id.
func (p *Process) PID() int { return p.Cmd.Process.Pid }

// Output returns standard output so far.
func (p *Process) Output() string { return p.stdout.String() }

// Log returns standard error so far.
func (p *Process) Log() string { return p.stderr.String() }

// Signal sends a signal, unless the process has exited.
func (p *Process) Signal(signal syscall.Signal) { _ = p.Cmd.Process.Signal(signal) }

// Kill ends the process and its group, and waits for that.
func (p *Process) Kill() {
	if !p.Exited() {
		_ = syscall.Kill(-p.PID(), syscall.SIGKILL)
		<-p.done
	}
}

// Exited says whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait returns the exit code, which is -1 after a signal.
func (p *Process) Wait() int {
	p.t.Helper()
	return p.WaitFor(Patience)
}

// WaitFor is Wait with a limit of the caller's.
func (p *Process) WaitFor(limit time.Duration) int {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(limit):
		p.Signal(syscall.SIGQUIT) // a Go program shows where it hangs
		time.Sleep(time.Second)
		p.t.Fatalf("%q hangs", p.Cmd.Args)
	}
	return p.Cmd.ProcessState.ExitCode()
}

// Expect checks the exit code, and that the log has the parts.
func (p *Process) Expect(code int, parts ...string) {
	p.t.Helper()
	if got := p.Wait(); got != code {
		p.t.Fatalf("%q exited with %d, not %d", p.Cmd.Args, got, code)
	}
	Contains(p.t, p.Log(), parts...)
}

// AwaitLog waits for the log to match, and returns the last group.
func (p *Process) AwaitLog(pattern string) string {
	p.t.Helper()
	var match []string
	Eventually(p.t, "a log line like "+pattern, func() bool {
		exited := p.Exited()
		if match = regexp.MustCompile(pattern).FindStringSubmatch(p.Log()); match == nil && exited {
			p.t.Fatalf("%q exited without logging %s", p.Cmd.Args, pattern)
		}
		return match != nil
	})
	return match[len(match)-1]
}

// Report returns what a proxy has printed for --json.
func (p *Process) Report() (r report.Report) {
	p.t.Helper()
	p.Wait()
	Check(p.t, json.Unmarshal([]byte(p.Output()), &r))
	return r
}

// CPU returns the processor time that the process has used.
func (p *Process) CPU() time.Duration {
	if p.Exited() {
		return p.Cmd.ProcessState.UserTime() + p.Cmd.ProcessState.SystemTime()
	}
	const tick = 10 * time.Millisecond
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.PID()))
	var user, system time.Duration
	if fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:])); len(fields) > 12 {
		_, _ = fmt.Sscan(fields[11]+" "+fields[12], &user, &system)
	}
	return (user + system) * tick
}

// Memory returns a size from /proc/PID/status, such as VmPin, in bytes.
func (p *Process) Memory(field string) (size uint64) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	_, value, _ := strings.Cut(string(text), field+":")
	_, _ = fmt.Sscan(value, &size)
	return size << 10
}

// Peak samples Memory until the function that it returns is called.
func (p *Process) Peak(field string) func() uint64 {
	stop, result := make(chan struct{}), make(chan uint64, 1)
	go func() {
		var peak uint64
		defer func() { result <- peak }()
		for !p.Exited() {
			began := time.Now()
			peak = max(peak, p.Memory(field))
			select {
			case <-stop:
				return
			case <-time.After(max(20*time.Millisecond, 50*time.Since(began))): // cheap even under emulation
			}
		}
	}()
	return sync.OnceValue(func() uint64 {
		close(stop)
		return <-result
	})
}
