// Package verbs is the project's only cgo: a thin layer on librdmacm and
// libibverbs. A batch costs one call, C holds no Go pointer, and every wait is
// on Go's poller. Without cgo the package is empty.
package verbs
