package virt

import (
	"cmp"
	"context"
	"errors"

	"github.com/digitalocean/go-libvirt"
	"libvirt.org/go/libvirtxml"
)

// Memory is how an active domain's RAM is set up.
type Memory struct {
	Domain, UUID string
	Size         uint64
	// Resident is how much of that the host has given it.
	Resident uint64
	// Shared means that some of it is shared memory, which a NIC can write.
	Shared bool
	// PrivateFile means that some of it is a private mapping of a file, which is relayed.
	// Huge pages do not count, since their file has no content of its own.
	PrivateFile bool
	HugePages   bool
	// Immediate means that QEMU allocates all pages at start.
	Immediate bool
	// Constrained means that the domain has memory limits or NUMA binding, which
	// shared pages that the daemon touches first may escape.
	Constrained bool
}

// Memory describes the named domain.
func (h Host) Memory(ctx context.Context, name string) (memory Memory, err error) {
	err = h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		memory, err = h.describe(l, domain)
		return err
	})
	return memory, err
}

// Memories describes all active domains.
func (h Host) Memories(ctx context.Context) (all []Memory, err error) {
	err = h.ask(ctx, func(l *libvirt.Libvirt) error {
		domains, _, err := l.ConnectListAllDomains(1, libvirt.ConnectListDomainsActive)
		for _, domain := range domains {
			if memory, err := h.describe(l, domain); err == nil {
				all = append(all, memory)
			} else if !libvirt.IsNotFound(err) && !errors.Is(err, ErrNoDomain) {
				return err
			}
		}
		return err
	})
	return all, err
}

func (h Host) describe(l *libvirt.Libvirt, domain libvirt.Domain) (Memory, error) {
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
	m := memoryOf(d)
	m.Resident = m.Size
	if !m.Immediate && !m.Shared {
		m.Resident = min(m.Size, cmp.Or(h.pidOf(d.Name).Resident(), m.Size))
	}
	return m, nil
}

// memoryOf follows libvirt's choice of a backend for each NUMA cell.
func memoryOf(d libvirtxml.Domain) Memory {
	backing := cmp.Or(d.MemoryBacking, new(libvirtxml.DomainMemoryBacking))
	source := cmp.Or(backing.MemorySource, new(libvirtxml.DomainMemorySource)).Type
	access := cmp.Or(backing.MemoryAccess, new(libvirtxml.DomainMemoryAccess)).Mode
	allocation := cmp.Or(backing.MemoryAllocation, new(libvirtxml.DomainMemoryAllocation)).Mode
	if source == "memfd" {
		access = cmp.Or(access, "shared")
	}
	m := Memory{
		Domain:      d.Name,
		UUID:        d.UUID,
		Size:        uint64(d.Memory.Value) << 10, // libvirt always reports KiB
		HugePages:   backing.MemoryHugePages != nil,
		Constrained: d.MemoryTune != nil || d.NUMATune != nil,
	}
	m.Immediate = m.HugePages || allocation == "immediate"

	cells := []libvirtxml.DomainCell{{}}
	if d.CPU != nil && d.CPU.Numa != nil && len(d.CPU.Numa.Cell) > 0 {
		cells = d.CPU.Numa.Cell
	}
	for _, cell := range cells {
		mode := cmp.Or(cell.MemAccess, access)
		// libvirt takes a file whenever the access is spelled out, even as private.
		inFile := source == "file" || mode != ""
		if mode == "shared" {
			m.Shared = true
		} else if inFile && !m.HugePages {
			m.PrivateFile = true
		}
	}
	return m
}
