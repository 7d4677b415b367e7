package virt

import (
	"context"
	"errors"
	"slices"

	"github.com/digitalocean/go-libvirt"
	"libvirt.org/go/libvirtxml"
)

// Memory is how an active domain's RAM is set up.
type Memory struct {
	Domain string
	Size   uint64
	Shared bool
	// Immediate means that QEMU allocates all pages at start.
	Immediate bool
	// Constrained means that the domain has memory limits or NUMA binding, which
	// pages that the daemon touches first may escape.
	Constrained bool
}

// Memory describes the named domain.
func (h Host) Memory(ctx context.Context, name string) (memory Memory, err error) {
	err = h.ask(ctx, func(l *libvirt.Libvirt) error {
		domain, err := l.DomainLookupByName(name)
		if err != nil {
			return err
		}
		memory, err = describe(l, domain)
		return err
	})
	return memory, err
}

// Memories describes all active domains.
func (h Host) Memories(ctx context.Context) (all []Memory, err error) {
	err = h.ask(ctx, func(l *libvirt.Libvirt) error {
		domains, _, err := l.ConnectListAllDomains(1, libvirt.ConnectListDomainsActive)
		for _, domain := range domains {
			if memory, err := describe(l, domain); err == nil {
				all = append(all, memory)
			} else if !libvirt.IsNotFound(err) && !errors.Is(err, ErrNoDomain) {
				return err
			}
		}
		return err
	})
	return all, err
}

func describe(l *libvirt.Libvirt, domain libvirt.Domain) (Memory, error) {
	text, err := l.DomainGetXMLDesc(domain, 0)
	if err != nil {
		return Memory{}, err
	}
	var d libvirtxml.Domain
	if err := d.Unmarshal(text); err != nil {
		return Memory{}, err
	}
	if d.ID == nil || d.Memory == nil {
		return Memory{}, ErrNoDomain
	}
	m := Memory{Domain: d.Name, Size: uint64(d.Memory.Value) << 10} // libvirt always reports KiB
	if b := d.MemoryBacking; b != nil {
		memfd := b.MemorySource != nil && b.MemorySource.Type == "memfd" // shared unless told otherwise
		m.Shared = b.MemoryAccess == nil && memfd || b.MemoryAccess != nil && b.MemoryAccess.Mode == "shared"
		m.Immediate = b.MemoryHugePages != nil || b.MemoryAllocation != nil && b.MemoryAllocation.Mode == "immediate"
	}
	if d.CPU != nil && d.CPU.Numa != nil {
		m.Shared = m.Shared || slices.ContainsFunc(d.CPU.Numa.Cell, func(c libvirtxml.DomainCell) bool { return c.MemAccess == "shared" })
	}
	m.Constrained = d.MemoryTune != nil || d.NUMATune != nil
	return m, nil
}
