package migrate

import (
	"errors"
	"fmt"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/report"
)

// How a domain stands in a batch.
const (
	Queued  = "queued"
	Running = "running"
	Moved   = "moved"
	Gone    = "gone" // it has been stopped or moved by somebody else
	Left    = "left"
	Home    = "home" // it was to be restored, and is on this host already
	Unknown = "unknown"
)

// Domain is one domain's part in a batch. The JSON names are a promise to users.
type Domain struct {
	Name         string         `json:"name"`
	Size         uint64         `json:"size"`
	Peer         string         `json:"peer,omitempty"`
	Status       string         `json:"status"`
	Reason       string         `json:"reason,omitempty"`
	Autostart    bool           `json:"autostart,omitempty"`
	Disks        []string       `json:"disks,omitempty"`
	Warnings     []string       `json:"warnings,omitempty"`
	Tries        int            `json:"tries"`
	AutoConverge bool           `json:"auto_converge,omitempty"`
	Report       *report.Report `json:"report,omitempty"`

	resident uint64
}

// Summary is how a batch stands.
type Summary struct {
	Domains []Domain `json:"domains"`
	// ShutOff are the domains that an evacuation leaves because they do not run.
	ShutOff  []ShutOff `json:"shut_off,omitempty"`
	Cordoned bool      `json:"cordoned"`
	TotalMS  int64     `json:"total_ms"`

	// Restores means that the domains are to come to this host.
	Restores bool `json:"-"`
	// incomplete means that a domain has moved without its definition or its autostart.
	incomplete bool
}

// ShutOff is a domain that is defined and does not run. The JSON names are a promise to users.
type ShutOff struct {
	Name      string `json:"name"`
	Autostart bool   `json:"autostart"`
}

// Count returns how many domains have a status.
func (s Summary) Count(status string) (n int) {
	for _, d := range s.Domains {
		if d.Status == status {
			n++
		}
	}
	return n
}

// TimeLeft takes the queued domains to go at the rate of the running ones. It returns false if no time can be told.
func (s Summary) TimeLeft() (time.Duration, bool) {
	var longest time.Duration
	var rate, queued, running float64
	for _, d := range s.Domains {
		switch r := d.Report; {
		case d.Status == Queued:
			queued += float64(d.resident)
		case d.Status != Running:
		case r.NotConverging:
			return 0, false
		case r.EtaMS == nil: // it is only beginning
			queued += float64(d.resident)
		default:
			left := time.Duration(*r.EtaMS) * time.Millisecond
			longest, rate, running = max(longest, left), rate+float64(r.Rate), running+float64(r.Rate)*left.Seconds()
		}
	}
	if rate == 0 {
		return 0, false
	}
	return max(longest, time.Duration(min((running+queued)/rate, 1e9)*float64(time.Second))), true
}

// Err returns nil if no domain is left, or would be by the plan of a dry run.
func (s Summary) Err() error {
	if n := s.Count(Unknown); n > 0 {
		return handover.Verdict{
			Cause:  fmt.Errorf("%d of %d domains may be on either host, and %d are left", n, len(s.Domains), s.Count(Left)),
			Advice: "run `virsh domstate --reason` for those on both hosts",
		}
	}
	if n := s.Count(Left); n > 0 && s.Restores {
		return fmt.Errorf("%d of %d domains are not back; remove the causes, and run restore again", n, len(s.Domains))
	} else if n > 0 {
		return fmt.Errorf("%d of %d domains are left on this host; remove the causes, and run evacuate again", n, len(s.Domains))
	}
	if s.incomplete && s.Restores {
		return errors.New("a domain is back without its definition or its autostart; see its warning")
	}
	return nil
}
