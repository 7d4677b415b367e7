package qmp_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/qrdma/qrdma-proxy/qmp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errGivenUp = errors.New("the caller has given up")

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func wantActions(t *testing.T, q *fakeQEMU, want ...string) {
	t.Helper()
	q.mu.Lock()
	defer q.mu.Unlock()
	if !slices.Equal(q.actions, want) {
		t.Errorf("QEMU was told %q, want %q", q.actions, want)
	}
}

func connect(t *testing.T, state string) (*fakeQEMU, *qmp.Monitor) {
	t.Helper()
	t.Parallel()
	q := startQEMU(state)
	t.Cleanup(q.exit)
	m, err := qmp.Dial(t.Context(), q.socket)
	check(t, err)
	t.Cleanup(m.Close)
	return q, m
}

// stall makes QEMU sit on the next such command until it is released.
func stall(t *testing.T, q *fakeQEMU, command string) (reached <-chan struct{}, release func()) {
	arrived, released := make(chan struct{}), make(chan struct{})
	q.on(command, func(q *fakeQEMU, arguments object) (any, error) {
		delete(q.scripts, command)
		close(arrived)
		q.mu.Unlock()
		<-released
		q.mu.Lock()
		return q.model(command, arguments)
	})
	release = sync.OnceFunc(func() { close(released) })
	t.Cleanup(release)
	return arrived, release
}

func TestDialSaysWhatToDo(t *testing.T) {
	q, _ := connect(t, "running")
	_, err := qmp.Dial(t.Context(), filepath.Join(t.TempDir(), "none"))
	wantError(t, err, "start QEMU with -qmp")
	_, err = qmp.Dial(t.Context(), q.socket)
	wantError(t, err, "give QEMU a second -qmp")
}

func TestDialCanBeCancelled(t *testing.T) {
	q, _ := connect(t, "running")
	ctx, cancel := context.WithTimeoutCause(t.Context(), 10*time.Millisecond, errGivenUp)
	defer cancel()
	if _, err := qmp.Dial(ctx, q.socket); !errors.Is(err, errGivenUp) {
		t.Error(err)
	}
}

func TestEachCallerGetsItsOwnReplyAmongEvents(t *testing.T) {
	q, m := connect(t, "running")
	q.on("echo", func(q *fakeQEMU, arguments object) (any, error) {
		for range 5 {
			q.emit("RTC_CHANGE", time.Now())
		}
		return arguments["text"], nil
	})
	var callers sync.WaitGroup
	for i := range 50 {
		callers.Go(func() {
			want, got := fmt.Sprintf("\"%d\"\n", i), ""
			if err := m.Execute(t.Context(), "echo", object{"text": want}, &got); err != nil || got != want {
				t.Errorf("got %q and %v, want %q", got, err, want)
			}
		})
	}
	callers.Wait()
}

func TestQEMUsRefusalNamesTheCommand(t *testing.T) {
	_, m := connect(t, "running")
	wantError(t, m.Execute(t.Context(), "dance", nil, nil), "QMP dance: the command dance has not been found")
}

func TestALateReplyDoesNotGoToTheNextCommand(t *testing.T) {
	q, m := connect(t, "running")
	reached, release := stall(t, q, "query-migrate")
	ctx, cancel := context.WithCancelCause(t.Context())
	go func() {
		<-reached
		cancel(errGivenUp)
	}()
	if err := m.Execute(ctx, "query-migrate", nil, nil); !errors.Is(err, errGivenUp) {
		t.Fatal(err)
	}
	release()
	var reply struct{ Status string }
	if check(t, m.Execute(t.Context(), "query-status", nil, &reply)); reply.Status != "running" {
		t.Errorf("got %+v", reply)
	}
}

func TestACancelledCallerSendsNothing(t *testing.T) {
	q, m := connect(t, "paused")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(errGivenUp)
	for range 50 {
		if err := m.Execute(ctx, "cont", nil, nil); !errors.Is(err, errGivenUp) {
			t.Fatal(err)
		}
		check(t, m.Execute(t.Context(), "query-status", nil, nil))
	}
	wantActions(t, q)
}

func TestABusyQEMUTimesOutAndCloseDoesNotWaitForIt(t *testing.T) {
	q, m := connect(t, "running")
	m.Impatient()
	stall(t, q, "query-status")
	wantError(t, m.Execute(t.Context(), "query-status", nil, nil), "did not answer")
	wantError(t, m.Execute(t.Context(), "stop", nil, nil), "did not answer")
	m.Close()
	wantActions(t, q)
}

func TestAQEMUThatExitsIsErrClosed(t *testing.T) {
	for name, exit := range map[string]func(*fakeQEMU, *qmp.Monitor){
		"between commands": func(q *fakeQEMU, _ *qmp.Monitor) { q.exit() },
		"during a command": func(q *fakeQEMU, _ *qmp.Monitor) {
			q.on("query-status", func(*fakeQEMU, object) (any, error) { return nil, errExit })
		},
		"in the middle of a reply": func(q *fakeQEMU, _ *qmp.Monitor) {
			q.on("query-status", func(q *fakeQEMU, _ object) (any, error) {
				_, _ = q.conn.Write([]byte(`{"return": {"sta`))
				return nil, errExit
			})
		},
		"or the monitor is closed": func(_ *fakeQEMU, m *qmp.Monitor) { m.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			q, m := connect(t, "running")
			exit(q, m)
			for range 2 {
				if err := m.Execute(t.Context(), "query-status", nil, new(any)); !errors.Is(err, qmp.ErrClosed) {
					t.Error(err)
				}
			}
		})
	}
}

func TestAnEventBehindALongReplyDoesNotTearIt(t *testing.T) {
	q, m := connect(t, "running")
	want, asked := strings.Repeat("0123456789", 3000), 0
	q.on("query-long", func(q *fakeQEMU, _ object) (any, error) {
		asked++
		go q.with(func() { q.emit(strings.Repeat("EVENT", 1000), time.Now()) })
		return want, nil
	})
	const rounds = 200
	for range rounds {
		var got string
		if check(t, m.Execute(t.Context(), "query-long", nil, &got)); got != want {
			t.Fatal("the reply is torn")
		}
	}
	q.with(func() {
		if asked != rounds {
			t.Errorf("QEMU was asked %d times for %d replies", asked, rounds)
		}
	})
}
