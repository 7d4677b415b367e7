package config

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/session"
)

// The keys that several commands share.
var (
	LinkKeys = []string{
		"name", "tls-dir", "insecure", "allowed-peers", "require-encryption", "transport", "resume-timeout", "verify",
		"compress", "delta-memory", "max-bandwidth",
		"registration", "chunk-size", "max-pinned", "device", "rdma-address", "rdma-ports", "tos", "completion",
		"strict-ordering", "max-window",
		"log-level", "log-format",
	}
	DaemonKeys = []string{
		"platform", "listen", "peers", "socket-dir", "socket-owner", "socket-mode", "max-migrations", "metrics-listen",
		"libvirt-socket", "libvirt-run-dir", "state-dir", "redirect", "redirect-ports", "max-downtime",
	}
	MoveKeys = []string{
		"destination-uri", "channels", "bandwidth", "downtime", "max-downtime", "auto-converge", "postcopy", "timeout", "timeout-postcopy",
		"copy-storage-all", "copy-storage-inc", "migrate-disks", "unsafe",
		"json", "socket-dir", "libvirt-socket", "tls-dir", "insecure",
	}
	DefinitionKeys = []string{"persistent", "undefine-source"}
	HostKeys       = []string{"dry-run", "only", "except", "concurrency", "max-wait", "overcommit"}
)

type shape uint8

const (
	single shape = iota
	toggle
	list // set is called for each item
)

type key struct {
	name     string
	shape    shape
	fallback string
	usage    string
	set      func(c *Config, text string) error
}

// to makes a key's set from a field and a parser.
func to[T any](field func(*Config) *T, parse func(string) (T, error)) func(*Config, string) error {
	return func(c *Config, text string) (err error) {
		*field(c), err = parse(text)
		return err
	}
}

func onto[T any](field func(*Config) *[]T, parse func(string) (T, error)) func(*Config, string) error {
	return func(c *Config, text string) error {
		item, err := parse(text)
		*field(c) = append(*field(c), item)
		return err
	}
}

func flag(name, usage string, field func(*Config) *bool) key {
	return key{name, toggle, "", usage, to(field, parseBool)}
}

func shortHostName() string {
	host, _ := os.Hostname()
	return shortName(host)
}

// The names of the keys are a promise to users: add to them, and never change one.
var keys = []key{
	{"name", single, "", "the `NAME` that peers call this host (default: the short host name)",
		to(func(c *Config) *string { return &c.Name }, parseName)},
	{"tls-dir", single, DefaultTLSDir, "`DIR` with certificates, laid out as QEMU's",
		to(func(c *Config) *string { return &c.TLSDir }, verbatim)},
	flag("insecure", "no authentication and no encryption", func(c *Config) *bool { return &c.Insecure }),
	{"allowed-peers", list, "", "accept only sources whose certificate has one of these `NAMES`, where * is a wildcard (default: for serve the hosts in peers, if there are any; otherwise any certificate of the CA)",
		onto(func(c *Config) *[]string { return &c.AllowedPeers }, parsePattern)},
	{"require-encryption", toggle, "true", "never send a guest in the clear, on RDMA either; =false on both hosts trusts the network, and insecure turns the default off",
		to(func(c *Config) *bool { return &c.RequireEncryption }, parseBool)},
	{"transport", single, session.Auto, "`auto`, rdma or tcp",
		to(func(c *Config) *string { return &c.Transport }, oneOf(session.Auto, session.RDMA, session.TCP))},
	{"resume-timeout", single, "5m", "the `DURATION` that a broken link may take to come back; 0 fails at once. Unless it is set, the wait is shorter where the peer is gone or the guest would suffer",
		func(c *Config, text string) (err error) { c.ResumeTimeout, err = parseDuration(text); return err }},
	flag("verify", "check each batch of pages in the destination's memory", func(c *Config) *bool { return &c.Verify }),
	{"compress", single, lane.Auto, "compress pages: `auto` does while the link is the limit; off, fast or strong. Either side's off wins",
		to(func(c *Config) *string { return &c.Compress }, parseCompress)},
	{"delta-memory", single, "", "the `SIZE` of the digests by which only changed parts of a page are sent; 0 sends whole pages (default: 1/32 of the guest, at most 1GiB)",
		func(c *Config, text string) error {
			size, err := parseSize(text)
			c.DeltaMemory = &size
			return err
		}},
	{"max-bandwidth", single, "", "cap the `RATE` on the wire, as 50MiB (a second) or 400Mbit; a daemon's migrations share it (default: none)",
		to(func(c *Config) *uint64 { return &c.MaxBandwidth }, parseRate)},
	{"registration", single, placement.Auto, "how guest memory is registered: `auto`, whole, chunk, odp or staged",
		to(func(c *Config) *string { return &c.Pinning.Registration },
			oneOf(placement.Auto, placement.Whole, placement.Chunk, placement.ODP, placement.Staged))},
	{"chunk-size", single, "", "the `SIZE` of one registration (default: by the guest's size)",
		to(func(c *Config) *uint64 { return &c.Pinning.ChunkSize }, parseChunkSize)},
	{"max-pinned", single, "", "the most guest memory, as a `SIZE`, that the destination pins at one time (default: its locked-memory limit)",
		to(func(c *Config) **uint64 { return &c.Pinning.MaxPinned }, parseLimit)},
	{"device", list, "", "use these RDMA `DEVICES`, one link each",
		onto(func(c *Config) *[]string { return &c.RDMA.Devices }, verbatim)},
	{"rdma-address", list, "", "use these local `ADDRESSES` for RDMA, one link each",
		onto(func(c *Config) *[]netip.Addr { return &c.RDMA.Addresses }, parseIP)},
	{"rdma-ports", single, fmt.Sprint(rdma.DefaultFirstPort, "-", rdma.DefaultLastPort), "the `RANGE` of ports to listen on for RDMA",
		func(c *Config, text string) error {
			ports, err := parsePorts(text)
			c.RDMA.FirstPort, c.RDMA.LastPort = ports.First, ports.Last
			return err
		}},
	{"tos", single, "0", "the IP type of service of RDMA and TCP traffic, as a `NUMBER`: the DSCP times 4",
		to(func(c *Config) *uint8 { return &c.RDMA.TypeOfService }, between[uint8](0, math.MaxUint8))},
	{"completion", single, "auto", "how to wait for RDMA completions: `auto`, event or poll",
		to(func(c *Config) *string { return &c.RDMA.Completion }, oneOf("auto", "event", "poll"))},
	flag("strict-ordering", "keep the NIC from reordering its accesses to memory, which is slower on most hosts and faster on some",
		func(c *Config) *bool { return &c.StrictOrdering }),
	{"max-window", single, "", "the most memory, as a `SIZE`, for a migration's pages on their way (default: 256MiB)",
		to(func(c *Config) *uint64 { return &c.MaxWindow }, parseWindow)},
	{"log-level", single, "info", "debug, `info`, warn or error",
		func(c *Config, text string) (err error) { c.LogLevel, err = parseLevel(text); return err }},
	{"log-format", single, "text", "`text` or json",
		to(func(c *Config) *string { return &c.LogFormat }, oneOf("text", "json"))},
	flag("json", "print JSON on standard output", func(c *Config) *bool { return &c.JSON }),

	{"listen", single, "[::]:" + DefaultPort, "take peers on `HOST:PORT`",
		to(func(c *Config) *string { return &c.Listen }, parseAddress)},
	{"peer", single, "", "the destination proxy, as `HOST:PORT` or a name from peers",
		to(func(c *Config) *string { return &c.Peer }, verbatim)},
	{"qmp", single, "", "drive the QEMU behind this QMP `SOCKET`",
		to(func(c *Config) *string { return &c.QMP }, parseQMP)},
	{"from", single, "", "take QEMU's stream from a `URI`: unix:PATH, tcp:HOST:PORT or stdio",
		to(func(c *Config) *Endpoint { return &c.From }, endpoint("unix", "tcp", "stdio"))},
	{"to", single, "", "feed a QEMU that listens on a `URI`: unix:PATH or tcp:HOST:PORT",
		to(func(c *Config) *Endpoint { return &c.To }, endpoint("unix", "tcp"))},
	{"channels", single, "", "use `N` multifd channels; 1 is the plain stream (default: by the CPU count)",
		to(func(c *Config) *int { return &c.Channels }, between(1, math.MaxUint8))},
	{"max-downtime", single, "", "raise the downtime limit of a guest that does not converge, up to this `DURATION`; a bare number is milliseconds (default: never)",
		to(func(c *Config) *time.Duration { return &c.MaxDowntime }, parseMaxDowntime)},

	{"platform", single, autoPlatform, "who owns the guests: `auto`, libvirt, proxmox, or qemu for Ganeti and plain QEMUs",
		to(func(c *Config) *string { return &c.Platform }, oneOf(autoPlatform, Libvirt, Proxmox, QEMU))},
	{"peers", list, "", "the other hosts, each as `NAME=HOST:PORT`", addPeerText},
	{"socket-dir", single, "/run/qrdma", "the `DIR` for the daemon's sockets",
		to(func(c *Config) *string { return &c.SocketDir }, parseAbsolute)},
	{"socket-owner", single, "", "the `USER[:GROUP]` that owns the migration sockets (default: QEMU's)",
		to(func(c *Config) *string { return &c.SocketOwner }, verbatim)},
	{"socket-mode", single, "0600", "the `MODE` of the migration sockets",
		func(c *Config, text string) (err error) { c.SocketMode, err = parseMode(text); return err }},
	{"max-migrations", single, "16", "carry at most `N` migrations at once, both directions together",
		to(func(c *Config) *int { return &c.MaxMigrations }, between(1, 1024))},
	{"metrics-listen", single, "", "serve Prometheus metrics on `HOST:PORT`",
		to(func(c *Config) *string { return &c.MetricsListen }, parseAddressWithPort)},
	{"libvirt-socket", single, "", "libvirt's `SOCKET` (default: virtqemud's or libvirtd's)",
		to(func(c *Config) *string { return &c.LibvirtSocket }, parseSocket)},
	{"libvirt-run-dir", single, "/run/libvirt/qemu", "the `DIR` with libvirt's pid files",
		to(func(c *Config) *string { return &c.LibvirtRunDir }, parseAbsolute)},
	{"state-dir", single, "", "the `DIR` for the daemon's history (default: the unit's StateDirectory, or else socket-dir)",
		to(func(c *Config) *string { return &c.StateDir }, parseAbsolute)},
	flag("redirect", "carry the platform's migrations to the peers, so that none needs a URI", func(c *Config) *bool { return &c.Redirect }),
	{"redirect-ports", single, "", "the `RANGE` of migration ports (default: the platform's, as in qemu.conf)",
		to(func(c *Config) *Ports { return &c.RedirectPorts }, parsePorts)},

	flag("watch", "keep showing the status", func(c *Config) *bool { return &c.Watch }),
	{"destination-uri", single, "", "the `URI` by which the source's libvirt reaches the destination's (default: its libvirt-uri, or qemu+ssh://HOST/system)",
		to(func(c *Config) *string { return &c.DestinationURI }, verbatim)},
	flag("auto-converge", "slow the guest down if it dirties memory too fast", func(c *Config) *bool { return &c.AutoConverge }),
	flag("persistent", "define the domain at the destination (default: a definition moves with its domain)", func(c *Config) *bool { return &c.Persistent }),
	flag("undefine-source", "undefine the domain here afterwards", func(c *Config) *bool { return &c.UndefineSource }),
	{"bandwidth", single, "", "cap the `RATE` at which each QEMU sends, before compression; a bare number is MiB a second",
		to(func(c *Config) *uint64 { return &c.Bandwidth }, parseBandwidth)},
	{"downtime", single, "", "the `DURATION` that the guest may stand still; a bare number is milliseconds (default: the domain's, 300ms at first)",
		to(func(c *Config) *time.Duration { return &c.Downtime }, parseDowntime)},
	{"timeout", single, "", "after this `DURATION`, suspend the guest until it has arrived; a bare number is seconds",
		to(func(c *Config) *time.Duration { return &c.Timeout }, parseDuration)},
	flag("timeout-postcopy", "at the timeout, switch to postcopy in place of suspending", func(c *Config) *bool { return &c.TimeoutPostcopy }),
	flag("postcopy", "switch to postcopy if the migration does not converge", func(c *Config) *bool { return &c.Postcopy }),
	flag("copy-storage-all", "copy the disks that the peer does not share", func(c *Config) *bool { return &c.CopyStorageAll }),
	flag("copy-storage-inc", "copy those disks, but not their base images, which the peer has", func(c *Config) *bool { return &c.CopyStorageInc }),
	{"migrate-disks", list, "", "copy just these `DISKS`, as vda,vdb", onto(func(c *Config) *[]string { return &c.MigrateDisks }, verbatim)},
	flag("unsafe", "migrate even if libvirt finds the disks' caching unsafe", func(c *Config) *bool { return &c.Unsafe }),
	{"concurrency", single, "2", "move at most `N` domains at once",
		to(func(c *Config) *int { return &c.Concurrency }, between(1, 1024))},
	flag("dry-run", "check and show the plan, and move nothing", func(c *Config) *bool { return &c.DryRun }),
	{"only", list, "", "take just the domains with these `NAMES`, where * and ? are wildcards", onto(func(c *Config) *[]string { return &c.Only }, verbatim)},
	{"except", list, "", "leave out the domains with these `NAMES`", onto(func(c *Config) *[]string { return &c.Except }, verbatim)},
	{"max-wait", single, "2m", "the `DURATION` for which a domain may wait for another job, a daemon or room",
		to(func(c *Config) *time.Duration { return &c.MaxWait }, parseDuration)},
	flag("overcommit", "plan by the memory that guests use now, and not by what they may use", func(c *Config) *bool { return &c.Overcommit }),
	flag("forget", "take the domains out of the record, and move nothing", func(c *Config) *bool { return &c.Forget }),
}

func keyNamed(name string) *key {
	if i := slices.IndexFunc(keys, func(k key) bool { return k.name == name }); i >= 0 {
		return &keys[i]
	}
	return nil
}

// Keys returns the names of all keys.
func Keys() (names []string) {
	for _, k := range keys {
		names = append(names, k.name)
	}
	return names
}

// apply sets the key from what viper has found, and returns the first fault.
// A faulty value leaves the default, and a faulty item leaves the rest of its list.
func (k key) apply(c *Config, value any) (fault error) {
	var items []string
	switch value := value.(type) {
	case []Peer:
		for _, p := range value {
			fault = cmp.Or(fault, addPeer(c, p))
		}
	case []string:
		items = value
	default:
		// The default comes first, so it stays if the value is empty: a zero would be another port, mode or folder.
		items = []string{k.fallback, fmt.Sprint(value)}
		if k.shape == list {
			items = strings.Split(fmt.Sprint(value), ",")
		}
	}
	for _, item := range items {
		fault = cmp.Or(fault, k.setIfValid(c, strings.TrimSpace(item)))
	}
	return fault
}

// setIfValid changes c only if the text is neither empty nor faulty.
func (k key) setIfValid(c *Config, text string) error {
	if text == "" {
		return nil
	}
	changed := *c
	if err := k.set(&changed, text); err != nil {
		return err
	}
	*c = changed
	return nil
}
