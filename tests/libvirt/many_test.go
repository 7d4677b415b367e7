package libvirt_test

import (
	"cmp"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"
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

func TestAFullDaemonMakesMigrationsWaitTheirTurn(t *testing.T) { bySocketAndByRedirect(t, waitInTurn) }

func waitInTurn(t *testing.T, a, b *host) {
	settings := []string{"redirect: " + strconv.FormatBool(a.redirects), "max-migrations: 1"}
	noClearBytes(b)
	first, second, third := a.boot(spec{}), a.boot(spec{}), a.boot(spec{})
	virsh := first.startSlowly()
	waits := func(g *guest, full *host, options ...string) *lab.Process {
		t.Helper()
		client := g.startMigration(options...)
		lab.Eventually(t, g.name+" to wait for "+full.name, func() bool {
			r := a.latest(g)
			return r.Waiting && strings.Contains(r.Advice, full.name+" is at its max-migrations")
		})
		lab.AwaitGuest(t, a.path(g.serial()))
		return client
	}
	for i, full := range []*host{a, b} {
		full.reload("reloaded", settings...)
		full.peer.reload("reloaded", settings[0])
		client := waits(second, full, ways(i)...)
		lab.Contains(t, a.run(lab.Binary, "status"), "waits its turn")
		if m := a.metrics(); m["qrdma_migrations_waiting"] != 1 || m[`qrdma_migrations_active{role="source"}`] != 1 {
			t.Errorf("the metrics are %v", m)
		}
		a.run("virsh", "domjobabort", second.name)
		lab.Contains(t, second.stays(client).Error, "waited its turn")
	}

	t.Log("they go in the order in which they came")
	second.hurry()
	third.hurry()
	clients := []*lab.Process{waits(second, b, "--parallel"), waits(third, b)}
	first.hurry()
	first.arrives(virsh)
	second.placedDirectly(second.arrives(clients[0]))
	third.placedDirectly(third.arrives(clients[1]))
	if !b.latest(second).Started.Before(b.latest(third).Started) {
		t.Error("the later one has gone first")
	}
}

// Each host is full with its own migration to the other, unless it gives its place up.
func TestTwoFullHostsDoNotBlockEachOther(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn, "max-migrations: 1")
	migrateAtOnce(a.boot(spec{}), b.boot(spec{}), a.boot(spec{}), b.boot(spec{}))
}

func TestABurstOf64OnBusyCPUsIsCarried(t *testing.T) {
	lab.Long(t)
	a, b := hosts(t, redirectOn)
	noClearBytes(b)
	var guests []*guest
	for range 64 {
		g := a.boot(spec{})
		a.run("virsh", "suspend", g.name) // so many would starve each other
		guests = append(guests, g)
	}
	for range 2 * runtime.NumCPU() {
		a.start("sh", "-c", "while :; do :; done")
	}
	var clients []*lab.Process
	for i, g := range guests {
		clients = append(clients, g.startMigration(append(ways(i), "--p2p")...))
	}
	for i, g := range guests {
		if clients[i].WaitFor(15*time.Minute) != 0 {
			t.Fatalf("%s has not moved: %s", g.name, clients[i].Log())
		}
	}
	for _, g := range guests {
		g.holds(b, noiseAt, g.still)
	}
	lab.Eventually(t, "all to be counted", func() bool { return a.metrics()[`qrdma_migrations_total{result="completed",role="source"}`] == 64 })
}

func migrateAtOnce(guests ...*guest) {
	var clients []*lab.Process
	for i, g := range guests {
		g.hurry()
		clients = append(clients, g.startMigration(ways(i)...))
	}
	for i, g := range guests {
		g.placedDirectly(g.arrives(clients[i]))
	}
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
