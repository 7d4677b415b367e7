package virt

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/digitalocean/go-libvirt"
	"libvirt.org/go/libvirtxml"

	"github.com/qrdma/qrdma-proxy/internal/advice"
)

// This file has libvirt judge a migration without starting one.

// Description returns an active domain's XML, as a destination would get it.
func (h Host) Description(ctx context.Context, name string) (description string, err error) {
	err = h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		description, err = l.DomainGetXMLDesc(domain, libvirt.DomainXMLMigratable)
		return err
	})
	return description, err
}

// MayLeave returns libvirt's own refusal of a migration, if it has one at the source. It makes the
// first call of a migration, which starts no job unless it is asked for change protection.
func (h Host) MayLeave(ctx context.Context, m Migration) error {
	err := h.askDomain(ctx, m.Domain, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		_, _, err := l.DomainMigrateBegin3Params(domain, m.params(), uint32(m.flags()))
		return err
	})
	if hasCode(err, libvirt.ErrMigrateUnsafe) {
		return advice.With(err, "give --copy-storage-all to copy the disks that the peer does not share, or --unsafe if it shares them all")
	}
	return err
}

// Fitness says why a host could not run a domain. Each field is nil where it could.
type Fitness struct{ Machine, CPU, Devices error }

// Fitness takes a domain's XML. These checks refuse some domains that do run, so only
// a refusal counts that the domain's present host does not give too.
func (h Host) Fitness(ctx context.Context, description string) (f Fitness, err error) {
	var d libvirtxml.Domain
	if err := d.Unmarshal(description); err != nil {
		return f, err
	}
	optional := func(text string) (value libvirt.OptString) {
		if text != "" {
			value = libvirt.OptString{text}
		}
		return value
	}
	system := orZero(orZero(d.OS).Type)
	emulator, arch, machine, kind := optional(orZero(d.Devices).Emulator), optional(system.Arch), optional(system.Machine), optional(d.Type)
	// The first question about an emulator has libvirt start it, which takes long on a busy host.
	err = h.askWithin(ctx, remoteTimeout, func(l *libvirt.Libvirt) error {
		if _, f.Machine = l.ConnectGetDomainCapabilities(emulator, arch, machine, kind, 0); f.Machine != nil {
			return nil
		}
		if d.CPU != nil && d.CPU.Model != nil {
			cpu, err := d.CPU.Marshal()
			if err != nil {
				return err
			}
			_, f.CPU = l.ConnectCompareHypervisorCPU(emulator, arch, machine, kind, cpu, uint32(libvirt.ConnectCompareCPUFailIncompatible))
		}
		_, f.Devices = l.ConnectDomainXMLToNative("qemu-argv", description, 0)
		return nil
	})
	return f, err
}

// Reaches says why h's libvirt cannot begin a migration with its destination's. libvirt has no call for
// that alone. So this begins one by a way that the destination refuses before it has done anything.
func (h Host) Reaches(ctx context.Context, m Migration) error {
	const scheme = "only-a-check"
	m.URI = scheme + "://"
	err := h.askWithin(ctx, remoteTimeout, func(l *libvirt.Libvirt) error {
		domain, err := l.DomainLookupByName(m.Domain)
		if err == nil {
			_, err = l.DomainMigratePerform3Params(domain, libvirt.OptString{m.Destination}, m.params(), nil, m.flags())
		}
		return err
	})
	// On a busy host, libvirt may tell of the end of its ssh in place of the refusal. It quotes ssh
	// between two colons, and an ssh that could not connect has said why.
	endedWithoutAWord := hasCode(err, libvirt.ErrSystemError) && strings.Contains(err.Error(), ": : ")
	if endedWithoutAWord || hasCode(err, libvirt.ErrArgumentUnsupported) && strings.Contains(err.Error(), scheme) {
		return nil
	}
	return err
}

// IsApartFrom says why libvirt would not take another for a host of its own.
func (h Host) IsApartFrom(ctx context.Context, other Host) error {
	own, err := h.uuid(ctx)
	if err != nil {
		return err
	}
	others, err := other.uuid(ctx)
	if err == nil && own == others {
		return advice.With(fmt.Errorf("libvirt takes %s for the same host, since both have the UUID %s", other.remote.uri, own),
			"correct the URI, or give each host its own host_uuid in libvirtd.conf")
	}
	return err
}

func (h Host) uuid(ctx context.Context) (string, error) {
	var capabilities libvirtxml.Caps
	err := h.askWithin(ctx, remoteTimeout, func(l *libvirt.Libvirt) error {
		text, err := l.ConnectGetCapabilities()
		if err != nil {
			return err
		}
		return capabilities.Unmarshal(text)
	})
	return capabilities.Host.UUID, err
}

// IsUnanswered says whether an error is no judgement of libvirt's, so that the same call may succeed later.
func IsUnanswered(err error) bool {
	return err != nil && !errors.Is(err, ErrNoDomain) && !errors.Is(err, ErrUnsettled) && !errors.Is(err, errors.ErrUnsupported) &&
		(!errors.As(err, new(libvirt.Error)) || errors.Is(err, ErrUnreachable) || hasCode(err, libvirt.ErrOperationTimeout, libvirt.ErrRPC, libvirt.ErrNoConnect))
}
