// Package rdmaproto is the wire format between two proxies. The types give each message's fields, and this comment
// the rules that go with them. The source is the proxy that dials, beside the QEMU that sends. The destination is
// the one that listens.
//
// Integers are big-endian. In JSON, bytes are base64 with padding, integers may use all 64 bits, and a missing
// field has its zero value. Decoders bound every length before they use it.
//
// There are three layers. A connection carries posts in order, each of which is one frame or its encrypted record;
// on unencrypted RDMA, writes may come ahead of it. A lane carries numbered batches of operations, in frames, over
// a series of connections. Control messages are the byte stream of lane 0.
//
// # Opening a session
//
// The source connects to the destination's TCP port. With certificates, both run TLS 1.3 and each verifies the
// other. The source sends a [Hello], and the destination answers with a [Welcome]. Both are greetings: [Magic], a
// u32 length, and a JSON object of that length. The connection then belongs to lane 0. After a refusal, the
// destination closes it. If only one side has certificates, the destination answers the first byte with a refusal
// in the clear.
//
//   - Of two resume timeouts, the lower applies, and one that an operator has chosen beats a default. At 0, a break
//     ends the session. The welcome has the result.
//   - Of the wishes for pinning, the destination's own settings win, and the lower limit holds.
//   - 0.0.0.0 leads the hello's RDMA addresses if the source's settings name no device or address. The destination
//     then keeps to the session's address, if that has a device.
//   - A source that has asked for encryption uses RDMA only if the welcome grants that. If either side requires
//     encryption, a refusal comes in place of DisksInClear.
//   - With compression off, no frame has [OpPacked]. The source may set checksums unasked.
//   - If the welcome lists RDMA addresses, the source times the path by [Ping], and joins lane 512. If that fails
//     it goes on over TCP, or sends [Failure] if either side's transport is rdma.
//
// If the connection is closed or reset before the welcome, the source sends the same hello on a new one, with the
// next attempt. The nonce has 16 bytes, and attempts count from 1. A destination that has opened a session for that
// nonce sends the same welcome again, and gives the new connection to lane 0. It refuses an attempt that is not
// higher than the last. The source tries for its own resume timeout, or by default for 30 s, and for 5 s while each
// dial is refused. A check or a question gets 2 s. A refusal, or a first try that finds no listener or no answer,
// is not repeated.
//
// # Lanes
//
// Each connection of the source QEMU is a channel. Channel 0 is the main one, and the others count up as they are
// opened.
//
//   - Lane 0 has the control messages, on TCP.
//   - Lane 1+c has the bytes of channel c, and the destination QEMU's replies. It is on TCP, unless the session has
//     RDMA and the source knows beforehand that it will relay all pages. Postcopy's preempt channel is always on
//     TCP.
//   - Lanes 512 to 543 are the pool, which has the page operations of all channels, on RDMA if the session has
//     that. The source joins as many as it likes, and gives each batch to any of them.
//
// A [Join] has 36 bytes: [Magic]; u16 1, the version of this layout; u16 lane; u32 attempt, which is at least 1 and
// higher than in any earlier join of the lane; the 8 bytes of the session; and the first half of HMAC-SHA256 of
// those 20 bytes, keyed with the welcome's 32-byte secret. Over TCP it comes in the hello of a new connection to
// the same port, and a welcome without a refusal accepts it. Over RDMA it is in the request's private data. Lane 0
// is taken only over TCP. Before it accepts a join, the destination fences the lane's old connection, so that no
// write from that can land any more.
//
// Each RDMA connection has a domain, which says which keys its writes may use. Each device of the destination gets
// the next number, from 1, when a lane first uses it.
//
// # Frames
//
// A [Frame] is a header of 24 bytes, its operations, and then their payloads in the same order. The header is u8
// flags, u8 Busy, u16 the number of operations, u32 Checksum, u64 Seq and u64 Ack. The flag 0x01 is Capped, and
// 0x02 means that the checksum is set. Busy is a hint, and may be the share of the CPUs that the process uses if
// that is more. The destination takes the checksum from guest memory, and fails if it differs.
//
// An [Op] has 16 bytes: u8 kind, u8 0, u16 block, u32 length and u64 offset. The kinds are:
//
//   - 1, bytes: the payload is the lane's byte stream from offset on.
//   - 2, eof: the byte stream ends at offset. The destination half-closes its connection to QEMU.
//   - 3, written: writes of this post have filled the range.
//   - 4, staged: copy the payload into the range.
//   - 5, zero: clear the range.
//   - 6, delta: apply the payload, an XBZRLE delta, to the page at offset. It repeats a count of bytes to skip, a
//     count of bytes to replace, and those bytes. Counts are ULEB128 of one or two bytes, and only the first skip
//     may be 0.
//   - 7, received: have QEMU note a range as loaded. The payload is u16 block, u64 offset and u64 length. It counts
//     as bytes of channel 0, so it is applied once and in its place, and it is never split.
//   - 8, packed: a piece of a compressed frame. The codec 1 is a block of MinLZ, and 2 a frame of Zstandard. Only
//     that frame's operations and checksum count, and it has no packed.
//   - 9, part: copy the payload into the range, which is whole parts of 512 bytes.
//   - 10, kept: the range is right, after the parts ahead of it in this batch. Each page with a part has one.
//   - 11, await: apply nothing more of this lane before a batch of another is applied. The payload is u16 lane and
//     u64 batch, and counts as bytes of the stream.
//   - 12, commit: at offset of the byte stream, apply nothing more before a [Seal] with Commit is done. If that
//     fails, QEMU gets no more bytes.
//
// Kinds 3 to 6, 9 and 10 are the page operations. Only the source sends them, on the pool's lanes, between the
// table and the seal. Their ranges are in a block that is placed directly, and but for part and delta are whole
// pages. Every write needs its written, since a later zero clears only pages that are known to hold something. The
// destination clears a file's old content from each page that no operation covers.
//
// A frame ends the session if it is malformed, skips bytes, has pages outside the pool or bytes in it, or
// acknowledges a batch that was not sent.
//
// # Acknowledging and resuming
//
// Each direction numbers its batches from 1. A batch is one frame or several. It is applied when its pages are in
// guest memory and its bytes are written to QEMU's socket. The receiver acknowledges it then, which covers all
// earlier ones of its lane. The sender keeps a batch until then, so this is also the flow control, and the
// destination keeps to its cap by acknowledging later. A batch may be empty, which times the round trip.
//
// Each side sends a frame, empty if need be, when a connection begins and every 500 ms. A connection on which no
// whole frame arrives for 4 s is broken. So frames have at most 16 KiB at first, and that doubles with each batch
// that the connection has carried.
//
// When a connection breaks, the source joins its lane again, and each side sends its unacknowledged batches again
// under their old numbers. The receiver skips the bytes that it has, by their offset, and applies page operations
// again. Pages are routed anew, since the new connection may have another domain. After its seal, the destination
// drops the pages of a batch that it has applied before, and any others end the session.
//
// The source tries each RDMA address in turn. If none connects while a ping is answered, the lane moves to TCP for
// good, where the transports allow that. Whatever they are, so does a lane that breaks or is being dialled in the
// switchover, and one of the pool that breaks after the seal, unless that has fenced it. A refused join ends the
// session, and so does a lane that stays broken for the resume timeout. With a default timeout, the destination
// takes a closed control connection for a sign that the source is gone. So the source keeps a silent one open until
// it has replaced it.
//
// # A migration
//
// Each [Envelope] follows its length, a u32. A request's id is not 0, and is unique among its sender's open ones.
// Requests may be answered in any order, and one that fails gets [Failure] in place of a reply. The source sends
// all messages, and [Failure] may come from either side.
//
//  1. [Prepare], once.
//  2. [Open] for channel 0, which makes the destination connect to its QEMU. Meanwhile the source joins the
//     lanes of all channels and of the pool. It then sends QEMU's stream up to the block list. If that does not open
//     a return path, the source inserts that command and keeps the replies to itself: they tell the destination how
//     the load has ended.
//  3. [Open] for the other channels, once those bytes are acknowledged, and again for any that come later. Those do not
//     wait for the reply: QEMU may accept no further channel, and loads nothing, before it has each one's greeting.
//  4. [Blocks], once the bytes before the list are acknowledged. The destination gives the record to its QEMU, and
//     then page records of its own, to find the blocks. So the next page record must name its block.
//  5. The pages. Records of a relayed block, and all that is not a page, go as bytes. Every record of any other
//     block becomes a page operation.
//  6. [Seal] with Commit, ahead of the end of the RAM section or of postcopy's package. This is the commit point.
//     The source waits for the reply, except at the end of RAM if the destination is held and QEMU has a return
//     path: then it puts a commit into channel 0 and goes on. On unencrypted RDMA, the seal of any direct block
//     fences the pool's connections for good, so the source first waits for all of the pool's acknowledgements.
//  7. The rest of each channel as bytes, and eof when QEMU closes it. If QEMU has no return path, the source may
//     stop for an [Arrival] any number of times.
//  8. [Finish], when the source QEMU has completed. It need not wait for the seal's reply.
//  9. [Done]. Both sides close their connections.
//
// A stream that cannot be parsed up to its block list has no step 4 or 5, and its seal has Relay and Commit. One
// that stops being parsable later is sealed at that point, with Relay, and with Commit if that is on the main
// channel. A seal may be repeated to add Commit or Postcopy.
//
// Either side may send [Failure] at any time, and then closes the session. Before the commit point, the source
// always keeps the guest. After it, a side that does not know that itself waits 3 s for the other's failure, and
// without that word reports an unknown outcome.
//
// The source must keep to these rules:
//
//   - The pool's lanes overtake each other, and a resume repeats batches. So a page is not sent again before its
//     last version is acknowledged. A page can come again only after one of multifd's sync points, or after a
//     single channel's offsets have turned back.
//   - The remaining stream stays valid. Each sync marker and each SYNC packet is passed on, the packets with their
//     page counts set to 0. A marker goes behind an await for each of its SYNC packets, and the multifd channels go
//     on after it. A record that refers to the last block gets its name back where QEMU has last heard another.
//   - Before each end of a RAM section but the last, and before anything unparsable, an empty delta names the block
//     that the source QEMU named last. After a switch to relaying, a multifd zero page that may cover placed data
//     goes as data, since QEMU clears only pages that it has loaded itself.
//
// If [Blocks] has Postcopy, these hold too:
//
//   - Before each end of a part of the RAM section, the source sends received for each direct block, up to its
//     highest page so far. The destination gives QEMU an empty XBZRLE record for each page. That changes the block
//     last named, so the source names its own again. If parsing ends between two sections with pages unmarked, it
//     inserts a part for them.
//   - The destination makes the pages of each zero exist.
//   - The source seals before the first discard, without Commit. At any seal but one that has only Commit, the
//     destination deregisters and unmaps all blocks before it replies.
//
// # Finding the blocks
//
// With a [Fence], the destination ends the RAM section, sends a PING with the value 0x71, or 0x72 for a second
// fence, begins another part, and waits for the PONG. With Sync, it also gives each multifd channel an empty SYNC
// packet after its greeting. The source sends no packet before it has the table, and the PONG goes back like any
// reply. Without a fence, or if its QEMU may have section footers off, the destination relays private blocks, and
// shared ones unless one shows within 10 s.
//
// If the boot id in [Prepare] is its own or empty, the destination fails where its QEMU maps one of the source's
// ranges, unless x-ignore-shared is on. Without FilesKnown, it relays each block that has a named file.
//
// # Registration
//
// A block's ChunkSize is a multiple of 64 KiB, or the block's size. Requests to [Register] may overtake each other,
// and the source may not want a chunk that it holds pinned. A write on a connection of a [Key]'s domain reaches
// byte n of the chunk at Addr + n. Any page may be staged instead, and one without a key must be. A pinned chunk
// counts towards the table's limits, and one with on-demand paging does not.
//
// # Other sessions
//
// A hello with Ask opens no session. The welcome has an [Answer], and the connection is closed. A question about an
// ID is answered with Busy if that migration does not end within 5 s.
//
// A hello's Listener makes a daemon connect to that socket of the guest. Without one, it connects to the guest's
// unix socket. With Disks, that is the NBD server, and the session only carries that connection, both ways, as
// bytes and eof of lane 1. It has its migration's id, may have [Progress], and ends with [Done].
//
// A session with Check has no QEMU. The source sends [Blocks] with pages of 4096 bytes and one block of
// [CheckSize], and registers and sends pages as in a migration. At [Revoke], the destination ends all access,
// clears the block, and says after 200 ms whether a write has landed. The check ends with [Done], within 30 s.
//
// # Connections
//
// On TCP, each message after the greetings follows its length, a u32. Lane 0 stays inside TLS. Any other leaves TLS
// behind the welcome, without a close_notify, and goes on in records.
//
// On RDMA, a connection is a reliable-connected queue pair, made through rdma_cm in the port space RDMA_PS_TCP. A
// post is any WRITEs and then one SEND, and nothing is read remotely. The request's private data is the terms and
// the join. The acceptance has terms that are at most the request's, and u16 domain. A rejection has [Magic] and
// the reason as text, as for a path MTU that exceeds the port's.
//
// Each end keeps receive buffers, or slots, posted. The source has 16, for frames of 8 KiB. The terms describe the
// destination's in four bytes: the number of slots, 16 to 512, divided by 16; the exponent of the ACK timeout, 1 to
// 31; the largest frame, 8 to 132 KiB, divided by 4 KiB; and 0. A slot has 64 bytes more than that frame.
//
// A SEND has u16 credits, u8 kind and u8 0. With kind 1 a message follows, and with kind 0 nothing. It takes one
// credit, and returns one for each slot that its sender has posted again. The source begins with all. The
// destination begins with none, since on iWARP the dialling end must send first, and gets its 16 in the source's
// first SEND. The last credit is only for a SEND that returns at least half of its sender's slots, which an end
// makes when it owes that many.
//
// # Encryption
//
// With certificates, the messages of each TCP lane but lane 0 are records. So are those of RDMA lanes if the
// welcome has Encrypt, and no post has writes then. A record is a frame encrypted by AES-256-GCM, without
// additional data, and its tag of 16 bytes.
//
//   - The secret is 32 bytes from the TLS exporter of the connection that has carried the session's latest welcome,
//     with the label "EXPORTER-qrdma-proxy lanes" and the session as its context.
//   - The key is HKDF-Expand with SHA-256 of the secret and the text "LANE ATTEMPT DIRECTION FIRST". The numbers
//     are decimal, the direction is "forth" from the source or "back", and the last is the number of the key's
//     first record, from 0. A new key begins once the last has had 64 GiB, tags included.
//   - The nonce is four zeros and, as a u64, the number of records that this direction of the connection has had
//     before.
//
// No attempt is made or taken twice, so no key and nonce come twice. A record that is changed, dropped, repeated or
// moved does not open. On RDMA that ends the session. On TCP, whose checksum lets some accidents pass, it breaks
// the connection, and the lane resumes.
//
// # Limits and versions
//
// Beside the constants, a session fails beyond an envelope of 1 MiB, 64 open requests, or 1,024 blocks with names
// of 255 bytes. A connection breaks beyond a TCP message of 260 KiB and a tag, or a SEND of its slot's size.
//
// A hello of another [Version] is refused, be it for a session, a check, a question or a lane. That welcome's own
// versions are 0. A source that gets a welcome of another version closes the connection. Unknown JSON fields,
// notices and flags are ignored, and so are set bits where a frame or an operation has a 0. An unknown request or
// kind of operation ends the session. Anything that is unsafe to ignore needs a new version. The form of a
// greeting, its two versions and its refusal stay the same in all.
package rdmaproto
