# Every key of release 1.0.0. Users keep such files: never change this one.
name: hosta
tls-dir: /etc/pki/qemu
insecure: false
allowed-peers: [hostb, "*.example.org"]
require-encryption: true
transport: tcp
resume-timeout: 1m30s
verify: true
registration: chunk
chunk-size: 64M
max-pinned: 1.5GiB
device: [mlx5_0, mlx5_1]
rdma-address:
  - 192.0.2.1
  - 2001:db8::1
rdma-ports: 50000-50010
tos: 104
completion: poll
log-level: debug
log-format: json
json: true
listen: "[::]:49301"
peer: hostb
qmp: /run/vm1.qmp
from: unix:/run/from.sock
to: tcp:127.0.0.1:4444
channels: 4
peers:
  - name: hosta
  - name: hostb
    address: hostb.example.org:49302
    libvirt-uri: qemu+tls://hostb.example.org/system
  - hostc=192.0.2.3
socket-dir: /run/migration
socket-owner: qemu:kvm
socket-mode: 0660
max-migrations: 8
metrics-listen: 127.0.0.1:9493
libvirt-socket: /run/libvirt/libvirt-sock
libvirt-run-dir: /var/run/libvirt/qemu
watch: true
destination-uri: qemu+ssh://hostb/system
auto-converge: true
persistent: true
undefine-source: true
