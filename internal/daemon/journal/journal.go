// Package journal keeps the record of the guests that the commands have moved off a host.
//
// An entry is written before its migration begins, since libvirt ends a migration that has
// lost its client. So an entry says only that the guest may have left, and libvirt says where it is.
package journal

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/daemon/state"
)

const (
	version = 1
	// keepTime is for how long a guest that is back is remembered, for the hosts that it has visited.
	keepTime = 30 * 24 * time.Hour
)

// Entry is one guest's absence. The JSON names are a promise to users.
type Entry struct {
	Name string `json:"name"`
	UUID string `json:"uuid"`
	// Peer is where it went, and LibvirtURI how this host reached that.
	Peer       string    `json:"peer"`
	LibvirtURI string    `json:"libvirt_uri"`
	Left       time.Time `json:"left"`
	Returned   time.Time `json:"returned,omitzero"`
	// Evacuated means that restore is to bring it back.
	Evacuated bool `json:"evacuated"`

	Defined   bool `json:"defined"`
	Autostart bool `json:"autostart"`
	// Pending means that a migration has begun, and that the autostart may not have followed the definition yet.
	Pending bool `json:"pending,omitempty"`

	// Disks are those that were copied. Their images here are out of date, so the way back copies them too.
	Disks       []string `json:"disks,omitempty"`
	Incremental bool     `json:"incremental,omitempty"`
	Unsafe      bool     `json:"unsafe,omitempty"`
}

// IsAway says whether restore has yet to bring the guest back.
func (e Entry) IsAway() bool { return e.Evacuated && e.Returned.IsZero() }

// Journal is the record in a daemon's state-dir. Several processes may use it at once.
type Journal struct{ file state.File[[]Entry] }

// In returns the journal of a folder.
func In(dir string) Journal {
	return Journal{state.File[[]Entry]{Path: filepath.Join(dir, "evacuation.json"), Version: version}}
}

// Entries leaves a damaged file where it is, since without it nothing tells which guests are this host's.
func (j Journal) Entries() ([]Entry, error) {
	entries, err := j.file.Read()
	if err != nil {
		return nil, fmt.Errorf("read the record of the guests that have left: %w; mend the file, or move it away to start a new record", err)
	}
	return entries, nil
}

// Find returns a domain's entry, or a zero one.
func (j Journal) Find(uuid string) (Entry, error) {
	entries, err := j.Entries()
	if i := slices.IndexFunc(entries, func(e Entry) bool { return e.UUID == uuid }); i >= 0 {
		return entries[i], nil
	}
	return Entry{}, err
}

// Put replaces a domain's entry. One that has nothing left to tell is dropped.
func (j Journal) Put(entry Entry) error {
	if err := os.MkdirAll(filepath.Dir(j.file.Path), 0o700); err != nil {
		return err
	}
	// The file itself is replaced, so it cannot be the lock. Others hold that only for one such change.
	lock, err := os.OpenFile(j.file.Path+".lock", os.O_CREATE|os.O_RDONLY, 0o600)
	if err == nil {
		defer lock.Close()
		err = unix.Flock(int(lock.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return fmt.Errorf("keep the record of the guests that have left: %w", err)
	}
	entries, err := j.Entries()
	if err != nil {
		return err
	}
	entries = append(slices.DeleteFunc(entries, func(e Entry) bool { return e.UUID == entry.UUID }), entry)
	entries = slices.DeleteFunc(entries, func(e Entry) bool {
		return !e.Pending && !e.IsAway() && time.Since(e.Returned) > keepTime
	})
	slices.SortFunc(entries, func(a, b Entry) int { return cmp.Compare(a.Name, b.Name) })
	return j.file.Save(entries)
}

// Forget drops a domain's entry.
func (j Journal) Forget(uuid string) error { return j.Put(Entry{UUID: uuid}) }
