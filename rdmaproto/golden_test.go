package rdmaproto_test

// These bytes are version 3. A change to any of them needs a new version.

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"github.com/qrdma/qrdma-proxy/rdmaproto"
)

const (
	goldenHello = `{"min_version":3,"max_version":3,"join":"AQI=","nonce":"Aw==","attempt":4,"check":true,` +
		`"id":"abc","host":"hosta","guest_uuid":"u","transport":"auto","resume_timeout_ms":30000,` +
		`"pinning":{"registration":"chunk","chunk_size":65536,"max_pinned":0}}`
	goldenWelcome = `{"min_version":3,"max_version":3,"refusal":"no","remedy":"wait","busy":true,"host":"hostb","session":"AQ==","secret":"Ag==",` +
		`"resume_timeout_ms":1,"transport":"rdma","rdma":["[::1]:5"],"no_rdma":"why","managed":true,"held":true,` +
		`"compress":"off","verify":true,"whole_pages":true}`
)

var (
	secret     = []byte("0123456789abcdef0123456789abcdef")
	goldenJoin = unhex("5152444d 0001 0002 00000003 0102030405060708 633c8933257b2a5709d005ff51bcd1dd")

	goldenFrame = unhex(`03 00 0006 deadbeef 0000000000000005 0000000000000004
		01 00 0000 00000002 0000000000000009
		02 00 0000 00000000 000000000000000b
		03 00 0001 00002000 0000000100000000
		04 00 0002 00000001 0000000000001000
		05 00 0003 40000000 0000000000000000
		06 00 0004 00000003 0000000000000400
		6869 ff 000107`)

	keys = []rdmaproto.Key{{Domain: 1, Key: 2, Addr: 1<<64 - 1}}
)

var goldenMessages = []struct {
	typ   string // "" for a reply
	value any
	json  string
}{
	{"prepare", rdmaproto.Prepare{Capabilities: map[string]bool{"multifd": true}, Parameters: map[string]any{"multifd-channels": 2.0},
		BootID: "b", Files: []rdmaproto.FileRange{{Device: 1, Inode: 2, Offset: 3, Size: 4}}, FilesKnown: true},
		`{"capabilities":{"multifd":true},"parameters":{"multifd-channels":2},"boot_id":"b","files":[{"device":1,"inode":2,"offset":3,"size":4}],"files_known":true}`},
	{"open", rdmaproto.Open{Channel: 1, ReturnPathUnreadable: true, Postcopy: true}, `{"channel":1,"return_path_unreadable":true,"postcopy":true}`},
	{"blocks", rdmaproto.Blocks{PageSize: 4096, Blocks: []rdmaproto.Block{{Name: "ram", Size: 8192}}, Record: []byte{1}, Relay: "why"},
		`{"page_size":4096,"blocks":[{"name":"ram","size":8192}],"record":"AQ==","relay":"why"}`},
	{"", rdmaproto.Table{MaxBytes: 7, MaxChunks: 8, Blocks: []rdmaproto.Block{
		{Name: "ram", Size: 8192, Placement: rdmaproto.Pinned, Reason: "why", ChunkSize: 4, Threshold: 5, Ahead: 6}}},
		`{"blocks":[{"name":"ram","size":8192,"placement":"pinned","reason":"why",` +
			`"chunk_size":4,"threshold":5,"ahead":6}],"max_bytes":7,"max_chunks":8}`},
	{"register", rdmaproto.Register{Retire: []rdmaproto.Chunk{{Block: 0, Index: 1}}, Want: []rdmaproto.Chunk{{Block: 2, Index: 3}}},
		`{"retire":[{"block":0,"index":1}],"want":[{"block":2,"index":3}]}`},
	{"", rdmaproto.Grants{Grants: []rdmaproto.Grant{{Placement: rdmaproto.ODP, Keys: keys}, {Placement: rdmaproto.Staged}}},
		`{"grants":[{"placement":"odp","keys":[{"domain":1,"key":2,"addr":18446744073709551615}]},{"placement":"staged"}]}`},
	{"seal", rdmaproto.Seal{Relay: "why", Commit: true}, `{"relay":"why","commit":true}`},
	{"", rdmaproto.Sealed{Blocks: []rdmaproto.Block{{Name: "ram", Size: 1, Placement: rdmaproto.Relay}}, PeakPinned: 2},
		`{"blocks":[{"name":"ram","size":1,"placement":"relay"}],"peak_pinned":2}`},
	{"progress", rdmaproto.Progress{Pass: 1, DirtyRate: 2, Paused: true, Switchover: true, Postcopy: true},
		`{"pass":1,"dirty_rate":2,"paused":true,"switchover":true,"postcopy":true}`},
	{"finish", rdmaproto.Finish{Paused: true}, `{"paused":true}`},
	{"done", rdmaproto.Done{DowntimeMS: new(int64(0))}, `{"downtime_ms":0}`},
	{"ping", rdmaproto.Ping{}, `{}`},
	{"failure", rdmaproto.Failure{Cause: "why", SourceKeepsGuest: true}, `{"cause":"why","source_keeps_guest":true}`},
}

func unhex(text string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(text), ""))
	if err != nil {
		panic(err)
	}
	return b
}

func prefixed(body string) []byte {
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...)
}

func greeting(body string) []byte { return append([]byte("QRDM"), prefixed(body)...) }

// withFuture adds an unknown field to each object whose fields are fixed.
func withFuture(text string) string {
	const field = `"future":{"x":[1]}`
	if text == "{}" {
		return "{" + field + "}"
	}
	return strings.NewReplacer(`{"multifd`, `{"multifd`, `{"`, "{"+field+`,"`).Replace(text)
}

func TestGoldenMessages(t *testing.T) {
	for _, m := range goldenMessages {
		if got, _ := json.Marshal(m.value); string(got) != m.json {
			t.Errorf("got %s, want %s", got, m.json)
		}
		if message, ok := m.value.(rdmaproto.Message); ok != (m.typ != "") || ok && message.Type() != m.typ {
			t.Errorf("%T does not have the type %q", m.value, m.typ)
		}
		for _, text := range []string{m.json, withFuture(m.json)} {
			got := reflect.New(reflect.TypeOf(m.value))
			if err := json.Unmarshal([]byte(text), got.Interface()); err != nil || !reflect.DeepEqual(got.Elem().Interface(), m.value) {
				t.Errorf("%s is read as %+v, %v", text, got, err)
			}
		}
	}
}

func TestGoldenEnvelopes(t *testing.T) {
	for text, e := range map[string]rdmaproto.Envelope{
		`{"type":"ping","id":7,"body":{}}`: {Type: "ping", ID: 7, Body: []byte("{}")},
		`{"type":"done"}`:                  {Type: "done"},
	} {
		if got, err := e.Append(nil); err != nil || !bytes.Equal(got, prefixed(text)) {
			t.Errorf("got %q, %v, want %s", got, err, text)
		}
		for _, wire := range [][]byte{prefixed(text), prefixed(withFuture(text))} {
			if got, size, err := rdmaproto.CutEnvelope(append(wire, "next"...)); err != nil || size != len(wire) || !reflect.DeepEqual(got, e) {
				t.Errorf("%q is read as %+v, of %d bytes, %v", wire, got, size, err)
			}
		}
	}
}

func checkGreeting[T rdmaproto.Hello | rdmaproto.Welcome](t *testing.T, value T, text string) {
	var wire bytes.Buffer
	if err := rdmaproto.WriteGreeting(&wire, value); err != nil || !bytes.Equal(wire.Bytes(), greeting(text)) {
		t.Errorf("got %q, %v, want %s", &wire, err, text)
	}
	for _, text := range []string{text, withFuture(text)} {
		wire := bytes.NewBuffer(append(greeting(text), "next"...))
		if got, err := rdmaproto.ReadGreeting[T](wire); err != nil || !reflect.DeepEqual(got, value) || wire.String() != "next" {
			t.Errorf("%s is read as %+v, %v, and leaves %q", text, got, err, wire)
		}
	}
}

func TestGoldenGreetings(t *testing.T) {
	checkGreeting(t, rdmaproto.Hello{
		Offer: rdmaproto.NewOffer(),
		Join:  []byte{1, 2}, Nonce: []byte{3}, Attempt: 4, Check: true, ID: "abc", Host: "hosta", GuestUUID: "u", Transport: "auto", ResumeTimeoutMS: 30000,
		Pinning: rdmaproto.Pinning{Registration: "chunk", ChunkSize: 65536, MaxPinned: new(uint64(0))},
	}, goldenHello)
	checkGreeting(t, rdmaproto.Welcome{
		Offer: rdmaproto.NewOffer(), Refusal: "no", Remedy: "wait", Busy: true, Host: "hostb", Session: []byte{1}, Secret: []byte{2},
		ResumeTimeoutMS: 1, Transport: "rdma", RDMA: []string{"[::1]:5"}, NoRDMA: "why", Managed: true, Held: true,
		Compress: "off", Verify: true, WholePages: true,
	}, goldenWelcome)
}

func TestGoldenGreetingsOfTheRedirect(t *testing.T) {
	const offer = `{"min_version":3,"max_version":3,`
	checkGreeting(t, rdmaproto.Hello{Offer: rdmaproto.NewOffer(), Ask: true, Listener: netip.MustParseAddrPort("[2001:db8::2]:49152"), Disks: true, Encrypt: true},
		offer+`"ask":true,"listener":"[2001:db8::2]:49152","disks":true,"encrypt":true}`)
	checkGreeting(t, rdmaproto.Welcome{Offer: rdmaproto.NewOffer(), Encrypt: true, DisksInClear: true}, offer+`"encrypt":true,"disks_in_clear":true}`)
	checkGreeting(t, rdmaproto.Welcome{Offer: rdmaproto.NewOffer(), Answer: &rdmaproto.Answer{
		Listener: rdmaproto.ListenerPlain, GuestUUID: "u", RequiresEncryption: true, Reason: "why", Remedy: "wait", Busy: true, DowntimeMS: new(int64(0)),
		Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.2")}, MigrationHost: "hostb", Room: 1, Draining: true, FreeMemory: 2, FreeHugeMemory: 3,
	}}, offer+`"answer":{"listener":"plain","guest_uuid":"u","requires_encryption":true,"reason":"why","remedy":"wait","busy":true,"downtime_ms":0,`+
		`"free_memory":2,"free_huge_memory":3,"addresses":["192.0.2.2"],"migration_host":"hostb","room":1,"draining":true}}`)
}

func TestGoldenJoin(t *testing.T) {
	want := rdmaproto.Join{Lane: 2, Attempt: 3, Session: [8]byte{1, 2, 3, 4, 5, 6, 7, 8}}
	if got := want.Sign(secret); !bytes.Equal(got, goldenJoin) {
		t.Errorf("got %x, want %x", got, goldenJoin)
	}
	got, err := rdmaproto.ParseJoin(append(bytes.Clone(goldenJoin), make([]byte, 16)...)) // rdma_cm pads it
	if err != nil || got.Lane != want.Lane || got.Attempt != want.Attempt || got.Session != want.Session || !got.SignedBy(secret) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestGoldenFrame(t *testing.T) {
	want := rdmaproto.Frame{Seq: 5, Ack: 4, Capped: true, HasChecksum: true, Checksum: 0xdeadbeef, Payload: []byte("hi\xff\x00\x01\x07"), Ops: []rdmaproto.Op{
		{Kind: rdmaproto.OpBytes, Length: 2, Offset: 9},
		{Kind: rdmaproto.OpEOF, Offset: 11},
		{Kind: rdmaproto.OpWritten, Block: 1, Length: 8192, Offset: 1 << 32},
		{Kind: rdmaproto.OpStaged, Block: 2, Length: 1, Offset: 4096},
		{Kind: rdmaproto.OpZero, Block: 3, Length: 1 << 30},
		{Kind: rdmaproto.OpDelta, Block: 4, Length: 3, Offset: 1024},
	}}
	if got := append(want.AppendHeader(nil), want.Payload...); !bytes.Equal(got, goldenFrame) {
		t.Errorf("got %x, want %x", got, goldenFrame)
	}
	future := bytes.Clone(goldenFrame)
	future[0], future[1], future[25] = 0xff, 0xff, 0xff // the bits that are free
	for _, message := range [][]byte{goldenFrame, future} {
		var got rdmaproto.Frame
		want.Busy = message[1]
		if err := got.Decode(message); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v", got, err)
		}
	}
}
