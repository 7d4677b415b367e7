package report

import (
	"crypto/rand"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Tracker collects a report while the migration runs. Any goroutine may use it.
type Tracker struct {
	Direct, RDMA, Zero, Relayed, Unchanged, Saved atomic.Uint64
	// DisksInClear keeps the report from saying that the migration was encrypted.
	DisksInClear atomic.Bool
	// Cancelled makes a failure a cancellation.
	Cancelled atomic.Bool

	mu      sync.Mutex // guards the fields below
	report  Report
	sources []func(*Report)
	// sessions are those of the memory and of each disk, and disks count the bytes of those.
	sessions []*session.Session
	disks    []*atomic.Uint64
	// samples are the latest, the oldest first. The rate is taken from that one to the present.
	samples []sample
	ticks   int
	timer   *time.Timer
	warned  bool // that it is not converging
}

type sample struct {
	at    time.Time
	moved uint64
}

const (
	sampleInterval = 500 * time.Millisecond
	keptSamples    = 4
	// Progress is logged at every so many samples.
	samplesPerLog = 20
)

// NewID returns a name for a migration.
func NewID() string { return strings.ToLower(rand.Text()[:10]) }

// NewTracker starts the report of a migration that begins now.
func NewTracker(id, role, peer, guest string) *Tracker {
	now := time.Now()
	return &Tracker{samples: []sample{{at: now}}, report: Report{ID: id, Role: role, Peer: peer, Guest: guest,
		Started: now, Status: Running, Phase: handover.Opening.String(), Transport: session.TCP, Blocks: []Block{}}}
}

// Restart says that the migration begins only now, unless its disks have begun it.
func (t *Tracker) Restart(id, peer string) {
	t.Update(func(r *Report) {
		if len(t.disks) == 0 {
			r.ID, r.Peer, r.Started = id, peer, time.Now()
			t.samples = []sample{{at: r.Started}}
		}
	})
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

// FollowSession takes the transport and the counts from s, and logs the progress there until End.
func (t *Tracker) FollowSession(s *session.Session) {
	t.Follow(func(r *Report) {
		status, c := s.Status(), &s.Counters
		r.Transport, r.TransportReason, r.Reconnects = status.Transport, status.Reason, status.Reconnects
		r.Encrypted = status.Encrypted && !t.DisksInClear.Load()
		r.OutageMS = status.Outage.Milliseconds()
		r.WorkRequests, r.Completions, r.CgoCalls = c.WorkRequests.Load(), c.Completions.Load(), c.CgoCalls.Load()
	})
	t.Update(func(r *Report) {
		if r.Phase == PhaseDisks {
			r.Phase = handover.Opening.String()
		}
		t.addSession(s)
	})
}

// FollowDisk counts the copy of a disk, which has a session of its own.
func (t *Tracker) FollowDisk(s *session.Session, bytes *atomic.Uint64) {
	t.Update(func(r *Report) {
		if r.Phase == PhaseDisks {
			r.Encrypted = s.Status().Encrypted
		}
		t.disks = append(t.disks, bytes)
		t.addSession(s)
	})
}

// addSession starts the samples at the first. The caller holds the mutex.
func (t *Tracker) addSession(s *session.Session) {
	t.sessions = append(t.sessions, s)
	if t.timer == nil {
		t.timer = time.AfterFunc(sampleInterval, func() { t.tick(s.Log) })
	}
}

// tick takes a sample, so that the rate is a recent one however seldom the report is read.
func (t *Tracker) tick(log *slog.Logger) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := &t.report
	if r.Status != Running {
		return
	}
	t.timer.Reset(sampleInterval)
	t.refresh()
	t.samples = append(t.samples[max(0, len(t.samples)+1-keptSamples):], sample{time.Now(), r.Moved()})
	t.ticks++
	if r.NotConverging && !t.warned {
		log.Warn("the migration is not converging", append(r.progress(), "advice", r.Advice)...)
	} else if t.ticks%samplesPerLog == 0 {
		log.Info("progress", r.progress()...)
	}
	t.warned = t.warned || r.NotConverging
}

// progress returns the attributes of a log line.
func (r *Report) progress() []any {
	attributes := []any{"phase", r.Phase, "pass", r.Pass, "rate", r.Rate, "dirty_rate", r.DirtyRate, "limited_by", r.LimitedBy, "bytes_saved", r.Saved()}
	if r.RemainingBytes != nil {
		attributes = append(attributes, "remaining_bytes", *r.RemainingBytes)
	}
	if r.EtaMS != nil {
		attributes = append(attributes, "eta_ms", *r.EtaMS)
	}
	if r.NotConverging {
		attributes = append(attributes, "not_converging", true)
	}
	if r.OutageMS > 0 {
		attributes = append(attributes, "outage_ms", r.OutageMS)
	}
	return attributes
}

// SetOutlook takes what the source expects, which may be a peer's word.
func (t *Tracker) SetOutlook(o rdmaproto.Outlook) {
	if !slices.Contains(Limits, o.LimitedBy) {
		o.LimitedBy = ""
	}
	t.Update(func(r *Report) {
		if r.Status == Running {
			r.RemainingBytes, r.EtaMS, r.LimitedBy, r.NotConverging = o.RemainingBytes, o.EtaMS, o.LimitedBy, o.NotConverging
			r.DowntimeNeededMS = o.DowntimeNeededMS
			if o.DowntimeRaised || !r.DowntimeRaised { // or else the outlook is from before the limit was raised
				r.DowntimeLimitMS, r.DowntimeRaised = o.DowntimeLimitMS, o.DowntimeRaised
			}
			r.Advice = session.Printable(o.Advice)
		}
	})
}

// RaisedDowntime notes that the proxy has set a higher downtime limit.
func (t *Tracker) RaisedDowntime(limit time.Duration) {
	t.Update(func(r *Report) { r.DowntimeLimitMS, r.DowntimeRaised = limit.Milliseconds(), true })
}

// SetDisksOutlook is SetOutlook until the memory follows the disks, and says whether that is still to come.
func (t *Tracker) SetDisksOutlook(o rdmaproto.Outlook) (copying bool) {
	t.Update(func(r *Report) {
		r.TotalBytes = o.TotalBytes
		if copying = r.Phase == PhaseDisks; copying {
			r.RemainingBytes, r.EtaMS = o.RemainingBytes, o.EtaMS
		}
	})
	return copying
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
	r.BytesWire, r.BytesDisk = 0, 0
	for _, s := range t.sessions {
		r.BytesWire += s.Counters.Sent.Load() + s.Counters.Received.Load()
	}
	for _, bytes := range t.disks {
		r.BytesDisk += bytes.Load()
	}
	r.TotalMS = time.Since(r.Started).Milliseconds()
	if elapsed := time.Since(t.samples[0].at); elapsed > 0 {
		r.Rate = uint64(float64(r.Moved()-t.samples[0].moved) / elapsed.Seconds())
	}
	if r.OutageMS > 0 { // the destination hears nothing from the source meanwhile
		r.LimitedBy, r.EtaMS = ByOutage, nil
	}
}

// End fixes the report, with err as the result. Later calls change only that.
func (t *Tracker) End(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := &t.report
	if r.Status == Running {
		t.refresh()
		t.sources, t.sessions = nil, nil
		if t.timer != nil {
			t.timer.Stop()
		}
		r.PinnedBytes = 0
		r.Rate = r.Moved() * 1000 / uint64(max(r.TotalMS, 1))
	}
	r.SetResult(err)
	if t.Cancelled.Load() {
		r.Cancel()
	}
}
