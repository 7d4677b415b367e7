package rdmaproto

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
)

const (
	// Magic opens each side's first message on a connection.
	Magic = "QRDM"
	// MaxGreeting bounds a [Hello] or a [Welcome], in bytes.
	MaxGreeting = 256 << 10

	// CheckSize is the size of the one block of a session that is a check.
	CheckSize = 4 << 20

	// Version is the one version of the protocol that this release speaks.
	Version = 3
)

// ErrNotProxy means that the other end does not speak this protocol.
var ErrNotProxy = errors.New("the other end is not a qrdma-proxy")

// Offer opens each greeting, and has the same form in every version so that any two
// proxies can name each other's. Both fields hold the sender's one version.
type Offer struct {
	MinVersion int `json:"min_version"`
	MaxVersion int `json:"max_version"`
}

// NewOffer returns the offer of [Version].
func NewOffer() Offer { return Offer{Version, Version} }

// Hello opens a TCP connection: a new session or, with Join, a lane of one.
type Hello struct {
	Offer
	// Join is an encoded [Join]. With it, the fields below are absent.
	Join []byte `json:"join,omitempty"`

	// Nonce is random, and the same in each hello for one session. Attempt grows with each.
	// A source that has lost the welcome thus gets the session that it has opened, and no second.
	Nonce   []byte `json:"nonce,omitempty"`
	Attempt uint32 `json:"attempt,omitempty"`

	// Check asks for a session that has no guest, to measure the link.
	Check bool `json:"check,omitempty"`
	// Ask asks for an [Answer], and for no session.
	Ask bool `json:"ask,omitempty"`
	// Survey asks what memory the host has left, and what it has of the Needs.
	Survey bool   `json:"survey,omitempty"`
	Needs  []Need `json:"needs,omitempty"`
	// Awaited asks whether the daemon would take the guest with the GuestUUID, on its unix socket.
	Awaited bool `json:"awaited,omitempty"`
	// Cancels says that the migration with the ID is about to be aborted, only to be started in another way.
	Cancels bool `json:"cancels,omitempty"`
	// Listener is the address that the source QEMU has dialled, if its connection was redirected.
	Listener netip.AddrPort `json:"listener,omitzero"`
	// Disks asks for a session that only carries one connection to the NBD server at Listener.
	Disks bool `json:"disks,omitempty"`
	// ID names the migration in both hosts' logs.
	ID        string `json:"id,omitempty"`
	Host      string `json:"host,omitempty"`
	GuestUUID string `json:"guest_uuid,omitempty"`
	// Transport is "auto", "rdma" or "tcp".
	Transport       string  `json:"transport,omitempty"`
	ResumeTimeoutMS int64   `json:"resume_timeout_ms,omitempty"`
	Pinning         Pinning `json:"pinning,omitzero"`
	// ResumeTimeoutIsDefault means that no operator chose the timeout, so it gives
	// way to one that the peer's operator did choose.
	ResumeTimeoutIsDefault bool `json:"resume_timeout_is_default,omitempty"`
	// RDMA lists the addresses from which the source can make RDMA lanes.
	RDMA []netip.Addr `json:"rdma,omitempty"`
	// Encrypt asks for nothing of the guest to cross in the clear, and StrictOrdering for no relaxed ordering.
	Encrypt        bool `json:"encrypt,omitempty"`
	StrictOrdering bool `json:"strict_ordering,omitempty"`
}

// Pinning says how guest memory is to be registered. Zero fields leave the
// choice open.
type Pinning struct {
	// Registration is "auto", "whole", "chunk", "odp" or "staged".
	Registration string `json:"registration,omitempty"`
	ChunkSize    uint64 `json:"chunk_size,omitempty"`
	// MaxPinned is absent for no limit.
	MaxPinned *uint64 `json:"max_pinned,omitempty"`
}

// Welcome answers a [Hello].
type Welcome struct {
	Offer
	// Refusal says why the peer will not go on, and Remedy what its operator can do about that.
	// Busy means that the same hello may be taken later. With a Refusal, all other fields are absent.
	Refusal string `json:"refusal,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
	Busy    bool   `json:"busy,omitempty"`

	Host string `json:"host,omitempty"`
	// Aliases are the other names under which the destination finds itself among its peers.
	Aliases []string `json:"aliases,omitempty"`
	// Answer is a daemon's to a hello with Ask. With it, the fields below are absent.
	Answer  *Answer `json:"answer,omitempty"`
	Session []byte  `json:"session,omitempty"`
	// Secret is what the session's lane tokens are derived from.
	Secret          []byte `json:"secret,omitempty"`
	ResumeTimeoutMS int64  `json:"resume_timeout_ms,omitempty"`
	// Transport is "auto", "rdma" or "tcp": what both sides allow.
	Transport string `json:"transport,omitempty"`
	// RDMA lists the HOST:PORT addresses for RDMA lanes. NoRDMA says why not.
	RDMA   []string `json:"rdma,omitempty"`
	NoRDMA string   `json:"no_rdma,omitempty"`
	// Managed means that [Prepare] configures the destination QEMU. In postcopy, the guest then
	// runs only after the source's notice that its QEMU has given the guest up.
	Managed bool `json:"managed,omitempty"`
	// Held means that the destination will not run the guest before [Finish].
	Held bool `json:"held,omitempty"`
	// OneChannel means that the destination QEMU can take no channel but the main one.
	OneChannel bool `json:"one_channel,omitempty"`
	// Compress is "off", "fast" or "strong" if the destination's operator has chosen that. Anything else leaves the choice to the source.
	Compress string `json:"compress,omitempty"`
	// Verify asks for a checksum in each frame that has page data.
	Verify bool `json:"verify,omitempty"`
	// WholePages asks for no [OpPart] and no [OpKept].
	WholePages bool `json:"whole_pages,omitempty"`
	// ResumeTimeoutIsDefault means that neither side's operator chose the timeout.
	ResumeTimeoutIsDefault bool `json:"resume_timeout_is_default,omitempty"`
	// Encrypt means that RDMA lanes are encrypted.
	Encrypt bool `json:"encrypt,omitempty"`
	// DisksInClear means that the guest's disks are being copied past the proxies, without QEMU's TLS.
	DisksInClear bool `json:"disks_in_clear,omitempty"`
}

// WriteGreeting writes a [Hello] or a [Welcome].
func WriteGreeting[T Hello | Welcome](w io.Writer, greeting T) error {
	body, err := json.Marshal(greeting)
	if err != nil {
		return err
	}
	_, err = w.Write(append(binary.BigEndian.AppendUint32([]byte(Magic), uint32(len(body))), body...))
	return err
}

// ReadGreeting reads a [Hello] or a [Welcome], and nothing beyond it.
func ReadGreeting[T Hello | Welcome](r io.Reader) (T, error) {
	var greeting T
	var word [4]byte
	if _, err := io.ReadFull(r, word[:]); err != nil {
		return greeting, err
	}
	if string(word[:]) != Magic {
		return greeting, fmt.Errorf("%w: it began with %q", ErrNotProxy, word[:])
	}
	if _, err := io.ReadFull(r, word[:]); err != nil {
		return greeting, err
	}
	length := int64(binary.BigEndian.Uint32(word[:]))
	if length > MaxGreeting {
		return greeting, fmt.Errorf("a greeting of %d bytes exceeds the limit of %d", length, MaxGreeting)
	}
	// The buffer grows with what arrives, not with what the length claims.
	body, err := io.ReadAll(io.LimitReader(r, length))
	if err != nil {
		return greeting, err
	} else if int64(len(body)) < length {
		return greeting, io.ErrUnexpectedEOF
	}
	if err := json.Unmarshal(body, &greeting); err != nil {
		return greeting, fmt.Errorf("malformed greeting: %.200w", err)
	}
	return greeting, nil
}
