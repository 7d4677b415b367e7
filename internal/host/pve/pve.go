// Package pve knows where a node of Proxmox VE keeps its VMs, its certificates and its cluster's members.
package pve

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const (
	// RunDir has the pid files and the sockets of the VMs.
	RunDir = "/run/qemu-server"
	// MigrationPorts are those of a migration in the mode insecure.
	MigrationPorts = "60000-60049"
	// DaemonPort is open within a cluster under Proxmox's firewall, and is never given to a migration.
	DaemonPort = "60050"
)

// Dir is where the cluster's file system is mounted. The folder is there before that. Only tests change it.
var Dir = "/etc/pve"

// IsHere says whether this host is a node.
func IsHere() bool {
	_, err := os.Stat(Dir)
	return err == nil
}

// Cluster is what the node knows of its cluster.
type Cluster struct {
	Name string `json:"nodename"`
	// Nodes is empty for a node that is alone. A node that has not been up yet has no address.
	Nodes map[string]struct {
		Address string `json:"ip"`
	} `json:"nodelist"`
}

// Members returns an empty cluster while its file system is not mounted.
func Members() (c Cluster, err error) {
	path := filepath.Join(Dir, ".members")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return c, nil
	} else if err == nil {
		err = json.Unmarshal(text, &c)
	}
	if err != nil {
		return c, fmt.Errorf("read the cluster's members from %s: %w", path, err)
	}
	return c, nil
}

// Certificate returns the files of the cluster's CA, and of a node's certificate and key.
func Certificate(node string) (ca, cert, key string) {
	return filepath.Join(Dir, "pve-root-ca.pem"), filepath.Join(Dir, "nodes", node, "pve-ssl.pem"), filepath.Join(Dir, "nodes", node, "pve-ssl.key")
}

// State returns a text that changes when a node joins or leaves, or this one's certificate is renewed.
// The file system tells of no change by itself.
func State() string {
	cluster, _ := Members()
	_, file, _ := Certificate(cluster.Name)
	cert, _ := os.ReadFile(file)
	return fmt.Sprint(cluster, string(cert))
}

// PID returns the process that a VM's pid file names, or 0. The VMID may be a peer's word.
func PID(id string) int {
	if _, err := strconv.ParseUint(id, 10, 32); err != nil {
		return 0
	}
	text, _ := os.ReadFile(filepath.Join(RunDir, id+".pid"))
	pid, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return pid
}

// MigrationSocket returns the path for a VM's memory or its disks in the mode secure, which is the same on both nodes.
func MigrationSocket(id string, disks bool) string {
	if disks {
		id += "_nbd"
	}
	return filepath.Join(RunDir, id+".migrate")
}
