package simulation

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/dest"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/internal/handover"
	"github.com/qrdma/qrdma-proxy/internal/lane"
	"github.com/qrdma/qrdma-proxy/internal/placement"
	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/internal/source"
	"github.com/qrdma/qrdma-proxy/tests/internal/fabrictest"
	"github.com/qrdma/qrdma-proxy/tests/internal/nic"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

func eachProfile(t *testing.T, test func(*testing.T, nic.Profile)) {
	for _, profile := range nic.Profiles {
		t.Run(profile.Name, func(t *testing.T) { test(t, profile) })
	}
}

func TestModelConforms(t *testing.T) {
	eachProfile(t, func(t *testing.T, profile nic.Profile) {
		network := nic.New(nic.Settings{Profile: profile, Rate: 100 * gigabit})
		t.Cleanup(func() { wantTidy(t, network) })
		fabrictest.TestProvider(t, network.Provider(), netip.Addr{})
	})
}

// A device whose flush proves nothing is the exception: its queues are destroyed.
func TestModelTheFenceTakesOneCommandForEachLane(t *testing.T) {
	eachProfile(t, func(t *testing.T, profile nic.Profile) {
		network := nic.New(nic.Settings{Profile: profile})
		pair := fabrictest.Listen(t, network.Provider(), netip.Addr{}).Connect(t)
		pair.Deliver(t)
		before := network.Far.Usage().Firmware
		must(t, pair.Domain.Revoke())
		// The disconnect that follows may have been counted already.
		if took := network.Far.Usage().Firmware - before; took == 0 || (took >= profile.Destroy) != profile.EarlyFlush {
			t.Errorf("the fence takes the firmware %v", took)
		}
	})
}

func TestModelAWriteThatFaultsStallsBriefly(t *testing.T) {
	network := nic.New(nic.Settings{Profile: nic.MLX5})
	pair := fabrictest.Listen(t, network.Provider(), netip.Addr{}).Connect(t)
	_, region := pair.Register(t, 4096, fabric.OnDemand)
	pair.Deliver(t, fabrictest.At(region, 0, pair.Expose(t, 4096)))
	if stalled := network.Far.Usage().Stalled; stalled == 0 || stalled > time.Millisecond {
		t.Errorf("it stalls for %v", stalled)
	}
}

func TestModelEitherSideTurnsRelaxedOrderingOff(t *testing.T) {
	for _, strict := range []string{"neither", "near", "far"} {
		synctest.Test(t, func(t *testing.T) {
			network := nic.New(nic.Settings{Profile: nic.MLX5, Rate: 100 * gigabit})
			config := serveChecks(t, network, session.Config{StrictOrdering: strict == "far"})
			config.StrictOrdering = strict == "near"
			must(t, source.Trials[0].Run(t.Context(), config, "far:1"))
			if near, far := network.Near.Usage(), network.Far.Usage(); far.Relaxed != (strict == "neither") || near.Relaxed == (strict == "near") {
				t.Errorf("with %s strict, the near host's ordering is relaxed: %t, and the far one's: %t", strict, near.Relaxed, far.Relaxed)
			}
		})
	}
}

func serveChecks(t *testing.T, network *nic.Network, far session.Config) session.Config {
	return serveOn(t, network, far, func(s *session.Destination) session.Handler { return dest.NewCheck(s, new(placement.Budget)) })
}

func TestModelDoctorsTrialsTellABrokenDevice(t *testing.T) {
	flip := func(data []byte) {
		if len(data) >= 4096 {
			data[len(data)-1] ^= 1
		}
	}
	for name, c := range map[string]struct {
		change func(*nic.Settings)
		passes string // a letter for each trial
	}{
		"a sound one":         {func(*nic.Settings) {}, "yyyy"},
		"one that flips bits": {func(s *nic.Settings) { s.Tamper = flip }, "nnnn"},
		"one that leaks":      {func(s *nic.Settings) { s.Leaky = true }, "yynn"},
	} {
		t.Run(name, func(t *testing.T) {
			eachProfile(t, func(t *testing.T, profile nic.Profile) {
				synctest.Test(t, func(t *testing.T) {
					settings := linkOf(profile, 10, 100*time.Microsecond)
					c.change(&settings)
					config := serveChecks(t, nic.New(settings), session.Config{})
					for i, trial := range source.Trials {
						if err := trial.Run(t.Context(), config, "far:1"); (err == nil) != (c.passes[i] == 'y') || errors.Is(err, errors.ErrUnsupported) {
							t.Errorf("%s: %v", trial.Name, err)
						}
					}
				})
			})
		})
	}
}

// large has enough pages to go round the slots of every lane.
func large(profile nic.Profile, private bool, multifd int) scenario {
	block := qemusim.Block{Name: "ram", Pages: 1500, Shared: !private, Private: private}
	return scenario{Guest: qemusim.Config{Blocks: []qemusim.Block{block}, Multifd: multifd, Rounds: 2, Dirty: 30}, Backing: prealloc,
		Transport: session.RDMA, NIC: &nic.Settings{Profile: profile, Rate: 10 * gigabit}, Latency: 20 * time.Microsecond, Buffer: 200 << 10}
}

func TestModelEightChannelsFitTheUsualLockedMemoryLimit(t *testing.T) {
	eachProfile(t, func(t *testing.T, profile nic.Profile) {
		// Only a stream that is relayed whole has a queue pair for each channel.
		relayed := large(profile, true, 8)
		relayed.Guest.Obstacle, relayed.From, relayed.Backing = qemusim.CompressedPackets, handover.QMP, holes
		for _, s := range []scenario{large(profile, false, 8), large(profile, true, 8), relayed} {
			s.NIC.LockedMemory = 8 * mib
			simulate(t, s, nil, func(w *world) {
				judge(w)
				if r := w.source.Report(); r.Transport != session.RDMA || r.Reconnects > 0 || s.Guest.Blocks[0].Shared && r.BytesRDMA < r.BytesDirect/4 {
					w.t.Errorf("it has not kept to RDMA: %+v", r)
				}
				if dials := w.link.nic.Near.Usage().Dials; s.compresses() && dials <= s.Guest.Multifd {
					w.t.Errorf("only %d lanes have taken RDMA", dials)
				}
			})
		}
	})
}

var testTLS = sync.OnceValue(func() *tls.Config {
	public, private, _ := ed25519.GenerateKey(rand.Reader)
	template := &x509.Certificate{DNSNames: []string{"peer"}, NotAfter: time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC)}
	der, _ := x509.CreateCertificate(rand.Reader, template, template, public, private)
	certificate, _ := x509.ParseCertificate(der)
	pool := x509.NewCertPool()
	pool.AddCert(certificate)
	return &tls.Config{RootCAs: pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert, MinVersion: tls.VersionTLS13,
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}}
})

// TestModelLargeMessagesOutliveFaults gives the random faults guests that fill large slots.
func TestModelLargeMessagesOutliveFaults(t *testing.T) {
	var resumed atomic.Int32
	const seeds = 16
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := large(nic.Profiles[seed%4], seed%3 > 0, int(seed%5))
			s.Guest.Seed, s.Guest.Lifelike, s.Compress = seed, true, []string{"off", "fast"}[seed/4%2]
			s.Encrypt, s.Registration = []string{"", "source"}[seed/8], placement.Staged
			r := s.generator(9)
			for range 3 {
				s.Faults = append(s.Faults, fault{Kind: pick(r, reset, strand, silence, outage), From: probed, After: r.IntN(600), Some: true})
			}
			var largest atomic.Int64
			s.NIC.Tamper = func(data []byte) { largest.Store(max(largest.Load(), int64(len(data)))) }
			simulate(t, s, nil, func(w *world) {
				if judge(w); largest.Load() > 2*fabric.MinMessage && w.source.Report().Reconnects > 0 {
					resumed.Add(1)
				}
			})
		})
	}
	if resumed.Load() < seeds/2 {
		t.Errorf("only %d seeds have had large messages and resumed", resumed.Load())
	}
}

func TestEncryptedRDMAShowsNothingTwice(t *testing.T) {
	const block = 16
	for _, side := range []string{"", "source", "destination"} {
		s := large(nic.MLX5, false, 2)
		s.Encrypt, s.Faults = side, []fault{{Kind: reset, From: probed, After: 100}, {Kind: strand, From: probed, After: 200}}
		var wire [][]byte
		s.NIC.Tamper = func(data []byte) { wire = append(wire, bytes.Clone(data)) }
		simulate(t, s, nil, func(w *world) {
			judge(w)
			// A nonce that came twice would show where two frames begin alike, as most do.
			seen, starts, plain, twice := map[string]bool{}, map[string]bool{}, 0, 0
			for page := range s.Guest.Blocks[0].Pages {
				seen[string(w.stream.Memory[0][page*4096+100:][:block])] = true
			}
			delete(seen, string(make([]byte, block)))
			for _, data := range wire {
				for at := 0; at+block <= min(len(data), 4200); at++ {
					if seen[string(data[at:][:block])] {
						plain++
					}
				}
				if len(data) > 40 && data[2] == 1 && data[3] == 0 {
					if starts[string(data[4:12])] {
						twice++
					}
					starts[string(data[4:12])] = true
				}
			}
			r, encrypted := w.dest.Report(), side != ""
			if (plain == 0) != encrypted || (twice == 0) != encrypted || r.Encrypted != encrypted || (r.PeakPinnedBytes == 0) != encrypted || r.Reconnects == 0 {
				w.t.Errorf("encrypted by %q, the wire has %d pages in the clear and %d frames that begin alike: %+v", side, plain, twice, r)
			}
		})
	}
}

func TestAFlippedBitFailsAnEncryptedMigration(t *testing.T) {
	for name, least := range map[string]int{"in a small message": 4096, "in a large one": 16 << 10} {
		t.Run(name, func(t *testing.T) {
			s, flipped := large(nic.MLX5, true, 2), false
			s.Encrypt, s.NIC.Tamper = "source", func(data []byte) {
				if len(data) > least && !flipped {
					data[least] ^= 1
					flipped = true
				}
			}
			simulate(t, s, nil, func(w *world) {
				w.checkSafe()
				wantError(w, w.dest.err, "was changed on its way")
				wantError(w, w.source.err, "was changed on its way")
			})
		})
	}
}

// A chunk with holes is registered only once it has shown as dense, so its pages must wait for that.
func TestModelASlowLinkWritesADenseGuestToo(t *testing.T) {
	const size = 48 * mib
	for _, from := range []handover.Control{handover.Bare, handover.QMP} {
		s := large(nic.MLX5, false, 2)
		s.Guest.Blocks[0].Pages, s.Guest.Dirty, s.Guest.Paused = size/4096, 0, from == handover.QMP
		s.From, s.Backing, s.Compress, s.NIC.Rate, s.NIC.LockedMemory = from, holes, lane.Off, 3*mib, 8*mib
		simulate(t, s, nil, func(w *world) {
			judge(w)
			if r := w.source.Report(); r.BytesRDMA < size*7/8 {
				w.t.Errorf("only %d of %d KiB were written", r.BytesRDMA>>10, size>>10)
			}
		})
	}
}
