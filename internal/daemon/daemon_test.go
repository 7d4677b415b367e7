package daemon_test

import (
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"go.uber.org/goleak"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fails(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, not an error with %q", err, text)
	}
}

// folder is a socket-dir whose path is short enough for sockets.
type folder struct {
	*testing.T
	dir string
}

func newFolder(t *testing.T) folder {
	dir, err := os.MkdirTemp("", "qd")
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return folder{t, dir}
}

func (f folder) path(name string) string { return filepath.Join(f.dir, name) }

// settings are those of host a, with the peers named.
func (f folder) settings(peers ...string) *config.Config {
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	config.AddFlags(flags, append(config.DaemonKeys, config.LinkKeys...)...)
	arguments := []string{"--name=a", "--insecure", "--listen=127.0.0.1:0", "--socket-mode=0640", "--socket-dir=" + f.dir, "--libvirt-socket=" + f.path("none")}
	for _, name := range peers {
		arguments = append(arguments, "--peers="+name+"=127.0.0.1:1")
	}
	check(f.T, flags.Parse(arguments))
	c, err := config.Load(flags, "")
	check(f.T, err)
	return c
}

func reload(d *daemon.Daemon, c *config.Config) error {
	return d.Reload(func() (*config.Config, error) { return c, nil })
}

func (f folder) start(peers ...string) (*daemon.Daemon, error) {
	d, err := daemon.Start(f.settings(peers...), "test", nil, slog.New(slog.DiscardHandler))
	if err == nil {
		f.Cleanup(d.Close)
	}
	return d, err
}

// serves checks which of the hosts a to d have a socket that takes connections.
func (f folder) serves(want string) {
	f.Helper()
	var got string
	for _, name := range []string{"a", "b", "c", "d"} {
		if conn, err := net.Dial("unix", f.path(name+"/sock")); err == nil {
			got += name
			_ = conn.Close()
		}
	}
	if got != want {
		f.Fatalf("there are sockets for %q, not %q", got, want)
	}
}

func (f folder) mode(path string) os.FileMode {
	info, err := os.Lstat(path)
	check(f.T, err)
	return info.Mode()
}

func TestEachPeerButTheHostItselfHasASocket(t *testing.T) {
	f := newFolder(t)
	d, err := f.start("a", "b", "c")
	check(t, err)
	if f.serves("bc"); f.mode(f.path("b/sock")) != os.ModeSocket|0o640 || !f.mode(f.path("a")).IsDir() {
		t.Errorf("modes: %v, %v", f.mode(f.path("b/sock")), f.mode(f.path("a")))
	}
	check(t, reload(d, f.settings("c", "d")))
	f.serves("cd")

	renamed := f.settings("a", "c", "d")
	renamed.Name = "c"
	check(t, reload(d, renamed))
	f.serves("ad")
}

func TestAReloadThatFailsChangesNothing(t *testing.T) {
	f := newFolder(t)
	d, err := f.start("b")
	check(t, err)
	check(t, os.WriteFile(f.path("d"), nil, 0o600))
	next := f.settings("b", "c", "d")
	next.SocketMode = 0o666
	fails(t, reload(d, next), "not a folder")
	if f.serves("b"); f.mode(f.path("b/sock")).Perm() != 0o640 {
		t.Error("the mode has changed")
	}
}

func TestAReloadWithoutTheConfigFileIsRefused(t *testing.T) {
	f := newFolder(t)
	d, err := f.start()
	check(t, err)
	fromFile := f.settings("b")
	fromFile.File = "qrdma.yaml"
	check(t, reload(d, fromFile))
	fails(t, reload(d, f.settings()), "qrdma.yaml is gone")
	f.serves("b")
}

func TestAReloadReplacesASocketThatWasRemoved(t *testing.T) {
	f := newFolder(t)
	d, err := f.start("b")
	check(t, err)
	check(t, os.RemoveAll(f.path("b")))
	check(t, reload(d, f.settings("b")))
	f.serves("b")
}

func TestASecondDaemonLeavesTheFirstAlone(t *testing.T) {
	f := newFolder(t)
	_, err := f.start("b")
	check(t, err)
	_, err = f.start("b")
	fails(t, err, "another daemon uses")
	f.serves("b")
	_, err = daemon.ReadStatus(t.Context(), f.dir)
	check(t, err)
}

func TestAStartThatFailsLeavesNoSocket(t *testing.T) {
	f := newFolder(t)
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer taken.Close()
	c := f.settings("b")
	c.Listen = taken.Addr().String()
	_, err = daemon.Start(c, "test", nil, slog.New(slog.DiscardHandler))
	fails(t, err, "address already in use")
	for _, name := range []string{"b/sock", "control.sock"} {
		if _, err := os.Lstat(f.path(name)); err == nil {
			t.Error(name, "is left")
		}
	}
}

func TestPlantedLinksAreNotFollowed(t *testing.T) {
	for _, c := range []struct{ link, target, refusal string }{
		{"a", ".", "is a link"},
		{"b", ".", "is a link"},
		{"b/sock", "file", ""},
		{"b/sock", "absent", ""},
		{"control.sock", "file", ""},
	} {
		t.Run(c.link+" to "+c.target, func(t *testing.T) {
			f, victim := newFolder(t), newFolder(t)
			check(t, os.WriteFile(victim.path("file"), nil, 0o400))
			check(t, os.MkdirAll(filepath.Dir(f.path(c.link)), 0o755))
			check(t, os.Symlink(victim.path(c.target), f.path(c.link)))
			if _, err := f.start("b"); c.refusal != "" {
				fails(t, err, c.refusal)
			} else {
				check(t, err)
				f.serves("b")
			}
			if entries, _ := os.ReadDir(victim.dir); len(entries) != 1 || f.mode(victim.dir).Perm() != 0o700 || f.mode(victim.path("file")) != 0o400 {
				t.Errorf("the link's target has changed: %v", entries)
			}
		})
	}
}

func TestALinkPlantedBeforeAReloadIsNotFollowed(t *testing.T) {
	f, victim := newFolder(t), newFolder(t)
	d, err := f.start("b")
	check(t, err)
	check(t, os.WriteFile(victim.path("file"), nil, 0o400))
	check(t, os.Remove(f.path("b/sock")))
	check(t, os.Symlink(victim.path("file"), f.path("b/sock")))
	check(t, reload(d, f.settings("b")))
	if f.serves("b"); f.mode(victim.path("file")) != 0o400 {
		t.Error("the link's target has changed")
	}
}

func TestAFileInASocketsPlaceIsKept(t *testing.T) {
	f := newFolder(t)
	check(t, os.WriteFile(f.path("control.sock"), nil, 0o400))
	_, err := f.start()
	if fails(t, err, "is not a socket"); f.mode(f.path("control.sock")) != 0o400 {
		t.Error("the file has changed")
	}
}
