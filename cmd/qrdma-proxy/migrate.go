package main

import (
	"cmp"
	"context"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/qrdma/qrdma-proxy/internal/command/migrate"
	"github.com/qrdma/qrdma-proxy/internal/config"
)

func newMigrate() *cobra.Command {
	return likeVirsh(withSettings(&cobra.Command{
		Use:   "migrate DOMAIN PEER",
		Short: "Migrate a libvirt domain through the daemon",
		Long: `Check a domain and a peer, and have libvirt migrate the domain there through the
daemon. Ctrl-C aborts the job. The migration is peer-to-peer, so this host's libvirt
must be able to reach the peer's.

A domain that is defined here takes its definition and its autostart along, unless
--persistent or --undefine-source is given.`,
		Args: cobra.ExactArgs(2),
	}, config.DefaultFile, migrateOne, config.MoveKeys, config.DefinitionKeys))
}

// likeVirsh lets a command take virsh's other names for its flags, and those of virsh's
// flags that ask for what it does anyway.
func likeVirsh(cmd *cobra.Command) *cobra.Command {
	for _, name := range []string{"live", "p2p", "parallel", "verbose", "timeout-suspend"} {
		cmd.Flags().Bool(name, false, "")
		_ = cmd.Flags().MarkHidden(name)
	}
	aliases := map[string]string{"undefinesource": "undefine-source", "parallel-connections": "channels", "desturi": "destination-uri"}
	cmd.Flags().SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(cmp.Or(aliases[name], name))
	})
	return cmd
}

// virshOnly says why the commands lack some of virsh's flags.
var virshOnly = map[string]string{
	"tls":                    "leave it out: the daemons encrypt the guest, and under QEMU's own TLS they could only relay it",
	"tls-destination":        "leave it out: the daemons encrypt the guest",
	"tunnelled":              "leave it out: the daemons encrypt the guest, and a tunnel would go past them",
	"compressed":             "leave it out: the daemons compress, as their key compress says",
	"comp-methods":           "leave it out: the daemons compress, as their key compress says",
	"migrateuri":             "leave it out: the guest goes to the peer's migration_host, or else to its address in peers",
	"disks-uri":              "leave it out: disks take the same way as the memory",
	"postcopy-after-precopy": "--postcopy switches once the guest does not converge",
	"postcopy-resume":        "resume a broken postcopy with virsh",
	"offline":                "move the definition of a domain that is shut off with virsh",
}

// otherHost returns the peer that the user has named.
func otherHost(ctx context.Context, in invocation, name string) (config.Peer, error) {
	if err := in.NeedLibvirt(); err != nil {
		return config.Peer{}, err
	}
	peer, err := in.PeerNamed(name)
	if err == nil && in.IsSelf(ctx, peer) || err != nil && strings.EqualFold(name, in.Name) {
		err = config.Errorf("%s is this host; name the one that is to get the guests", name)
	}
	return peer, err
}

func migrateOne(ctx context.Context, in invocation) error {
	domain := in.args[0]
	peer, err := otherHost(ctx, in, in.args[1])
	if err = cmp.Or(err, migrate.CheckOptions(in.Config)); err != nil {
		return err
	}
	move := migrate.NewSingle(in.Config, domain, peer, in.log)
	findings, err := move.Check(ctx)
	_ = printFindings(screen, findings) // the screen takes all
	if err == nil {
		stop := showProgress(func() []string { return progressLines(move.Report()) })
		err = move.Run(ctx)
		stop()
	}
	printReport(os.Stdout, move.Report(), in.JSON)
	return err
}
