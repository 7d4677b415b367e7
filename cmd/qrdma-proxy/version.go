package main

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/gcm"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const releaseNumber = "2.0.0"

// commit is set by packaging/build, since Go's build info has none in a git worktree.
var commit string

// release is the version with its commit, as in 2.0.0+g3817df3a1b2c. packaging/build reads it.
var release = releaseNumber + commitSuffix()

// commitSuffix returns "" if the commit is not known, as in a build from a tarball.
func commitSuffix() string {
	if commit != "" {
		return "+g" + commit
	}
	stamps := map[string]string{}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			stamps[setting.Key] = setting.Value
		}
	}
	switch revision := stamps["vcs.revision"]; {
	case revision == "":
		return ""
	case stamps["vcs.modified"] == "true":
		return fmt.Sprintf("+g%.12s.dirty", revision)
	default:
		return fmt.Sprintf("+g%.12s", revision)
	}
}

func newVersion() *cobra.Command {
	return &cobra.Command{Use: "version", Short: "Show the version and its commit, whether RDMA is built in, and the cipher in use", Args: cobra.NoArgs,
		Run: func(*cobra.Command, []string) {
			transports := "rdma, tcp"
			if !rdma.Built {
				transports = "tcp only, since this build was made with CGO_ENABLED=0"
			}
			fmt.Printf("qrdma-proxy %s\nprotocol: %d\ntransports: %s\nAES-GCM: %s\nbuilt with: %s\n",
				release, rdmaproto.Version, transports, gcm.Fastest().Name, runtime.Version())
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
