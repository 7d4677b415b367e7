package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// This file finds out, before anything starts, whether libvirt would move a domain. A dry run and a real one make the same checks.

// passage is a migration that has passed them.
type passage struct {
	route
	domain virt.Entry
	// options are the command's, as they hold for this domain.
	options config.Config
	// disks are the targets of those to copy.
	disks    []string
	warnings []string
}

// movesDefinition says whether the domain is defined at the destination afterwards, and only there.
func (p *passage) movesDefinition() bool {
	return p.domain.Defined && p.options.Persistent && p.options.UndefineSource
}

// refusal is a fault that holds for any destination.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// check returns the passage of a domain, or why there is none. The error matches errPassing if a host has not answered.
func (r route) check(ctx context.Context, options config.Config, uuid string) (*passage, error) {
	domain, err := r.from.libvirt.Entry(ctx, uuid)
	if err == nil && !domain.Active {
		err = virt.ErrNoDomain
	}
	p := &passage{route: r, domain: domain, options: options}
	if domain.Defined && options.DefinitionIsDefault {
		p.options.Persistent, p.options.UndefineSource = true, true
	}
	var description string
	if err == nil {
		description, err = r.from.libvirt.Description(ctx, domain.Name)
	}
	for _, step := range []func(context.Context, string) error{p.checkAttachments, p.checkStorage, p.checkSource, p.checkConnection, p.checkFitness} {
		if err == nil {
			err = step(ctx, description)
		}
	}
	if domain.Autostart && !p.options.UndefineSource {
		p.warnings = append(p.warnings, fmt.Sprintf("its definition stays on %s with autostart, so a reboot there starts it a second time", r.from.Name))
	}
	return p, err
}

// unanswered marks an error of libvirt's that is not its judgement.
func unanswered(err error) error { return unansweredOr(err, err) }

// unansweredOr is unanswered with another error in place of a judgement.
func unansweredOr(err, judgement error) error {
	if virt.IsUnanswered(err) {
		return passing{err}
	}
	return judgement
}

func (p *passage) checkAttachments(ctx context.Context, _ string) error {
	name := p.domain.Name
	switch snapshots, checkpoints, err := p.from.libvirt.Attachments(ctx, name); {
	case err != nil:
		return unanswered(err)
	case snapshots > 0:
		return refusal{advice.With(fmt.Errorf("libvirt migrates no domain that has snapshots, and it has %d", snapshots),
			"delete them; `virsh snapshot-list %s` shows them", name)}
	case checkpoints > 0 && (p.options.UndefineSource || !p.domain.Defined):
		return refusal{advice.With(fmt.Errorf("libvirt would drop its checkpoints, on which incremental backups rest, and it has %d", checkpoints),
			"delete them; `virsh checkpoint-list %s` shows them", name)}
	}
	return nil
}

// checkStorage chooses the disks to copy, and sees that the destination has all else.
func (p *passage) checkStorage(ctx context.Context, description string) error {
	needs, err := virt.NeedsOf(description)
	if err != nil {
		return err
	}
	var images []rdmaproto.Need
	for _, disk := range needs.Disks {
		images = append(images, disk.Image)
	}
	here, err := p.from.survey(ctx, images)
	if err != nil {
		return passing{err}
	}
	there, err := p.to.survey(ctx, slices.Concat(images, needs.Others))
	if err != nil {
		return passing{err}
	}
	others, err := p.to.libvirt.Entries(ctx)
	if err != nil && !errors.Is(err, errors.ErrUnsupported) { // the peer's own check has warned of that
		return unanswered(err)
	}
	faults := []error{p.checkNames(others)}
	for i, disk := range needs.Disks {
		faults = append(faults, p.chooseDisk(disk, here.Supplies[i], there.Supplies[i], others))
	}
	for _, target := range p.options.MigrateDisks {
		isLocal := slices.ContainsFunc(needs.Disks, func(disk virt.Disk) bool { return disk.Target == target })
		if !isLocal && slices.Contains(needs.Targets, target) {
			faults = append(faults, advice.With(fmt.Errorf("its disk %s is read-only or on the network, so it cannot be copied", target), "take it out of --migrate-disks"))
		}
	}
	for i, need := range needs.Others {
		if there.Supplies[len(images)+i].Missing {
			faults = append(faults, p.lacks(need))
		}
	}
	return together(faults)
}

// together keeps several faults on one line, so that the operator can mend all before the next try.
func together(faults []error) error {
	var texts []string
	for _, fault := range faults {
		if fault != nil {
			texts = append(texts, fault.Error())
		}
	}
	if len(texts) > 1 {
		return errors.New(strings.Join(texts, ". Also, "))
	}
	return cmp.Or(faults...)
}

func (p *passage) lacks(need rdmaproto.Need) error {
	remedy := map[rdmaproto.NeedKind]string{
		rdmaproto.NeedFile: "put it there, or take it out of the domain", rdmaproto.NeedNetwork: "define and start it there",
	}[need.Kind]
	return advice.With(fmt.Errorf("%s lacks the %s %s", p.to.Name, need.Kind, need.Name), "%s", cmp.Or(remedy, "make it there"))
}

// checkNames takes the destination's domains. One that is shut off there may be an earlier definition of this one, which is replaced.
func (p *passage) checkNames(others []virt.Entry) error {
	for _, other := range others {
		sameName, sameUUID := other.Name == p.domain.Name, other.UUID == p.domain.UUID
		switch {
		case sameUUID && other.Active:
			return advice.With(fmt.Errorf("it is active on %s too", p.to.Name), "run `virsh domstate --reason` on both hosts")
		case sameName != sameUUID:
			return advice.With(fmt.Errorf("%s has the domain %s with the UUID %s, which is in its way", p.to.Name, other.Name, other.UUID), "rename or undefine that one")
		}
	}
	return nil
}

// chooseDisk takes what each host has at a disk's path. A disk that both share is never copied, since that would write it onto itself.
func (p *passage) chooseDisk(disk virt.Disk, here, there rdmaproto.Supply, others []virt.Entry) error {
	o := &p.options
	named := slices.Contains(o.MigrateDisks, disk.Target)
	chosen := named || len(o.MigrateDisks) == 0 && (o.CopyStorageAll || o.CopyStorageInc) && !disk.Shareable
	what := fmt.Sprintf("its disk %s (%s)", disk.Target, disk.Image.Name)
	switch {
	case here.IsSame(there):
		return nil
	case !chosen && there.Missing:
		return advice.With(fmt.Errorf("%s is not on shared storage, and %s lacks it", what, p.to.Name), "give --copy-storage-all, or name it in --migrate-disks")
	case !chosen && here.IsOther(there) && !o.Unsafe:
		return advice.With(fmt.Errorf("%s is not on shared storage, and %s has another of that name", what, p.to.Name),
			"give --copy-storage-all, or name it in --migrate-disks, to overwrite that one")
	case !chosen && here.IsOther(there):
		p.warnings = append(p.warnings, fmt.Sprintf("%s is not copied, and %s has another of that name, on which the guest will run", what, p.to.Name))
		return nil
	case !chosen:
		return nil
	}
	p.disks = append(p.disks, disk.Target)
	return p.checkCopy(what, disk, here, there, others)
}

func (p *passage) checkCopy(what string, disk virt.Disk, here, there rdmaproto.Supply, others []virt.Entry) error {
	for _, other := range others {
		if other.UUID != p.domain.UUID && slices.ContainsFunc(other.Disks, func(d virt.Disk) bool { return d.Image == disk.Image }) {
			return advice.With(fmt.Errorf("a copy of %s would overwrite a disk of the domain %s on %s", what, other.Name, p.to.Name), "give one of the two another path")
		}
	}
	size, room := here.Size, there.Size
	if disk.Format == "qcow2" {
		size, room = here.VirtualSize, there.VirtualSize
	}
	remedy := fmt.Sprintf("make it there with `qemu-img create -f %s PATH %d`", cmp.Or(disk.Format, "raw"), size)
	switch {
	case there.Missing && p.options.CopyStorageInc:
		return advice.With(fmt.Errorf("%s has no image for %s", p.to.Name, what), "make one there on the same base image")
	case there.Missing && !there.Creatable:
		return advice.With(fmt.Errorf("%s has no image for %s", p.to.Name, what), "%s, or start a storage pool for its folder", remedy)
	case !there.Missing && size != 0 && there.Inode != 0 && room != size && (disk.Format == "raw" || disk.Format == "qcow2"):
		return advice.With(fmt.Errorf("%s has %s, and its image on %s %s", what, humanize.IBytes(size), p.to.Name, humanize.IBytes(room)), "%s", remedy)
	}
	return nil
}

// checkSource has libvirt and QEMU judge the domain as they would at the start.
func (p *passage) checkSource(ctx context.Context, _ string) error {
	err := unanswered(p.from.libvirt.MayLeave(ctx, p.migration()))
	if err != nil && !errors.Is(err, errPassing) {
		return refusal{err}
	}
	return err
}

// checkConnection has the source's libvirt connect to the destination's, once for each peer. Its keys may not be this process's.
func (p *passage) checkConnection(ctx context.Context, _ string) error {
	if p.peer().connects {
		return nil
	}
	to, _, err := p.destination(ctx)
	if err != nil {
		return err
	}
	m := p.migration()
	m.Destination = to.LibvirtURI
	if err := p.from.libvirt.Reaches(ctx, m); errors.Is(err, virt.ErrNoDomain) || virt.IsUnanswered(err) {
		return unanswered(err)
	} else if err != nil {
		return advice.With(fmt.Errorf("the libvirt of %s does not reach that of %s: %w", p.from.Name, to.Name, err), "%s", doctor.ConnectionRemedy(p.from.Name, to))
	}
	p.peer().connects = true
	return nil
}

func (p *passage) checkFitness(ctx context.Context, description string) error {
	there, err := p.to.libvirt.Fitness(ctx, description)
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	} else if err != nil || there == (virt.Fitness{}) {
		return unanswered(err)
	}
	here, err := p.from.libvirt.Fitness(ctx, description)
	if err != nil {
		return unanswered(err)
	}
	for _, part := range []struct {
		there, here  error
		what, remedy string
	}{
		{there.Machine, here.Machine, "emulator or machine type", "install the same QEMU there, or a later one"},
		{there.CPU, here.CPU, "CPU", "choose another peer, or boot the domain with a CPU model that both hosts have"},
		{there.Devices, here.Devices, "devices", "install the same QEMU and its modules there"},
	} {
		if part.there != nil && part.here == nil {
			return unansweredOr(part.there, advice.With(fmt.Errorf("%s cannot give it its %s: %w", p.to.Name, part.what, part.there), "%s", part.remedy))
		}
	}
	return nil
}

// migration returns what libvirt is to do, but not the way.
func (p *passage) migration() virt.Migration {
	o := &p.options
	return virt.Migration{
		Domain: p.domain.Name, Bandwidth: o.Bandwidth, Downtime: o.Downtime, AutoConverge: o.AutoConverge, Postcopy: o.Postcopy || o.TimeoutPostcopy,
		Persistent: o.Persistent, UndefineSource: o.UndefineSource, Disks: p.disks, Incremental: o.CopyStorageInc, Unsafe: o.Unsafe,
	}
}
