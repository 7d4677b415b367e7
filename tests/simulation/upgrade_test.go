package simulation

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
)

func replay(t *testing.T, side string, act func(*actor) error) {
	simulate(t, transcribed, func(w *world) { cast(w, side, act) }, func(w *world) {
		if err := errors.Join(w.source.err, w.dest.err, w.played); err != nil {
			w.t.Error(err)
		} else if side == asSource && (w.loaded != nil || !w.started) {
			w.t.Error("the destination QEMU does not have the guest")
		} else if side == asSource {
			w.checkSafe()
		} else if !bytes.Equal(w.replies, data("0001 0004 00000000")) {
			w.t.Errorf("the source QEMU is told %x", w.replies)
		}
	})
}

func eachSide(t *testing.T, test func(t *testing.T, side string)) {
	t.Run("as the source", func(t *testing.T) { test(t, asSource) })
	t.Run("as the destination", func(t *testing.T) { test(t, asDest) })
}

func TestAPeerOfVersion1Migrates(t *testing.T) {
	eachSide(t, func(t *testing.T, side string) {
		replay(t, side, func(a *actor) error { return a.perform(version1) })
	})
}

func TestWhatALaterReleaseAddsIsIgnored(t *testing.T) {
	eachSide(t, func(t *testing.T, side string) {
		other := map[string]string{asSource: asDest, asDest: asSource}[side]
		// The other side is waiting there, so the answer is the next thing that it says.
		before := upTo(map[string]string{asSource: `"prepare"`, asDest: `< control {"id":1}`}[side])
		request := fmt.Sprintf("\n%s control %s\n%s control %s\n", side, `{"type":"teleport","id":900}`, other, `{"id":900,"unsupported":true}`)
		replay(t, side, func(a *actor) error {
			a.later = true
			return a.perform(before + request + version1[len(before):])
		})
	})
}

func wantError(w *world, err error, reason string) {
	w.t.Helper()
	if err == nil || !strings.Contains(err.Error(), reason) {
		w.t.Errorf("got %v, want %q", err, reason)
	}
}

func TestWhatAPeerCannotDoWithoutIsRefusedByName(t *testing.T) {
	for reason, offer := range map[string]string{
		"teleport": `"min_version":1,"max_version":1,"features":["verify","teleport"],"requires":["teleport"]`,
		"8 to 9":   `"min_version":8,"max_version":9,"features":["verify"]`,
	} {
		t.Run(reason+" of the source", func(t *testing.T) {
			simulate(t, transcribed, func(w *world) {
				cast(w, asSource, func(a *actor) error {
					if err := a.perform("> greeting {" + offer + "}"); err != nil {
						return err
					}
					welcome, err := readGreeting(a.conn)
					return fmt.Errorf("%v: %w", welcome["refusal"], err)
				})
			}, func(w *world) {
				if wantError(w, w.source.err, reason); w.dials > 0 {
					w.t.Error("the destination QEMU was touched")
				}
			})
		})
		t.Run(reason+" of the destination", func(t *testing.T) {
			simulate(t, transcribed, func(w *world) {
				cast(w, asDest, func(a *actor) error {
					err := a.perform(upTo("< greeting") + "\n< greeting {" + offer + "}")
					_, _ = io.Copy(io.Discard, a.conn)
					return err
				})
			}, func(w *world) { wantError(w, w.source.err, reason) })
		})
	}
}

func TestARequestThatThePeerLacksIsNamed(t *testing.T) {
	simulate(t, transcribed, func(w *world) {
		cast(w, asDest, func(a *actor) error {
			return a.perform(upTo(`< control {"id":1}`) + `
				< control {"id":1,"unsupported":true}
				> control {"type":"failure","body":{"source_keeps_guest":true}}`)
		})
	}, func(w *world) {
		if wantError(w, w.source.err, `"prepare"`); w.dest.err != nil {
			w.t.Error(w.dest.err)
		}
	})
}
