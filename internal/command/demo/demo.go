// Package demo migrates a live guest between two QEMUs on this host.
package demo

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/qmp"
)

const (
	// QEMU 7.2 without KVM loses pages by itself unless the size is an odd one.
	ramSize     = "131080K"
	stepTimeout = 2 * time.Minute
)

// The guest writes faster than the link could carry whole pages.
var load = testguest.Load{Hot: 8 << 20, Rate: 64 << 20}

const (
	// Behind its hot pages, the guest holds this much of QEMU's own program, as a sample of real data.
	sampleSize = 64 << 20
	// linkRate stands in for a link, unless the user gives another. It is 200 Mbit/s.
	linkRate = 25e6
)

// Demo is one run.
type Demo struct {
	Config  config.Config
	Tracker *report.Tracker
	Log     *slog.Logger
	// Say tells the user of a step.
	Say func(string)

	dir string
}

// Run starts the guest, migrates it, and checks it.
func (d *Demo) Run(ctx context.Context) (err error) {
	program, err := findQEMU()
	if err != nil {
		return err
	}
	if d.dir, err = proc.TempDirFor("qrdma-demo-", "destination.qmp"); err != nil {
		return err
	}
	defer os.RemoveAll(d.dir)
	if err := errors.Join(os.WriteFile(d.path("bios"), load.Image(), 0o600), d.makeSample(program), d.makeCertificates()); err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	var qemus errgroup.Group
	defer func() {
		stop(nil)
		_ = qemus.Wait() // both were killed, and the helper has ended
	}()

	d.Say("Starting a guest that keeps rewriting and checking its memory, and a second QEMU to receive it.")
	loader := fmt.Sprint("loader,file=sample,force-raw=on,addr=", testguest.Base+load.Hot)
	qemus.Go(func() error {
		return d.runQEMU(ctx, stop, program, "source", "-device", loader, "-qmp", "unix:helper.qmp,server=on,wait=off")
	})
	qemus.Go(func() error { return d.runQEMU(ctx, stop, program, "destination", "-incoming", "defer") })
	if err := d.awaitGuest(ctx, "source"); err != nil {
		return err
	}
	d.Config.MaxBandwidth = cmp.Or(d.Config.MaxBandwidth, linkRate)
	d.Say(fmt.Sprintf("Migrating it through two proxies, over a link that is capped at %d Mbit/s.", d.Config.MaxBandwidth*8/1e6))
	qemus.Go(func() error { return d.helpIfStuck(ctx) })
	if err := d.migrate(ctx); err != nil {
		return err
	}
	if err := errors.Join(d.awaitGuest(ctx, "destination"), d.compare(ctx)); err != nil {
		return err
	}
	d.Say("The guest runs at the destination, and its memory is intact.")
	return nil
}

func findQEMU() (string, error) {
	for _, name := range []string{"qemu-system-x86_64", "/usr/libexec/qemu-kvm"} {
		if program, err := exec.LookPath(name); err == nil {
			return program, nil
		}
	}
	return "", errors.New("the demo needs qemu-system-x86_64; install the package qemu-system-x86")
}

func (d *Demo) path(name string) string { return filepath.Join(d.dir, name) }

func (d *Demo) makeSample(program string) error {
	data, err := os.ReadFile(program)
	if err != nil {
		return err
	}
	return os.WriteFile(d.path("sample"), bytes.Repeat(data, sampleSize/len(data)+1)[:sampleSize], 0o600)
}

func (d *Demo) makeCertificates() error {
	authority, _, err := certs.OpenAuthority(d.dir)
	if err == nil && !d.Config.Insecure {
		d.Config.TLSDir, err = authority.Issue([]string{"127.0.0.1"}, time.Now().Add(time.Hour), false)
	}
	return err
}

func (d *Demo) runQEMU(ctx context.Context, stop context.CancelCauseFunc, program, name string, more ...string) error {
	// The memory is shared, so that an RDMA device writes it where this host has one.
	qemu := exec.CommandContext(ctx, program, append([]string{
		"-machine", "pc,memory-backend=ram", "-accel", "tcg", "-m", ramSize, "-nodefaults", "-display", "none",
		"-object", "memory-backend-memfd,id=ram,share=on,size=" + ramSize, "-bios", "bios",
		"-serial", "file:" + name + ".serial", "-qmp", "unix:" + name + ".qmp,server=on,wait=off",
	}, more...)...)
	qemu.Dir, qemu.SysProcAttr = d.dir, &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	output, err := qemu.CombinedOutput()
	stop(fmt.Errorf("the %s QEMU has exited: %s", name, bytes.TrimSpace(output)))
	return err
}

func (d *Demo) awaitGuest(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	return testguest.AwaitSweeps(ctx, d.path(name+".serial"), 2)
}

func (d *Demo) migrate(ctx context.Context) error {
	server, err := d.Config.Server()
	if err != nil {
		return err
	}
	client, err := d.Config.Client()
	if err != nil {
		return err
	}
	for _, err := os.Stat(d.path("destination.qmp")); err != nil; _, err = os.Stat(d.path("destination.qmp")) {
		if err := notify.Sleep(ctx, 10*time.Millisecond); err != nil {
			return err
		}
	}
	receiver := dest.Receiver{Session: server, Tracker: report.NewTracker("", report.Destination, "", ""), Log: slog.New(slog.DiscardHandler)}
	release, err := receiver.ByQMP(ctx, d.path("destination.qmp"))
	if err != nil {
		return err
	}
	defer release()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	peer := listener.Addr().String()
	d.Tracker.Restart(report.NewID(), peer)

	receiving, stop := context.WithCancel(ctx)
	defer stop()
	var group errgroup.Group
	group.Go(func() error { return receiver.Run(receiving, listener) })
	if err = source.FromQMP(ctx, source.Options{Session: client(peer), Peer: peer, Tracker: d.Tracker, Log: d.Log}, d.path("source.qmp"), d.Config.Channels, nil); err != nil {
		stop()
		_ = group.Wait() // the source has the same cause
		return err
	}
	return group.Wait()
}

// helpIfStuck lets the demo end on a host that is too slow for the guest, such as an emulated one.
func (d *Demo) helpIfStuck(ctx context.Context) error {
	for !d.Tracker.Report().NotConverging {
		if err := notify.Sleep(ctx, time.Second); err != nil {
			return err
		}
	}
	d.Say("This host cannot keep up with the guest, so the demo allows a longer downtime.")
	monitor, err := qmp.Dial(ctx, d.path("helper.qmp"))
	if err != nil {
		return err
	}
	defer monitor.Close()
	return monitor.Execute(ctx, "migrate-set-parameters", map[string]any{"downtime-limit": time.Minute.Milliseconds()}, nil)
}

// compare checks the memory that the guest does not check itself.
func (d *Demo) compare(ctx context.Context) error {
	var copies [2][]byte
	for i, name := range []string{"source", "destination"} {
		monitor, err := qmp.Dial(ctx, d.path(name+".qmp"))
		if err != nil {
			return err
		}
		err = monitor.Execute(ctx, "pmemsave", map[string]any{"val": testguest.Base + load.Hot, "size": sampleSize, "filename": d.path("memory")}, nil)
		if monitor.Close(); err == nil {
			copies[i], err = os.ReadFile(d.path("memory"))
		}
		if err != nil {
			return err
		}
	}
	if !bytes.Equal(copies[0], copies[1]) {
		return errors.New("the guest's memory differs between the two QEMUs")
	}
	return nil
}
