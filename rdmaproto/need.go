package rdmaproto

// MaxNeeds bounds those of one [Hello].
const MaxNeeds = 512

// NeedKind is a kind of thing that a domain needs of its host.
type NeedKind string

// The kinds. A file may be a device or a folder too, and a volume's name is POOL/VOLUME.
const (
	NeedFile      NeedKind = "file"
	NeedVolume    NeedKind = "volume"
	NeedNetwork   NeedKind = "network"
	NeedInterface NeedKind = "interface"
	NeedFilter    NeedKind = "network filter"
	NeedSecret    NeedKind = "secret"
)

// Need is one such thing.
type Need struct {
	Kind NeedKind `json:"kind"`
	Name string   `json:"name"`
}

// SharedStorage is the Storage of a [Supply] on a file system that other hosts may mount too.
const SharedStorage = "shared"

// Supply is what a host has of a [Need]. It is zero where the host cannot tell.
type Supply struct {
	Missing bool `json:"missing,omitempty"`
	// Creatable means that libvirt can make the missing image, since its place is in an active pool.
	Creatable bool `json:"creatable,omitempty"`
	// Size is that of a regular file, and VirtualSize that of the disk in it, if it is a qcow2 image.
	Size        uint64 `json:"size,omitempty"`
	VirtualSize uint64 `json:"virtual_size,omitempty"`
	// Storage names the file system or the device among all hosts, and Inode the file in it.
	Storage string `json:"storage,omitempty"`
	Inode   uint64 `json:"inode,omitempty"`
}

// IsSame says whether two hosts are known to have the very same file or device. A host that
// exports a file system has it as a local one, under the same inodes.
func (s Supply) IsSame(other Supply) bool {
	known := s.Storage != "" && other.Storage != ""
	return known && s.Inode == other.Inode && (s.Storage == other.Storage || s.Storage == SharedStorage || other.Storage == SharedStorage)
}

// IsOther says whether two hosts are known to have a file or device of their own each.
func (s Supply) IsOther(other Supply) bool {
	isLocal := func(storage string) bool { return storage != "" && storage != SharedStorage }
	return isLocal(s.Storage) && isLocal(other.Storage) && !s.IsSame(other)
}
