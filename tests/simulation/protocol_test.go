package simulation

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func wantError(w *world, err error, reason string) {
	w.t.Helper()
	if err == nil || !strings.Contains(err.Error(), reason) {
		w.t.Errorf("got %v, want %q", err, reason)
	}
}

func TestASourceThatFollowsTheSpecificationMigrates(t *testing.T) {
	for name, chatty := range map[string]bool{"to the letter": false, "with unknown fields, notices and flags": true} {
		t.Run(name, func(t *testing.T) {
			simulate(t, transcribed, func(w *world) {
				cast(w, func(a *actor) error {
					a.chatty = chatty
					return a.perform(transcript)
				})
			}, func(w *world) {
				if err := errors.Join(w.source.err, w.dest.err, w.played); err != nil {
					w.t.Error(err)
				} else if w.loaded != nil || !w.started {
					w.t.Error("the destination QEMU does not have the guest")
				} else {
					w.checkSafe()
				}
			})
		})
	}
}

func TestASourceOfAnotherVersionNeverReachesQEMU(t *testing.T) {
	simulate(t, transcribed, func(w *world) {
		cast(w, func(a *actor) error {
			if err := a.perform(`> greeting {"min_version":2,"max_version":2,"transport":"tcp"}`); err != nil {
				return err
			}
			welcome, err := readGreeting(a.conn)
			return fmt.Errorf("%v: %w", welcome["refusal"], err)
		})
	}, func(w *world) {
		wantError(w, w.source.err, "version 2 and the destination version 3, so the source needs an upgrade")
		if w.dials > 0 {
			w.t.Error("the destination QEMU was touched")
		}
	})
}

func TestAnUnknownRequestIsNamed(t *testing.T) {
	misbehave(t, `"prepare"`, `"teleport"`, func(a *actor) error { return a.tell(request("teleport", 900, nil)) })
}
