package platform

import (
	"net/netip"
	"strings"
	"testing"
)

func TestAPortThatAnOptionCanHaveOpenedIsNotTheMigrations(t *testing.T) {
	port := netip.MustParseAddrPort("0.0.0.0:5950")
	for options, serves := range map[string]bool{
		"":                                 false,
		"-incoming tcp:0:5950":             true,
		"--incoming tcp:[::]:5950 -vnc :0": true,
		"-incoming addr.transport=socket,addr.port=5950":                           true,
		`-incoming {"addr":{"port":"5950"}}`:                                       true,
		"-incoming tcp:0:5951":                                                     false,
		"-incoming unix:/run/in":                                                   false,
		"-incoming defer -m 5950 -vnc :49":                                         true,
		"-incoming defer -spice port=0,tls-port=61000":                             true,
		"-incoming defer -device virtio-serial,nr=1 -netdev tap,id=net0,script=no": true,
		"-incoming defer -vnc :50":                                                 false,
		"-incoming defer -vnc [::]:0,to=99":                                        false,
		"-incoming defer -vnc :250,websocket=on":                                   false,
		"-incoming defer -vnc :1,websocket=5950":                                   false,
		"-incoming defer -display vnc=0.0.0.0:50":                                  false,
		"-incoming defer -monitor telnet::5950,server=on":                          false,
		"-incoming defer -qmp tcp:0.0.0.0:0,server=on":                             false,
		"-incoming defer -gdb tcp::5950":                                           false,
		"-incoming defer -spice port=5950":                                         false,
		"-incoming defer -nic user,hostfwd=tcp::5950-:22":                          false,
		"-incoming defer -chardev socket,id=c,port=5940,to=5960":                   false,
		"-incoming defer -chardev socket,id=c,port=0":                              false,
		"-incoming defer -chardev socket,id=c,port=telnet":                         false,
		"-incoming defer -readconfig vm.cfg":                                       false,
	} {
		if got := commandLine(strings.Fields("kvm "+options)).mayServe(port, false); got != serves {
			t.Errorf("%q: %t", options, got)
		}
	}
	if commandLine(strings.Fields("kvm -incoming defer")).mayServe(netip.MustParseAddrPort("127.0.0.1:5950"), false) {
		t.Error("a port that no other host can reach is taken for the migration's")
	}
}

func TestAGuestIsNamedAsQEMUReadsItsName(t *testing.T) {
	for options, name := range map[string]string{
		"-name web": "web", "-name guest=a,,b,debug-threads=on": "a,b", "-name process=kvm,guest=web": "web", "-uuid 7c0a": "7c0a", "-m 1": "",
	} {
		if got := commandLine(strings.Fields("kvm " + options)).name(); got != name {
			t.Errorf("%q: %q", options, got)
		}
	}
}
