package config

import (
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/text/encoding/unicode"

	"github.com/qrdma/qrdma-proxy/internal/fabric/rdma"
	"github.com/qrdma/qrdma-proxy/internal/host/virt"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// given is what a user has set, and where. Flags and variables are split at spaces.
type given struct{ flags, env, file, qemuConf string }

// setUp returns the arguments for Load.
func (g given) setUp(t *testing.T) (*pflag.FlagSet, string) {
	t.Helper()
	for _, name := range append(Keys(), "config") {
		t.Setenv(envName(name), "")
	}
	for variable := range strings.FieldsSeq(g.env) {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	AddFlags(flags, Keys()...)
	file := filepath.Join(t.TempDir(), "qrdma.yaml")
	if err := errors.Join(flags.Parse(strings.Fields(g.flags)), os.WriteFile(file, []byte(g.file), 0o600)); err != nil {
		t.Fatal(err)
	}
	virt.ConfFile = filepath.Join(t.TempDir(), "qemu.conf")
	if err := os.WriteFile(virt.ConfFile, []byte(g.qemuConf), 0o600); err != nil {
		t.Fatal(err)
	}
	return flags, file
}

func (g given) load(t *testing.T) (*Config, error) {
	t.Helper()
	c, err := Load(g.setUp(t))
	if err == nil {
		c.File = ""
	}
	return c, err
}

func (g given) mustLoad(t *testing.T) *Config {
	t.Helper()
	c, err := g.load(t)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func refused(t *testing.T, err error, want string) {
	t.Helper()
	if !errors.As(err, new(Error)) || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want a config error with %q", err, want)
	}
}

func read(t *testing.T, file string) string {
	text, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestAFileOfVersion1KeepsItsMeaning(t *testing.T) {
	same(t, given{file: read(t, "testdata/v1.yaml")}.mustLoad(t), &Config{
		Name: "hosta", TLSDir: "/etc/pki/qemu", AllowedPeers: []string{"hostb", "*.example.org"}, RequireEncryption: true,
		Transport: "tcp", ResumeTimeout: 90 * time.Second, Verify: true,
		Pinning: rdmaproto.Pinning{Registration: "chunk", ChunkSize: 64 << 20, MaxPinned: new(uint64(3 << 29))},
		RDMA: rdma.Provider{
			Devices: []string{"mlx5_0", "mlx5_1"}, Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")},
			FirstPort: 50000, LastPort: 50010, TypeOfService: 104, Completion: "poll",
		},
		LogLevel: slog.LevelDebug, LogFormat: "json", JSON: true,
		Listen: "[::]:49301", Peer: "hostb", QMP: "/run/vm1.qmp",
		From: Endpoint{"unix", "/run/from.sock"}, To: Endpoint{"tcp", "127.0.0.1:4444"}, Channels: 4,
		Peers: []Peer{
			{"hosta", "hosta:49300", ""}, {"hostb", "hostb.example.org:49302", "qemu+tls://hostb.example.org/system"}, {"hostc", "192.0.2.3:49300", ""},
		},
		Platform: Libvirt, SocketDir: "/run/migration", SocketOwner: "qemu:kvm", SocketMode: 0o660, MaxMigrations: 8, MetricsListen: "127.0.0.1:9493",
		LibvirtSocket: "/run/libvirt/libvirt-sock", LibvirtRunDir: "/var/run/libvirt/qemu",
		Compress: "auto", Watch: true, DestinationURI: "qemu+ssh://hostb/system", AutoConverge: true, Persistent: true, UndefineSource: true,
		RedirectPorts: Ports{49152, 49215}, Concurrency: 2, MaxWait: 2 * time.Minute,
	})
}

func defaults() *Config {
	return &Config{
		Name: shortHostName(), TLSDir: "/etc/qrdma/pki", RequireEncryption: true, Transport: "auto", ResumeTimeout: 5 * time.Minute, ResumeTimeoutIsDefault: true,
		Pinning: rdmaproto.Pinning{Registration: "auto"}, RDMA: rdma.Provider{FirstPort: 49301, LastPort: 49555, Completion: "auto"},
		Compress: "auto", LogFormat: "text", Listen: "[::]:49300", SocketDir: "/run/qrdma", SocketMode: 0o600, MaxMigrations: 16, LibvirtRunDir: "/run/libvirt/qemu",
		Platform: Libvirt, RedirectPorts: Ports{49152, 49215}, Concurrency: 2, MaxWait: 2 * time.Minute, DefinitionIsDefault: true,
	}
}

func TestWhatIsMissingOrEmptyHasItsDefault(t *testing.T) {
	for name, g := range map[string]given{
		"nothing":       {},
		"only comments": {file: "---\n# none\n"},
		"bare keys":     {file: strings.Join(Keys(), ":\n") + ":\n"},
		"empty texts":   {file: strings.Join(Keys(), ": ''\n") + ": ''\n"},
		"empty flags":   {flags: "--listen= --tls-dir= --socket-mode= --name= --peers= --resume-timeout= --require-encryption= --verify="},
	} {
		t.Run(name, func(t *testing.T) { same(t, g.mustLoad(t), defaults()) })
	}
}

func TestAResumeTimeoutThatIsGivenIsExplicitEvenIfItEqualsTheDefault(t *testing.T) {
	for _, g := range []given{{flags: "--resume-timeout 5m"}, {env: "QRDMA_RESUME_TIMEOUT=5m"}, {file: "resume-timeout: 5m"}} {
		s := g.mustLoad(t).session()
		same(t, []any{s.ResumeTimeout, s.ResumeTimeoutIsDefault}, []any{5 * time.Minute, false})
	}
	same(t, given{}.mustLoad(t).session().ResumeTimeoutIsDefault, true)
}

func TestAFlagBeatsAVariableWhichBeatsTheFile(t *testing.T) {
	const (
		flags = "--max-migrations 1 --device a --device b --verify=no --peers x=h:1"
		env   = "QRDMA_MAX_MIGRATIONS=2 QRDMA_DEVICE=c,d QRDMA_VERIFY=yes QRDMA_PEERS=y=h:2,z"
		file  = "max-migrations: 3\ndevice: [e]\nverify: off\npeers: [{name: w}]"
	)
	for name, c := range map[string]struct {
		given
		want []any
	}{
		"all three":         {given{flags, env, file, ""}, []any{1, []string{"a", "b"}, false, []Peer{{"x", "h:1", ""}}}},
		"variable and file": {given{"", env, file, ""}, []any{2, []string{"c", "d"}, true, []Peer{{"y", "h:2", ""}, {"z", "z:49300", ""}}}},
		"the file":          {given{"", "", file, ""}, []any{3, []string{"e"}, false, []Peer{{"w", "w:49300", ""}}}},
		"one key from each": {given{"--verify", "QRDMA_DEVICE=c", file, ""}, []any{3, []string{"c"}, true, []Peer{{"w", "w:49300", ""}}}},
	} {
		t.Run(name, func(t *testing.T) {
			got := c.mustLoad(t)
			same(t, []any{got.MaxMigrations, got.RDMA.Devices, got.Verify, got.Peers}, c.want)
		})
	}
}

func TestTheStrongerSourceDecidesOnCertificates(t *testing.T) {
	for g, insecure := range map[given]bool{
		{flags: "--insecure", file: "tls-dir: /pki"}:       true,
		{env: "QRDMA_INSECURE=1", file: "tls-dir: /pki"}:   true,
		{flags: "--tls-dir /pki", env: "QRDMA_INSECURE=1"}: false,
		{flags: "--tls-dir /pki", file: "insecure: true"}:  false,
		{file: "tls-dir: /pki\ninsecure: no"}:              false,
	} {
		t.Run("", func(t *testing.T) { same(t, g.mustLoad(t).Insecure, insecure) })
	}
}

func TestEncryptionIsRequiredUnlessItIsTurnedOff(t *testing.T) {
	for g, required := range map[given]bool{
		{}:                                    true,
		{flags: "--require-encryption=false"}: false,
		{flags: "--require-encryption=yes", env: "QRDMA_REQUIRE_ENCRYPTION=0"}: true,
		{flags: "--require-encryption=", file: "require-encryption: no"}:       true,
		{env: "QRDMA_REQUIRE_ENCRYPTION=off"}:                                  false,
		{file: "require-encryption: false"}:                                    false,
		{flags: "--insecure"}:                                                  false,
		{flags: "--insecure --require-encryption="}:                            false,
		{file: "insecure: true\nrequire-encryption: ''"}:                       false,
		{flags: "--tls-dir /pki", file: "insecure: true"}:                      true,
	} {
		if got := g.mustLoad(t).RequireEncryption; got != required {
			t.Errorf("%+v gives %v", g, got)
		}
	}
	for _, g := range []given{{flags: "--insecure --require-encryption"}, {flags: "--insecure", file: "require-encryption: true"}} {
		_, err := g.mustLoad(t).Server()
		refused(t, err, "cannot go with insecure")
	}
}

func TestTheRedirectsPortsAreLibvirtsUnlessTheyAreGiven(t *testing.T) {
	const moved = "migration_port_min = 50000\nmigration_port_max = 50009\n"
	same(t, given{qemuConf: moved}.mustLoad(t).RedirectPorts, Ports{50000, 50009})
	same(t, given{qemuConf: moved, file: "redirect-ports: 7-9"}.mustLoad(t).RedirectPorts, Ports{7, 9})
	same(t, given{qemuConf: "migration_port_min = 50000"}.mustLoad(t), defaults())
	given{flags: "--redirect --peers hostb:49200"}.mustLoad(t)
}

func TestDespiteAFaultAllThatIsValidApplies(t *testing.T) {
	const valid = "redirect: true\nsocket-dir: /run/other\n"
	for faulty, meant := range map[given]given{
		{file: "tranport: tcp\n" + valid}: {file: valid},
		{file: valid + "redirect: false"}: {file: valid},
		{file: "name: a/b\nchunk-size: 100K\ndelta-memory: x\nsocket-mode: 9\ntos: [1]\n" + valid}: {file: valid},
		{file: "require-encryption: flase\nredirect-ports: 9-1\n" + valid}:                         {file: valid},
		{file: "insecure: true\ntls-dir: /pki"}:                                                    {file: "tls-dir: /pki"},
		{file: "peers: [a, ../b, {name: c, adress: d}, [e], A, f]"}:                                {file: "peers: [a, c, f]"},
		{file: "rdma-address: [x, [y], 192.0.2.1]"}:                                                {file: "rdma-address: 192.0.2.1"},
		{env: "QRDMA_TRANSPORT=tpc", file: valid}:                                                  {file: valid},
		{flags: "--verify", env: "QRDMA_TOS=4", file: valid + "\t["}:                               {flags: "--verify --tos 4"},
	} {
		t.Run(faulty.file, func(t *testing.T) {
			_, err := faulty.load(t)
			refused(t, err, "")
			got := Despite(faulty.setUp(t))
			got.File = ""
			same(t, got, meant.mustLoad(t))
		})
	}
}

func TestTheFileThatIsRead(t *testing.T) {
	other, gone := "testdata/v1.yaml", filepath.Join(t.TempDir(), "gone.yaml")
	same(t, given{env: "QRDMA_CONFIG=" + other, file: "tos: 1"}.mustLoad(t).RDMA.TypeOfService, 104)
	same(t, given{flags: "--config " + other, env: "QRDMA_CONFIG=" + gone}.mustLoad(t).RDMA.TypeOfService, 104)
	for file, want := range map[string]string{gone: "no such file", "testdata": "is a directory", "/dev/zero": "too large"} {
		_, err := given{flags: "--config " + file}.load(t)
		refused(t, err, want)
	}
	c, err := Load(pflag.NewFlagSet("", pflag.ContinueOnError), gone)
	if err != nil || c.File != "" {
		t.Errorf("without the default file: %+v, %v", c, err)
	}
}

func TestAMistakeNamesItsPlaceAndTheRemedy(t *testing.T) {
	for g, want := range map[given]string{
		{file: "name: a\ntranport: tcp"}:                              `qrdma.yaml:2: unknown key "tranport"; did you mean "transport"?`,
		{file: "tls_dir: /pki"}:                                       `unknown key "tls_dir"; did you mean "tls-dir"?`,
		{file: "MaxPinned: 4G"}:                                       `unknown key "MaxPinned"; did you mean "max-pinned"?`,
		{file: "peers:\n- name: a\n  adress: b"}:                      `qrdma.yaml:3: unknown key "adress"; did you mean "address"?`,
		{env: "QRDMA_REQUIRE_ENCRYPTON=1"}:                            "unknown variable QRDMA_REQUIRE_ENCRYPTON; did you mean QRDMA_REQUIRE_ENCRYPTION?",
		{env: "QRDMA_tls_dir=/pki"}:                                   "did you mean QRDMA_TLS_DIR?",
		{file: "\n\ntransport: rmda"}:                                 `qrdma.yaml:3: transport: "rmda" is not one of auto, rdma, tcp; did you mean "rdma"?`,
		{env: "QRDMA_TRANSPORT=tpc"}:                                  `QRDMA_TRANSPORT: "tpc" is not one of auto, rdma, tcp; did you mean "tcp"?`,
		{flags: "--log-level debgu"}:                                  `--log-level: "debgu" is not one of`,
		{file: "insecure: ture"}:                                      `did you mean "true"?`,
		{file: "tos: 1\nTOS: 2"}:                                      "qrdma.yaml:2: tos is set on line 1 already",
		{file: "tos: 1\n---\ntos: 2"}:                                 "qrdma.yaml:3: tos is set on line 1 already",
		{file: "tos: 256"}:                                            `tos: "256" is not a number from 0 to 255`,
		{file: "tos: [1]"}:                                            "tos takes a single value",
		{file: "transport = tcp"}:                                     "qrdma.yaml:1: expected lines such as",
		{file: "listen: [::]:49300"}:                                  "quote a value",
		{file: "allowed-peers: *.example.org"}:                        "quote a value",
		{file: "peers:\n\t- a"}:                                       "indent with spaces",
		{file: "```yaml\ntos: 1\n```"}:                                "must be YAML alone",
		{file: "tos:\u00a01"}:                                         `not "tos:\u00a01"`,
		{file: "name: a\ntos:\u00a01\njson: no"}:                      "no-break spaces",
		{file: "max-pinned: 4\u00a0GiB"}:                              `"4\u00a0GiB" is not a size`,
		{flags: "--redirect", qemuConf: "migration_port_min = 50000"}: "set both migration_port_min and migration_port_max",
		{file: "tls-dir: /cl\xe9s"}:                                   "qrdma.yaml:1: tls-dir is not UTF-8 text",
		{file: "listen: 49300"}:                                       "did you mean :49300?",
		{file: "listen: a:65536"}:                                     "is not HOST:PORT",
		{file: "metrics-listen: localhost"}:                           "is not HOST:PORT",
		{file: "peers:\n  name: a"}:                                   `peers takes a list`,
		{file: "peers: [a, A]"}:                                       `peer "A" is listed twice`,
		{file: "peers: [{address: a}]"}:                               "a peer has no name",
		{file: "peers: [../etc]"}:                                     `"../etc" is not a name`,
		{file: "peers: [control.sock]"}:                               "ends in .sock",
		{file: "peers: [a=http://b:1]"}:                               "address of a:",
		{file: "socket-dir: run"}:                                     "not an absolute path",
		{file: "socket-mode: 4755"}:                                   "not an octal mode",
		{file: "rdma-ports: 9-1"}:                                     "not a range of ports",
		{file: "rdma-address: hostb"}:                                 "not an IP address",
		{file: "allowed-peers: ['[a']"}:                               "not a name or a pattern",
		{file: "chunk-size: 100K"}:                                    "try 64K",
		{flags: "--to stdio"}:                                         "not one of unix:PATH, tcp:HOST:PORT",
		{flags: "--from /run/sock"}:                                   "not one of unix:PATH, tcp:HOST:PORT, stdio",
		{flags: "--insecure --tls-dir /pki"}:                          "--insecure and --tls-dir contradict each other",
		{file: "insecure: true\ntls-dir: /etc/qrdma/"}:                "qrdma.yaml:2: tls-dir contradict each other",
	} {
		t.Run(want, func(t *testing.T) {
			_, err := g.load(t)
			refused(t, err, want)
		})
	}
}

func TestASocketsPathIsRefusedFromOneByteTooMany(t *testing.T) {
	for flag, longest := range map[string]int{
		"--qmp ": 107, "--qmp unix:": 107, "--from unix:": 107, "--to unix:": 107, "--libvirt-socket ": 107,
		"--name a --socket-dir ":                       107 - len("/control.sock"),
		"--name a.example.org --socket-dir ":           107 - len("/a.example.org/disks"),
		"--name a --peers b.example.org --socket-dir ": 107 - len("/b.example.org/disks"),
	} {
		fits := flag + "/" + strings.Repeat("x", longest-1)
		given{flags: fits}.mustLoad(t)
		_, err := given{flags: fits + "x"}.load(t)
		refused(t, err, "has 108 bytes, and a socket's path can have 107")
	}
}

func TestOtherSoftwaresVariablesAreLeftAlone(t *testing.T) {
	same(t, given{env: "QRDMA_PORT=tcp://h:1 QRDMA_SERVICE_HOST=h QRDMA_TEST_LONG=1 QRDMA_LAB=/lab QRDMA_=1"}.mustLoad(t), defaults())
}

func TestValuesReadAsPeopleTypeThem(t *testing.T) {
	size := func(c *Config) any { return *c.Pinning.MaxPinned }
	duration := func(c *Config) any { return c.ResumeTimeout }
	rate := func(c *Config) any { return c.MaxBandwidth }
	compress := func(c *Config) any { return c.Compress }
	listen := func(c *Config) any { return c.Listen }
	for _, c := range []struct {
		key   string
		field func(*Config) any
		want  any
		texts []string
	}{
		{"max-pinned", size, uint64(4 << 30), []string{"4G", "4g", "4GiB", "4 gb", "4 GB", "4Gi", "4096M", "4194304k", "4294967296", "4294967296 bytes", "4.0G"}},
		{"max-pinned", size, uint64(1 << 39), []string{"0.5T", "512 GiB"}},
		{"max-pinned", size, uint64(0), []string{"0", "0G"}},
		{"max-pinned", func(c *Config) any { return c.Pinning.MaxPinned == nil }, true, []string{"unlimited", "Unlimited"}},
		{"resume-timeout", duration, 90 * time.Second, []string{"90", "90s", "90 S", "90 sec", "90 seconds", "1m30s", "1 min 30 s", "1.5 minutes", "90000ms", "0.025h"}},
		{"resume-timeout", duration, time.Duration(0), []string{"0", "0s"}},
		{"max-bandwidth", rate, uint64(50 << 20), []string{"50MiB", "50M", "50m", "50 MiB/s", "50MB", "50 MB/s", "50MBps", "50mib", "52428800", "51200k", "50 Mbytes/sec"}},
		{"max-bandwidth", rate, uint64(50e6), []string{"400Mbit", "400mbit", "400 Mbit/s", "400Mbps", "400 Mb/s", "0.4Gbit", "400000kbit", "400000000 bits"}},
		{"max-bandwidth", rate, uint64(0), []string{"0", "none", "Unlimited"}},
		{"compress", compress, "off", []string{"off", "OFF", "no", "false"}},
		{"compress", compress, "auto", []string{"auto", "on", "true"}},
		{"compress", compress, "strong", []string{"strong", "Strong"}},
		{"delta-memory", func(c *Config) any { return *c.DeltaMemory }, uint64(0), []string{"0", "0M"}},
		{"socket-mode", func(c *Config) any { return int(c.SocketMode) }, 0o660, []string{"0660", "660", "0o660", `"0660"`}},
		{"tos", func(c *Config) any { return int(c.RDMA.TypeOfService) }, 104, []string{"104", "0x68", "0104"}},
		{"verify", func(c *Config) any { return c.Verify }, true, []string{"true", "True", "YES", "on", "1"}},
		{"log-level", func(c *Config) any { return c.LogLevel }, slog.LevelWarn, []string{"warn", "WARNING"}},
		{"listen", listen, "[::1]:49300", []string{"::1", `"[::1]"`, `"[::1]:49300"`}},
		{"listen", listen, "0.0.0.0:49300", []string{"0.0.0.0", "0.0.0.0:49300"}},
		{"rdma-ports", func(c *Config) any { return [2]uint16{c.RDMA.FirstPort, c.RDMA.LastPort} }, [2]uint16{7, 7}, []string{"7", "7-7", "7 - 7"}},
		{"name", func(c *Config) any { return c.Name }, "no", []string{"no"}},
		{"from", func(c *Config) any { return c.From }, Endpoint{"unix", "/a"}, []string{"unix:/a", "UNIX:///a"}},
		{"allowed-peers", func(c *Config) any { return c.AllowedPeers }, []string{"a", "b"}, []string{"[a, B]", "a, b", "\n- a\n- b"}},
	} {
		for _, text := range c.texts {
			t.Run(c.key+" "+text, func(t *testing.T) { same(t, c.field(given{file: c.key + ": " + text}.mustLoad(t)), c.want) })
		}
	}
}

func TestAnAmbiguousValueIsNotGuessedAt(t *testing.T) {
	for key, texts := range map[string][]string{
		"max-pinned":     {"-1", "1,5G", "4,096M", "4 Gbit", "4X", "G", "1e9", "50%", "9999999T"},
		"max-bandwidth":  {"-1", "1,5G", "fast", "50MiB/h", "Mbit"},
		"resume-timeout": {"-1", "-1s", "1,5s", "1:30", "1d", "inf", "NaN", "s", "9999999999999"},
	} {
		for _, text := range texts {
			t.Run(key+" "+text, func(t *testing.T) {
				_, err := given{file: key + ": " + text}.load(t)
				refused(t, err, key+`: "`+text+`" is not a`)
			})
		}
	}
}

func TestARateThatMayMeanSomethingElseIsAskedAbout(t *testing.T) {
	for text, remedy := range map[string]string{
		"100":   "did you mean 100MiB or 100Mbit?",
		"400Mb": "write 400Mbit or 400MiB",
		"1k":    "under 64KiB a second",
	} {
		_, err := given{file: "max-bandwidth: " + text}.load(t)
		refused(t, err, remedy)
	}
}

func TestHowAFileWasSavedMakesNoDifference(t *testing.T) {
	text := read(t, "testdata/v1.yaml")
	want := given{file: text}.mustLoad(t)
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	for name, variant := range map[string]string{
		"CRLF":                 crlf,
		"CR":                   strings.ReplaceAll(text, "\n", "\r"),
		"a BOM":                "\ufeff" + crlf,
		"UTF-16":               utf16,
		"a comment in Latin-1": "# caf\xe9\n" + text,
		"no last newline":      strings.TrimSpace(text),
		"trailing blanks":      strings.ReplaceAll(text, "\n", " \t\n"),
		"keys in capitals":     regexp.MustCompile(`(?m)^[ a-z-]+:`).ReplaceAllStringFunc(text, strings.ToUpper),
		"words in capitals":    regexp.MustCompile(`: (true|false|tcp|chunk|poll|debug|json|1m30s)\n`).ReplaceAllStringFunc(text, strings.ToUpper),
	} {
		t.Run(name, func(t *testing.T) { same(t, given{file: variant}.mustLoad(t), want) })
	}
}

func TestPeersAreFoundByName(t *testing.T) {
	c := given{flags: "--peer HOSTB --peers hosta=203.0.113.1,hostb=203.0.113.2"}.mustLoad(t)
	address, _ := c.PeerAddress()
	same(t, address, "203.0.113.2:49300")
	_, err := c.PeerNamed("hotsb")
	refused(t, err, `did you mean "hostb"?`)
	_, err = defaults().PeerNamed("hostb")
	refused(t, err, "add it to peers in /etc/qrdma/qrdma.yaml")
}

func TestTheExampleShowsEachKeyOfTheDaemonAndItsDefault(t *testing.T) {
	example := read(t, "../../configs/qrdma.yaml")
	same(t, given{file: example}.mustLoad(t), defaults())

	setting := regexp.MustCompile(`(?m)^#?(([a-z-]+):.*(?:\n#  .*)*)`)
	var shown []string
	for paragraph := range strings.SplitSeq(example, "\n\n") {
		for _, match := range setting.FindAllStringSubmatch(paragraph, -1) {
			shown = append(shown, match[2])
			c := given{file: strings.ReplaceAll(match[1], "\n#", "\n")}.mustLoad(t)
			if isExample := strings.Contains(paragraph, "for example:"); reflect.DeepEqual(c, defaults()) == isExample {
				t.Errorf("%q is shown as an example: %v, but gives %+v", match[1], isExample, c)
			}
		}
	}
	same(t, slices.Sorted(slices.Values(shown)), slices.Sorted(slices.Values(slices.Concat(LinkKeys, DaemonKeys))))
}
