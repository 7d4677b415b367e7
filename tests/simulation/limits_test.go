package simulation

// The limits on handshakes are tested in tests/security.

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/internal/session"
	"github.com/qrdma/qrdma-proxy/tests/qemusim"
)

// atOnce is virtual time: far more than any round trip, and less than any timeout.
const atOnce = 50 * time.Millisecond

// misbehave plays a source up to a line of the transcript. The destination must
// answer what follows with a failure, at once, and leave its guest alone.
func misbehave(t *testing.T, line, reason string, act func(*actor) error) {
	simulate(t, transcribed, func(w *world) {
		cast(w, func(a *actor) error {
			if err := a.perform(upTo(line)); err != nil {
				return err
			}
			began := time.Now()
			if err := act(a); err != nil {
				return err
			}
			for {
				envelope, err := a.hear()
				if err != nil && a.control.err != nil && time.Since(began) < atOnce {
					return nil // the control lane itself was at fault
				} else if err != nil || time.Since(began) > atOnce {
					return fmt.Errorf("after %v: %w", time.Since(began), err)
				} else if envelope["type"] == "failure" {
					return nil
				}
			}
		})
	}, func(w *world) {
		if wantError(w, w.dest.err, reason); w.source.err != nil || w.started {
			w.t.Errorf("the peer ends with %v, and started is %v", w.source.err, w.started)
		}
	})
}

func request(typ string, id int, body object) object {
	return object{"type": typ, "id": id, "body": body}
}

func TestAPeerBeyondALimitIsRefusedAtOnce(t *testing.T) {
	t.Run("a control message", func(t *testing.T) {
		misbehave(t, `"prepare"`, "exceeds the limit of 1048576", func(a *actor) error {
			return a.control.send(operation{Kind: opBytes}, encode(uint32(1<<20+1)))
		})
	})
	t.Run("blocks", func(t *testing.T) {
		misbehave(t, `"type":"blocks"`, "block list", func(a *actor) error {
			return a.tell(request("blocks", 3, object{"page_size": 4096, "blocks": slices.Repeat([]object{{"name": "a", "size": 4096}}, 1025)}))
		})
	})
	t.Run("a block's name", func(t *testing.T) {
		misbehave(t, `"type":"blocks"`, "block list", func(a *actor) error {
			return a.tell(request("blocks", 3, object{"page_size": 4096, "blocks": []object{{"name": strings.Repeat("a", 256), "size": 4096}}}))
		})
	})
	t.Run("channels", func(t *testing.T) {
		misbehave(t, "> join", `"open"`, func(a *actor) (err error) {
			for channel := 1; channel < 257 && err == nil; channel++ {
				err = a.perform(fmt.Sprintf(`> control {"type":"open","id":9,"body":{"channel":%d}}`+"\n"+`< control {"id":9}`, channel))
			}
			if err != nil {
				return err
			}
			return a.tell(request("open", 9, object{"channel": 257}))
		})
	})
	t.Run("chunks in a request", func(t *testing.T) {
		misbehave(t, "> staged", "more than 256 chunks", func(a *actor) error {
			return a.tell(request("register", 9, object{"retire": slices.Repeat([]object{{}}, 257)}))
		})
	})
	t.Run("open requests", func(t *testing.T) {
		misbehave(t, "> bytes 0000000000000010 7e 00000002 00", "more than 64 requests", func(a *actor) (err error) {
			for id := 10; id < 10+65 && err == nil; id++ {
				err = a.tell(request("finish", id, nil))
			}
			return err
		})
	})
	t.Run("an operation's length", func(t *testing.T) {
		misbehave(t, "> staged", "length 1073741825", func(a *actor) error {
			return a.pool.post(encode(frameHeader{Ops: 1}, operation{Kind: opZero, Length: 1<<30 + 1}))
		})
	})
}

func TestALaneBeyondTheLastChannelIsRefused(t *testing.T) {
	simulate(t, transcribed, func(w *world) {
		cast(w, func(a *actor) error { return a.perform(upTo("> join") + "\n> join 257\n> join 543\n> join 258") })
	}, func(w *world) { wantError(w, w.source.err, "join 258: refused: lane 258 is not allowed") })
}

func TestAMessageBeyondTheLimitBreaksItsConnectionAtOnce(t *testing.T) {
	simulate(t, transcribed, func(w *world) {
		cast(w, func(a *actor) error {
			if err := a.perform(upTo("> staged")); err != nil {
				return err
			}
			_, _ = a.pool.conn.Write(encode(uint32(260<<10 + 16 + 1)))
			select {
			case <-a.pool.ended:
				return nil
			case <-time.After(atOnce):
				return fmt.Errorf("the connection stands")
			}
		})
	}, func(w *world) {
		if w.source.err != nil || w.dest.err == nil {
			w.t.Errorf("the peer ends with %v, and the destination with %v", w.source.err, w.dest.err)
		}
	})
}

func TestALaneTakesOnlyItsOwnKindOfOperation(t *testing.T) {
	misbehave(t, "> staged", "pages on a lane that takes none", func(a *actor) error { return a.lane.send(operation{Kind: opZero}, data("00*4096")) })
	misbehave(t, "> staged", "bytes on a lane that takes none", func(a *actor) error { return a.pool.send(operation{Kind: opBytes}, data("00")) })
}

func TestMoreChannelsThanKeepTheDowntimeLimitAreRefused(t *testing.T) {
	on := func(channels int) scenario {
		blocks := []qemusim.Block{{Name: "ram", Pages: 40, Shared: true}}
		return scenario{Guest: qemusim.Config{Blocks: blocks, Multifd: channels, Style: qemusim.QEMU72, Dirty: 50}, Transport: session.TCP}
	}
	simulate(t, on(32), nil, judge)
	for _, channels := range []int{33, 255} {
		simulate(t, on(channels), nil, func(w *world) {
			wantError(w, w.source.err, fmt.Sprintf("QEMU has opened %d; lower multifd-channels", channels))
			if w.checkSafe(); w.started || w.source.Report().BytesDirect > 0 {
				w.t.Error("pages have gone")
			}
		})
	}
}

func TestAQEMUWithTooManyConnectionsIsRefusedAtOnce(t *testing.T) {
	var took time.Duration
	simulate(t, transcribed, func(w *world) {
		w.play = func(_ context.Context, dial func() (qemusim.Conn, error)) ([]byte, error) {
			var conn qemusim.Conn
			for _, magic := range append([]string{"'QEVM'"}, slices.Repeat([]string{"11223344"}, 257)...) {
				next, err := dial()
				if err != nil {
					return nil, err
				}
				defer next.Close()
				if _, _ = next.Write(data(magic)); conn == nil {
					conn = next
				}
			}
			began := time.Now()
			_, err := new(bytes.Buffer).ReadFrom(conn)
			took = time.Since(began)
			return nil, err
		}
	}, func(w *world) {
		if wantError(w, w.source.err, "more than 257 connections"); took > atOnce {
			w.t.Errorf("QEMU was kept waiting for %v", took)
		}
	})
}
