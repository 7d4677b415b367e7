package libvirt_test

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// create starts a domain that runs no guest, which is all that a check needs.
func (h *host) create(name, machine, more, devices string) {
	h.t.Helper()
	h.t.Cleanup(func() {
		for _, h := range h.cluster {
			if domain, err := h.libvirt.DomainLookupByName(name); err == nil {
				_ = h.libvirt.DomainDestroy(domain)
				_ = h.libvirt.DomainUndefineFlags(domain, libvirt.DomainUndefineSnapshotsMetadata|libvirt.DomainUndefineCheckpointsMetadata)
			}
		}
	})
	if !strings.Contains(devices, "<emulator>") {
		devices += "<emulator>" + emulatorPath + "</emulator>"
	}
	if !strings.Contains(more, "<memory") {
		more += "<memory unit='MiB'>8</memory>"
	}
	domain, err := h.libvirt.DomainDefineXML(fmt.Sprintf(`<domain type='qemu'><name>%s</name>%s<os><type arch='x86_64' machine='%s'>hvm</type></os>
<features><tcg><tb-cache unit='MiB'>16</tb-cache></tcg></features><devices><controller type='usb' model='none'/><memballoon model='none'/>%s</devices></domain>`,
		name, more, machine, devices))
	lab.Check(h.t, err)
	_, err = h.libvirt.DomainCreateWithFlags(domain, uint32(libvirt.DomainStartPaused))
	lab.Check(h.t, err)
}

// image makes one on the host alone, and returns the XML of its disk.
func (h *host) image(name, format, size, options string) string {
	h.t.Helper()
	path := "/var/lib/libvirt/" + name
	h.run("qemu-img", "create", "-q", "-f", format, path, size)
	h.t.Cleanup(func() { _ = os.Remove(h.path(path)) })
	return fmt.Sprintf("<disk type='file'><driver type='%s'/><source file='%s'/><target dev='vda' bus='virtio'/>%s</disk>", format, path, options)
}

// limitedEmulator gives the hosts an emulator each, and that of the second answers libvirt through a sed script.
func limitedEmulator(a, b *host, name, script string) string {
	a.t.Helper()
	path := "/var/lib/libvirt/qemu-" + name
	// libvirt probes an emulator by a socket that QEMU is to serve, so this one serves that itself.
	limited := fmt.Sprintf(`#!/bin/bash
[[ $* == *qmp.monitor* ]] || exec qemu-system-x86_64 "${@//%[1]s/absent}"
for argument; do [[ $argument != unix:* ]] || socket=${argument#unix:}; done
socket=${socket%%%%,*}
qemu-system-x86_64 "${@//qmp.monitor/qmp.real}" || exit
socat -t0 UNIX-LISTEN:"$socket" SYSTEM:"socat -t0 - UNIX-CONNECT\:${socket%%.*}.real | sed -uE -f $0.sed" </dev/null &>/dev/null &
until [[ -S $socket ]]; do sleep 0.01; done
`, name)
	lab.Check(a.t, os.WriteFile(a.path(path), []byte(emulator), 0o755))
	lab.Check(a.t, os.WriteFile(b.path(path), []byte(limited), 0o755))
	lab.Check(a.t, os.WriteFile(b.path(path+".sed"), []byte(script), 0o644))
	return "<emulator>" + path + "</emulator>"
}

// obstacle is a domain that cannot move, and what must be said of it.
type obstacle struct {
	name, says string
	make       func(name string)
}

// areTrue checks that a dry run and a real one leave just these domains, for these reasons and without a try.
func areTrue(a, b *host, flags []string, obstacles []obstacle) {
	t := a.t
	t.Helper()
	for _, o := range obstacles {
		o.make(o.name)
	}
	for _, dryRun := range []string{"--dry-run", "--dry-run=false"} {
		domains := summaryOf(t, a.batch(append([]string{"evacuate", b.name, dryRun}, flags...)...), 1)
		for _, o := range obstacles {
			if d := domains[o.name]; d.Status != migrate.Left || d.Tries != 0 || !strings.Contains(d.Reason, o.says) {
				t.Errorf("with %s, %s is %+v", dryRun, o.name, d)
			}
			delete(domains, o.name)
		}
		for _, d := range domains {
			if d.Status != migrate.Queued && d.Status != migrate.Moved {
				t.Errorf("with %s, %s is %+v", dryRun, d.Name, d)
			}
		}
	}
}

// libvirtAgrees checks that libvirt alone fails each of the migrations too.
func libvirtAgrees(a, b *host, flags []string, obstacles []obstacle) {
	a.t.Helper()
	for _, o := range obstacles {
		a.start(append([]string{"virsh", "migrate", "--live", "--p2p", o.name, b.libvirtURI()}, flags...)...).Expect(1)
	}
}

func TestADryRunIsTrue(t *testing.T) {
	a, b := hosts(t, redirectOn)
	with := func(devices string) func(string) { return func(name string) { a.create(name, "pc", "", devices) } }
	a.create("fine", "pc", "<cpu mode='host-model'/>", "<interface type='user'><model type='virtio'/><rom enabled='no'/></interface>")
	obstacles := []obstacle{
		{"local-disk", "is not on shared storage, and hostb lacks it", with(a.image("only-here", "raw", "1M", ""))},
		{"iso", "hostb lacks the file /var/lib/libvirt/iso", with(a.image("iso", "raw", "1M", "<readonly/>"))},
		{"ivshmem", "ivshmem", with("<shmem name='s' role='peer'><model type='ivshmem-plain'/><size unit='M'>1</size></shmem>")},
		{"snapshots", "snapshots, and it has 1", func(name string) {
			with(a.image("snapped", "qcow2", "1M", ""))(name)
			a.run("virsh", "snapshot-create-as", name)
		}},
	}
	a.create("stopped", "pc", "", "")
	a.run("virsh", "destroy", "stopped")
	a.run("virsh", "autostart", "stopped")
	dry := a.startEvacuation("--dry-run")
	dry.Expect(0, "it is shut off and has autostart", "virsh autostart --disable stopped")
	lab.Contains(t, dry.Output(), "stopped: it is shut off, and stays here")
	areTrue(a, b, nil, obstacles)
	libvirtAgrees(a, b, nil, obstacles)
	lab.Contains(t, b.run("virsh", "list", "--name"), "fine")
}

func TestADryRunKnowsWhatThePeerLacks(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	with := func(devices string) func(string) { return func(name string) { a.create(name, "pc", "", devices) } }
	a.run("ip", "link", "add", "here0", "type", "veth", "peer", "name", "here1")
	t.Cleanup(func() { a.run("ip", "link", "delete", "here0") })
	lab.Check(t, os.WriteFile(a.path("/var/lib/libvirt/qemu-here"), []byte(emulator), 0o755))
	obstacles := []obstacle{
		{"emulator", "emulator or machine type", with("<emulator>/var/lib/libvirt/qemu-here</emulator>")},
		{"machine", "emulator or machine type", func(name string) {
			a.create(name, "pc-i440fx-7.1", "", limitedEmulator(a, b, "pc-i440fx-7.1", `s/"pc-i440fx-7\.1"/"other"/g`))
		}},
		{"device", "its devices", with(limitedEmulator(a, b, "virtio-rng", `s/"virtio-rng[a-z-]*"/"other"/g`) + "<rng model='virtio'><backend model='builtin'/></rng>")},
		{"cpu", "its CPU", func(name string) {
			a.create(name, "pc", "<cpu mode='custom'><model>qemu64</model><feature policy='require' name='popcnt'/></cpu>",
				limitedEmulator(a, b, "popcnt", `s/"popcnt": true/"popcnt": false/g`))
		}},
		{"namesake", "which is in its way", func(name string) {
			with("")(name)
			b.create(name, "pc", "", "")
		}},
	}
	areTrue(a, b, nil, obstacles)
	libvirtAgrees(a, b, nil, obstacles)
}

func TestADryRunKnowsWhichDisksCanBeCopied(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	with := func(devices string) func(string) { return func(name string) { a.create(name, "pc", "", devices) } }
	b.image("smaller", "qcow2", "1M", "")
	b.image("same", "qcow2", "2M", "")
	with(a.image("same", "qcow2", "2M", ""))("fits")

	t.Log("libvirt makes an image whose folder is a pool")
	for _, h := range a.cluster {
		h.run("virsh", "pool-create-as", "pool", "dir", "--target", "/var/lib/libvirt/pool", "--build")
		t.Cleanup(func() { h.run("sh", "-c", "virsh pool-destroy pool; rm -r /var/lib/libvirt/pool") })
	}
	with(a.image("pool/new", "raw", "1M", ""))("pooled")
	flags := []string{"--copy-storage-all"}
	obstacles := []obstacle{
		{"absent", "qemu-img create -f raw PATH 1048576", with(a.image("absent", "raw", "1M", ""))},
		{"smaller", "has 2.0 MiB, and its image on hostb 1.0 MiB", with(a.image("smaller", "qcow2", "2M", ""))},
	}
	// libvirt would go on with these, and lose something.
	losses := []obstacle{
		{"taken", "would overwrite a disk of the domain owner", func(name string) {
			with(a.image("taken", "raw", "1M", ""))(name)
			b.create("owner", "pc", "", b.image("taken", "raw", "1M", ""))
			b.run("virsh", "destroy", "owner")
		}},
		{"checkpoints", "would drop its checkpoints", func(name string) {
			b.image("marked", "qcow2", "1M", "")
			with(a.image("marked", "qcow2", "1M", ""))(name)
			a.run("virsh", "checkpoint-create-as", name)
		}},
	}
	areTrue(a, b, flags, append(losses, obstacles...))
	libvirtAgrees(a, b, flags, obstacles)
	lab.Contains(t, b.run("virsh", "list", "--name"), "fits", "pooled")
}

func TestAPeerWhoseLibvirtCannotBeReachedIsLeftOut(t *testing.T) {
	a, b := idleHosts(t)
	b.serve()
	a.serve("peers: [{name: hostb, libvirt-uri: 'qemu+tcp://hostb:1/system'}]")
	a.create("waiting", "pc", "", "")
	a.startEvacuation("--dry-run").Expect(1, "libvirt of hostb", "connection refused", "virsh -c qemu+tcp://hostb:1/system list", "nothing was started")
	a.startEvacuation("--destination-uri", a.libvirtURI()).Expect(1, "for the same host")
	finds(t, a.examine(1, "--peer", b.name), "libvirt of hostb", doctor.Fail, "connection refused")
}

func TestThePlanCountsWhatThePeersGuestsMayUse(t *testing.T) {
	a, b := hosts(t)
	var kibibytes int
	info, err := os.ReadFile("/proc/meminfo")
	lab.Check(t, err)
	_, err = fmt.Sscanf(string(info), "MemTotal: %d", &kibibytes)
	lab.Check(t, err)
	untouched := func(share float64) string {
		return fmt.Sprintf("<memory unit='MiB'>%d</memory>", int(share*float64(kibibytes))>>10)
	}
	b.create("resident", "pc", untouched(0.75), "")
	a.create("newcomer", "pc", untouched(0.3), "")
	lab.Contains(t, summaryOf(t, a.batch("evacuate", b.name, "--dry-run"), 1)["newcomer"].Reason, "memory that no guest may use yet", "--overcommit")
	summaryOf(t, a.batch("evacuate", b.name, "--dry-run", "--overcommit"), 0)
}

func TestAWaitForABackupIsSaidAtOnceAndHasAnEnd(t *testing.T) {
	a, b := hosts(t)
	b.image("backed", "qcow2", "1M", "")
	a.create("backed", "pc", "", a.image("backed", "qcow2", "1M", ""))
	backup := a.dir + "/backup.xml"
	lab.Check(t, os.WriteFile(backup, []byte("<domainbackup mode='pull'><server transport='unix' socket='/var/lib/libvirt/qemu/backup.sock'/></domainbackup>"), 0o644))
	a.run("virsh", "backup-begin", "backed", backup)
	lab.Contains(t, a.run(lab.Binary, "evacuate", b.name, "--dry-run"), "0 of 1 domains would be moved", "it is in a backup")
	lab.Contains(t, summaryOf(t, a.batch("evacuate", b.name, "--max-wait", "1s"), 1)["backed"].Reason, "max-wait of 1s", "it is in a backup")

	evacuation := a.batch("evacuate", b.name, "--copy-storage-all")
	evacuation.AwaitLog("has to wait.*it is in a backup")
	a.run("virsh", "domjobabort", "backed")
	evacuation.Expect(0)
	var summary migrate.Summary
	if lab.Check(t, json.Unmarshal([]byte(evacuation.Output()), &summary)); summary.Count(migrate.Moved) != 1 || !summary.Cordoned {
		t.Errorf("the summary: %+v", summary)
	}
}

// No check can tell that the peer's QEMU will not start.
func TestARefusalByLibvirtIsNotTriedAgain(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t)
	a.create("refused", "pc", "", "<serial type='tcp'><source mode='bind' host='192.0.2.1' service='4000'/></serial>")
	if d := summaryOf(t, a.batch("evacuate", b.name), 1)["refused"]; d.Tries != 1 || !strings.Contains(d.Reason, "Cannot assign requested address") {
		t.Errorf("the summary: %+v", d)
	}
}
