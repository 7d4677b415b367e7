// Package rdmaproto is the wire format between two proxies: the handshake, the
// token that admits a lane, the frames on a lane, and the control messages.
// docs/protocol.md gives the rules that go with it.
//
// Decoders bound every length before they use it. In the JSON messages, fields
// that a reader does not know are ignored.
package rdmaproto
