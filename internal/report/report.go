// Package report is what the proxy says about a migration. The JSON names are a
// promise to users: add to them, and never change one.
package report

import (
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// The statuses.
const (
	Running   = "running"
	Completed = "completed"
	Failed    = "failed"
	// Refused is a migration that was not begun, and Bypassed one that has gone past the daemon.
	Refused  = "refused"
	Bypassed = "bypassed"
	// Cancelled is one that a command has aborted, only to start it in another way.
	Cancelled = "cancelled"
)

// PhaseDisks is that of a migration whose memory has yet to follow its disks. The other phases are those of [handover.Phase].
const PhaseDisks = "disks"

// The roles.
const (
	Source      = "source"
	Destination = "destination"
)

// What can limit a migration.
const (
	ByLink        = "link"
	ByCap         = "cap"
	BySource      = "source"
	ByDestination = "destination"
	ByQEMU        = "qemu"
	ByOutage      = "outage"
)

// Limits lists them.
var Limits = []string{ByLink, ByCap, BySource, ByDestination, ByQEMU, ByOutage}

// Report describes one migration from one side. docs/cli.md explains the fields.
type Report struct {
	ID             string    `json:"id"`
	Role           string    `json:"role"`
	Peer           string    `json:"peer"`
	Guest          string    `json:"guest,omitempty"`
	Started        time.Time `json:"started"`
	Status         string    `json:"status"`
	Phase          string    `json:"phase"`
	Waiting        bool      `json:"waiting,omitempty"`
	Error          string    `json:"error,omitempty"`
	OutcomeUnknown bool      `json:"outcome_unknown,omitempty"`

	Transport       string `json:"transport"`
	TransportReason string `json:"transport_reason,omitempty"`
	Encrypted       bool   `json:"encrypted"`
	Reconnects      int    `json:"reconnects"`

	BytesDirect  uint64 `json:"bytes_direct"`
	BytesRDMA    uint64 `json:"bytes_rdma"`
	BytesZero    uint64 `json:"bytes_zero"`
	BytesRelayed uint64 `json:"bytes_relayed"`
	BytesDisk    uint64 `json:"bytes_disk,omitempty"`
	BytesWire    uint64 `json:"bytes_wire"`

	BytesUnchanged          uint64 `json:"bytes_unchanged"`
	BytesSavedByCompression uint64 `json:"bytes_saved_by_compression"`

	TotalMS            int64  `json:"total_ms"`
	DowntimeMS         *int64 `json:"downtime_ms,omitempty"`
	RegistrationWaitMS int64  `json:"registration_wait_ms"`
	Rate               uint64 `json:"rate"`
	Pass               int    `json:"pass"`
	DirtyRate          uint64 `json:"dirty_rate,omitempty"`

	TotalBytes     uint64  `json:"total_bytes,omitempty"`
	RemainingBytes *uint64 `json:"remaining_bytes,omitempty"`
	EtaMS          *int64  `json:"eta_ms,omitempty"`
	LimitedBy      string  `json:"limited_by,omitempty"`
	NotConverging  bool    `json:"not_converging,omitempty"`
	Advice         string  `json:"advice,omitempty"`
	OutageMS       int64   `json:"outage_ms,omitempty"`

	DowntimeLimitMS  int64 `json:"downtime_limit_ms,omitempty"`
	DowntimeNeededMS int64 `json:"downtime_needed_ms,omitempty"`
	DowntimeRaised   bool  `json:"downtime_raised,omitempty"`

	PinnedBytes     uint64 `json:"pinned_bytes"`
	PeakPinnedBytes uint64 `json:"peak_pinned_bytes"`
	WorkRequests    uint64 `json:"work_requests"`
	Completions     uint64 `json:"completions"`
	CgoCalls        uint64 `json:"cgo_calls"`

	Blocks []Block `json:"blocks"`
}

// SetResult makes the report that of a migration which has ended with err.
func (r *Report) SetResult(err error) {
	r.Status, r.Phase, r.Error, r.OutcomeUnknown = Completed, handover.Done.String(), "", handover.IsUnknown(err)
	r.EtaMS, r.OutageMS, r.Waiting = nil, 0, false
	if err != nil {
		r.Status, r.Phase, r.Error = Failed, handover.Failed.String(), err.Error()
	} else {
		r.RemainingBytes, r.NotConverging, r.Advice, r.DowntimeNeededMS = new(uint64(0)), false, "", 0
	}
}

// Cancel makes the report of a failure that of a cancellation.
func (r *Report) Cancel() {
	if r.Status == Failed && !r.OutcomeUnknown {
		r.Status, r.Error, r.Advice = Cancelled, "it did not converge, and is started again with auto-converge", ""
	}
}

// Moved returns the bytes of memory and disks that have been carried, before compression.
func (r *Report) Moved() uint64 { return r.BytesDirect + r.BytesRelayed + r.BytesDisk }

// Saved returns the bytes that did not have to cross.
func (r *Report) Saved() uint64 { return r.BytesUnchanged + r.BytesSavedByCompression }

// Block is a RAM block and its placement.
type Block struct {
	Name      string              `json:"name"`
	Size      uint64              `json:"size"`
	Placement rdmaproto.Placement `json:"placement"`
	Reason    string              `json:"reason"`
}
