package simulation

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

// TestTheSeedsCatchABrokenProxy builds the simulation with one safeguard taken out.
func TestTheSeedsCatchABrokenProxy(t *testing.T) {
	const (
		corrupt  = "guest memory differs"
		garbled  = "the rest of the stream has"
		failed   = "has not completed"
		doubled  = "both QEMUs have run"
		unmarked = "not marked as received"
		hole     = "clean and a hole"
		held     = "when postcopy begins to discard pages"
		walked   = "has walked guest memory"
	)
	const (
		placing  = "internal/source/placing.go"
		records  = "internal/source/records.go"
		outbox   = "internal/source/outbox.go"
		postcopy = "internal/source/postcopy.go"
		memory   = "internal/dest/memory.go"
		store    = "internal/ram/store.go"
		seal     = "internal/source/seal.go"
		pool     = "internal/lane/pool.go"
		encode   = "internal/lane/encode.go"
		table    = "internal/shrink/table.go"
	)
	for i, m := range []struct{ without, file, old, new, symptom string }{
		{"the barrier at a sync point", placing, "c.direct != nil && c.migration.placing.multifd > 0", "false", corrupt},
		{"the wait for pages of an earlier pass", pool, "return !p.hasEarlierVersion(b)", "return true", corrupt},
		{"the pool's barrier at a sync point", placing, "\tc.pool.Barrier()\n", "", corrupt},
		{"the barrier between the passes of one channel", records, "&& c.direct != nil", "&& false", corrupt},
		{"the open batch ahead of that barrier", records, "c.sendPages(ctx, 0); err != nil", "error(nil); err != nil", corrupt},
		{"the zero pages in a batch's span", "internal/lane/batch.go", "\tb.span.cover(block, offset, length)\n", "", corrupt},
		{"the wait for the last pages ahead of a fence", "internal/session/lanes.go", "if retires {", "if false {", failed},
		{"the wait for the last pages at the destination", memory, "mem.batches >= request.Batches", "true", corrupt},
		{"the hold on the end of RAM until the seal", seal, "\t\tc.inStream().AddCommit()\n", "", corrupt},
		{"the wait for a seal that a finish could overtake", seal, " && m.session.Welcome.Held && m.placing.parser.Facts().ReturnPath", "", failed},
		{"the forgetting of digests under zeros", encode, "o.Kind == rdmaproto.OpZero, o.Kind", "o.Kind", corrupt},
		{"the renewal of a page's digests", table, "\t*held = w.digests\n", "\tif s.page == 0 {\n*held = w.digests\n}\n", corrupt},
		{"the hold of pages on the ring", outbox, "o.pool.Expect(b)\n", "o.pool.Expect(b)\no.ring.Release(b.Start)\nb.Start = o.ring.hold()\n", corrupt},
		{"the hold of relayed bytes on the ring", outbox, "o.openInRing(&o.bytes).AddBytes", "o.open(&o.bytes).AddBytes", garbled},
		{"zeros as data", "internal/source/packets.go", "if packet.Offset(packet.Normal+i) <", "if false && packet.Offset(packet.Normal+i) <", corrupt},
		{"the mending of the last block", "stream/encoder.go", "case behind && (", "case false && (", failed},
		{"the sweep of old content", memory, "store == nil || found[i].Fresh", "true || found[i].Fresh", corrupt},
		{"a seal that leaves memory unread", store, "{ return s.guard(s.medium.Settle) }",
			"{ _ = s.read(0, s.block.Size, func(uint64, []byte) {}); return s.guard(s.medium.Settle) }", walked},
		{"the clearing of fresh memory under a zero page", store, "range found.Extents {", "range found.Extents {\nif found.Fresh { break }", corrupt},
		{"the marks of received pages", placing, "if p.marks != nil {", "if false {", unmarked},
		{"the marks before a switch to relaying", postcopy, "\tc.mark()\n", "", unmarked},
		{"the SYNC for the section that has those", postcopy, "if !p.fence.Sync {", "if true {", failed},
		{"the naming of the last block behind the marks", postcopy, "if c.passes > 0 {", "if false {", failed},
		{"the touching of zero pages", store, "err != nil || !s.solid", "true", hole},
		{"the seal at the first discard", records, "r.Kind == stream.Discard && !c.discarding", "false", held},
		{"the release of memory before that", memory, "return sealed, mem.release()", "return sealed, nil", held},
		{"the deregistration in that release", memory, "err := mem.registrar.Close()", "var err error", held},
		{"the skipping of replayed bytes", "internal/lane/receiver.go", "min(l.delivered-op.Offset,", "min(0,", failed},
		{"the wait for the source in postcopy", "internal/handover/destination.go", "if m.postcopy == entered {", "if m.inPostcopy {", doubled},
		{"the doubt after asking to finish", "internal/handover/source.go", "!m.setup.Held || m.phase == Released", "!m.setup.Held", doubled},
	} {
		t.Run(m.without, func(t *testing.T) {
			if i > 0 {
				lab.Long(t)
			}
			awaitSymptom(t, buildIn(t, ".", m.file, m.old, m.new), m.symptom)
		})
	}
}

// Each takes out a remedy for what the drivers of real NICs do.
func TestTheModelCatchesWhatSoftRoCEForgives(t *testing.T) {
	lab.Long(t)
	const (
		conn      = "internal/fabric/rdma/conn.go"
		dial      = "internal/fabric/rdma/dial.go"
		listen    = "internal/fabric/rdma/listen.go"
		redial    = "internal/session/redial.go"
		registrar = "internal/placement/registrar.go"
		plan      = "internal/placement/plan.go"
		router    = "internal/placement/router.go"
		fills     = "FillsTheLink"
	)
	for _, m := range []struct{ without, file, old, new, test string }{
		{"the wait for a prefetch", registrar, "held.Prefetch(int(offset-start), int(size))", "held.Prefetch(0, 0)", "OnDemandPagingNeverStalls"},
		{"small on-demand regions", plan, "odpRegion = 64 << 30", "odpRegion = 64 << 40", "OnDemandPagingNeverStalls"},
		{"a short RNR timer", listen, "rnrTimer = 12", "rnrTimer = 0", "AWriteThatFaultsStallsBriefly"},
		{"small queues", conn, "} else if c.provider.isTight() {", "} else if false {", "EightChannelsFitTheUsualLockedMemoryLimit"},
		{"small queues at the accepting end", conn, "if c.domain != nil { // it sends", "if c.domain != nil {\n} else if false { // it sends", "EightChannelsFitTheUsualLockedMemoryLimit"},
		{"each driver's word for no room", registrar, "b.pinnedOnce &&", "false &&", "ADeviceThatRunsOutOfRoomIsStillWritten"},
		{"a whole block in pieces", plan, "wholeChunk = 1 << 30", "wholeChunk = 1 << 40", "ALargeBlockIsRegisteredWhole"},
		{"heartbeats while a key is awaited", router, "patience = 250 * time.Millisecond", "patience = time.Hour", "ALaneThatWaitsForAKeyIsHeard"},
		{"the lag of the first pass", "internal/source/outbox.go", "maxLagging = 4", "maxLagging = 1", "ASlowLinkWritesADenseGuestToo"},
		{"a quick fence", conn, "&& c.fence()", "&& false", "TheFenceTakesOneCommandForEachLane"},
		{"a fence that outlasts irdma's timer", conn, "fenceTimeout = 500", "fenceTimeout = 100", "TheFenceTakesOneCommandForEachLane"},
		{"the doubt of cxgb4's flush", conn, "&& !c.limits.EarlyFlush", "", "AWriteOnTheWireCannotLandAfterTheFence"},
		{"an abrupt close", conn, "_ = c.queue.Fail()", "", "ADeadConnectionClosesAtOnce"},
		{"a close in the background", dial, "go c.Close()", "c.Close()", "AnAbandonedDialHoldsNothingUp"},
		{"the unpinning ahead of that", dial, "c.unpin()", "", "AnAbandonedDialHoldsNothingUp"},
		{"the check of the MTU", listen, "port.PathMTU > port.MTU", "false", "PortsWithDifferentMTUsBreakNoLane"},
		{"the next port after a busy one", listen, "!errors.Is(err, unix.EADDRINUSE)", "errors.Is(err, unix.EADDRINUSE)", "ABusyPortIsSkipped"},
		{"TCP in the switchover", redial, "case late:", "case late && false:", "TheSwitchoverWaitsForNoRDMAConnection"},
		{"the end of a dial when the guest stops", redial, "s.state.Wait(ctx, isLate)", "notify.Sleep(ctx, time.Hour)", "TheSwitchoverWaitsForNoRDMAConnection"},
		{"the disregard of clear credits", "internal/fabric/rdma/receive.go", "\tselect {\n", // an empty frame stands in for them
			"seen := c.Counters.Completions.Load()\nagain:\nselect {\ncase <-time.After(2 * time.Second):\nif c.Counters.Completions.Load() != seen { return make([]byte, 24), nil }\ngoto again\n", "ForgedCreditsAreNoSignOfLife"},
		{"the staging of later passes", router, "&& b.pass > 1 }", "&& false }", "OnDemandPagingNeverStalls"},
		{"chunks that follow the link's rate", plan, "chunkTime = time.Millisecond", "chunkTime = time.Duration(0)", fills},
		{"several requests for keys", registrar, "MaxRequests: maxRequests", "MaxRequests: 1", fills},
		{"growing chunks", router, "b.Grow > 0 && b.pass <= 1", "false", fills},
		{"large slots", "internal/fabric/rdma/wire.go", "terms{slots, largeMessage,", "terms{slots, fabric.MinMessage,", fills},
		{"windows that follow the path", "internal/session/rdma.go", "s.Window = options.Window(s.Rate)", "s.Window = 0", fills},
	} {
		t.Run(m.without, func(t *testing.T) {
			if output := runWith(t, "TestModel"+m.test, m.file, m.old, m.new); !strings.Contains(output, "--- FAIL: TestModel"+m.test) {
				t.Fatalf("the test does not fail:\n%.3000s", output)
			}
		})
	}
}

// awaitSymptom runs the seeds until one fails in that way, however many fail in others first.
func awaitSymptom(t *testing.T, program, symptom string) {
	ctx, stop := context.WithCancel(t.Context())
	seeds := exec.CommandContext(ctx, program, "-test.v", "-test.run", "^TestSeeds$", "-max-failures", fmt.Sprint(seedsInCI))
	seeds.Env = append(os.Environ(), "QRDMA_SEED=")
	output, err := seeds.StdoutPipe()
	seeds.Stderr = seeds.Stdout
	lab.Check(t, errors.Join(err, seeds.Start()))
	defer func() {
		stop()
		_ = seeds.Wait() // it is killed, or has failed
	}()
	var seed string
	var others strings.Builder
	for lines := bufio.NewReader(output); err == nil; {
		var line string
		line, err = lines.ReadString('\n')
		if _, name, found := strings.Cut(line, " TestSeeds/"); found {
			seed = strings.Fields(name)[0]
		} else if strings.Contains(line, symptom) {
			t.Log("caught by", seed)
			return
		} else if others.Len() < 3000 {
			others.WriteString(line)
		}
	}
	t.Fatalf("no seed says %q:\n%s", symptom, &others)
}

func runWith(t *testing.T, name, file, old, new string) string {
	return runIn(t, ".", name, file, old, new)
}

// runIn runs a test of the package in dir, with one text of a file replaced.
func runIn(t *testing.T, dir, name, file, old, new string) string {
	test := exec.CommandContext(t.Context(), buildIn(t, dir, file, old, new), "-test.run", "^"+name+"$", "-test.timeout", "10m")
	test.Dir, test.Env = dir, append(os.Environ(), "QRDMA_SEED=")
	output, _ := test.CombinedOutput() // it is meant to fail
	return string(output)
}

// buildIn returns the tests of the package in dir as a program, built with one text of a file replaced.
func buildIn(t *testing.T, dir, file, old, new string) string {
	path, err := filepath.Abs(filepath.Join("..", "..", file))
	lab.Check(t, err)
	source, err := os.ReadFile(path)
	lab.Check(t, err)
	if n := strings.Count(string(source), old); n != 1 {
		t.Fatalf("%s has %q %d times; make this test follow the change", file, old, n)
	}
	scratch := t.TempDir()
	mutant, overlay, program := filepath.Join(scratch, "mutant.go"), filepath.Join(scratch, "overlay.json"), filepath.Join(scratch, "test")
	replace, _ := json.Marshal(object{"Replace": object{path: mutant}})
	lab.Check(t, os.WriteFile(mutant, []byte(strings.Replace(string(source), old, new, 1)), 0o600))
	lab.Check(t, os.WriteFile(overlay, replace, 0o600))
	if output, err := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay, "-vet", "off", "-ldflags", "-s", "-c", "-o", program, dir).CombinedOutput(); err != nil {
		t.Fatalf("the mutant does not build: %v\n%s", err, output)
	}
	return program
}
