// Package qmp drives the two QEMUs of a migration over their QMP sockets.
//
// [Outgoing] starts and follows the source, and can put it back as it was.
// [Incoming] holds the destination paused until it is told that the source has
// completed, so that the guest never runs twice.
package qmp
