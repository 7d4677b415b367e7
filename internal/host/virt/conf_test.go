package virt

import (
	"os"
	"path/filepath"
	"testing"
)

func useConf(t *testing.T, text string) {
	t.Helper()
	before := ConfFile
	t.Cleanup(func() { ConfFile = before })
	ConfFile = filepath.Join(t.TempDir(), "qemu.conf")
	if err := os.WriteFile(ConfFile, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
}

func TestMigrationPortsAreReadAsLibvirtReadsThem(t *testing.T) {
	for text, want := range map[string]string{
		"": "49152-49215",
		"#migration_port_min = 1\n  # it's migration_port_max = 2":              "49152-49215",
		"migration_port_min=5000 # was migration_port_max = 7":                  "5000-49215",
		"\tmigration_port_max\t=\t+050000\r\n":                                  "49152-50000",
		"migration_port_min = 1; migration_port_max = 2":                        "1-2",
		"migration_port_min = 1\nmigration_port_min = 2":                        "1-49215",
		"old_migration_port_min = 1":                                            "49152-49215",
		"a = [\n\"#\", 'migration_port_min = 1'\n]; migration_port_max = 50000": "49152-50000",
	} {
		useConf(t, text)
		if got := MigrationPorts(); got != want {
			t.Errorf("%q gives %s, want %s", text, got, want)
		}
	}
}

func TestMigrationHostIsNeverAWildcard(t *testing.T) {
	for text, want := range map[string]string{
		`#migration_host = "a"`:                                                 "",
		`migration_address = "0.0.0.0"`:                                         "",
		`migration_address = "::"`:                                              "",
		`migration_address = "[::]"`:                                            "",
		`migration_address = '192.0.2.1'`:                                       "192.0.2.1",
		`migration_host = "[2001:db8::1]"`:                                      "2001:db8::1",
		"migration_address = '192.0.2.1'\nmigration_host = \"mig.example.org\"": "mig.example.org",
	} {
		useConf(t, text)
		if got := MigrationHost(); got != want {
			t.Errorf("%q gives %q, want %q", text, got, want)
		}
	}
}

func TestQEMUUserMayBeANumber(t *testing.T) {
	useConf(t, "swtpm_user = \"tss\"\nuser = \"+107\"")
	if got := QEMUUser(); got != "107" {
		t.Errorf("got %q", got)
	}
}
