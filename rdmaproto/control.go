package rdmaproto

// MaxChannels bounds a migration's connections: QEMU's 255 multifd channels, its
// main channel and postcopy's preempt channel.
const MaxChannels = 257

// A session's lanes are numbered so. The stream of channel c has lane 1 + c, and the
// pool's lanes, which carry the pages of all channels, count from FirstPoolLane.
const ControlLane, FirstPoolLane, MaxPoolLanes = 0, 512, 32

// Prepare is the first request. It readies the destination QEMU, and the reply is [Prepared].
type Prepare struct {
	// Capabilities and Parameters are QEMU's migration settings, as far as the
	// source knows them.
	Capabilities map[string]bool `json:"capabilities,omitempty"`
	Parameters   map[string]any  `json:"parameters,omitempty"`
	// BootID and Files let the destination tell that its RAM is not the source's.
	// FilesKnown is false if the source could not inspect its QEMU.
	BootID     string      `json:"boot_id,omitempty"`
	Files      []FileRange `json:"files,omitempty"`
	FilesKnown bool        `json:"files_known,omitempty"`
	// SwitchoverAck means that the source QEMU understands that message, and may be
	// set to wait for it.
	SwitchoverAck bool `json:"switchover_ack,omitempty"`
}

// Prepared gives the settings of a destination QEMU that the proxy has configured.
type Prepared struct {
	Capabilities map[string]bool `json:"capabilities,omitempty"`
	Parameters   map[string]any  `json:"parameters,omitempty"`
}

// FileRange is a shared mapping of the source QEMU.
type FileRange struct {
	Device uint64 `json:"device"`
	Inode  uint64 `json:"inode"`
	Offset uint64 `json:"offset"`
	Size   uint64 `json:"size"`
}

// Open requests a connection to the destination QEMU for each channel up to this one
// that has none. Channels count from 0, the main one, which is opened alone.
type Open struct {
	Channel int `json:"channel"`
	// ReturnPathUnreadable means that the destination QEMU's result cannot be read
	// off the return path, as under QEMU's own TLS.
	ReturnPathUnreadable bool `json:"return_path_unreadable,omitempty"`
	// Postcopy means that the migration may switch to postcopy.
	Postcopy bool `json:"postcopy,omitempty"`
}

// Blocks hands over the block list. The reply is a [Table].
type Blocks struct {
	PageSize int     `json:"page_size"`
	Blocks   []Block `json:"blocks"`
	// Record is the list as QEMU encoded it, for the destination to pass on.
	Record []byte `json:"record"`
	// Relay, if set, says why no block may be placed directly.
	Relay string `json:"relay,omitempty"`
	// Fence, if set, lets the destination ask its QEMU how far it has loaded.
	Fence *Fence `json:"fence,omitempty"`
	// Postcopy means that RAM may come by postcopy after the seal.
	Postcopy bool `json:"postcopy,omitempty"`
}

// Fence says how to end the RAM section that holds the block list, and to open it again.
type Fence struct {
	Section uint32 `json:"section"`
	// Sync means that the end of the section takes a SYNC from each multifd channel.
	Sync bool `json:"sync,omitempty"`
}

// Placement says who writes a block's pages.
type Placement string

// The placements.
const (
	Pinned Placement = "pinned" // the NIC, into pinned memory
	ODP    Placement = "odp"    // the NIC, with on-demand paging
	Staged Placement = "staged" // the destination proxy
	Relay  Placement = "relay"  // the destination QEMU
)

// Block is a RAM block. A request has its Name and Size only.
type Block struct {
	Name      string    `json:"name"`
	Size      uint64    `json:"size"`
	Placement Placement `json:"placement,omitempty"`
	Reason    string    `json:"reason,omitempty"`
	// ChunkSize is the unit of registration, or 0 if there is to be none.
	ChunkSize uint64 `json:"chunk_size,omitempty"`
	// Threshold is how much of a chunk must hold data, in the first pass, for it
	// to be worth registering. At 0, chunks are registered before any page.
	Threshold uint64 `json:"threshold,omitempty"`
	// Ahead is how many of the following chunks to register along with one.
	Ahead int `json:"ahead,omitempty"`
	// Grow is how many bytes may be registered ahead of a dense stream, in chunks of a higher order.
	Grow uint64 `json:"grow,omitempty"`
}

// Key reaches a chunk through the lanes of one domain.
type Key struct {
	Domain int    `json:"domain"`
	Key    uint32 `json:"key"`
	Addr   uint64 `json:"addr"`
}

// Table is the destination's view of the blocks, in the order of the request.
type Table struct {
	Blocks []Block `json:"blocks"`
	// MaxBytes and MaxChunks bound what is pinned at one time.
	MaxBytes  uint64 `json:"max_bytes"`
	MaxChunks int    `json:"max_chunks"`
	// MaxRequests is how many of [Register] may be out at once.
	MaxRequests int `json:"max_requests,omitempty"`
}

// MaxRegister bounds each list of a [Register].
const MaxRegister = 256

// MaxOrder bounds the order of a [Chunk].
const MaxOrder = 6

// Chunk is the Index-th ChunkSize<<Order bytes of a block.
type Chunk struct {
	Block int `json:"block"`
	Index int `json:"index"`
	// Order is 0 unless the block has Grow.
	Order int `json:"order,omitempty"`
}

// Register gives chunks back, and then asks for others. The reply is [Grants].
type Register struct {
	// Retire lists chunks whose WRITEs have all been acknowledged.
	Retire []Chunk `json:"retire,omitempty"`
	Want   []Chunk `json:"want,omitempty"`
}

// Grants has one entry for each wanted chunk, in order.
type Grants struct {
	Grants []Grant `json:"grants"`
}

// Grant answers the wish for one chunk. Without Keys, its pages are to be staged:
// for now if Placement is [Pinned], and for the whole block if it is [Staged].
type Grant struct {
	Placement Placement `json:"placement"`
	Keys      []Key     `json:"keys,omitempty"`
}

// Seal ends direct placement. The destination applies the last pages, revokes all
// keys, and replies [Sealed]. To revoke breaks the RDMA connections that could use a key.
type Seal struct {
	// Batches is how many the pool's lanes have been given in all.
	Batches uint64 `json:"batches,omitempty"`
	// Relay, if set, says why the blocks' remaining pages will be relayed.
	Relay string `json:"relay,omitempty"`
	// Commit means that what follows may complete the guest at the destination.
	Commit bool `json:"commit,omitempty"`
	// Postcopy means that what follows begins postcopy.
	Postcopy bool `json:"postcopy,omitempty"`
}

// Sealed gives each block's final placement.
type Sealed struct {
	Blocks     []Block `json:"blocks,omitempty"`
	PeakPinned uint64  `json:"peak_pinned,omitempty"`
}

// Progress is a notice of what only the source can see.
type Progress struct {
	Pass      int    `json:"pass,omitempty"`
	DirtyRate uint64 `json:"dirty_rate,omitempty"` // bytes a second
	// Outlook is as in the report, which docs/cli.md explains.
	Outlook *Outlook `json:"outlook,omitempty"`
	// Paused means that the guest is not to run after the migration.
	Paused bool `json:"paused,omitempty"`
	// Switchover means that the guest is stopped until the migration ends.
	Switchover bool `json:"switchover,omitempty"`
	// Postcopy means that the source QEMU has given the guest up, and will not resume it.
	Postcopy bool `json:"postcopy,omitempty"`
}

// Outlook is what the source expects of a migration.
type Outlook struct {
	TotalBytes     uint64  `json:"total_bytes,omitempty"`
	RemainingBytes *uint64 `json:"remaining_bytes,omitempty"`
	EtaMS          *int64  `json:"eta_ms,omitempty"`
	LimitedBy      string  `json:"limited_by,omitempty"`
	NotConverging  bool    `json:"not_converging,omitempty"`
	Advice         string  `json:"advice,omitempty"`

	DowntimeLimitMS  int64 `json:"downtime_limit_ms,omitempty"`
	DowntimeNeededMS int64 `json:"downtime_needed_ms,omitempty"`
	DowntimeRaised   bool  `json:"downtime_raised,omitempty"`
}

// Arrival asks the destination to confirm that its QEMU has loaded the main channel so far. It comes
// from a source whose QEMU has no return path, and which sends nothing more until it has the reply.
type Arrival struct {
	// After is the number of the last batch on the main channel's lane.
	After uint64 `json:"after"`
	// Last is the channel's next bytes, at most [MaxArrival]. They do not count in the lane's offsets.
	Last []byte `json:"last"`
}

// MaxArrival bounds the bytes of an [Arrival].
const MaxArrival = 64

// Finish says that the source QEMU has completed. The reply comes when the
// destination QEMU has too, and runs the guest unless Paused or told not to.
type Finish struct {
	Paused bool `json:"paused,omitempty"`
}

// Done is the source's last notice.
type Done struct {
	DowntimeMS *int64 `json:"downtime_ms,omitempty"`
}

// Ping is a notice that asks only for the acknowledgement of its batch.
type Ping struct{}

// Revoke asks a check to end all access, as a seal does. The reply is [Revoked].
type Revoke struct{}

// Revoked says whether any write has landed after that.
type Revoked struct {
	Landed bool `json:"landed,omitempty"`
}

// Failure is a notice that ends the session, from either side.
type Failure struct {
	Cause string `json:"cause"`
	// SourceKeepsGuest means that the sender knows that the destination has not
	// run the guest and will not.
	SourceKeepsGuest bool `json:"source_keeps_guest,omitempty"`
	// SourceDied means that the source QEMU is gone.
	SourceDied bool `json:"source_died,omitempty"`
}

// Type implements [Message].
func (Prepare) Type() string { return "prepare" }

// Type implements [Message].
func (Open) Type() string { return "open" }

// Type implements [Message].
func (Blocks) Type() string { return "blocks" }

// Type implements [Message].
func (Register) Type() string { return "register" }

// Type implements [Message].
func (Seal) Type() string { return "seal" }

// Type implements [Message].
func (Progress) Type() string { return "progress" }

// Type implements [Message].
func (Arrival) Type() string { return "arrival" }

// Type implements [Message].
func (Finish) Type() string { return "finish" }

// Type implements [Message].
func (Done) Type() string { return "done" }

// Type implements [Message].
func (Ping) Type() string { return "ping" }

// Type implements [Message].
func (Revoke) Type() string { return "revoke" }

// Type implements [Message].
func (Failure) Type() string { return "failure" }
