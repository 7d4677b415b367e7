package session

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/descriptor"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// MTURemedy is for a path that carries small packets and drops large ones.
const MTURemedy = "give both hosts and each switch between them the same MTU; `ping -M do -s SIZE` finds the largest packet that crosses"

// explainDial gives the cause and the remedy of a TCP connection that was not made.
// timeout is set if the time for it has run out.
func explainDial(err, timeout error) error {
	var lookup *net.DNSError
	switch {
	case errors.As(err, &lookup) && lookup.IsNotFound:
		return advice.With(fmt.Errorf("the name %q does not resolve", lookup.Name), "check its spelling, add it to DNS or /etc/hosts, or give the peer's IP address")
	case errors.As(err, &lookup):
		return advice.With(fmt.Errorf("DNS gives no answer for %q: %s", lookup.Name, lookup.Err), "check this host's resolver, or give the peer's IP address")
	case timeout != nil:
		return advice.With(timeout, "see that the host is up, and open its TCP port in the firewall")
	case errors.Is(err, syscall.ECONNREFUSED):
		return advice.With(err, "start qrdma-proxy receive or serve there, and see that it listens on this address and port")
	case errors.Is(err, syscall.EHOSTUNREACH):
		return advice.With(err, "the host is down, or its firewall rejects the port")
	case errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EADDRNOTAVAIL):
		return advice.With(err, "this host has no route there: see `ip route get`, or give the peer an address on a common network")
	case errors.Is(err, syscall.EACCES), errors.Is(err, syscall.EPERM):
		return advice.With(err, "a firewall, a route or a security policy forbids the connection: allow it")
	case errors.Is(err, syscall.EINVAL):
		return advice.With(err, "a link-local address needs this host's interface, as in [fe80::2%%eth0]")
	}
	return err
}

const largePacketsLost = "it takes the connection, but large packets get lost on the way"

// tcpInfo returns zeros for what is not an open TCP socket.
func tcpInfo(socket net.Conn) *unix.TCPInfo {
	info := new(unix.TCPInfo)
	descriptor.Use(socket, func(fd int) {
		if got, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			info = got
		}
	})
	return info
}

// explainSilence is for a connection that was made, and on which no greeting has come in time.
// What TCP has seen tells a peer that is stuck from a path that loses large packets.
func explainSilence(socket net.Conn, timeout error) error {
	if info := tcpInfo(socket); info.Unacked > 0 || info.Rcv_ooopack > 0 {
		return advice.With(fmt.Errorf("%w: %s", timeout, largePacketsLost), MTURemedy)
	}
	return advice.With(fmt.Errorf("%w, although it has taken the connection and the greeting", timeout),
		"see that what listens there is a qrdma-proxy, and that it is not stopped or overloaded")
}

// explainGreeting is for an exchange of greetings that has failed.
func (c *Config) explainGreeting(socket net.Conn, err error) error {
	const manyRetries = 3
	var notTLS tls.RecordHeaderError
	var remote *net.OpError
	if errors.As(err, &notTLS) && string(notTLS.RecordHeader[:4]) == rdmaproto.Magic {
		return advice.With(errors.New("it runs with --insecure, and this side has certificates"), "give both sides --tls-dir")
	} else if errors.As(err, &notTLS) {
		err = fmt.Errorf("%w: it began with %q", rdmaproto.ErrNotProxy, notTLS.RecordHeader[:])
	}
	switch {
	case errors.Is(err, rdmaproto.ErrNotProxy):
		return advice.With(err, "give the port that its proxy listens on, which is 49300 by default")
	case errors.As(err, &remote) && remote.Op == "remote error":
		// TLS carries no reason. But most faults of a certificate show to its owner too.
		if c.CheckOwn != nil {
			if own := c.CheckOwn(); own != nil {
				return fmt.Errorf("it refused this side's certificate: %w", own)
			}
		}
		return advice.With(fmt.Errorf("it refused this side's certificate (%w), which is valid by this side's files", err),
			"its log says why: its ca-cert.pem lacks this side's CA, its ca-crl.pem revokes the certificate, or its clock is wrong")
	case closedByPeer(err) && tcpInfo(socket).Total_retrans >= manyRetries: // its time limit has come before this side's
		return advice.With(errors.New(largePacketsLost), MTURemedy)
	case closedByPeer(err), errors.Is(err, syscall.ECONNABORTED):
		return advice.With(errHungUp, "check that it is a qrdma-proxy, and its log")
	}
	return err
}
