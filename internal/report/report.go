// Package report is what the proxy says about a migration. The JSON names are a
// promise to users: add to them, and never change one.
package report

import (
	"crypto/rand"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// The statuses.
const (
	Running   = "running"
	Completed = "completed"
	Failed    = "failed"
)

// The roles.
const (
	Source      = "source"
	Destination = "destination"
)

// Report describes one migration from one side. docs/cli.md explains the fields.
type Report struct {
	ID             string    `json:"id"`
	Role           string    `json:"role"`
	Peer           string    `json:"peer"`
	Guest          string    `json:"guest,omitempty"`
	Started        time.Time `json:"started"`
	Status         string    `json:"status"`
	Phase          string    `json:"phase"`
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
	BytesWire    uint64 `json:"bytes_wire"`

	BytesUnchanged          uint64 `json:"bytes_unchanged"`
	BytesSavedByCompression uint64 `json:"bytes_saved_by_compression"`

	TotalMS            int64  `json:"total_ms"`
	DowntimeMS         *int64 `json:"downtime_ms,omitempty"`
	RegistrationWaitMS int64  `json:"registration_wait_ms"`
	Rate               uint64 `json:"rate"`
	Pass               int    `json:"pass"`
	DirtyRate          uint64 `json:"dirty_rate,omitempty"`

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
	if err != nil {
		r.Status, r.Phase, r.Error = Failed, handover.Failed.String(), err.Error()
	}
}

// Block is a RAM block and its placement.
type Block struct {
	Name      string              `json:"name"`
	Size      uint64              `json:"size"`
	Placement rdmaproto.Placement `json:"placement"`
	Reason    string              `json:"reason"`
}

// Tracker collects a report while the migration runs. Any goroutine may use it.
type Tracker struct {
	Direct, RDMA, Zero, Relayed, Unchanged, Saved atomic.Uint64

	mu      sync.Mutex // guards the fields below
	report  Report
	sources []func(*Report)
	// The rate is taken between two samples about a second apart.
	sampledAt    time.Time
	sampledBytes uint64
}

// NewID returns a name for a migration.
func NewID() string { return strings.ToLower(rand.Text()[:10]) }

// NewTracker starts the report of a migration that begins now.
func NewTracker(id, role, peer, guest string) *Tracker {
	now := time.Now()
	return &Tracker{sampledAt: now, report: Report{ID: id, Role: role, Peer: peer, Guest: guest,
		Started: now, Status: Running, Phase: handover.Opening.String(), Transport: session.TCP, Blocks: []Block{}}}
}

// Restart says that the migration begins only now.
func (t *Tracker) Restart(id, peer string) {
	t.Update(func(r *Report) { r.ID, r.Peer, r.Started, t.sampledAt = id, peer, time.Now(), time.Now() })
}

// Update changes the report.
func (t *Tracker) Update(change func(*Report)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change(&t.report)
}

// Follow has fill bring the report up to date before each reading, until End.
func (t *Tracker) Follow(fill func(*Report)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sources = append(t.sources, fill)
}

// FollowSession takes the transport and the counts from s.
func (t *Tracker) FollowSession(s *session.Session) {
	t.Follow(func(r *Report) {
		status, c := s.Status(), &s.Counters
		r.Transport, r.TransportReason, r.Encrypted, r.Reconnects = status.Transport, status.Reason, status.Encrypted, status.Reconnects
		r.BytesWire = c.Sent.Load() + c.Received.Load()
		r.WorkRequests, r.Completions, r.CgoCalls = c.WorkRequests.Load(), c.Completions.Load(), c.CgoCalls.Load()
	})
}

// FollowPhases returns what a [handover.Loop] is to call at each move.
func (t *Tracker) FollowPhases(log *slog.Logger) func(from, to handover.Phase) {
	return func(from, to handover.Phase) {
		log.Info("phase changed", "from", from.String(), "to", to.String())
		t.Update(func(r *Report) { r.Phase = to.String() })
	}
}

// SetBlocks replaces the report's blocks.
func (t *Tracker) SetBlocks(table []rdmaproto.Block) {
	blocks := make([]Block, len(table))
	for i, b := range table {
		blocks[i] = Block{session.Printable(b.Name), b.Size, b.Placement, session.Printable(b.Reason)}
	}
	t.Update(func(r *Report) { r.Blocks = blocks })
}

// LogPlacements logs each block that is placed directly, and each large one that is not.
func LogPlacements(log *slog.Logger, table []rdmaproto.Block) {
	const worthMention = 32 << 20 // above any firmware or video RAM of the usual size
	for _, b := range table {
		if b.Placement != rdmaproto.Relay || b.Size >= worthMention {
			log.Info("block placed", "block", b.Name, "size", b.Size, "placement", b.Placement, "reason", b.Reason)
		}
	}
}

// Report returns the report as it stands.
func (t *Tracker) Report() Report {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.refresh()
	return t.report
}

func (t *Tracker) refresh() {
	r := &t.report
	if r.Status != Running {
		return
	}
	for _, fill := range t.sources {
		fill(r)
	}
	r.BytesDirect, r.BytesRDMA, r.BytesZero, r.BytesRelayed = t.Direct.Load(), t.RDMA.Load(), t.Zero.Load(), t.Relayed.Load()
	r.BytesUnchanged, r.BytesSavedByCompression = t.Unchanged.Load(), t.Saved.Load()
	r.TotalMS = time.Since(r.Started).Milliseconds()
	if elapsed, moved := time.Since(t.sampledAt), r.BytesDirect+r.BytesRelayed; elapsed >= time.Second || r.Rate == 0 && elapsed > 0 {
		r.Rate = uint64(float64(moved-t.sampledBytes) / elapsed.Seconds())
		t.sampledAt, t.sampledBytes = time.Now(), moved
	}
}

// End fixes the report, with err as the result. Later calls change only that.
func (t *Tracker) End(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := &t.report
	if r.Status == Running {
		t.refresh()
		t.sources = nil
		r.PinnedBytes = 0
		r.Rate = (r.BytesDirect + r.BytesRelayed) * 1000 / uint64(max(r.TotalMS, 1))
	}
	r.SetResult(err)
}
