package virt

import (
	"encoding/xml"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/digitalocean/go-libvirt"

	"github.com/qrdma/qrdma-proxy/internal/host/proc"
)

// Transfer is a migration that libvirt has begun, to or from this host. It is comparable, and
// stays the same for as long as that attempt lasts.
type Transfer struct {
	Domain, UUID string
	QEMU         proc.PID
	Incoming     bool
	// Recovers means that it resumes a broken postcopy.
	Recovers bool
	// Began is when libvirt began the job, which is the same for a postcopy and for each of its recoveries.
	Began time.Time
}

// AsDomain returns the transfer's domain, without asking libvirt.
func (t Transfer) AsDomain() Domain {
	uuid, _ := parseUUID(t.UUID)
	d := Domain{Name: t.Domain, UUID: t.UUID, PID: t.QEMU, handle: libvirt.Domain{Name: t.Domain, UUID: uuid}}
	if t.Recovers {
		d.Phase = Postcopy
	}
	return d
}

// Stage is what libvirt has made known of a [Transfer] so far.
type Stage struct {
	// Known is false at first, until libvirt has written the flags from which the rest is read.
	Known bool
	// Performing means that both hosts are ready, so the guest may be on its way.
	Performing bool
	// TLS means that QEMU encrypts the guest and its disks, and Tunnelled that libvirt's own connection carries them.
	TLS, Tunnelled bool
	CopiesDisks    bool
	// AutoConverge and Postcopy mean that the migration has that means of ending.
	AutoConverge, Postcopy bool
}

// Activity is what a host's domains are doing.
type Activity struct {
	Transfers map[Transfer]Stage
	// Users are those as whom the QEMUs run. Splitting has those whose guests are leaving by a migration
	// without TLS that may switch to postcopy, or whose postcopy has broken.
	Users, Splitting []uint32
	// Broken are the QEMUs whose postcopy libvirt takes to have failed.
	Broken []proc.PID
}

// RunDir reads the status files that libvirt keeps of its active domains.
//
// libvirt's API has no event for the start of a migration, does not tell its flags, and may make a
// question wait for the migration's own calls. But libvirt rewrites a domain's file before each
// phase, so that it can take the job up again after a restart. One goroutine at a time may use a RunDir.
type RunDir struct {
	Path  string
	files map[string]statusFile
}

type statusFile struct {
	info     fs.FileInfo
	user     uint32
	splits   bool
	broken   proc.PID
	transfer *Transfer
	stage    Stage
}

// Read parses only the files that have changed since the last call.
func (r *RunDir) Read() Activity {
	now := Activity{Transfers: map[Transfer]Stage{}}
	files := map[string]statusFile{}
	entries, _ := os.ReadDir(r.Path) // libvirt may not have started yet
	for _, entry := range entries {
		name, isStatus := strings.CutSuffix(entry.Name(), ".xml")
		if !isStatus {
			continue
		}
		info, err := entry.Info()
		if err != nil { // the domain has ended meanwhile
			continue
		}
		file := r.files[name]
		if !os.SameFile(file.info, info) || file.info.ModTime() != info.ModTime() || file.info.Size() != info.Size() {
			text, _ := os.ReadFile(filepath.Join(r.Path, entry.Name()))
			file = parseStatus(name, text)
			file.info = info
		}
		files[name] = file
		now.Users = append(now.Users, file.user)
		if file.splits {
			now.Splitting = append(now.Splitting, file.user)
		}
		if file.broken != 0 {
			now.Broken = append(now.Broken, file.broken)
		}
		if file.transfer != nil {
			now.Transfers[*file.transfer] = file.stage
		}
	}
	r.files = files
	return now
}

func parseStatus(name string, text []byte) (file statusFile) {
	var status struct {
		PID proc.PID `xml:"pid,attr"`
		Job struct {
			Kind  string `xml:"async,attr"`
			Phase string `xml:"phase,attr"`
			Flags string `xml:"flags,attr"`
			Began int64  `xml:"asyncStarted,attr"`
		} `xml:"job"`
		UUID string `xml:"domain>uuid"`
	}
	if xml.Unmarshal(text, &status) != nil || status.PID <= 0 {
		return file
	}
	file.user, _ = status.PID.User()
	job := status.Job
	number, _ := strconv.ParseUint(job.Flags, 0, 32)
	has := func(flags libvirt.DomainMigrateFlags) bool { return libvirt.DomainMigrateFlags(number)&flags != 0 }
	file.splits = job.Kind == "migration out" && has(libvirt.MigratePostcopy) && !has(libvirt.MigrateTLS)
	if job.Phase == "postcopy_failed" {
		file.broken = status.PID
	}
	if !strings.HasPrefix(job.Kind, "migration ") || file.broken != 0 {
		return file
	}
	file.transfer = &Transfer{
		Domain: name, UUID: status.UUID, QEMU: status.PID, Began: time.UnixMilli(job.Began),
		Incoming: job.Kind == "migration in", Recovers: strings.HasSuffix(job.Phase, "_resume"),
	}
	file.stage = Stage{
		Known:        job.Phase != "",
		Performing:   job.Phase != "" && !strings.HasPrefix(job.Phase, "begin") && !strings.HasPrefix(job.Phase, "prepare"),
		TLS:          has(libvirt.MigrateTLS),
		Tunnelled:    has(libvirt.MigrateTunnelled),
		AutoConverge: has(libvirt.MigrateAutoConverge),
		Postcopy:     has(libvirt.MigratePostcopy),
		CopiesDisks:  has(libvirt.MigrateNonSharedDisk | libvirt.MigrateNonSharedInc),
	}
	return file
}

// Driver returns the process of libvirt that runs the QEMUs. It makes some of their connections.
func (h Host) Driver() proc.PID { return h.pidOf("driver") }
