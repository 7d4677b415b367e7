// Package stream splits QEMU's migration stream into RAM pages and the rest,
// and re-encodes the rest so that a destination QEMU can load it without them.
// It reads the streams of QEMU 7.2 to 11.1.
//
// The parsers work in place on the caller's buffer and allocate nothing per
// page. They do no I/O: given too few bytes they return [ErrShort], and the
// caller tries again with more. No record is longer than [MaxRecord].
//
// A [Parser] never guesses. At anything it does not know it returns an [Opaque]
// record, and from there the stream can only be passed on as it is.
package stream
