package rdmaproto

import "net/netip"

// Listener is what listens at the address that a [Hello] asks about.
type Listener string

// The listeners.
const (
	// ListenerMigration is the QEMU of a domain that waits for its guest.
	ListenerMigration Listener = "migration"
	// ListenerDisks is the NBD server of such a domain.
	ListenerDisks Listener = "disks"
	// ListenerPlain is either of those, but the daemon will not carry the connection.
	ListenerPlain Listener = "plain"
	// ListenerOther is anything else, or nothing.
	ListenerOther Listener = "other"
)

// Answer is what a daemon tells a peer that asks. A hello with a Listener gets the first group
// of fields, one with an ID gets DowntimeMS, and any other gets the remaining fields.
type Answer struct {
	Listener Listener `json:"listener,omitempty"`
	// GuestUUID is the domain whose listener it is.
	GuestUUID string `json:"guest_uuid,omitempty"`
	// RequiresEncryption means that the source must not leave the migration to plain QEMU.
	RequiresEncryption bool `json:"requires_encryption,omitempty"`
	// Reason says why the listener is plain, and Remedy what to do. Busy means that it may help to ask again.
	Reason string `json:"reason,omitempty"`
	Remedy string `json:"remedy,omitempty"`
	Busy   bool   `json:"busy,omitempty"`

	// DowntimeMS is that of the migration with the ID, once it has ended.
	DowntimeMS *int64 `json:"downtime_ms,omitempty"`

	// Addresses are all by which another host may reach this one.
	Addresses []netip.Addr `json:"addresses,omitempty"`
	// MigrationHost is where its libvirt has sources connect, if its operator has chosen that.
	MigrationHost string `json:"migration_host,omitempty"`
	// Room is how many migrations the asking host may have here, those under way included.
	Room     int  `json:"room,omitempty"`
	Draining bool `json:"draining,omitempty"`
	// FreeMemory is what a guest could get without swapping, and FreeHugeMemory the same in huge pages.
	FreeMemory     uint64 `json:"free_memory,omitempty"`
	FreeHugeMemory uint64 `json:"free_huge_memory,omitempty"`
}
