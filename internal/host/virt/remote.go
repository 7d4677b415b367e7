package virt

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/digitalocean/go-libvirt"
	"github.com/digitalocean/go-libvirt/socket/dialers"
	"golang.org/x/sys/unix"
)

// ErrUnreachable means that there is no connection to another host's libvirt. The error matches
// [errors.ErrUnsupported] too if only libvirt's own client could make one, as under SASL.
var ErrUnreachable = errors.New("cannot connect")

// remote is the way to another host's libvirt.
//
// This host's libvirt would pass calls on to it, but closes such a connection in its event loop.
// A peer that hangs would then stop this host's libvirt too, so the connection is the program's own.
type remote struct {
	uri string
	// idle keeps a connection for the next call, since one by ssh takes long to make.
	idle chan *client
}

// Remote returns the libvirt at a URI. It knows no processes or files.
func Remote(uri string) Host { return Host{remote: &remote{uri, make(chan *client, 1)}} }

func (r *remote) connect(ctx context.Context) (*client, error) {
	select {
	case c := <-r.idle:
		if c.IsConnected() {
			return c, nil
		}
		c.close()
	default:
	}
	uri, err := url.Parse(r.uri)
	var conn net.Conn
	if err == nil {
		conn, err = dialRemote(ctx, uri)
	}
	var c *client
	if err == nil {
		c, err = open(ctx, conn, libvirt.RemoteURI(uri))
	}
	if tunnel, bySSH := conn.(*sshConn); bySSH && err != nil {
		err = cmp.Or(tunnel.failure(), err)
	}
	if name, is := errors.AsType[x509.HostnameError](err); is && len(name.Certificate.DNSNames)+len(name.Certificate.IPAddresses) == 0 {
		err = fmt.Errorf("its certificate names the host only as its common name, which is an %w", errors.ErrUnsupported)
	} else if errors.Is(err, errLogin) {
		err = fmt.Errorf("%w, which is an %w", err, errors.ErrUnsupported)
	}
	if err != nil {
		return nil, fmt.Errorf("%w to %s: %w", ErrUnreachable, r.uri, err)
	}
	return c, nil
}

func (r *remote) release(c *client) {
	select {
	case r.idle <- c:
	default:
		c.close()
	}
}

// dialRemote takes the transports and the parameters of libvirt's URIs.
func dialRemote(ctx context.Context, uri *url.URL) (net.Conn, error) {
	var dialer net.Dialer
	query := uri.Query()
	switch _, transport, _ := strings.Cut(uri.Scheme, "+"); transport {
	case "ssh":
		return dialSSH(uri)
	case "tcp":
		return dialer.DialContext(ctx, "tcp", net.JoinHostPort(uri.Hostname(), cmp.Or(uri.Port(), "16509")))
	case "unix":
		return dialer.DialContext(ctx, "unix", query.Get("socket"))
	case "tls", "":
		options := []dialers.TLSOption{dialers.UseTLSPort(cmp.Or(uri.Port(), "16514"))}
		if query.Has("pkipath") {
			options = append(options, dialers.UsePKIPath(query.Get("pkipath")))
		}
		if query.Get("no_verify") == "1" {
			options = append(options, dialers.WithInsecureNoVerify())
		}
		return dialUntil(ctx, dialers.NewTLS(uri.Hostname(), options...).Dial)
	default:
		return nil, fmt.Errorf("the transport %s is an %w", transport, errors.ErrUnsupported)
	}
}

// dialUntil gives a dial up when ctx ends.
func dialUntil(ctx context.Context, dial func() (net.Conn, error)) (conn net.Conn, err error) {
	done := make(chan struct{})
	var dialled net.Conn
	var failure error
	go func() {
		dialled, failure = dial()
		select {
		case done <- struct{}{}:
		case <-ctx.Done():
			if failure == nil {
				_ = dialled.Close()
			}
		}
	}()
	select {
	case <-done:
		return dialled, failure
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// sshConn leads through the program ssh, as libvirt's own connection would, so that root's settings of that hold.
type sshConn struct {
	net.Conn
	says   strings.Builder
	exited chan struct{}
	kill   func() error
}

func dialSSH(uri *url.URL) (net.Conn, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	near, far := os.NewFile(uintptr(pair[0]), "ssh"), os.NewFile(uintptr(pair[1]), "ssh")
	defer near.Close()
	defer far.Close()
	c := &sshConn{exited: make(chan struct{})}
	ssh := exec.Command(cmp.Or(uri.Query().Get("command"), "ssh"), sshArguments(uri)...)
	ssh.Stdin, ssh.Stdout, ssh.Stderr, ssh.WaitDelay = far, far, &c.says, time.Second
	// Ctrl-C must not end ssh, since the job is aborted through it. It ends with its input.
	ssh.SysProcAttr = &unix.SysProcAttr{Setsid: true}
	if err := ssh.Start(); err != nil {
		return nil, err
	}
	c.kill = ssh.Process.Kill
	go func() {
		defer close(c.exited)
		_ = ssh.Wait() // what it says tells more
	}()
	if c.Conn, err = net.FileConn(near); err != nil {
		return nil, errors.Join(err, c.kill())
	}
	return c, nil
}

func sshArguments(uri *url.URL) []string {
	query := uri.Query()
	arguments := []string{"-T", "-e", "none", "-o", "BatchMode=yes"}
	for _, option := range [][2]string{{"-p", uri.Port()}, {"-l", uri.User.Username()}, {"-i", query.Get("keyfile")}} {
		if option[1] != "" {
			arguments = append(arguments, option[:]...)
		}
	}
	if query.Get("no_verify") == "1" {
		arguments = append(arguments, "-o", "StrictHostKeyChecking=no")
	}
	quote := func(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
	command := "virt-ssh-helper " + quote(string(libvirt.RemoteURI(uri)))
	if query.Has("socket") || query.Has("netcat") || query.Get("proxy") == "netcat" {
		command = quote(cmp.Or(query.Get("netcat"), "nc")) + " -U " + quote(cmp.Or(query.Get("socket"), "/run/libvirt/libvirt-sock"))
	}
	return append(arguments, "--", uri.Hostname(), command)
}

func (c *sshConn) Close() error {
	_ = c.kill() // it may have exited
	return c.Conn.Close()
}

// failure returns the last that ssh has said, which is where it gives the cause. The connection must be closed.
func (c *sshConn) failure() error {
	<-c.exited
	lines := strings.Split(strings.TrimSpace(c.says.String()), "\n")
	if last := strings.TrimSpace(lines[len(lines)-1]); last != "" {
		return fmt.Errorf("ssh says %.200q", last)
	}
	return nil
}
