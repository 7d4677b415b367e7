// Package config reads the settings. Each one is a flag, a QRDMA_* variable and a
// key of the config file, in that order of precedence.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"github.com/spf13/viper"

	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/host/proc"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// Defaults that other packages refer to.
const (
	DefaultFile   = "/etc/qrdma/qrdma.yaml"
	DefaultTLSDir = "/etc/qrdma/pki"
	DefaultPort   = "49300"
)

// Config is all the settings. The table in keys.go describes them.
type Config struct {
	// File is the config file that was read, if any.
	File string

	Name              string
	TLSDir            string
	Insecure          bool
	AllowedPeers      []string
	RequireEncryption bool
	Transport         string
	ResumeTimeout     time.Duration
	// ResumeTimeoutIsDefault is false once the key is given, even with the default's value.
	ResumeTimeoutIsDefault bool
	Verify                 bool
	Compress               string
	DeltaMemory            *uint64 // nil for the default
	MaxBandwidth           uint64  // bytes a second, or 0 for no cap
	Pinning                rdmaproto.Pinning
	RDMA                   rdma.Provider
	StrictOrdering         bool
	MaxWindow              uint64 // 0 for the default
	LogLevel               slog.Level
	LogFormat              string
	JSON                   bool

	Listen, Peer, QMP string
	From, To          Endpoint
	Channels          int
	MaxDowntime       time.Duration // 0 to leave the limit alone

	// Platform is never auto.
	Platform string
	// node is the Proxmox node whose certificate this host uses, or "" for those in TLSDir.
	node          string
	Peers         []Peer
	SocketDir     string
	SocketOwner   string
	SocketMode    fs.FileMode
	MaxMigrations int
	MetricsListen string
	LibvirtSocket string
	LibvirtRunDir string
	StateDir      string // "" for the default
	Redirect      bool
	RedirectPorts Ports

	Watch bool

	// These are how migrate, evacuate and restore have libvirt move a domain.
	DestinationURI                           string
	AutoConverge, Persistent, UndefineSource bool
	CopyStorageAll, CopyStorageInc, Unsafe   bool
	Postcopy, TimeoutPostcopy                bool
	Bandwidth                                uint64 // bytes a second, or 0 to leave it
	Timeout, Downtime                        time.Duration
	MigrateDisks                             []string
	// DefinitionIsDefault means that neither persistent nor undefine-source is given.
	DefinitionIsDefault bool

	// These are for a whole host.
	Concurrency                int
	Only, Except               []string
	MaxWait                    time.Duration
	DryRun, Overcommit, Forget bool
}

// Endpoint is where a QEMU connects or listens. Network is "unix", "tcp" or "stdio".
type Endpoint struct{ Network, Address string }

// Error is a fault in the settings.
type Error struct{ error }

func (e Error) Unwrap() error { return e.error }

// Errorf returns an [Error].
func Errorf(format string, args ...any) error { return Error{fmt.Errorf(format, args...)} }

// AddFlags defines the flags of the named keys, and --config.
func AddFlags(flags *pflag.FlagSet, names ...string) {
	flags.String("config", "", "read settings from this YAML `FILE`")
	for _, name := range names {
		switch k := keyNamed(name); k.shape {
		case toggle:
			flags.VarPF(new(toggleFlag(cmp.Or(k.fallback, "false"))), name, "", k.usage).NoOptDefVal = "true"
		case list:
			flags.StringSlice(name, nil, k.usage)
		default:
			flags.String(name, k.fallback, k.usage)
		}
	}
}

// toggleFlag takes the same words as the file does, as in --verify=no. It keeps the
// text, since an empty one stands for the default and not for false.
type toggleFlag string

func (f *toggleFlag) Type() string     { return "bool" }
func (f *toggleFlag) IsBoolFlag() bool { return true }
func (f *toggleFlag) String() string   { return string(*f) }

func (f *toggleFlag) Set(text string) (err error) {
	*f = toggleFlag(text)
	if text != "" {
		_, err = parseBool(text)
	}
	return err
}

func envName(key string) string { return "QRDMA_" + strings.ToUpper(strings.ReplaceAll(key, "-", "_")) }

// checkVariables refuses a variable that is nearly a key's. Any other is left alone,
// since other software makes QRDMA_* variables too, as Kubernetes does for a service.
func checkVariables() error {
	known := []string{envName("config")}
	for _, k := range keys {
		known = append(known, envName(k.name))
	}
	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		if !strings.HasPrefix(name, envName("")) || slices.Contains(known, name) {
			continue
		}
		const lettersPerSlip = 4
		if nearest := Nearest(name, known); distance(name, nearest)*lettersPerSlip <= len(nearest)-len(envName("")) {
			return fmt.Errorf("unknown variable %s; did you mean %s?", name, nearest)
		}
	}
	return nil
}

// Load reads the settings. Unless a file is named, it reads defaultFile if that exists.
func Load(flags *pflag.FlagSet, defaultFile string) (*Config, error) {
	c, fault := load(flags, defaultFile)
	if fault != nil {
		return nil, Error{fault}
	}
	return c, nil
}

// Despite returns the settings even where [Load] refuses them. Each valid entry applies, and each
// faulty one has its default. A list loses only its faulty items, and a file that is not YAML counts as empty.
func Despite(flags *pflag.FlagSet, defaultFile string) *Config {
	c, _ := load(flags, defaultFile)
	return c
}

// load applies all that is valid, and returns the first fault as well.
func load(flags *pflag.FlagSet, defaultFile string) (*Config, error) {
	named, _ := flags.GetString("config")
	named = cmp.Or(named, os.Getenv(envName("config")))
	c := &Config{File: cmp.Or(named, defaultFile), Name: shortHostName()}
	f, fault := readFile(c.File)
	if named == "" && errors.Is(fault, fs.ErrNotExist) {
		c.File, fault = "", nil
	}

	v := viper.New()
	v.SetEnvPrefix("qrdma")
	v.SetEnvKeyReplacer(strings.NewReplacer("-", "_"))
	v.AutomaticEnv()
	fault = cmp.Or(fault, checkVariables(), v.BindPFlags(flags), v.MergeConfigMap(f.values))
	from := origins{flags, f, v}
	for _, k := range keys {
		if err := k.apply(c, from.value(k.name)); err != nil {
			_, where := from.of(k.name)
			fault = cmp.Or(fault, fmt.Errorf("%s: %w", where, err))
		}
	}
	c.ResumeTimeoutIsDefault = !from.gives("resume-timeout")
	c.DefinitionIsDefault = !from.gives("persistent") && !from.gives("undefine-source")
	return c, cmp.Or(fault, from.settleSecurity(c), from.settlePlatform(c, defaultFile != ""), c.settleRedirectPorts(defaultFile != ""), from.checkSocketDir(c))
}

// origins tells each value, and where it has come from.
type origins struct {
	flags  *pflag.FlagSet
	file   file
	merged *viper.Viper
}

// value returns what the strongest source gives for a key, or "".
func (o origins) value(name string) any {
	if rank, _ := o.of(name); rank == 0 {
		return ""
	}
	// viper would turn a toggle's text into false unless Go spells true that way.
	if o.flags.Changed(name) && keyNamed(name).shape == toggle {
		return o.flags.Lookup(name).Value.String()
	}
	return o.merged.Get(name)
}

// gives says whether a key is set. An empty value is the default, wherever it is given.
func (o origins) gives(name string) bool { return strings.TrimSpace(fmt.Sprint(o.value(name))) != "" }

// of returns the precedence of a key's source, and how to name it.
func (o origins) of(name string) (rank int, where string) {
	_, inFile := o.file.values[name]
	switch {
	case o.flags.Changed(name):
		return 3, "--" + name
	case os.Getenv(envName(name)) != "":
		return 2, envName(name)
	case inFile:
		return 1, fmt.Sprintf("%s:%d: %s", o.file.path, o.file.lines[name], name)
	}
	return 0, name
}

// settleSecurity lets the stronger source decide between certificates and none.
// If neither is stronger, certificates hold.
func (o origins) settleSecurity(c *Config) (err error) {
	insecure, whereInsecure := o.of("insecure")
	certified, whereCertified := o.of("tls-dir")
	if c.Insecure && insecure == certified {
		err = fmt.Errorf("%s and %s contradict each other; give only one", whereInsecure, whereCertified)
	}
	c.Insecure = c.Insecure && insecure > certified
	if c.Insecure && !o.gives("require-encryption") {
		c.RequireEncryption = false
	}
	return err
}

// checkSocketDir refuses a folder whose sockets the daemon could make, but neither QEMU nor status could dial.
// Of a host's two sockets, the one for disks has the longer name.
func (o origins) checkSocketDir(c *Config) error {
	sockets := []string{"control.sock", c.Name + "/disks"}
	for _, p := range c.Peers {
		sockets = append(sockets, p.Name+"/disks")
	}
	for _, socket := range sockets {
		if path := filepath.Join(c.SocketDir, socket); len(path) > proc.MaxSocketPath {
			_, where := o.of("socket-dir")
			return fmt.Errorf("%s: the socket %s has %d bytes, and a socket's path can have %d; shorten socket-dir, or the host's name",
				where, path, len(path), proc.MaxSocketPath)
		}
	}
	return nil
}
