// Command qrdma-proxy live-migrates stock QEMU guests over RDMA.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/handover"
)

// The exit codes are a promise to users.
const (
	exitFailed  = 1
	exitUsage   = 2
	exitUnknown = 3
)

// failure is an error of a command that has begun to run. Any other is one of usage.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

func main() {
	forbidCoreDumps()
	// Writing the log must neither end nor stop a migration: not when its reader has
	// gone, and not from the background of a terminal.
	signal.Ignore(syscall.SIGPIPE, syscall.SIGTTOU)
	debug.SetTraceback("crash") // a panic would otherwise exit with 2, which here means wrong usage
	log.SetOutput(screen)       // for libraries
	go screen.print()
	code := execute()
	screen.close()
	os.Exit(code)
}

// forbidCoreDumps keeps guests' pages and TLS keys, which pass through the heap, out of core files.
// RLIMIT_CORE would not do: the kernel ignores it where core_pattern is a pipe, as to systemd-coredump.
// An exec undoes this, so the keeper does it for itself, and the demo's QEMUs are not affected.
// The files in /proc/self become root's. A proxy of another user still has its fd and exe, and what all may read.
func forbidCoreDumps() {
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		fmt.Fprintf(os.Stderr, "qrdma-proxy: a crash may write guest memory to a core file, since prctl is refused: %v\n", err)
	}
}

// execute runs the command, and returns the exit code.
func execute() int {
	cmd, err := newRoot().ExecuteC()
	if err == nil {
		return 0
	}
	fmt.Fprintf(screen, "qrdma-proxy: %s\n", shorten(err.Error()))
	switch {
	case handover.IsUnknown(err):
		return exitUnknown
	case !errors.As(err, new(failure)):
		fmt.Fprintf(screen, "Usage: %s\nSee `%s --help`.\n", usageLine(cmd), cmd.CommandPath())
	case !errors.As(err, new(config.Error)):
		return exitFailed
	}
	return exitUsage
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "qrdma-proxy",
		Short: "Live-migrate stock QEMU guests over RDMA",
		Long: `qrdma-proxy takes QEMU's ordinary migration stream, and writes the RAM pages
straight into the destination QEMU's memory. Guests need no change. Where that memory
is shared, the RDMA device writes it; otherwise the destination proxy does.

Each flag is also a QRDMA_* variable and a key of the config file.

Exit codes: 0 completed; 1 failed, and the guest is still the source's; 2 wrong
usage or config; 3 the outcome is unknown, and the message says what to check.`,
		Version:           release,
		SilenceErrors:     true,
		SilenceUsage:      true,
		DisableAutoGenTag: true,
	}
	root.SetFlagErrorFunc(suggestFlag)
	root.AddCommand(newSend(), newReceive(), newServe(), newGuard(), newMigrate(), newEvacuate(), newRestore(), newCordon(), newUncordon(),
		newStatus(), newDoctor(), newCerts(), newDemo(), newVersion(), newMan(), newKeeper())
	// Left alone, cobra answers an unknown shell with its help and exit code 0.
	root.InitDefaultCompletionCmd()
	completion, _, _ := root.Find([]string{"completion"})
	completion.Use = "completion bash|zsh|fish|powershell"
	completion.RunE = func(*cobra.Command, []string) error { return errors.New("name a shell") }
	return root
}

func usageLine(cmd *cobra.Command) string {
	if !cmd.HasParent() {
		return cmd.Name() + " COMMAND [flags]"
	}
	return cmd.UseLine()
}

func suggestFlag(cmd *cobra.Command, err error) error {
	var unknown *pflag.NotExistError
	if !errors.As(err, &unknown) {
		return err
	}
	var names []string
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if !f.Hidden {
			names = append(names, f.Name)
		}
	})
	typed := cmp.Or(unknown.GetSpecifiedShortnames(), unknown.GetSpecifiedName()) // QEMU's users write -qmp
	if reason, isVirsh := virshOnly[typed]; isVirsh && cmd.Flags().Lookup("live") != nil {
		return fmt.Errorf("%w; %s", err, reason)
	}
	return fmt.Errorf("%w; did you mean --%s?", err, config.Nearest(typed, names))
}

// invocation is what a command runs with.
type invocation struct {
	*config.Config
	args   []string
	log    *slog.Logger
	reload func() (*config.Config, error)
}

// withSettings gives cmd the flags of the keys, and has it call run. Unless the
// user names a config file, it reads defaultFile, which may be "".
func withSettings(cmd *cobra.Command, defaultFile string, run func(context.Context, invocation) error, keys ...[]string) *cobra.Command {
	config.AddFlags(cmd.Flags(), slices.Concat(keys...)...)
	if cmd.Flags().SortFlags = false; cmd.Args == nil {
		cmd.Args = cobra.NoArgs
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		load := func() (*config.Config, error) { return config.Load(cmd.Flags(), defaultFile) }
		c, err := load()
		if err == nil {
			screen.configure(c)
			err = run(interruptible(), invocation{c, args, slog.New(newHandler(screen, c.LogFormat, c.LogLevel)), load})
		}
		if err != nil {
			return failure{err}
		}
		return nil
	}
	return cmd
}

// interruptible returns a context that ends at the first SIGINT or SIGTERM. A
// second one ends the process.
func interruptible() context.Context {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	go func() {
		received := <-signals
		signal.Stop(signals)
		cancel(fmt.Errorf("interrupted by a signal (%v)", received))
	}()
	return ctx
}

func newHandler(out io.Writer, format string, level slog.Level) slog.Handler {
	timeIsKnown := format != "json" && (screen.isTerminal || os.Getenv("JOURNAL_STREAM") != "")
	options := &slog.HandlerOptions{Level: level, ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey && timeIsKnown {
			return slog.Attr{}
		}
		if text := a.Value.String(); len(text) > maxText {
			return slog.String(a.Key, shorten(text))
		}
		return a
	}}
	if format == "json" {
		return slog.NewJSONHandler(out, options)
	}
	return slog.NewTextHandler(out, options)
}

// maxText bounds each value in the log, and the last error, since any may quote a peer.
const maxText = 4 << 10

// shorten cuts the middle out of a long text, because an error ends with its advice.
func shorten(text string) string {
	if len(text) <= maxText {
		return text
	}
	return strings.ToValidUTF8(text[:maxText/2]+" [...] "+text[len(text)-maxText/2:], "")
}
