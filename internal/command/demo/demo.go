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
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/command/testguest"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/internal/notify"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/qmp"
)

const stepTimeout = 2 * time.Minute

// scene is a guest and the link that it crosses.
type scene struct {
	// QEMU 7.2 without KVM loses pages by itself unless ramSize is an odd one.
	ramSize string
	load    testguest.Load
	// Behind its hot pages, the guest holds sampleSize bytes of QEMU's own program, as real data.
	sampleSize int
	// linkRate stands in for a link, unless the user gives another. 0 means no cap.
	linkRate uint64
}

var (
	// slowLink has a guest that writes faster than 200 Mbit/s could carry whole pages.
	slowLink = scene{ramSize: "131080K", load: testguest.Load{Hot: 8 << 20, Rate: 64 << 20}, sampleSize: 64 << 20, linkRate: 25e6}
	// overRDMA shows who writes the guest's memory. It is small, since the device may be an emulated one.
	overRDMA = scene{ramSize: "24584K", load: testguest.Load{Hot: 64 << 10, Rate: 2 << 20}, sampleSize: 16 << 20}
)

// Demo is one run.
type Demo struct {
	Config  config.Config
	Tracker *report.Tracker
	Log     *slog.Logger
	// Say tells the user of a step.
	Say func(string)

	scene
	dir   string
	accel string
}

// Run starts the guest, migrates it, and checks it.
func (d *Demo) Run(ctx context.Context) (err error) {
	d.scene = slowLink
	if d.Config.Transport == session.RDMA {
		d.scene = overRDMA
	}
	program, err := findQEMU()
	if err != nil {
		return err
	}
	if d.dir, err = proc.TempDirFor("qrdma-demo-", "destination.qmp"); err != nil {
		return err
	}
	defer os.RemoveAll(d.dir)
	if err := errors.Join(os.WriteFile(d.path("bios"), d.load.Image(), 0o600), d.makeSample(program), d.makeCertificates()); err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	var qemus errgroup.Group
	defer func() {
		stop(nil)
		_ = qemus.Wait() // both were killed, and the helper has ended
	}()

	d.Say(d.protection())
	d.accel = d.chooseAccelerator(ctx, program)
	d.Say(fmt.Sprintf("Starting a guest under %s that keeps rewriting and checking its memory, and a second QEMU to receive it.", strings.ToUpper(d.accel)))
	loader := fmt.Sprint("loader,file=sample,force-raw=on,addr=", testguest.Base+d.load.Hot)
	qemus.Go(func() error {
		return d.runQEMU(ctx, stop, program, "source", "-device", loader, "-qmp", "unix:helper.qmp,server=on,wait=off")
	})
	qemus.Go(func() error { return d.runQEMU(ctx, stop, program, "destination", "-incoming", "defer") })
	if err := d.awaitGuest(ctx, "source"); err != nil {
		return err
	}
	d.Config.MaxBandwidth = cmp.Or(d.Config.MaxBandwidth, d.linkRate)
	if d.Config.MaxBandwidth > 0 {
		d.Say(fmt.Sprintf("Migrating it through two proxies, over a link that is capped at %d Mbit/s.", d.Config.MaxBandwidth*8/1e6))
	} else {
		d.Say("Migrating it through two proxies.")
	}
	qemus.Go(func() error { return d.helpIfStuck(ctx) })
	if err := d.migrate(ctx); err != nil {
		return err
	}
	if err := errors.Join(d.awaitGuest(ctx, "destination"), d.compare(ctx)); err != nil {
		return err
	}
	d.Say("The guest runs at the destination, and its memory is intact.")
	if written := d.Tracker.Report().BytesRDMA; written > 0 {
		d.Say(fmt.Sprintf("The RDMA device wrote %s straight into the guest's memory.", humanize.IBytes(written)))
	}
	return nil
}

// protection says which of the ways to migrate the settings ask for.
func (d *Demo) protection() string {
	switch {
	case d.Config.Insecure:
		return "Insecure: the proxies have no certificates, and the guest crosses in the clear."
	case d.Config.RequireEncryption:
		return "Encrypted (the default): the proxies have certificates, and no page crosses in the clear."
	default:
		return "Trusted network (require-encryption: false): over RDMA, the NIC writes pages into guest memory, in the clear."
	}
}

func findQEMU() (string, error) {
	for _, name := range []string{"qemu-system-x86_64", "/usr/libexec/qemu-kvm"} {
		if program, err := exec.LookPath(name); err == nil {
			return program, nil
		}
	}
	return "", errors.New("the demo needs qemu-system-x86_64; install the package qemu-system-x86")
}

func (d *Demo) chooseAccelerator(ctx context.Context, program string) string {
	const patience = 3 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := testguest.TryKVM(ctx, program, "kvm", d.dir); err != nil {
		d.Log.Debug("the demo does without KVM", "cause", err)
		return "tcg"
	}
	return "kvm"
}

func (d *Demo) path(name string) string { return filepath.Join(d.dir, name) }

func (d *Demo) makeSample(program string) error {
	data, err := os.ReadFile(program)
	if err != nil {
		return err
	}
	return os.WriteFile(d.path("sample"), bytes.Repeat(data, d.sampleSize/len(data)+1)[:d.sampleSize], 0o600)
}

func (d *Demo) makeCertificates() error {
	authority, _, err := certs.OpenAuthority(d.dir, true)
	if err == nil && !d.Config.Insecure {
		d.Config.TLSDir, err = authority.Issue([]string{"127.0.0.1"}, time.Now().Add(time.Hour), false)
	}
	return err
}

func (d *Demo) runQEMU(ctx context.Context, stop context.CancelCauseFunc, program, name string, more ...string) error {
	// The memory is shared, so that an RDMA device can write it on a trusted network.
	qemu := exec.CommandContext(ctx, program, append([]string{
		"-machine", "pc,memory-backend=ram", "-accel", d.accel, "-m", d.ramSize, "-nodefaults", "-display", "none",
		"-object", "memory-backend-memfd,id=ram,share=on,size=" + d.ramSize, "-bios", "bios",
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
		err = monitor.Execute(ctx, "pmemsave", map[string]any{"val": testguest.Base + d.load.Hot, "size": d.sampleSize, "filename": d.path("memory")}, nil)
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
