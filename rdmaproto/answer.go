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
	// ListenerOther is a service that has nothing to do with a migration.
	ListenerOther Listener = "other"
	ListenerNone  Listener = "none"
)

// Answer is what a daemon tells a peer that asks. A hello with a Listener gets Listener and
// Reason, one with an ID gets DowntimeMS, and any other gets the remaining fields.
type Answer struct {
	Listener Listener `json:"listener,omitempty"`
	// Reason says why the listener is plain.
	Reason string `json:"reason,omitempty"`

	// DowntimeMS is that of the migration with the ID, once it has ended.
	DowntimeMS *int64 `json:"downtime_ms,omitempty"`

	// Addresses are all by which another host may reach this one.
	Addresses []netip.Addr `json:"addresses,omitempty"`
	// OtherPorts are those of libvirt's migration ports on which other services listen.
	OtherPorts []uint16 `json:"other_ports,omitempty"`
	// Room is how many migrations the asking host may have here, those under way included.
	Room     int  `json:"room,omitempty"`
	Draining bool `json:"draining,omitempty"`
	// FreeMemory is what a guest could get without swapping, and FreeHugeMemory the same in huge pages.
	FreeMemory     uint64 `json:"free_memory,omitempty"`
	FreeHugeMemory uint64 `json:"free_huge_memory,omitempty"`
}
