package virt

import (
	"context"
	"errors"

	"github.com/digitalocean/go-libvirt"
	"libvirt.org/go/libvirtxml"
)

// Entry is what a host's libvirt keeps of a domain, whether or not that runs.
type Entry struct {
	Name, UUID string
	Active     bool
	// Defined means that the domain outlives its QEMU, and Autostart that it boots with the host.
	Defined, Autostart bool
	// Disks are those that it writes to.
	Disks []Disk
}

// Entries returns all of the host's domains.
func (h Host) Entries(ctx context.Context) (all []Entry, err error) {
	err = h.ask(ctx, func(l *libvirt.Libvirt) error {
		domains, _, err := l.ConnectListAllDomains(1, 0)
		for _, domain := range domains {
			if entry, err := entryOf(l, domain); err == nil {
				all = append(all, entry)
			} else if !libvirt.IsNotFound(err) {
				return err
			}
		}
		return err
	})
	return all, err
}

// Entry looks a domain up by its UUID. The error is [ErrNoDomain] if the host has nothing of it.
func (h Host) Entry(ctx context.Context, uuid string) (entry Entry, err error) {
	raw, _ := parseUUID(uuid)
	err = h.ask(ctx, func(l *libvirt.Libvirt) error {
		domain, err := l.DomainLookupByUUID(raw)
		if err == nil {
			entry, err = entryOf(l, domain)
		}
		return err
	})
	return entry, err
}

func entryOf(l *libvirt.Libvirt, domain libvirt.Domain) (Entry, error) {
	description, err := l.DomainGetXMLDesc(domain, 0)
	if err != nil {
		return Entry{}, err
	}
	needs, err := NeedsOf(description)
	active, errActive := l.DomainIsActive(domain)
	defined, errDefined := l.DomainIsPersistent(domain)
	autostart, errAutostart := l.DomainGetAutostart(domain)
	return Entry{
		Name: domain.Name, UUID: uuidText(domain.UUID), Active: active == 1, Defined: defined == 1, Autostart: autostart == 1, Disks: needs.Disks,
	}, errors.Join(err, errActive, errDefined, errAutostart)
}

// Definition returns the XML with which the named domain would next boot.
func (h Host) Definition(ctx context.Context, name string) (description string, err error) {
	err = h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		description, err = l.DomainGetXMLDesc(domain, libvirt.DomainXMLInactive|libvirt.DomainXMLSecure)
		return err
	})
	return description, err
}

// Define stores a definition.
func (h Host) Define(ctx context.Context, description string) error {
	return h.ask(ctx, func(l *libvirt.Libvirt) error {
		_, err := l.DomainDefineXML(description)
		return err
	})
}

// Undefine removes the definition of a domain that runs on another host. Its firmware's
// variables and its TPM's state stay, since that host may have the same files.
func (h Host) Undefine(ctx context.Context, name string) error {
	return h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		description, err := l.DomainGetXMLDesc(domain, 0)
		var d libvirtxml.Domain
		if err = errors.Join(err, d.Unmarshal(description)); err != nil {
			return err
		}
		flags := libvirt.DomainUndefineKeepNvram
		if len(orZero(d.Devices).TPMs) > 0 {
			flags |= libvirt.DomainUndefineKeepTpm
		}
		return l.DomainUndefineFlags(domain, flags)
	})
}

// SetAutostart has a defined domain boot with its host.
func (h Host) SetAutostart(ctx context.Context, name string) error {
	return h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error { return l.DomainSetAutostart(domain, 1) })
}

// Attachments counts a domain's snapshots and checkpoints. libvirt keeps them beside the definition, and migrates neither.
func (h Host) Attachments(ctx context.Context, name string) (snapshots, checkpoints int32, err error) {
	err = h.askDomain(ctx, name, func(l *libvirt.Libvirt, domain libvirt.Domain) error {
		_, checkpoints, _ = l.DomainListAllCheckpoints(domain, 0, 0) // a libvirt that has none refuses the call
		snapshots, err = l.DomainSnapshotNum(domain, 0)
		return err
	})
	return snapshots, checkpoints, err
}
