package bench

import (
	"errors"
	"os"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// joinWithDelay joins two namespaces by eth0, and holds each packet for a time, in order.
// Not every kernel has netem. A relay of bytes would not do, since it would hide the delay from TCP.
func joinWithDelay(t testing.TB, names [2]string, oneWay func() time.Duration) {
	ends := [2]*os.File{openTunnel(t, names[0]), openTunnel(t, names[1])}
	go delayPackets(ends[0], ends[1], oneWay)
	go delayPackets(ends[1], ends[0], oneWay)
}

func openTunnel(t testing.TB, namespace string) (tunnel *os.File) {
	open := func() error {
		runtime.LockOSThread() // the thread ends with its goroutine, and so never leaves the namespace
		place, err := os.Open("/run/netns/" + namespace)
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Setns(int(place.Fd()), unix.CLONE_NEWNET), place.Close()); err != nil {
			return err
		}
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
		if err != nil {
			return err
		}
		request, _ := unix.NewIfreq("eth0")
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		tunnel = os.NewFile(uintptr(fd), "tunnel")
		return err
	}
	result := make(chan error)
	go func() { result <- open() }()
	lab.Check(t, <-result)
	t.Cleanup(func() { _ = tunnel.Close() })
	runOn(t, nil, "ip -n %s link set eth0 txqueuelen 20000", namespace)
	return tunnel
}

func delayPackets(from, to *os.File, delay func() time.Duration) {
	const mtu = 1500
	type packet struct {
		data []byte
		due  time.Time
	}
	onTheWay := make(chan packet, 1<<15)
	defer close(onTheWay)
	go func() {
		for p := range onTheWay {
			time.Sleep(time.Until(p.due))
			_, _ = to.Write(p.data) // a link may lose a packet
		}
	}()
	for {
		data := make([]byte, mtu)
		n, err := from.Read(data)
		if err != nil {
			return
		}
		onTheWay <- packet{data[:n], time.Now().Add(delay())}
	}
}
