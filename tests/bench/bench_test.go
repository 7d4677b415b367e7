package bench

import (
	"cmp"
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

var (
	rounds   = flag.Int("rounds", 4, "how often each contender runs")
	plotFile = flag.String("plot", "", "draw the ratios into this PNG `file`")
	saveFile = flag.String("save", "", "write the last scene's samples to this `file`")
)

func TestMain(m *testing.M) { lab.Main(m) }

// BenchmarkMigration runs each scene once, whatever b.N is.
func BenchmarkMigration(b *testing.B) {
	var all []comparison
	for _, s := range scenes {
		b.Run(s.name, func(b *testing.B) {
			var results results
			switch {
			case s.guest.copies > 0:
				results = s.drain(b)
			case s.guest.disk > 0:
				results = s.copyDisk(b)
			case s.link.rdma && os.Getenv("RDMA_ADDR") == "":
				results = s.runInVM(b)
			default:
				results = s.run(b)
			}
			if *saveFile != "" {
				text, err := json.Marshal(results)
				lab.Check(b, err)
				lab.Check(b, os.WriteFile(*saveFile, text, 0o644))
			}
			results.print(os.Stdout, s)
			for _, r := range s.rows {
				all = append(all, r.compare(results))
			}
			b.ReportMetric(0, "ns/op")
		})
	}
	b.Run("stages", printStages)
	printComparisons(os.Stdout, all)
	if *plotFile != "" && !b.Failed() {
		lab.Check(b, plotComparisons(*plotFile, all))
	}
}

// run interleaves the contenders, and lets another one go first in each round.
func (s scene) run(b *testing.B) results {
	link := s.link.open(b)
	from := s.guest.boot(b, link)
	results := results{}
	for range s.busy {
		lab.Start(b, "sh", "-c", "while :; do :; done")
	}
	// The first migration also pays for the source's untouched pages, so it is not counted.
	if !s.slow {
		s.migrate(b, link, from, s.contenders[0])
	}
	for round := range *rounds {
		for i := range s.contenders {
			c := s.contenders[(round+i)%len(s.contenders)]
			if round == 0 || !c.once {
				results[c.name] = append(results[c.name], s.migrate(b, link, from, c))
			}
		}
	}
	return results
}

// runInVM has this program run the scene on Soft-RoCE.
func (s scene) runInVM(b *testing.B) (results results) {
	self, err := os.Executable()
	lab.Check(b, err)
	out := lab.TempDir(b, "")
	saved := filepath.Join(out, "samples.json")
	vm := lab.Start(b, lab.Script("rdma-vm"), "--kernel", lab.Item(b, "kernel-odp"), "--mem", "3072", "--cpus", strconv.Itoa(cmp.Or(s.link.cpus, 2)), "--timeout", "1800", "--out", out, "--module", "sch_netem", "--",
		"env", "QRDMA_TEST_BINARY="+lab.Binary, "QRDMA_LAB="+filepath.Dir(lab.Item(b, "qemu-10.0")), self, "-test.run=^$", "-test.benchtime=1x",
		"-test.bench=Migration/^"+s.name+"$", "-rounds", strconv.Itoa(*rounds), "-save", saved)
	if vm.WaitFor(31*lab.Patience) != 0 {
		b.Fatal(vm.Output())
	}
	text, err := os.ReadFile(saved)
	lab.Check(b, err)
	lab.Check(b, json.Unmarshal(text, &results))
	return results
}
