package libvirt_test

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/qrdma/qrdma-proxy/internal/daemon"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func (h *host) configFile() string { return filepath.Join(h.dir, h.name+".yaml") }
func (h *host) tlsDir() string     { return filepath.Join(h.dir, "pki", h.name) }

// metricsAddress is the host's own, even where the hosts share a network.
func (h *host) metricsAddress() string { return h.ip() + ":49299" }

const (
	redirectOn = "redirect: true"
	trusted    = "require-encryption: false"
	everywhere = "listen: '[::]:49300'"
)

// configure writes the config file. Each setting is a line that replaces the usual
// one of its key, or removes it if it has no value.
func (h *host) configure(settings ...string) {
	h.t.Helper()
	h.redirects = h.redirects || slices.Contains(settings, redirectOn)
	var peers []string
	for _, p := range h.cluster {
		peers = append(peers, fmt.Sprintf("{name: %s, address: '%[1]s:49300', libvirt-uri: '%s'}", p.name, p.libvirtURI()))
	}
	lines := map[string]string{}
	for _, line := range append([]string{
		"listen: " + h.address(), "metrics-listen: " + h.metricsAddress(), "tls-dir: " + h.tlsDir(), "transport: tcp",
		"peers: [" + strings.Join(peers, ", ") + "]",
	}, settings...) {
		key, value, _ := strings.Cut(line, ":")
		if lines[key] = line; value == "" {
			delete(lines, key)
		}
	}
	lab.Check(h.t, os.WriteFile(h.configFile(), []byte(strings.Join(slices.Sorted(maps.Values(lines)), "\n")), 0o644))
}

// serve starts the host's daemon with the settings.
func (h *host) serve(settings ...string) {
	h.t.Helper()
	h.configure(settings...)
	h.restart()
}

// startConfined starts a command with the capabilities, the system calls and the umask of
// the packaged unit. The prefix runs before the capabilities are dropped.
func (h *host) startConfined(prefix []string, command ...string) *lab.Process {
	h.t.Helper()
	capabilities := strings.NewReplacer("CAP_", ",+", " ", "").Replace(unitSetting(h.t, "CapabilityBoundingSet"))
	confine := []string{"setpriv", "--no-new-privs", "--bounding-set=-all" + strings.ToLower(capabilities),
		"sh", "-c", "umask " + unitSetting(h.t, "UMask") + `; exec "$@"`, "sh"}
	return h.startFiltered(unitFilter(h.t), slices.Concat(prefix, confine, command)...)
}

// restart starts the daemon anew, on the config file as it is, through a command if one is given.
func (h *host) restart(prefix ...string) {
	h.t.Helper()
	if h.daemon != nil {
		h.daemon.Kill()
	}
	h.daemon = h.startConfined(prefix, lab.Binary, "serve")
	h.daemon.AwaitLog("listening")
}

// reload sends SIGHUP, and waits for one more log line with a text.
func (h *host) reload(answer string, settings ...string) {
	h.t.Helper()
	h.configure(settings...)
	before := strings.Count(h.daemon.Log(), answer)
	h.daemon.Signal(syscall.SIGHUP)
	lab.Eventually(h.t, answer, func() bool { return strings.Count(h.daemon.Log(), answer) > before })
}

func (h *host) status() daemon.Status {
	h.t.Helper()
	status, err := daemon.ReadStatus(context.Background(), h.path("/run/qrdma"))
	lab.Check(h.t, err)
	return status
}

// latest returns the daemon's newest report of a guest, or an empty one.
func (h *host) latest(g *guest) (latest report.Report) {
	h.t.Helper()
	for _, r := range h.status().Migrations {
		if r.Guest == g.name && r.Started.After(latest.Started) {
			latest = r
		}
	}
	return latest
}

// ended waits for the daemon to be done with a guest, and returns its last report.
func (h *host) ended(g *guest) (r report.Report) {
	h.t.Helper()
	lab.Eventually(h.t, h.name+" to end the migration of "+g.name, func() bool {
		r = h.latest(g)
		return r.ID != "" && r.Status != report.Running && strings.Contains(h.daemon.Log(), "migration "+r.Status+`" migration=`+r.ID)
	})
	return r
}

// awaitRow is ended for a migration other than an earlier one.
func (h *host) awaitRow(g *guest, earlier string) report.Report {
	h.t.Helper()
	lab.Eventually(h.t, h.name+" to have a new row for "+g.name, func() bool { return h.latest(g).ID != earlier })
	return h.ended(g)
}

// stop ends the daemon as systemd would.
func (h *host) stop() {
	h.t.Helper()
	h.daemon.Signal(syscall.SIGTERM)
	h.daemon.Expect(0)
}

// metrics returns the daemon's samples, by name and labels.
func (h *host) metrics() map[string]float64 {
	h.t.Helper()
	client := http.Client{Timeout: lab.Patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext:       func(_ context.Context, _, address string) (net.Conn, error) { return h.dial(address) },
	}}
	response, err := client.Get("http://" + h.metricsAddress() + "/metrics")
	lab.Check(h.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	lab.Check(h.t, err)
	samples := map[string]float64{}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) == 2 {
			samples[fields[0]], err = strconv.ParseFloat(fields[1], 64)
			lab.Check(h.t, err)
		}
	}
	return samples
}

// holdings are what a daemon could leak.
type holdings struct{ Descriptors, Goroutines, Mappings, MappedKiB, Pinned int }

func (h *host) holdings() (held holdings) {
	h.t.Helper()
	process := fmt.Sprintf("/proc/%d/", h.daemon.PID())
	descriptors, err := os.ReadDir(process + "fd")
	lab.Check(h.t, err)
	mappings, err := os.ReadFile(process + "smaps")
	lab.Check(h.t, err)
	// The runtime keeps what it maps for its heap and threads. The daemon's own
	// mappings are shared, as guest memory is, or left out of dumps, as rings are.
	// So is the state of the runtime's getrandom, which alone is droppable.
	var size int
	for line := range strings.Lines(string(mappings)) {
		if fields := strings.Fields(line); fields[0] == "Size:" {
			size, _ = strconv.Atoi(fields[1])
		} else if fields[0] == "VmFlags:" && (slices.Contains(fields, "sh") || slices.Contains(fields, "dd") && !slices.Contains(fields, "dp")) {
			held.Mappings, held.MappedKiB = held.Mappings+1, held.MappedKiB+size
		}
	}
	samples := h.metrics()
	// A scrape counts its own goroutines, which now and then are fewer. So this takes the median.
	goroutines := []float64{samples["go_goroutines"]}
	for len(goroutines) < 5 {
		goroutines = append(goroutines, h.metrics()["go_goroutines"])
	}
	slices.Sort(goroutines)
	held.Descriptors, held.Goroutines = len(descriptors), int(goroutines[len(goroutines)/2])
	held.Pinned = int(samples["qrdma_pinned_bytes"]) + int(h.daemon.Memory("VmPin")+h.daemon.Memory("VmLck"))
	return held
}

// awaitNoMoreThan waits for the daemon to let go of all beyond what it held once.
func (h *host) awaitNoMoreThan(before holdings) (now holdings) {
	h.t.Helper()
	settled := false
	defer func() {
		if !settled {
			h.t.Logf("%s held %+v, and now holds %+v", h.name, before, now)
			h.daemon.Signal(syscall.SIGQUIT) // its log then shows the goroutines
			h.daemon.Wait()
		}
	}()
	lab.Eventually(h.t, h.name+" to release everything", func() bool {
		now = h.holdings()
		settled = now.Descriptors <= before.Descriptors && now.Goroutines <= before.Goroutines &&
			now.Mappings <= before.Mappings && now.MappedKiB <= before.MappedKiB && now.Pinned <= before.Pinned
		return settled
	})
	return now
}
