package bench

import (
	"cmp"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/gcm"
	"github.com/qrdma/qrdma-proxy/internal/report"
	"github.com/qrdma/qrdma-proxy/internal/shrink"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// trial is one migration. What it starts ends with it, and not with the benchmark.
type trial struct {
	testing.TB
	link     link
	from, to *lab.VM
	cleanups []func()

	// The contender fills these in.
	sending, receiving []*lab.Process
	// encrypted means that the contender has certificates, which the report must bear out.
	encrypted bool
	// proxy, if set, prints a report.
	proxy *lab.Process
}

func (t *trial) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

func (t *trial) end() {
	for _, cleanup := range slices.Backward(t.cleanups) {
		cleanup()
	}
}

func (s scene) migrate(b *testing.B, link link, from *lab.VM, c contender) sample {
	t := &trial{TB: b, link: link, from: from}
	defer t.end()
	t.to = s.guest.await(t, link, c)
	from.Do("cont", nil)
	if s.guest.running() {
		from.AwaitRunning()
	} else if !s.guest.readsOnArrival {
		from.Do("stop", nil)
	}
	t.configure(c, cmp.Or(s.guest.downtimeLimit, defaultLimit))
	start := c.prepare(t)

	// What the guest would notice is measured only in some scenes.
	var noticed sample
	began, meter := time.Now(), t.startMeter()
	if c.switchesToPostcopy {
		noticed = t.timeFaults(start)
	} else if s.guest.readsOnArrival {
		noticed = t.timeFirstPass(start)
	} else if s.link.dips {
		began = t.dip(s.link, start)
	} else {
		start()
	}
	if !t.converges(began) {
		meter(1)
		return sample{totalTime: giveUp.Seconds(), gaveUp: 1}
	}
	var ended time.Time
	for _, vm := range []*lab.VM{t.to, from} {
		// Polling QEMU would slow it down.
		lab.Eventually(t, "the migration to end", func() bool {
			return vm.Event("MIGRATIONcompleted").After(began) || vm.Event("MIGRATIONfailed").After(began)
		})
		vm.AwaitMigration("completed")
		ended = slices.MaxFunc([]time.Time{ended, vm.Event("MIGRATIONcompleted")}, time.Time.Compare)
	}
	result := meter(float64(s.guest.data) / gib)
	maps.Copy(result, noticed)
	result[totalTime] = ended.Sub(began).Seconds()
	result[resident] = float64(t.to.Resident()) / mib
	result[wire], result[passes] = float64(from.Migration().RAM.Transferred)/mib, float64(from.Migration().RAM.Pass)
	if s.guest.held {
		result[downtime] = ended.Sub(from.Event("STOP")).Seconds() * 1000
		t.to.Do("cont", nil)
	} else if s.guest.running() && s.guest.work != "" {
		result[downtime] = t.to.Event("MIGRATIONcompleted").Sub(from.Event("STOP")).Seconds() * 1000
	} else if s.guest.running() {
		lab.Eventually(t, "the guest to resume", func() bool { return !t.to.Event("RESUME").IsZero() })
		result[downtime] = t.to.Event("RESUME").Sub(from.Event("STOP")).Seconds() * 1000
	}
	if t.proxy != nil {
		t.proxy.Expect(0)
		r := t.proxy.Report()
		if r.Encrypted != t.encrypted {
			t.Fatalf("the report of %s says encrypted: %t", c.name, r.Encrypted)
		}
		if !c.switchesToPostcopy {
			lab.MostlyDirect(t, r)
		}
		result.addReport(r)
		if s.link.rdma {
			// Each side has a CPU of its own, so the two passes of the cipher count once.
			result[cipherTime] = t.cipherTime(r.BytesWire).Seconds()
			result[timeLessCipher] = result[totalTime] - result[cipherTime]
		}
	}
	s.guest.check(t, from, t.to)
	return result
}

// cipherTime returns how long one core of this machine takes to seal so many bytes, or 0 for a contender in the clear.
func (t *trial) cipherTime(bytes uint64) time.Duration {
	const samples = 16
	if !t.encrypted {
		return 0
	}
	key, data := gcm.New(new([gcm.KeySize]byte)), make([]byte, 128<<10)
	record := key.Seal(nil, new(gcm.Nonce), [][]byte{data})
	took := shrink.CPUTime(func() {
		for range samples {
			key.Seal(record[:0], new(gcm.Nonce), [][]byte{data})
		}
	})
	return time.Duration(float64(took) * float64(bytes) / float64(samples*len(data)))
}

// giveUp is after how long a migration counts as one that does not converge.
const giveUp = 55 * time.Second

// converges waits for the source to end its migration, or cancels that.
func (t *trial) converges(began time.Time) bool {
	ended := func() bool {
		return t.from.Event("MIGRATIONcompleted").After(began) || t.from.Event("MIGRATIONfailed").After(began)
	}
	lab.Eventually(t, "the time to be up", func() bool { return ended() || time.Since(began) > giveUp })
	if ended() {
		return true
	}
	t.from.Do("migrate_cancel", nil)
	lab.Eventually(t, "the migration to be cancelled", func() bool { return t.from.Migration().Ended() })
	return false
}

// configure gives every contender the same settings, without a cap on bandwidth.
func (t *trial) configure(c contender, downtimeLimit int) {
	for _, vm := range []*lab.VM{t.from, t.to} {
		vm.Set(lab.Args{"max-bandwidth": 0, "downtime-limit": downtimeLimit, "multifd-channels": c.channels, "tls-creds": "", "zero-page-detection": "multifd",
			"multifd-compression": cmp.Or(c.compression, "none"), "xbzrle-cache-size": gib})
		vm.SetCapabilities(false, "xbzrle", "rdma-pin-all", "return-path", "postcopy-ram", "postcopy-preempt")
		vm.SetCapabilities(c.channels > 1, "multifd")
		vm.Enable(append([]string{"events"}, c.capabilities...)...)
	}
}

func (s sample) addReport(r report.Report) {
	s[wire], s[unchanged] = float64(r.BytesWire)/mib, float64(r.BytesUnchanged)/mib
	if gibibytes := float64(r.BytesDirect) / gib; r.CgoCalls > 0 {
		s[cgoCalls], s[workRequests] = float64(r.CgoCalls)/gibibytes, float64(r.WorkRequests)/gibibytes
		s[registrationWait] = float64(r.RegistrationWaitMS)
	}
}
