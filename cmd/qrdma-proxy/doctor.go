package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/command/doctor"
	"github.com/qrdma/qrdma-proxy/internal/config"
)

func newDoctor() *cobra.Command {
	return withSettings(&cobra.Command{
		Use:   "doctor [--peer NAME]",
		Short: "Check this host, and the way to a peer",
		Long: `Check the RDMA devices, the locked-memory limit, the certificates, libvirt, its
domains, the daemon, and its right to write QEMU's memory. With --peer, also check the
way to that peer's libvirt, prove and measure the link, and say what would limit a
migration. That fills the link for some seconds.`,
	}, config.DefaultFile, examine, []string{"peer", "json", "platform", "socket-dir", "libvirt-socket"}, config.LinkKeys)
}

func examine(ctx context.Context, in invocation) error {
	findings := doctor.Host(ctx, in.Config)
	var link *doctor.Link
	if in.Peer != "" {
		address, err := in.PeerAddress()
		if err != nil {
			return err
		}
		peer := config.Peer{Name: in.Peer, Address: address}
		if listed := config.PeersNamed(in.Peers, in.Peer); len(listed) == 1 {
			peer.LibvirtURI = listed[0].LibvirtURI
		}
		findings.Listed(in.Config, peer)
		link = findings.Peer(ctx, in.Config, peer)
	}
	var err error
	if in.JSON {
		err = printJSON(os.Stdout, struct {
			Findings doctor.Findings `json:"findings"`
			Version  string          `json:"version"`
			Link     *doctor.Link    `json:"link,omitempty"`
		}{findings, release, link})
	} else {
		err = printFindings(os.Stdout, findings)
	}
	if findings.Failed() {
		return errors.New("a check has failed")
	}
	return err
}

func printFindings(out io.Writer, findings doctor.Findings) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, f := range findings {
		fmt.Fprintf(table, "%s\t%s\t%s\n", f.Result, f.Check, f.Detail)
		if f.Remedy != "" {
			fmt.Fprintf(table, "\t\tremedy: %s\n", f.Remedy)
		}
	}
	return table.Flush()
}
