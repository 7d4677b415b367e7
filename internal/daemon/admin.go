package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"time"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

// This file serves the commands that root runs on the daemon's own host.

const (
	adminSocket = "admin.sock"
	adminMode   = 0o600
	// adminTimeout covers the daemon's own questions to libvirt.
	adminTimeout = 30 * time.Second
)

// request has one of its fields set.
type request struct {
	Cordon   *bool            `json:"cordon,omitempty"`
	Question *rdmaproto.Hello `json:"question,omitempty"`
}

type reply struct {
	Error  string           `json:"error,omitempty"`
	Answer rdmaproto.Answer `json:"answer"`
}

func (d *Daemon) serveAdmin(listener net.Listener) {
	defer d.dir.remove(adminSocket)
	d.acceptAll(listener, func(conn net.Conn) {
		ctx, cancel := context.WithTimeout(d.serving, adminTimeout)
		defer cancel()
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		var in request
		var out reply
		err := json.NewDecoder(io.LimitReader(conn, rdmaproto.MaxGreeting)).Decode(&in)
		if err == nil && in.Cordon != nil {
			err = d.setCordon(*in.Cordon)
		} else if err == nil && in.Question != nil {
			out.Answer = d.answer(ctx, *in.Question)
		}
		if err != nil {
			out.Error = err.Error()
		}
		_ = json.NewEncoder(conn).Encode(out) // a client that has gone needs no reply
	})
}

func callAdmin(ctx context.Context, socketDir string, in request) (rdmaproto.Answer, error) {
	var out reply
	if err := callDaemon(ctx, socketDir, adminSocket, adminTimeout, in, &out); err != nil {
		return out.Answer, err
	} else if out.Error != "" {
		return out.Answer, errors.New(out.Error)
	}
	return out.Answer, nil
}

// SetCordon has the daemon that uses socketDir refuse new guests, or take them again.
func SetCordon(ctx context.Context, socketDir string, cordoned bool) error {
	_, err := callAdmin(ctx, socketDir, request{Cordon: &cordoned})
	return err
}

// AskLocal puts a peer's question to the daemon that uses socketDir.
func AskLocal(ctx context.Context, socketDir string, question rdmaproto.Hello) (rdmaproto.Answer, error) {
	return callAdmin(ctx, socketDir, request{Question: &question})
}
