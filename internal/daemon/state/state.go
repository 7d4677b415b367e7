// Package state keeps what a daemon remembers across restarts, as JSON files with a version.
package state

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

// ErrLater means that a later release has written the file, which must then be left as it is.
var ErrLater = errors.New("it is of a later release")

// File is one such file.
type File[T any] struct {
	Path    string
	Version int
}

type content[T any] struct {
	Version int `json:"version"`
	Data    T   `json:"data"`
}

// Load returns the zero value if there is no file. One that cannot be loaded is moved aside,
// since the next Save would replace it. No file costs much more to load than the largest that a daemon saves.
func (f File[T]) Load() (data T, err error) {
	data, err = f.Read()
	if err != nil && !errors.Is(err, ErrLater) {
		err = f.moveAside(errors.Unwrap(err))
	}
	return data, err
}

// Read is Load, but leaves a damaged file where it is.
func (f File[T]) Read() (data T, err error) {
	var stored content[T]
	text, err := read(f.Path)
	if err == nil {
		err = json.Unmarshal(text, &stored) // it reads the version even if the data has another shape
	}
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return data, nil
	case stored.Version > f.Version:
		return data, fmt.Errorf("%s has version %d: %w", f.Path, stored.Version, ErrLater)
	case err != nil || stored.Version <= 0:
		return data, fmt.Errorf("%s is damaged: %w", f.Path, cmp.Or(err, errors.New("it has no version")))
	}
	return stored.Data, nil
}

// read returns the text of a regular file that is within the bounds.
func read(path string) ([]byte, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	// To open a FIFO or a device may block, and to read one may never end.
	if !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	if err := checkSize(info.Size()); err != nil {
		return nil, err
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text := make([]byte, info.Size())
	if _, err := io.ReadFull(file, text); err != nil {
		return nil, err
	}
	return text, checkCounts(text)
}

// moveAside renames the file without replacing one that was moved aside earlier, and returns what to log.
func (f File[T]) moveAside(cause error) error {
	aside := f.Path + ".damaged"
	for n := 2; exists(aside); n++ {
		aside = fmt.Sprintf("%s.%d.damaged", f.Path, n)
	}
	if err := os.Rename(f.Path, aside); err != nil {
		return fmt.Errorf("%s cannot be loaded (%w), nor moved aside: %w", f.Path, cause, err)
	}
	return fmt.Errorf("%s is damaged, and is kept as %s: %w", f.Path, aside, cause)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// Save replaces the file in one step. It refuses what Load would, so the earlier file then stays.
func (f File[T]) Save(data T) error {
	text, err := json.Marshal(content[T]{f.Version, data})
	if err != nil {
		return err
	}
	if err := cmp.Or(checkSize(int64(len(text))), checkCounts(text)); err != nil {
		return fmt.Errorf("save %s: %w", f.Path, err)
	}
	return write(f.Path, text)
}

// IsMarked says whether [Mark] has made a file.
func IsMarked(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// Mark makes or removes an empty file.
func Mark(path string, set bool) error {
	if set {
		return write(path, nil)
	}
	if err := os.Remove(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return syncFolder(filepath.Dir(path))
}

// write returns once a file would outlive a power cut.
func write(path string, text []byte) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := renameio.WriteFile(path, text, 0o600, renameio.WithTempDir(dir)); err != nil {
		return err
	}
	return syncFolder(dir)
}

func syncFolder(dir string) error {
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
