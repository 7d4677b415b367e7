package main

import (
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/qrdma/qrdma-proxy/internal/config"
	"github.com/qrdma/qrdma-proxy/internal/daemon"
)

func newGuard() *cobra.Command {
	var lift bool
	cmd := &cobra.Command{
		Use:   "guard [--lift]",
		Short: "Keep migrations from crossing in the clear while no daemon runs",
		Long: `Load the firewall rules that reset a migration in the clear, if the settings have
redirect and require-encryption on. If the settings have a fault, the last valid ones
count too. The package runs this at boot, before libvirt starts.

The rules outlive the daemon. --lift removes them, and a running daemon puts them back.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := guard(cmd.Flags(), lift); err != nil {
				return failure{err}
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&lift, "lift", false, "remove all of the redirect's rules and routes")
	config.AddFlags(cmd.Flags(), "state-dir")
	return cmd
}

func guard(flags *pflag.FlagSet, lift bool) error {
	if lift {
		return daemon.Lift(config.Despite(flags, config.DefaultFile))
	}
	guarded, fault, err := loadGuard(flags)
	if fault != nil {
		fmt.Fprintf(screen, "qrdma-proxy: going on despite the settings: %s\n", shorten(fault.Error()))
	}
	if err == nil && guarded {
		fmt.Println("The guard is in force.")
	} else if err == nil {
		fmt.Println("The settings ask for no guard, which takes both redirect and require-encryption.")
	}
	return err
}

// loadGuard also returns the fault in the settings, if they have one.
func loadGuard(flags *pflag.FlagSet) (guarded bool, fault, err error) {
	c, fault := config.Load(flags, config.DefaultFile)
	if fault != nil {
		c = config.Despite(flags, config.DefaultFile)
	}
	guarded, err = daemon.Guard(c, fault != nil)
	return guarded, fault, err
}
