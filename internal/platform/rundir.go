package platform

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

// runDir reads the status files that libvirt keeps of its active domains.
//
// libvirt's API has no event for the start of a migration, does not tell its flags, and may make a
// question wait for the migration's own calls. But libvirt rewrites a domain's file before each
// phase, so that it can take the job up again after a restart. One goroutine at a time may use a runDir.
type runDir struct {
	path  string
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

// read parses only the files that have changed since the last call.
func (r *runDir) read() Activity {
	now := Activity{Transfers: map[Transfer]Stage{}}
	files := map[string]statusFile{}
	entries, _ := os.ReadDir(r.path) // libvirt may not have started yet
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
			text, _ := os.ReadFile(filepath.Join(r.path, entry.Name()))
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
		Guest:    Guest{Name: name, ID: status.UUID, PID: status.PID, Recovers: strings.HasSuffix(job.Phase, "_resume")},
		Incoming: job.Kind == "migration in", Began: time.UnixMilli(job.Began),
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
