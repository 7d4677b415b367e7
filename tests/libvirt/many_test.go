package libvirt_test

import (
	"cmp"
	"net"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// ways alternates between the plain stream and multifd.
func ways(n int) []string { return [][]string{nil, {"--parallel"}}[n%2] }

// bySocketAndByRedirect runs a test with each way to the daemon. CI has time for the redirect.
func bySocketAndByRedirect(t *testing.T, test func(t *testing.T, a, b *host)) {
	t.Run("by the socket", func(t *testing.T) {
		if os.Getenv("QRDMA_SOAK") == "" {
			lab.Long(t)
		}
		a, b := hosts(t)
		test(t, a, b)
	})
	t.Run("by the redirect", func(t *testing.T) {
		a, b := hosts(t, redirectOn)
		test(t, a, b)
	})
}

func TestSixEqualGuestsAtOnceKeepTheirOwnRAM(t *testing.T) { bySocketAndByRedirect(t, sixAtOnce) }

func sixAtOnce(t *testing.T, a, b *host) {
	var guests []*guest
	for range 6 {
		guests = append(guests, a.boot(spec{}))
	}
	move := func(round int, guests []*guest) {
		var clients []*lab.Process
		var earlier []string
		for i, g := range guests {
			earlier = append(earlier, g.on.peer.latest(g).ID)
			clients = append(clients, g.startMigration(append(ways(round+i), "--bandwidth", "1")...))
		}
		for i, g := range guests {
			g.awaitPages(clients[i], earlier[i])
		}
		for _, h := range []*host{a, b} {
			if m := h.metrics(); int(m[`qrdma_migrations_active{role="source"}`]+m[`qrdma_migrations_active{role="destination"}`]) != len(guests) {
				t.Fatalf("%s does not carry all at once: %+v", h.name, h.status())
			}
		}
		for _, g := range guests {
			g.hurry()
		}
		for i, g := range guests {
			g.placedDirectly(g.arrives(clients[i]))
		}
	}
	move(0, guests)
	move(1, guests[:3]) // from here on, three go each way
	rounds := 1
	if os.Getenv("QRDMA_TEST_LONG") != "" {
		rounds = 10
	}
	for round := range rounds {
		move(round, guests)
	}
}

func TestTheLimitOnMigrationsRefusesClearly(t *testing.T) {
	a, b := hosts(t)
	first, second := a.boot(spec{}), a.boot(spec{})
	virsh := first.startSlowly()
	for i, h := range []*host{a, a, b, b} {
		h.reload("reloaded", "max-migrations: 1")
		h.peer.reload("reloaded")
		earlier := a.latest(second).ID
		r := second.stays(second.startMigration(ways(i)...))
		if lab.Contains(t, r.Error, "refused", "limit of 1", "raise max-migrations"); r.ID == earlier {
			t.Error("the refusal is not in the status")
		}
	}
	first.hurry()
	first.arrives(virsh)
	second.migrate()
}

// By the time of a slow refusal, QEMU has filled its multifd channels.
func TestALateRefusalEndsAParallelMigration(t *testing.T) {
	a, _ := hosts(t, "libvirt-socket: /run/mute")
	mute, err := net.Listen("unix", a.path("/run/mute"))
	lab.Check(t, err)
	defer mute.Close()
	lab.Check(t, mute.(*net.UnixListener).SetDeadline(time.Now().Add(lab.Patience)))
	g := a.boot(spec{})
	virsh := g.startMigration("--parallel")
	question, err := mute.Accept()
	lab.Check(t, err)
	for range 3 {
		lab.AwaitGuest(t, a.path(g.serial()))
	}
	lab.Check(t, question.Close())
	virsh.Expect(1)
	g.runsOn(a)
	a.daemon.AwaitLog("refused: ")
}

// TestSoak makes as many migrations as QRDMA_SOAK says, and aborts half of them.
func TestSoak(t *testing.T) { bySocketAndByRedirect(t, soak) }

func soak(t *testing.T, a, b *host) {
	count, err := strconv.Atoi(cmp.Or(os.Getenv("QRDMA_SOAK"), "6"))
	lab.Check(t, err)
	g := a.boot(spec{})
	g.migrate()
	first := map[*host]holdings{a: a.holdings(), b: b.holdings()}
	for n := 1; n < count; n++ {
		if way := ways(n / 4); n%2 == 0 {
			g.placedDirectly(g.migrate(way...))
		} else {
			virsh := g.startSlowly(way...)
			lab.Check(t, g.on.libvirt.DomainAbortJob(g.domain()))
			g.stays(virsh)
		}
	}
	for h, held := range first {
		t.Logf("%s held %+v after the first migration, and %+v after %d", h.name, held, h.awaitNoMoreThan(held), count)
		m := h.metrics()
		ended := func(result string) int {
			return int(m[`qrdma_migrations_total{result="`+result+`",role="source"}`] + m[`qrdma_migrations_total{result="`+result+`",role="destination"}`])
		}
		if ended("completed") != count-count/2 || ended("failed") != count/2 {
			t.Errorf("%s counts %d completed and %d failed", h.name, ended("completed"), ended("failed"))
		}
	}
}
