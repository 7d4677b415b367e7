package qmp_test

import (
	"errors"
	"maps"
	"testing"

	"github.com/qrdma/qrdma-proxy/qmp"
)

func receiving(t *testing.T) (*fakeQEMU, *qmp.Incoming) {
	t.Helper()
	q, m := connect(t, "inmigrate")
	in, err := m.Incoming(t.Context())
	check(t, err)
	return q, in
}

func TestADestinationThatDoesNotWaitIsRefused(t *testing.T) {
	for _, c := range []struct {
		name, state string
		migration   object
		want        string
	}{
		{"it runs a guest", "running", object{}, "start it with -incoming defer"},
		{"it listens", "inmigrate", object{"socket-address": []any{object{}}}, "or use --to"},
		{"it is loading", "inmigrate", object{"status": "active"}, "already"},
	} {
		t.Run(c.name, func(t *testing.T) {
			q, m := connect(t, c.state)
			q.with(func() { q.migration = c.migration })
			_, err := m.Incoming(t.Context())
			wantError(t, err, c.want)
		})
	}
}

func TestListenTakesOnlyWhatMustMatchAndHoldsTheGuest(t *testing.T) {
	q, in := receiving(t)
	q.set(object{"xbzrle": true})
	want := q.settings()
	maps.Copy(want, object{"multifd": true, "multifd-channels": 4.0, "xbzrle": false, "events": true, "late-block-activate": true})
	check(t, in.Listen(t.Context(), qmp.Settings{
		Capabilities: map[string]bool{"multifd": true, "xbzrle": false, "compress": false, "auto-converge": true},
		Parameters:   object{"multifd-channels": 4, "tls-creds": "the peer's", "downtime-limit": 1},
	}, "unix:here"))
	if !maps.Equal(q.settings(), want) {
		t.Errorf("got %v\nwant %v", q.settings(), want)
	}
	wantActions(t, q, "stop", "migrate-incoming")
}

func TestListenNamesACapabilityThatQEMULacks(t *testing.T) {
	q, in := receiving(t)
	wantError(t, in.Listen(t.Context(), qmp.Settings{Capabilities: map[string]bool{"compress": true}}, "unix:here"), "capability compress")
	wantActions(t, q)
}

func TestAQEMUThatCannotBeHeldDoesNotListen(t *testing.T) {
	q, in := receiving(t)
	q.on("stop", func(*fakeQEMU, object) (any, error) { return nil, errors.New("not now") })
	wantError(t, in.Listen(t.Context(), qmp.Settings{}, "unix:here"), "not now")
	wantActions(t, q, "stop")
}

// play has the migration go through the statuses, one for each query.
func play(q *fakeQEMU, statuses ...string) {
	q.on("query-migrate", func(q *fakeQEMU, _ object) (any, error) {
		if len(statuses) == 0 {
			return nil, errExit
		}
		q.become(q.state, statuses[0])
		statuses = statuses[1:]
		return q.migration, nil
	})
}

func TestWaitFollowsTheLoadAndNeverRunsTheGuest(t *testing.T) {
	for _, c := range []struct {
		name       string
		statuses   []string
		postcopies int
		want       string
	}{
		{"precopy", []string{"", "active", "completed"}, 0, ""},
		{"postcopy", []string{"active", "postcopy-active", "postcopy-active", "completed"}, 1, ""},
		{"a failure", []string{"active", "failed"}, 0, "has failed"},
		{"an exit", []string{"active"}, 0, "has exited"},
	} {
		t.Run(c.name, func(t *testing.T) {
			q, in := receiving(t)
			play(q, c.statuses...)
			postcopies := 0
			if err := in.Wait(t.Context(), func() error { postcopies++; return nil }); c.want == "" {
				check(t, err)
			} else {
				wantError(t, err, c.want)
			}
			if wantActions(t, q); postcopies != c.postcopies {
				t.Errorf("postcopy was reported %d times", postcopies)
			}
		})
	}
}

func TestResumeLeavesASuspendedGuestAsleep(t *testing.T) {
	q, in := receiving(t)
	q.with(func() { q.state = "suspended" })
	check(t, in.Resume(t.Context()))
	wantActions(t, q)
	q.with(func() { q.state = "paused" })
	check(t, in.Resume(t.Context()))
	wantActions(t, q, "cont")
}

func TestBlockSizesAreByBackend(t *testing.T) {
	q, in := receiving(t)
	q.on("query-memdev", func(*fakeQEMU, object) (any, error) {
		return []object{{"id": "a", "size": 1 << 40}, {"id": "b", "size": 4096}}, nil
	})
	if sizes, err := in.BlockSizes(t.Context()); err != nil || !maps.Equal(sizes, map[string]uint64{"a": 1 << 40, "b": 4096}) {
		t.Error(sizes, err)
	}
}

func TestMachineIsAsOnTheCommandLine(t *testing.T) {
	q, in := receiving(t)
	q.on("qom-get", func(*fakeQEMU, object) (any, error) { return "pc-q35-10.0-machine", nil })
	if machine, err := in.Machine(t.Context()); err != nil || machine != "pc-q35-10.0" {
		t.Error(machine, err)
	}
}

func TestRestoreTakesBackWhatListenHasSet(t *testing.T) {
	for _, c := range []struct {
		name, state string
		user        object
		want        []string
	}{
		{"a running guest has active disks", "running", nil, nil},
		{"a paused one gets them", "paused", nil, []string{"block-export-add"}},
		{"unless its user has asked for late activation", "paused", object{"late-block-activate": true}, nil},
	} {
		t.Run(c.name, func(t *testing.T) {
			q, in := receiving(t)
			q.set(c.user)
			before := q.settings()
			check(t, in.Listen(t.Context(), qmp.Settings{Capabilities: map[string]bool{"multifd": true}, Parameters: object{"multifd-channels": 4}}, "unix:here"))
			q.with(func() { q.actions = nil; q.become(c.state, "completed") })
			check(t, in.Restore(t.Context()))
			if wantActions(t, q, c.want...); !maps.Equal(q.settings(), before) {
				t.Errorf("got %v\nwant %v", q.settings(), before)
			}
		})
	}
}
