// Package nic is a model of four families of RDMA NIC, behind the interface of package verbs.
// The real engine runs on it, in virtual time. It refuses what their drivers' sources say
// that they refuse, and is no evidence of what hardware does.
//
//	profiles.go   the families
//	host.go       a host's device, and the link between two
//	memory.go     regions, and what they cost
//	endpoint.go   the connection manager
//	queue.go      queue pairs, and the wire
package nic

import (
	"syscall"
	"time"
)

// Profile is a family of NIC.
type Profile struct {
	Name     string
	Segments int
	Regions  int
	// PinnedBelow is the size from which a pinned region is refused, although the device does not say so.
	PinnedBelow uint64
	// NoRoom is the error when regions or locked memory run out.
	NoRoom          syscall.Errno
	OnDemand, IWARP bool
	// A queue pins RequestSize bytes for each request with the most segments, or none at 0.
	RequestSize int
	// Destroy is how long the firmware takes to destroy a queue pair and its completion queue.
	Destroy time.Duration
	// GiveUp is how long the device tries a dial that gets no answer. Closing waits for that.
	GiveUp time.Duration
	// Linger is how long destroying waits for a graceful close that gets no answer.
	Linger time.Duration
	// LateFlush is how long a flush may follow the move to the error state.
	LateFlush time.Duration
	// EarlyFlush means that the flush comes at once, and that writes land for the time of one more command.
	EarlyFlush bool
	// SerialKeys means that each region with relaxed ordering takes a command, and one at a time.
	SerialKeys bool
}

// The limits are read from rdma-core 65 and Linux 6.12 and 7.3, and are the lower ones of each family.
// The times are estimates.
var (
	MLX5  = Profile{Name: "mlx5", Segments: 30, Regions: 1 << 24, NoRoom: syscall.ENOMEM, OnDemand: true, RequestSize: 1024, Destroy: 4 * command, SerialKeys: true}
	IRDMA = Profile{Name: "irdma", Segments: 3, Regions: 1 << 22, NoRoom: syscall.ENOMEM, IWARP: true, RequestSize: 384, Destroy: 100 * time.Millisecond,
		GiveUp: 6 * time.Minute, LateFlush: 104 * time.Millisecond}
	BnxtRE = Profile{Name: "bnxt_re", Segments: 6, Regions: 1 << 16, NoRoom: syscall.EIO, RequestSize: 128, Destroy: 4 * command}
	CXGB4  = Profile{Name: "cxgb4", Segments: 4, Regions: 1 << 18, PinnedBelow: 8 << 30, NoRoom: syscall.EINVAL, IWARP: true, Destroy: 4 * command,
		Linger: time.Minute, EarlyFlush: true}
	Profiles = []Profile{MLX5, IRDMA, BnxtRE, CXGB4}
)

const (
	// command is the time of one command to the firmware.
	command = 250 * time.Microsecond
	// A core's time for a GiB of 4 KiB pages, as measured with io_uring's long-term pin.
	pinResident, pinHoles, unpin = 171 * time.Millisecond, 1200 * time.Millisecond, 86 * time.Millisecond
	// mlx5 refuses an on-demand region from this size on.
	onDemandBelow = 1 << 40
	// maxPrivateData is what InfiniBand's connection request leaves to the user.
	maxPrivateData = 56
	// defaultAckTimeout is rdma_cm's exponent.
	defaultAckTimeout = 18
)

// rnrWait returns how long a sender waits for a receiver with that timer.
func rnrWait(code uint8) time.Duration {
	if code == 0 {
		return 655360 * time.Microsecond
	}
	return 10 * time.Microsecond << (code / 2)
}
