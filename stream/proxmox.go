package stream

// Proxmox's QEMU tells the state of its backups in a section that starts and never goes on.
// The body is a length and that many bytes, and is parsed only to find where it ends.
const (
	backupStateName    = "pbs-state"
	backupStateVersion = 1
)

func (p *Parser) backupState(c *cursor) Record {
	length := c.u64()
	if c.short {
		return Record{}
	}
	p.passOver(length, atFooter)
	return Record{Kind: Framing}
}
