// Package state keeps what a daemon remembers across restarts, as JSON files with a version.
package state

import (
	"encoding/json"
	"errors"
	"fmt"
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

// Load returns the zero value if there is no file. One that is damaged is moved aside.
func (f File[T]) Load() (data T, err error) {
	text, err := os.ReadFile(f.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return data, nil
	} else if err != nil {
		return data, err
	}
	var stored content[T]
	err = json.Unmarshal(text, &stored) // it reads the version even if the data has another shape
	switch {
	case stored.Version > f.Version:
		return data, fmt.Errorf("%s has version %d: %w", f.Path, stored.Version, ErrLater)
	case err != nil || stored.Version == 0:
		return data, errors.Join(fmt.Errorf("%s is damaged, and is kept as %[1]s.damaged", f.Path), os.Rename(f.Path, f.Path+".damaged"))
	}
	return stored.Data, nil
}

// Save replaces the file in one step.
func (f File[T]) Save(data T) error {
	text, err := json.Marshal(content[T]{f.Version, data})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(f.Path), 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(f.Path, text, 0o600, renameio.WithTempDir(filepath.Dir(f.Path)))
}
