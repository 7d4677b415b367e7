// Package ramblocks finds, proves and maps the shared RAM blocks of a QEMU that
// is loading a migration.
//
// Names, sizes and order do not tell which file backs which block: every memfd
// has the same name. So [Probe] has QEMU load a page of random bytes into each
// block, and looks where they appear. It needs only QEMU's pid, and the right to
// read that process's /proc entries.
package ramblocks
