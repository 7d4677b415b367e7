package daemon

import (
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/daemon/state"
)

// cordon is the path of an empty file that exists while the host takes no guests.
type cordon string

func (c cordon) isSet() bool { return state.IsMarked(string(c)) }

func errCordoned(host string) error {
	return advice.With(fmt.Errorf("%s is cordoned, and takes no guests", host), "choose another host, or run `qrdma-proxy uncordon` or `restore` there")
}

// setCordon returns once the change is on the disk.
func (d *Daemon) setCordon(cordoned bool) error {
	if cordoned == d.cordon.isSet() {
		return nil
	}
	if err := state.Mark(string(d.cordon), cordoned); err != nil {
		return advice.With(err, "set state-dir to a folder that the daemon may write to, and restart it")
	}
	d.log.Info(map[bool]string{true: "cordoned, so this host takes no guests", false: "uncordoned"}[cordoned])
	return nil
}

// refusesGuest says why an incoming migration is not taken. One that began before the cordon may end.
func (d *Daemon) refusesGuest(s *settings, t *transfer) error {
	if d.cordon.isSet() && (t == nil || t.afterCordon && !t.Recovers) {
		return errCordoned(s.Name)
	}
	return nil
}
