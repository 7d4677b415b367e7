package security

import (
	"slices"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
	"github.com/qrdma/qrdma-proxy/tests/internal/lab"
)

func token(session rdmaproto.Welcome, lane uint16, attempt uint32) []byte {
	return rdmaproto.Join{Lane: lane, Attempt: attempt, Session: [rdmaproto.SessionSize]byte(session.Session)}.Sign(session.Secret)
}

// The lanes here are TCP's. An RDMA lane's token goes through the same check.
func TestALaneNeedsAFreshTokenOfItsSession(t *testing.T) {
	t.Parallel()
	own := newAuthority(t).host("host")
	_, address := startReceiver(t, with(own)...)
	peer := showing(t, own)
	session, other := openSession(t, address, peer), openSession(t, address, peer)
	borrowed, unknown := session, session
	borrowed.Secret, unknown.Session = other.Secret, make([]byte, rdmaproto.SessionSize)
	// altered has the fields of one token, and the signature of another.
	altered := func(fields, signed []byte) []byte {
		const signature = 16
		return slices.Concat(fields[:len(fields)-signature], signed[len(signed)-signature:])
	}

	for _, c := range []struct {
		name    string
		token   []byte
		refusal string
	}{
		{"a good one", token(session, 1, 5), ""},
		{"the same again", token(session, 1, 5), "has been used before"},
		{"an earlier one", token(session, 1, 4), "has been used before"},
		{"the same, counted up", altered(token(session, 1, 99), token(session, 1, 5)), "not this migration's"},
		{"the same, for another lane", altered(token(session, 3, 5), token(session, 1, 5)), "not this migration's"},
		{"another session's", token(borrowed, 1, 99), "not this migration's"},
		{"no session's", token(unknown, 1, 99), "no such migration"},
		{"half of one", token(session, 1, 99)[:18], "not a qrdma-proxy"},
		{"a lane beyond the last", token(session, 0xffff, 1), "is not allowed"},
		{"the next, which no forgery has used up", token(session, 1, 6), ""},
	} {
		refusal := answer(t, address, peer, rdmaproto.Hello{Join: c.token}).Refusal
		if lab.Contains(t, refusal, c.refusal); (refusal == "") != (c.refusal == "") {
			t.Errorf("%s: the refusal is %q", c.name, refusal)
		}
	}
}
