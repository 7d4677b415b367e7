package session

import (
	"errors"
	"fmt"

	"github.com/qrdma/qrdma-proxy/internal/advice"
	"github.com/qrdma/qrdma-proxy/internal/fabric"
	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// ErrBusy is matched by the refusal of a peer that may take the same session later. If the
// error of [Server.Admit] matches it, so does that of [Dial].
var ErrBusy = errors.New("the peer is busy")

// matching is an error that also matches kind, and keeps its own text.
type matching struct {
	error
	kind error
}

func (m matching) Unwrap() []error { return []error{m.error, m.kind} }

// refuse returns the welcome that carries err to the peer.
func refuse(err error) rdmaproto.Welcome {
	cause, remedy := advice.Split(err)
	return rdmaproto.Welcome{Refusal: Printable(cause), Remedy: Printable(remedy), Busy: errors.Is(err, ErrBusy)}
}

// refusalIn returns why the source cannot go on after a welcome, or nil if it can. The versions
// come first, since nothing else that a peer of another version says can be relied on.
func refusalIn(welcome rdmaproto.Welcome) error {
	own := rdmaproto.NewOffer()
	refusesVersion := welcome.Refusal != "" && welcome.Offer == rdmaproto.Offer{}
	if welcome.Offer != own && !refusesVersion {
		welcome = refuse(versionsDiffer(own, welcome.Offer))
	}
	if welcome.Refusal == "" {
		return nil
	}
	var err error = &fabric.Rejected{Reason: Printable(welcome.Refusal)}
	if welcome.Busy {
		err = matching{err, ErrBusy}
	}
	if welcome.Remedy != "" {
		err = advice.With(err, "%s", Printable(welcome.Remedy))
	}
	return err
}

// versionsDiffer says in its cause which side to upgrade, since a peer of another
// version may show nothing of a welcome but the refusal.
func versionsDiffer(source, destination rdmaproto.Offer) error {
	older := "source"
	if destination.MaxVersion < source.MaxVersion {
		older = "destination"
	}
	cause := fmt.Errorf("the source speaks protocol version %d and the destination version %d, so the %s needs an upgrade",
		source.MaxVersion, destination.MaxVersion, older)
	return advice.With(cause, "install the same release of qrdma-proxy on both hosts and restart it, which moves no guest")
}
