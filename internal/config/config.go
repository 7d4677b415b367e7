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
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"github.com/spf13/viper"

	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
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

	// These are how migrate and evacuate have libvirt move a domain.
	DestinationURI                           string
	AutoConverge, Persistent, UndefineSource bool
	CopyStorageAll, CopyStorageInc, Unsafe   bool
	Postcopy, TimeoutPostcopy                bool
	Bandwidth                                uint64 // bytes a second, or 0 to leave it
	Timeout, Downtime                        time.Duration
	Concurrency                              int
	DryRun                                   bool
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
			flags.VarPF(new(toggleFlag), name, "", k.usage).NoOptDefVal = "true"
		case list:
			flags.StringSlice(name, nil, k.usage)
		default:
			flags.String(name, k.fallback, k.usage)
		}
	}
}

// toggleFlag takes the same words as the file does, as in --verify=no.
type toggleFlag bool

func (f *toggleFlag) Type() string     { return "bool" }
func (f *toggleFlag) IsBoolFlag() bool { return true }
func (f *toggleFlag) String() string   { return strconv.FormatBool(bool(*f)) }

func (f *toggleFlag) Set(text string) error {
	on, err := parseBool(text)
	*f = toggleFlag(on)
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
	named, _ := flags.GetString("config")
	named = cmp.Or(named, os.Getenv(envName("config")))
	c := &Config{File: cmp.Or(named, defaultFile), Name: shortHostName()}
	f, err := readFile(c.File)
	if named == "" && errors.Is(err, fs.ErrNotExist) {
		c.File, err = "", nil
	}
	if err = cmp.Or(err, checkVariables()); err != nil {
		return nil, Error{err}
	}

	v := viper.New()
	v.SetEnvPrefix("qrdma")
	v.SetEnvKeyReplacer(strings.NewReplacer("-", "_"))
	v.AutomaticEnv()
	if err := errors.Join(v.BindPFlags(flags), v.MergeConfigMap(f.values)); err != nil {
		return nil, err
	}
	from := origins{flags, f}
	for _, k := range keys {
		v.SetDefault(k.name, k.fallback)
		if err := k.apply(c, v.Get(k.name)); err != nil {
			_, where := from.of(k.name)
			return nil, Errorf("%s: %w", where, err)
		}
	}
	// An empty value is the default, wherever it is given.
	rank, _ := from.of("resume-timeout")
	c.ResumeTimeoutIsDefault = rank == 0 || strings.TrimSpace(v.GetString("resume-timeout")) == ""
	return c, cmp.Or(from.settleSecurity(c), c.checkRedirect())
}

// SocketDirDespite returns the socket-dir of settings that [Load] refuses, as far as it can be told.
func SocketDirDespite(flags *pflag.FlagSet, defaultFile string) string {
	named, _ := flags.GetString("config")
	given := os.Getenv(envName("socket-dir"))
	if flags.Changed("socket-dir") {
		given, _ = flags.GetString("socket-dir")
	}
	return cmp.Or(given, salvage(cmp.Or(named, os.Getenv(envName("config")), defaultFile), "socket-dir"), keyNamed("socket-dir").fallback)
}

// origins tells where each value has come from.
type origins struct {
	flags *pflag.FlagSet
	file  file
}

// of returns the precedence of a key's source, and how to name it.
func (o origins) of(name string) (rank int, where string) {
	switch line, inFile := o.file.lines[name]; {
	case o.flags.Changed(name):
		return 3, "--" + name
	case os.Getenv(envName(name)) != "":
		return 2, envName(name)
	case inFile:
		return 1, fmt.Sprintf("%s:%d: %s", o.file.path, line, name)
	}
	return 0, name
}

// settleSecurity lets the stronger source decide between certificates and none.
func (o origins) settleSecurity(c *Config) error {
	insecure, whereInsecure := o.of("insecure")
	certified, whereCertified := o.of("tls-dir")
	if c.Insecure && insecure == certified {
		return Errorf("%s and %s contradict each other; give only one", whereInsecure, whereCertified)
	}
	c.Insecure = c.Insecure && insecure > certified
	return nil
}
