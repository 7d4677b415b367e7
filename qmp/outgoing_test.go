package qmp_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/qrdma/qrdma-proxy/qmp"
)

// sending returns a migration that has been configured and started.
func sending(t *testing.T, state string) (*fakeQEMU, *qmp.Monitor, *qmp.Outgoing) {
	t.Helper()
	q, m := connect(t, state)
	out, err := m.Outgoing(t.Context())
	check(t, err)
	_, err = out.Configure(t.Context(), qmp.Wishes{Channels: 4})
	check(t, err)
	check(t, out.Start(t.Context(), "unix:there"))
	return q, m, out
}

func TestASourceThatCannotSendIsRefused(t *testing.T) {
	for _, c := range []struct{ state, status, want string }{
		{"running", "active", "in a migration already"},
		{"running", "cancelling", "in a migration already"},
		{"inmigrate", "", "no guest to send"},
		{"postmigrate", "completed", "no guest to send"},
	} {
		t.Run(c.state+" and "+c.status, func(t *testing.T) {
			q, m := connect(t, c.state)
			q.with(func() { q.migration["status"] = c.status })
			_, err := m.Outgoing(t.Context())
			wantError(t, err, c.want)
		})
	}
}

func TestSettingsAreAddedToTheUsersAndPutBack(t *testing.T) {
	for _, c := range []struct {
		name    string
		user    object
		wishes  qmp.Wishes
		changes object // but for events and the bandwidth
	}{
		{"multifd is added, with zero pages that clear what the destination holds", nil, qmp.Wishes{DefaultChannels: 3, ReturnPath: true},
			object{"multifd": true, "multifd-channels": 3.0, "zero-page-detection": "legacy", "return-path": true}},
		{"the user's multifd stands", object{"multifd": true, "multifd-channels": 5.0}, qmp.Wishes{DefaultChannels: 3}, nil},
		{"the user's zero-page-detection stands", object{"zero-page-detection": "none"}, qmp.Wishes{Channels: 2}, object{"multifd": true}},
		{"a number of channels overrides the user's", object{"multifd": true}, qmp.Wishes{Channels: 6}, object{"multifd-channels": 6.0}},
		{"one channel turns multifd off", object{"multifd": true}, qmp.Wishes{Channels: 1}, object{"multifd": false}},
		{"XBZRLE rules out multifd", object{"xbzrle": true}, qmp.Wishes{Channels: 4}, nil},
		{"postcopy rules out multifd", object{"postcopy-ram": true}, qmp.Wishes{DefaultChannels: 4}, nil},
		{"so do dirty bitmaps, which may come by postcopy", object{"dirty-bitmaps": true}, qmp.Wishes{DefaultChannels: 4}, nil},
		{"zero-copy-send does not work on a unix socket", object{"multifd": true, "zero-copy-send": true}, qmp.Wishes{}, object{"zero-copy-send": false}},
		{"the user's bandwidth stands", object{"max-bandwidth": 1e6}, qmp.Wishes{}, object{"max-bandwidth": 1e6}},
		{"TLS gets a host name", object{"tls-creds": "tls"}, qmp.Wishes{TLSHostname: "b"}, object{"tls-hostname": "b"}},
		{"the user's host name stands", object{"tls-creds": "tls", "tls-hostname": "a"}, qmp.Wishes{TLSHostname: "b"}, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			q, m := connect(t, "running")
			q.set(c.user)
			before, want := q.settings(), q.settings()
			want["events"], want["max-bandwidth"] = true, 0.0
			maps.Copy(want, c.changes)

			out, err := m.Outgoing(t.Context())
			check(t, err)
			shared, err := out.Configure(t.Context(), c.wishes)
			if check(t, err); !maps.Equal(q.settings(), want) {
				t.Errorf("configured: %v\nwant: %v", q.settings(), want)
			}
			if _, leaks := shared.Parameters["tls-creds"]; leaks || shared.Capabilities["multifd"] != want["multifd"] {
				t.Errorf("for the destination: %v", shared)
			}
			for name, value := range shared.Parameters {
				if value != want[name] {
					t.Errorf("for the destination, %s is the %T %[2]v, and QEMU has the %T %[3]v", name, value, want[name])
				}
			}
			check(t, out.Start(t.Context(), "unix:there"))
			if check(t, out.Undo(t.Context(), true)); !maps.Equal(q.settings(), before) {
				t.Errorf("put back: %v\nwant: %v", q.settings(), before)
			}
		})
	}
}

func TestSettingsThatWereHalfAppliedArePutBack(t *testing.T) {
	q, m := connect(t, "running")
	before := q.settings()
	q.on("migrate-set-parameters", func(q *fakeQEMU, _ object) (any, error) {
		clear(q.scripts)
		return nil, errors.New("out of range")
	})
	out, err := m.Outgoing(t.Context())
	check(t, err)
	_, err = out.Configure(t.Context(), qmp.Wishes{Channels: 4})
	wantError(t, err, "out of range")
	if check(t, out.Undo(t.Context(), true)); !maps.Equal(q.settings(), before) {
		t.Errorf("put back: %v\nwant: %v", q.settings(), before)
	}
	wantActions(t, q)
}

func TestFollowReportsEachStage(t *testing.T) {
	q, _, out := sending(t, "running")
	steps := []func(){
		func() { q.migration["ram"] = object{"dirty-sync-count": 2, "dirty-pages-rate": 10, "page-size": 4096} },
		func() { q.become("paused", "active") },
		func() { q.become("finish-migrate", "device") },
		func() { q.become("postmigrate", "completed") },
	}
	var got []qmp.Progress
	check(t, out.Follow(t.Context(), func(p qmp.Progress) {
		if got = append(got, p); len(got) <= len(steps) {
			q.with(steps[len(got)-1])
		}
	}))
	last := qmp.Progress{Pass: 2, DirtyRate: 40960, Paused: true, Switchover: true}
	if want := []qmp.Progress{{}, {Pass: 2, DirtyRate: 40960}, {Pass: 2, DirtyRate: 40960, Paused: true}, last, last}; !slices.Equal(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
}

func TestFollowEndsWithTheCause(t *testing.T) {
	for want, end := range map[string]func(*fakeQEMU, context.CancelCauseFunc){
		"has failed: broken pipe": func(q *fakeQEMU, _ context.CancelCauseFunc) {
			q.migration["error-desc"] = "broken pipe"
			q.become("running", "failed")
		},
		"has failed":          func(q *fakeQEMU, _ context.CancelCauseFunc) { q.become("finish-migrate", "postcopy-paused") },
		"was cancelled":       func(q *fakeQEMU, _ context.CancelCauseFunc) { q.become("running", "cancelling") },
		qmp.ErrClosed.Error(): func(q *fakeQEMU, _ context.CancelCauseFunc) { _ = q.conn.Close() },
		errGivenUp.Error():    func(_ *fakeQEMU, cancel context.CancelCauseFunc) { cancel(errGivenUp) },
	} {
		t.Run(want, func(t *testing.T) {
			q, _, out := sending(t, "running")
			ctx, cancel := context.WithCancelCause(t.Context())
			defer cancel(nil)
			wantError(t, out.Follow(ctx, func(qmp.Progress) { q.with(func() { end(q, cancel) }) }), want)
		})
	}
}

func TestFollowOutlastsABusyQEMU(t *testing.T) {
	q, m, out := sending(t, "running")
	m.Impatient()
	reached, release := stall(t, q, "query-migrate")
	go func() {
		<-reached
		// This one times out after Follow's, which began earlier.
		_ = m.Execute(t.Context(), "query-status", nil, nil)
		_ = m.Execute(t.Context(), "query-status", nil, nil)
		q.with(func() { q.become("postmigrate", "completed") })
		release()
	}()
	check(t, out.Follow(t.Context(), func(qmp.Progress) {}))
}

func TestStoppedAtGoesByEvents(t *testing.T) {
	q, m, out := sending(t, "running")
	at := time.Unix(1_700_000_000, 5000)
	for _, c := range []struct {
		event string
		want  time.Time
	}{{"STOP", at}, {"RTC_CHANGE", at}, {"RESUME", time.Time{}}} {
		q.with(func() {
			q.emit(c.event, at)
			q.emit("MIGRATION_PASS", time.Now()) // once this is taken, the first has been handled
		})
		if check(t, m.Execute(t.Context(), "query-status", nil, nil)); !out.StoppedAt().Equal(c.want) {
			t.Errorf("after %s: %v", c.event, out.StoppedAt())
		}
	}
}

func TestUndoLeavesTheGuestAsAsked(t *testing.T) {
	for _, c := range []struct {
		name, before, state, status string
		resume                      bool
		want                        []string
	}{
		{"a migration under way is cancelled", "running", "running", "active", true, []string{"migrate_cancel"}},
		{"a failed one needs nothing", "running", "running", "failed", true, nil},
		{"a guest that QEMU has given up runs again", "running", "postmigrate", "completed", true, []string{"cont"}},
		{"a guest that was paused stays so", "paused", "postmigrate", "completed", true, nil},
		{"a guest that may be elsewhere stays paused", "running", "postmigrate", "completed", false, nil},
		{"a guest that may be elsewhere is stopped", "running", "running", "failed", false, []string{"stop"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			q, _, out := sending(t, c.before)
			q.with(func() { q.actions = nil; q.become(c.state, c.status) })
			check(t, out.Undo(t.Context(), c.resume))
			wantActions(t, q, c.want...)
		})
	}
}

func TestUndoWaitsForQEMUToSettleTheGuest(t *testing.T) {
	q, _, out := sending(t, "running")
	q.with(func() { q.become("finish-migrate", "failed") })
	queries := 0
	q.on("query-migrate", func(q *fakeQEMU, _ object) (any, error) {
		if queries++; queries == 3 {
			q.state = "running"
		}
		return q.migration, nil
	})
	check(t, out.Undo(t.Context(), false))
	wantActions(t, q, "migrate", "stop")
}

func TestUndoLeavesMultifdOnUntilQEMUHasCleanedUp(t *testing.T) {
	q, m := connect(t, "running")
	out, err := m.Outgoing(t.Context())
	check(t, err)
	_, err = out.Configure(t.Context(), qmp.Wishes{Channels: 2})
	check(t, errors.Join(err, out.Start(t.Context(), "unix:sock")))
	q.with(func() { q.become("running", "failed") })
	queries := 0
	q.on("query-yank", func(q *fakeQEMU, _ object) (any, error) {
		if queries++; !q.capabilities["multifd"] {
			t.Error("multifd was turned off before QEMU had cleaned up")
		}
		return []object{{"type": "migration"}}[:max(0, min(1, 3-queries))], nil
	})
	check(t, out.Undo(t.Context(), true))
	q.with(func() {
		if queries != 3 || q.capabilities["multifd"] {
			t.Errorf("after %d queries, multifd is %v", queries, q.capabilities["multifd"])
		}
	})
}

func TestUndoNeverCancelsPostcopy(t *testing.T) {
	for _, status := range []string{"postcopy-active", "postcopy-paused", "failed"} {
		t.Run("that is now "+status, func(t *testing.T) {
			q, _, out := sending(t, "running")
			q.with(func() { q.become("finish-migrate", "postcopy-active") })
			if p, err := out.Progress(t.Context()); err != nil || !p.Postcopy {
				t.Fatal(p, err)
			}
			q.with(func() { q.become("postmigrate", status) })
			if err := out.Undo(t.Context(), true); !errors.Is(err, qmp.ErrPostcopy) {
				t.Error(err)
			}
			wantActions(t, q, "migrate")
		})
	}
}

func TestABackgroundSnapshotIsRefused(t *testing.T) {
	q, m := connect(t, "running")
	q.set(object{"background-snapshot": true})
	_, err := m.Outgoing(t.Context())
	wantError(t, err, "running on both hosts")
}

func TestPostcopyDeviceIsNotYetPostcopy(t *testing.T) {
	q, _, out := sending(t, "running")
	q.with(func() { q.become("finish-migrate", "postcopy-device") })
	if p, err := out.Progress(t.Context()); err != nil || p.Postcopy || !p.Switchover {
		t.Fatal(p, err)
	}
	q.on("query-migrate", func(q *fakeQEMU, _ object) (any, error) {
		clear(q.scripts)
		q.become("running", "failed")
		return object{"status": "postcopy-device"}, nil
	})
	check(t, out.Undo(t.Context(), true))
	wantActions(t, q, "migrate")
}
