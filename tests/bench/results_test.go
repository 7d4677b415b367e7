package bench

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

type metric string

const (
	totalTime         metric = "time, s"
	cipherTime        metric = "AES on each side, CPU s"
	timeLessCipher    metric = "time less that, s"
	downtime          metric = "downtime, ms"
	faultTime         metric = "median fault, ms"
	slowestFault      metric = "slowest fault, ms"
	faultsTimed       metric = "faults timed"
	firstPass         metric = "guest's first pass, CPU ms"
	firstPassFaults   metric = "guest's first pass, page faults"
	sourceQEMU        metric = "source QEMU, CPU s/GiB"
	sourceHelper      metric = "source sidecar, CPU s/GiB"
	destinationHelper metric = "destination sidecar, CPU s/GiB"
	destinationQEMU   metric = "destination QEMU, CPU s/GiB"
	wire              metric = "on the wire, MiB"
	pinned            metric = "peak pinned, MiB"
	resident          metric = "resident guest RAM, MiB"
	ownMemory         metric = "largest sidecar's own memory, MiB"
	registrationWait  metric = "waiting for registration, ms"
	cgoCalls          metric = "cgo calls/GiB"
	workRequests      metric = "work requests/GiB"
	allCPU            metric = "all CPU time, s"
	unchanged         metric = "unchanged, MiB"
	passes            metric = "passes"
	gaveUp            metric = "did not converge"
)

var metrics = []metric{totalTime, cipherTime, timeLessCipher, gaveUp, passes, downtime, faultTime, slowestFault, faultsTimed, firstPass, firstPassFaults,
	sourceQEMU, sourceHelper, destinationHelper, destinationQEMU, allCPU, wire, unchanged, pinned,
	resident, ownMemory, registrationWait, cgoCalls, workRequests}

// sample is what one migration measured.
type sample map[metric]float64

// results are a scene's samples, by contender.
type results map[string][]sample

type spread struct{ least, median, most float64 }

func (r results) spread(contender string, m metric) spread {
	var values []float64
	for _, s := range r[contender] {
		values = append(values, s[m])
	}
	return spreadOf(values)
}

func spreadOf(values []float64) spread {
	slices.Sort(values)
	n := len(values)
	return spread{values[0], (values[(n-1)/2] + values[n/2]) / 2, values[n-1]}
}

func (s spread) String() string {
	if s.most == 0 {
		return "-"
	}
	if s.least == s.most {
		return short(s.median)
	}
	return fmt.Sprintf("%s (%s to %s)", short(s.median), short(s.least), short(s.most))
}

func short(value float64) string {
	if value >= 100 {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}

func (r results) print(w io.Writer, s scene) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	defer table.Flush()
	fmt.Fprintf(table, "\n%s: median (range) of %d", s.name, len(r[s.contenders[0].name]))
	for _, c := range s.contenders {
		fmt.Fprint(table, "\t", c.name)
	}
	for _, m := range metrics {
		if slices.ContainsFunc(s.contenders, func(c contender) bool { return r.spread(c.name, m).most > 0 }) {
			fmt.Fprint(table, "\n  ", m)
			for _, c := range s.contenders {
				fmt.Fprint(table, "\t", r.spread(c.name, m))
			}
		}
	}
	fmt.Fprintln(table)
}

// comparison is a row with its figures.
type comparison struct {
	row
	ours, theirs spread
}

func (r row) compare(results results) comparison {
	c := comparison{row: r, ours: results.spread(r.proxy, r.metric)}
	if r.bound > 0 {
		c.theirs = spread{r.bound, r.bound, r.bound}
		return c
	}
	for peer := range strings.SplitSeq(r.peer, "|") {
		if theirs := results.spread(peer, r.metric); c.theirs == (spread{}) || theirs.median < c.theirs.median {
			c.peer, c.theirs = peer, theirs
		}
	}
	return c
}

func (c comparison) ratio() float64 {
	if c.worst {
		return c.ours.most / c.theirs.median
	}
	return c.ours.median / c.theirs.median
}

// limitAsRatio is 0 where there is no target.
func (c comparison) limitAsRatio() float64 {
	if c.byDifference {
		return 1 + c.limit/c.theirs.median
	}
	return c.limit + c.slack/c.theirs.median
}

func (c comparison) missed() bool { return c.ratio() > cmp.Or(c.limitAsRatio(), c.ratio()) }

func printComparisons(w io.Writer, all []comparison) {
	fmt.Fprintln(w, "\n| Work | Measure | Proxy | Peer | Peer's | Result | Target |\n| --- | --- | --- | --- | --- | --- | --- |")
	for _, c := range all {
		result, target := fmt.Sprintf("%.2f", c.ratio()), fmt.Sprintf("%.2f", c.limitAsRatio())
		if c.byDifference {
			result, target = fmt.Sprintf("%+.0f", c.ours.median-c.theirs.median), fmt.Sprintf("%+.0f", c.limit)
		}
		if c.limit == 0 {
			target = "none"
		} else if c.missed() {
			target += ", missed"
		}
		fmt.Fprintf(w, "| %s | %s | %v | %s | %v | %s | %s |\n", c.title, c.metric, c.ours, c.peer, c.theirs, result, target)
	}
}
