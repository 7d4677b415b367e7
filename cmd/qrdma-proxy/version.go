package main

import (
	"fmt"
	"os"
	"runtime"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// release is also what `make package` reads.
const release = "1.0.0"

func newVersion() *cobra.Command {
	return &cobra.Command{Use: "version", Short: "Show the version, and whether RDMA is built in", Args: cobra.NoArgs,
		Run: func(*cobra.Command, []string) {
			transports := "rdma, tcp"
			if !rdma.Built {
				transports = "tcp only, since this build was made with CGO_ENABLED=0"
			}
			fmt.Printf("qrdma-proxy %s\nprotocol: %d\ntransports: %s\nbuilt with: %s\n", release, rdmaproto.NewOffer().MaxVersion, transports, runtime.Version())
		}}
}

func newMan() *cobra.Command {
	return &cobra.Command{Use: "man DIR", Short: "Write the man pages", Args: cobra.ExactArgs(1), Hidden: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			err := os.MkdirAll(args[0], 0o755)
			if err == nil {
				err = doc.GenManTree(cmd.Root(), &doc.GenManHeader{Section: "1", Source: "qrdma-proxy " + release, Manual: "qrdma-proxy"}, args[0])
			}
			if err != nil {
				return failure{err}
			}
			return nil
		}}
}
