package simulation

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// TestTheSeedsCatchABrokenProxy builds the simulation with one safeguard taken out.
func TestTheSeedsCatchABrokenProxy(t *testing.T) {
	const corrupt, failed, doubled = "guest memory differs", "has not completed", "both QEMUs have run"
	for i, m := range []struct{ without, file, old, new, symptom string }{
		{"the barrier at a sync point", "internal/source/placing.go", "c.direct != nil && len(c.migration.others) > 0", "false", corrupt},
		{"the wait for acknowledgements there", "internal/source/placing.go", "\n\tif err := c.drain(ctx)", "\n\tif err := c.flush(ctx)", corrupt},
		{"the wait for them at the seal", "internal/source/placing.go", "\t\tif err := c.drain(ctx)", "\t\tif err := c.flush(ctx)", failed},
		{"the wait for them between passes", "internal/source/records.go", "&& c.direct != nil", "&& false", corrupt},
		{"the wait for them before a ring is reused", "internal/source/outbox.go", "if idle && o.batch == nil", "if o.batch == nil", corrupt},
		{"zeros as data", "internal/source/packets.go", "if packet.Offset(packet.Normal+i) <", "if false && packet.Offset(packet.Normal+i) <", corrupt},
		{"the mending of the last block", "stream/encoder.go", "case behind && (", "case false && (", failed},
		{"the sweep of old content", "internal/ram/shared.go", "m.stale.each(0, m.pages(), m.clear)", "", corrupt},
		{"the skipping of replayed bytes", "internal/lane/run.go", "min(l.delivered-op.Offset,", "min(0,", failed},
		{"the wait for the source in postcopy", "internal/handover/destination.go", "if m.postcopy == entered {", "if m.inPostcopy {", doubled},
		{"the doubt after asking to finish", "internal/handover/source.go", "!m.setup.Held || m.phase == Released", "!m.setup.Held", doubled},
	} {
		t.Run(m.without, func(t *testing.T) {
			if i > 0 {
				lab.Long(t)
			}
			output := runSeedsWith(t, m.file, m.old, m.new)
			seeds := regexp.MustCompile(`--- FAIL: TestSeeds/(QRDMA_SEED=\d+)`).FindAllStringSubmatch(output, -1)
			if len(seeds) == 0 || !strings.Contains(output, m.symptom) {
				t.Fatalf("no seed says %q:\n%.3000s", m.symptom, output)
			}
			t.Log("caught by", seeds[0][1])
		})
	}
}

func runSeedsWith(t *testing.T, file, old, new string) string {
	check := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	path, err := filepath.Abs(filepath.Join("..", "..", file))
	check(err)
	source, err := os.ReadFile(path)
	check(err)
	if n := strings.Count(string(source), old); n != 1 {
		t.Fatalf("%s has %q %d times; make this test follow the change", file, old, n)
	}
	dir := t.TempDir()
	mutant, overlay := filepath.Join(dir, "mutant.go"), filepath.Join(dir, "overlay.json")
	replace, _ := json.Marshal(object{"Replace": object{path: mutant}})
	check(os.WriteFile(mutant, []byte(strings.Replace(string(source), old, new, 1)), 0o600))
	check(os.WriteFile(overlay, replace, 0o600))
	test := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay, "-vet", "off", "-count", "1", "-run", "^TestSeeds$")
	test.Env = append(os.Environ(), "QRDMA_SEED=")
	output, _ := test.CombinedOutput() // it is meant to fail
	return string(output)
}
