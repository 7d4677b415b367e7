package rdmaproto

import (
	"net/netip"
	"time"
)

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

// Answer is what a daemon tells a peer that asks. A hello with a Listener or with Awaited gets the first group of fields,
// one with an ID the second, one with Survey the third, and one with a GuestUUID the fourth. Any other gets the last.
type Answer struct {
	Listener Listener `json:"listener,omitempty"`
	// GuestUUID is the domain whose listener it is.
	GuestUUID string `json:"guest_uuid,omitempty"`
	// RequiresEncryption means that the source must not leave the migration to plain QEMU, unless that has TLS.
	RequiresEncryption bool `json:"requires_encryption,omitempty"`
	// Cordoned means that the host takes no guest in any way. The last group has it too.
	Cordoned bool `json:"cordoned,omitempty"`
	// Reason says why the listener is plain, and Remedy what to do. Busy means that it may help to ask again.
	Reason string `json:"reason,omitempty"`
	Remedy string `json:"remedy,omitempty"`
	Busy   bool   `json:"busy,omitempty"`

	// DowntimeMS is that of the migration with the ID, once it has ended.
	DowntimeMS *int64 `json:"downtime_ms,omitempty"`

	// Supplies has one for each of the hello's Needs. If libvirt does not answer, only Reason and Remedy are set.
	Supplies []Supply `json:"supplies,omitempty"`
	// FreeMemory is what a guest could get without swapping, and FreeHugeMemory the same in huge pages.
	// UnpromisedMemory is what it could get if the host's guests used all of theirs.
	FreeMemory       uint64 `json:"free_memory,omitempty"`
	FreeHugeMemory   uint64 `json:"free_huge_memory,omitempty"`
	UnpromisedMemory uint64 `json:"unpromised_memory,omitempty"`

	// Left and Returned are when the domain was last evacuated from this host, and restored to it.
	Left     time.Time `json:"left,omitzero"`
	Returned time.Time `json:"returned,omitzero"`

	// Addresses are all by which another host may reach this one.
	Addresses []netip.Addr `json:"addresses,omitempty"`
	// MigrationHost is where its libvirt has sources connect, if its operator has chosen that.
	MigrationHost string `json:"migration_host,omitempty"`
	// Room is how many migrations the asking host may have here, those under way included.
	Room     int  `json:"room,omitempty"`
	Draining bool `json:"draining,omitempty"`
	// Redirects means that its daemon carries tcp: migrations.
	Redirects bool `json:"redirects,omitempty"`
	// Asker is the asking host's entry among its peers, if it has one.
	Asker *Peer `json:"asker,omitempty"`
}

// Peer is how one host's settings name another.
type Peer struct {
	Name       string `json:"name"`
	Address    string `json:"address"`
	LibvirtURI string `json:"libvirt_uri,omitempty"`
}
