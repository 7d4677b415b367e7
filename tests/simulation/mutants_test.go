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
	const corrupt, failed = "guest memory differs", "has not completed"
	for i, m := range []struct{ without, file, old, new, symptom string }{
		{"the barrier at a sync point", "internal/source/placing.go", "c.strips == nil || len(p.channels) == 1", "true", corrupt},
		{"the wait for acknowledgements there", "internal/source/placing.go", "\n\tif err := c.drain(ctx)", "\n\tif err := c.flush(ctx)", corrupt},
		{"the wait for them at the seal", "internal/source/placing.go", "\t\t\tif err := c.drain(ctx)", "\t\t\tif err := c.flush(ctx)", failed},
		{"the wait for them between passes", "internal/source/records.go", "&& c.strips != nil", "&& false", corrupt},
		{"the wait for them before a ring is reused", "internal/source/outbox.go", ".seq <= acked", ".seq <= acked+2", corrupt},
		{"zeros as data", "internal/source/packets.go", "if p.mayHaveData(", "if false && p.mayHaveData(", corrupt},
		{"the mending of the last block", "stream/encoder.go", "case behind && (", "case false && (", failed},
		{"the sweep of old content", "internal/dest/memory.go", "b.Sweep()", "", corrupt},
		{"the skipping of replayed bytes", "internal/lane/run.go", "min(l.delivered-op.Offset,", "min(0,", failed},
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
