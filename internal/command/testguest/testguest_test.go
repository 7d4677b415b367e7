package testguest

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
)

func TestTheImageIsWhatTheSourceAssemblesTo(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("needs binutils for x86")
	}
	if _, err := exec.LookPath("as"); err != nil && os.Getenv("CI") == "" {
		t.Skip("needs binutils")
	}
	object, image := filepath.Join(t.TempDir(), "guest.o"), filepath.Join(t.TempDir(), "guest.bin")
	for _, command := range [][]string{{"as", "--32", "-o", object, "guest.S"}, {"objcopy", "-O", "binary", "-j", ".text", object, image}} {
		if output, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
			t.Fatalf("%q: %v: %s", command, err, output)
		}
	}
	if assembled, err := os.ReadFile(image); err != nil || !bytes.Equal(assembled, code) {
		t.Errorf("guest.bin is not what guest.S assembles to (%v); run go generate", err)
	}
}

func TestOnlyNewSweepsCountAndCorruptionIsReported(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for output, want := range map[string]error{"R....": context.Canceled, "R....!": ErrCorrupt} {
		serial := filepath.Join(t.TempDir(), "serial")
		if err := os.WriteFile(serial, []byte(output), 0o600); err != nil {
			t.Fatal(err)
		}
		if err := AwaitSweeps(ended, serial, 2); !errors.Is(err, want) {
			t.Errorf("after %q: got %v, want %v", output, err, want)
		}
	}
}
