# Settings of `qrdma-proxy serve`, read from /etc/qrdma/qrdma.yaml.
#
# A flag (--transport tcp) overrides a variable (QRDMA_TRANSPORT=tcp), which overrides
# this file. `systemctl reload qrdma-proxy` applies changes to the migrations to come;
# platform, listen, socket-dir, state-dir, libvirt-run-dir and metrics-listen need a restart.
#
# A line such as "#verify: false" shows the default, unless the text above it says
# "for example".

# --- Hosts ---

# Who owns the guests: libvirt, proxmox, or qemu for Ganeti and plain QEMUs. auto finds
# Proxmox VE and Ganeti, and otherwise takes libvirt. On Proxmox VE, the defaults of name,
# listen, peers and tls-dir come from the cluster.
#platform: auto

# What the peers call this host. The default is the short host name; for example:
#name: hosta

# Where peers connect. It must cover each address that migrations go to.
#listen: "[::]:49300"

# The hosts to migrate to and from. The list may include this host, so one file serves a
# cluster. A peer's certificate must have the host of its address, which defaults to
# NAME:49300. Only migrate, evacuate, restore and doctor use libvirt-uri. There are none
# by default; for example:
#peers:
#  - name: hosta
#  - name: hostb
#    address: hostb.example.org:49300
#    libvirt-uri: qemu+tls://hostb.example.org/system

# Carry the platform's migrations to the peers, whoever starts them. With require-encryption,
# also refuse those that would cross in the clear, even while the daemon is down.
# Without this, a migration goes past the daemon unless it names the daemon's sockets:
# --migrateuri unix:///run/qrdma/PEER/sock --disks-uri unix:///run/qrdma/PEER/disks
#redirect: false

# The migration ports. The default is the range in /etc/libvirt/qemu.conf, read at each
# start and reload; 60000-60049 for proxmox; and 8102 for qemu. It is set like this,
# for example:
#redirect-ports: 50000-50063

# --- Security ---

# The certificates, laid out as QEMU's. `qrdma-proxy certs` makes them.
#tls-dir: /etc/qrdma/pki

# No certificates: whoever reaches the port can fill a QEMU that waits for a guest.
#insecure: false

# Take guests only from sources whose certificate has one of these names. The default
# is the hosts in peers. With "*", or with no peers, any certificate of the CA will do;
# for example:
#allowed-peers: [hostb, "*.example.org"]

# A guest is encrypted, on RDMA too, or it stays. false on both hosts trusts the network:
# the NIC then writes guest memory in place, and a migration that the daemon cannot
# carry is left to plain QEMU. With insecure, the default is false.
#require-encryption: true

# --- The link ---

# auto takes RDMA where it connects, and else TCP. rdma turns to TCP only if a
# connection breaks in the switchover, and tcp never tries RDMA.
#transport: auto

# How long a broken link may take to come back. 0 fails the migration at once.
# Left unset, it is 5 minutes, and less where the peer is gone or the guest would
# suffer. A value that is set here or on the peer holds as it is, for example:
#resume-timeout: 30s

# Check each batch of pages in the destination's memory, at the cost of CPU time.
#verify: false

# The most migrations at once, both directions together. More wait their turn.
#max-migrations: 16

# Raise the downtime limit of a guest that does not converge, as far as it needs and no
# further than this, whoever has started the migration. It is off by default; for example:
#max-downtime: 2s

# A cap on the wire, each way, which all migrations share equally. A reload changes it
# for those under way too. There is none by default; for example:
#max-bandwidth: 400Mbit

# auto compresses pages while the link is the limit, with idle CPU time or else up to a
# third of the CPUs. fast and strong always do, and off never does. Either side's off wins.
#compress: auto

# A migration's memory for digests, by which only the changed parts of a page are sent
# again. 0 sends whole pages. The default is 1/32 of the guest, at most 1 GiB; for example:
#delta-memory: 4G

# The IP type of service of RDMA and TCP: the DSCP of the traffic class, times 4.
#tos: 0

# --- RDMA ---

# The devices, or the local addresses, to use: one link each. The default is
# the network that QEMU dialled, if that has a device; for example:
#device: [mlx5_0, mlx5_1]
#rdma-address: [192.0.2.1, 198.51.100.1]

# Each incoming migration listens for RDMA on one of these ports.
#rdma-ports: 49301-49555

# How to wait for completions: auto, event or poll.
#completion: auto

# Keep the NIC from reordering its accesses to memory. `doctor --peer` shows which is faster.
#strict-ordering: false

# The most memory for a migration's pages on their way. Within it, the proxy takes what
# the link's rate and round trip need. The default is 256 MiB; for example:
#max-window: 1G

# How the destination registers guest memory on a trusted network: auto, whole, chunk,
# odp or staged.
#registration: auto

# The size of one registration, and the most guest memory that is pinned at a time.
# By default they follow the guest's size and the locked-memory limit; for example:
#chunk-size: 64M
#max-pinned: 16G

# --- Local sockets ---

# It must be the same on all hosts. The systemd unit and the AppArmor and SELinux
# rules know only the default.
#socket-dir: /run/qrdma

# Who may start a migration. The default owner is QEMU's user; for example:
#socket-owner: libvirt-qemu:kvm

#socket-mode: 0600

# The default is virtqemud's socket, or else libvirtd's; for example:
#libvirt-socket: /run/libvirt/libvirt-sock

# Where libvirt keeps its QEMUs' pid and status files.
#libvirt-run-dir: /run/libvirt/qemu

# --- History, logs and metrics ---

# Where the history, the cordon and the record of evacuated guests are kept. The default
# is the unit's StateDirectory; for example:
#state-dir: /var/lib/qrdma

# debug, info, warn or error.
#log-level: info

# text or json.
#log-format: text

# Prometheus metrics, without authentication. They are off by default; for example:
#metrics-listen: 127.0.0.1:9493
