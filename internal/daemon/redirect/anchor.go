package redirect

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// dropAnchor keeps redirected connections alive through `nft flush ruleset`, until lift is called.
//
// The kernel translates their packets only while the host has some NAT chain, and some rule that
// needs connection tracking. The anchor is a table with just those. It belongs to a netlink socket,
// so a flush spares it, and it ends with the daemon. Linux before 5.13 has no such tables, and
// there a flush breaks the connections.
func dropAnchor() (lift func()) {
	var socket *netlink.Conn
	kernel, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		socket = c
		return nil
	}))
	if err != nil {
		return func() {}
	}
	anchor := &nftables.Table{Family: table.Family, Name: table.Name + "-anchor"}
	if addOwned(socket, anchor) == nil {
		kernel.AddRule(&nftables.Rule{Table: anchor, Chain: kernel.AddChain(natChain(anchor)), Exprs: []expr.Any{
			&expr.Ct{Key: expr.CtKeySTATE, Register: 1}, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: make([]byte, 4)},
		}})
		_ = kernel.Flush()
	}
	return func() { _ = kernel.CloseLasting() }
}

// addOwned adds a table with the flag that the library cannot set.
func addOwned(socket *netlink.Conn, t *nftables.Table) error {
	const owner = 2 // NFT_TABLE_F_OWNER
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: unix.NFTA_TABLE_NAME, Data: []byte(t.Name + "\x00")},
		{Type: unix.NFTA_TABLE_FLAGS, Data: []byte{0, 0, 0, owner}},
	})
	if err != nil {
		return err
	}
	bracket := func(kind netlink.HeaderType) netlink.Message {
		return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request}, Data: []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}}
	}
	add := netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Acknowledge | netlink.Create},
		Data:   append([]byte{byte(t.Family), 0, 0, 0}, attributes...),
	}
	if _, err := socket.SendMessages([]netlink.Message{bracket(unix.NFNL_MSG_BATCH_BEGIN), add, bracket(unix.NFNL_MSG_BATCH_END)}); err != nil {
		return err
	}
	_, err = socket.Receive()
	return err
}
