package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/qrdma/qrdma-proxy/internal/report"
)

// track shows a migration's progress while run carries it, and then its report.
func track(tracker *report.Tracker, out io.Writer, asJSON bool, run func() error) error {
	stop := showProgress(func() []string { return progressLines(tracker.Report()) })
	err := run()
	stop()
	tracker.End(err)
	printReport(out, tracker.Report(), asJSON)
	return err
}

func printJSON(out io.Writer, value any) error {
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

func printReport(out io.Writer, r report.Report, asJSON bool) {
	printResult(out, r, asJSON, func(out io.Writer) error {
		if r.Status != report.Completed { // the error says it all
			return nil
		}
		return printSummary(out, r)
	})
}

// printResult returns no error, because the exit code is about the guests.
func printResult(out io.Writer, result any, asJSON bool, printText func(io.Writer) error) {
	var text bytes.Buffer
	var err error
	if asJSON {
		err = printJSON(&text, result)
	} else {
		err = printText(&text)
	}
	if text.Len() > 0 {
		err = screen.writeAfter(out, text.Bytes())
	}
	if err != nil {
		fmt.Fprintf(screen, "qrdma-proxy: print the report: %v\n", err)
	}
}

func printSummary(out io.Writer, r report.Report) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "Migration completed in %v", time.Duration(r.TotalMS)*time.Millisecond)
	if r.DowntimeMS != nil {
		fmt.Fprintf(table, ", with %d ms of downtime", *r.DowntimeMS)
	}
	fmt.Fprintf(table, ".\n  transport\t%s", strings.ToUpper(r.Transport))
	if r.TransportReason != "" {
		fmt.Fprintf(table, " (%s)", r.TransportReason)
	}
	fmt.Fprintf(table, "\n  guest memory\t%s on the wire\n", map[bool]string{true: "encrypted", false: "not encrypted"}[r.Encrypted])
	fmt.Fprintf(table, "  placed directly\t%s, and %s of zeros\n", humanize.IBytes(r.BytesDirect), humanize.IBytes(r.BytesZero))
	fmt.Fprintf(table, "  relayed\t%s\n", humanize.IBytes(r.BytesRelayed))
	if r.BytesDisk > 0 {
		fmt.Fprintf(table, "  disks\t%s\n", humanize.IBytes(r.BytesDisk))
	}
	fmt.Fprintf(table, "  on the wire\t%s", humanize.IBytes(r.BytesWire))
	if r.Saved() > 0 {
		fmt.Fprintf(table, "; compression saved %s, and %s had not changed", humanize.IBytes(r.BytesSavedByCompression), humanize.IBytes(r.BytesUnchanged))
	}
	fmt.Fprintf(table, "\n  rate\t%s/s\n", humanize.IBytes(r.Rate))
	if r.PeakPinnedBytes > 0 {
		fmt.Fprintf(table, "  pinned at most\t%s\n", humanize.IBytes(r.PeakPinnedBytes))
	}
	if r.DowntimeRaised {
		fmt.Fprintf(table, "  downtime limit\traised to %d ms\n", r.DowntimeLimitMS)
	}
	if r.Reconnects > 0 {
		fmt.Fprintf(table, "  reconnects\t%d\n", r.Reconnects)
	}
	fmt.Fprintln(table, "\nBLOCK\tSIZE\tPLACEMENT\tREASON")
	for _, b := range r.Blocks {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", b.Name, humanize.IBytes(b.Size), b.Placement, b.Reason)
	}
	return table.Flush()
}
