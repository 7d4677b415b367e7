package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/qrdma/qrdma-proxy/internal/certs"
	"github.com/qrdma/qrdma-proxy/internal/config"
)

const maxDays = 100 * 365

func newCerts() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "certs HOST[,ALIAS...]...",
		Short: "Make a CA, and certificates for hosts",
		Long: `Make a folder of certificates for each host, and first a CA unless there is one.
Name each host in every way that its peers dial it. Run it again to add hosts.`,
		Example: "  qrdma-proxy certs --out pki hosta,192.0.2.1 hostb,192.0.2.2",
		Args:    cobra.MinimumNArgs(1),
	}
	out := cmd.Flags().String("out", "pki", "the `DIR` for the CA and the hosts' folders")
	days := cmd.Flags().Int("days", 5*365, "make the hosts' certificates valid for `N` days")
	renew := cmd.Flags().Bool("renew", false, "replace a host's certificates by the same CA; given one name, it keeps the others too")
	cmd.RunE = func(_ *cobra.Command, hosts []string) error {
		if *days < 1 || *days > maxDays {
			return fmt.Errorf("--days: %d is not a number from 1 to %d", *days, maxDays)
		}
		if err := certs.CheckNames(strings.Split(strings.Join(hosts, ","), ",")); err != nil {
			return err
		}
		if err := issue(*out, hosts, time.Now().AddDate(0, 0, *days), *renew); err != nil {
			return failure{err}
		}
		return nil
	}
	return cmd
}

func issue(out string, hosts []string, notAfter time.Time, renew bool) error {
	authority, made, err := certs.OpenAuthority(out, !renew)
	if err != nil {
		return err
	}
	if made {
		fmt.Printf("Made a CA in %s. Keep its ca-key.pem safe: no host needs it.\n", out)
	}
	if end := authority.NotAfter(); end.Before(notAfter) {
		notAfter = end
	}
	for _, host := range hosts {
		names := strings.Split(host, ",")
		dir, err := authority.Issue(names, notAfter, renew)
		if err != nil {
			return err
		}
		fmt.Printf("Made %s, valid until %s: copy it to %s on %s.\n", dir, notAfter.Format(time.DateOnly), config.DefaultTLSDir, names[0])
	}
	return nil
}
