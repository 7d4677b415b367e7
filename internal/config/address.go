package config

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/qrdma/qrdma-proxy/internal/advice"
)

var (
	hostPattern = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9._-]*$`)
	// uriPattern takes the address out of tcp://HOST:PORT/ and of QEMU's tcp:HOST:PORT.
	uriPattern = regexp.MustCompile(`^(?i:tcp://(.+?)/?|tcp:(.+:\d+))$`)
	// escapedZone is how a URI writes the % before an interface's name.
	escapedZone = regexp.MustCompile(`%25([A-Za-z])`)
)

func parseIP(text string) (netip.Addr, error) {
	bare := text
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		bare = text[1 : len(text)-1]
	}
	addr, err := netip.ParseAddr(bare)
	if err != nil || strings.ContainsAny(addr.Zone(), "[]:/ ") { // netip takes all behind a % for the zone
		return addr, fmt.Errorf("%q is not an IP address", text)
	}
	return addr.Unmap(), nil
}

// plainAddress rewrites the other usual spellings of an address.
func plainAddress(text string) string {
	if match := uriPattern.FindStringSubmatch(text); match != nil {
		text = cmp.Or(match[1], match[2])
	}
	if strings.HasPrefix(text, "*:") {
		text = text[1:]
	}
	return escapedZone.ReplaceAllString(text, "%$1")
}

func parseAddressWithPort(text string) (string, error) {
	host, port, err := net.SplitHostPort(plainAddress(text))
	_, notPort := strconv.ParseUint(port, 10, 16)
	_, notIP := parseIP(host)
	if err != nil || notPort != nil || host != "" && notIP != nil && !hostPattern.MatchString(host) {
		return "", fmt.Errorf("%q is not HOST:PORT; an IPv6 address goes in brackets, as in [::1]:%s", text, DefaultPort)
	}
	return net.JoinHostPort(host, port), nil
}

// parseAddress reads HOST:PORT, or a host alone for the default port.
func parseAddress(text string) (string, error) {
	if _, err := strconv.Atoi(text); err == nil {
		return "", fmt.Errorf("%q is not HOST:PORT; did you mean :%s?", text, text)
	}
	host := plainAddress(text)
	if addr, err := parseIP(host); err == nil {
		return net.JoinHostPort(addr.String(), DefaultPort), nil
	} else if hostPattern.MatchString(host) {
		return net.JoinHostPort(host, DefaultPort), nil
	}
	return parseAddressWithPort(text)
}

func endpoint(networks ...string) func(string) (Endpoint, error) {
	return func(text string) (e Endpoint, err error) {
		e.Network, e.Address, _ = strings.Cut(text, ":")
		e.Network = strings.ToLower(e.Network)
		if !slices.Contains(networks, e.Network) || (e.Address == "") != (e.Network == "stdio") {
			forms := strings.NewReplacer("unix", "unix:PATH", "tcp", "tcp:HOST:PORT").Replace(strings.Join(networks, ", "))
			return e, fmt.Errorf("%q is not one of %s", text, forms)
		}
		e.Address = strings.TrimPrefix(e.Address, "//")
		switch e.Network {
		case "tcp":
			e.Address, err = parseAddressWithPort(e.Address)
		case "unix":
			e.Address, err = parseSocket(e.Address)
		}
		return e, err
	}
}

// Ports is a range of ports.
type Ports struct{ First, Last uint16 }

// Has says whether a port is in the range.
func (p Ports) Has(port uint16) bool { return p.First <= port && port <= p.Last }

func (p Ports) String() string { return fmt.Sprint(p.First, "-", p.Last) }

func parsePorts(text string) (p Ports, err error) {
	low, high, _ := strings.Cut(strings.ReplaceAll(text, " ", ""), "-")
	port := between[uint16](1, math.MaxUint16)
	if p.First, err = port(low); err == nil {
		p.Last, err = port(cmp.Or(high, low))
	}
	if err != nil || p.Last < p.First {
		return Ports{}, fmt.Errorf("%q is not a range of ports such as 49301-49555", text)
	}
	return p, nil
}

// Listen listens on the address that a key has given, and explains a failure.
func Listen(key, address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	switch {
	case err == nil:
		return listener, nil
	case errors.Is(err, syscall.EADDRINUSE):
		err = advice.With(err, "stop what `ss -ltnp` shows on that port, or choose another")
	case errors.Is(err, syscall.EACCES):
		err = advice.With(err, "choose a port above 1023")
	case errors.Is(err, syscall.EADDRNOTAVAIL), errors.As(err, new(*net.DNSError)):
		err = advice.With(err, "give an address that this host has, or :PORT for all of them")
	}
	return nil, fmt.Errorf("%s: %w", key, err)
}
