// Package descriptor reaches the file descriptor of a connection, for what package net has no method for.
package descriptor

import "syscall"

// Use calls do with the descriptor, which stays open meanwhile. It does nothing if conn
// is closed or has none, as a connection in memory.
func Use(conn any, do func(fd int)) {
	if socket, ok := conn.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { do(int(fd)) })
		}
	}
}
