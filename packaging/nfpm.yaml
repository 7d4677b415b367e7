# Read by packaging/build, which sets the variables and gathers the files.
name: qrdma-proxy
version: ${VERSION}
release: ${RELEASE}
arch: ${ARCH}
section: admin
priority: optional
maintainer: The qrdma-proxy maintainers <root@localhost>
license: Apache-2.0
description: |
  Live migration of stock QEMU guests over RDMA
  A sidecar that takes QEMU's ordinary migration stream, and writes the RAM
  pages straight into the destination QEMU's memory. It works with
  libvirt or QMP, and over TCP where there is no RDMA.

overrides:
  deb:
    depends: ["libc6 (>= ${GLIBC})", libibverbs1 (>= 28), librdmacm1, libzstd1 (>= 1.4)]
    recommends: [ibverbs-providers]
    suggests: [libvirt-daemon-system, qemu-system-x86]
  rpm:
    depends: ["libc.so.6(GLIBC_${GLIBC})(64bit)", libibverbs.so.1()(64bit), librdmacm.so.1()(64bit), libzstd.so.1()(64bit)]

scripts:
  postinstall: packaging/reload-units
  preremove: packaging/stop-service
  postremove: packaging/reload-units

contents:
  - {src: qrdma-proxy, dst: /usr/bin/qrdma-proxy}
  - {dst: /etc/qrdma, type: dir}
  - {src: configs/qrdma.yaml, dst: /etc/qrdma/qrdma.yaml, type: config|noreplace}
  - {src: configs/qrdma-proxy.service, dst: /usr/lib/systemd/system/qrdma-proxy.service}
  - {src: configs/qrdma-guard.service, dst: /usr/lib/systemd/system/qrdma-guard.service}
  - {src: configs, dst: /usr/share/qrdma-proxy, type: tree}
  - {src: man/*, dst: /usr/share/man/man1/}
  - {src: doc, dst: /usr/share/doc/qrdma-proxy, type: tree}
  - {src: ../../qrdma-proxy, dst: /usr/share/doc/qrdma-proxy/configs, type: symlink}
  - {src: LICENSE, dst: /usr/share/doc/qrdma-proxy/copyright, packager: deb}
  - {src: LICENSE, dst: /usr/share/licenses/qrdma-proxy/LICENSE, type: license, packager: rpm}
  - {src: completion.bash, dst: /usr/share/bash-completion/completions/qrdma-proxy}
  - {src: completion.fish, dst: /usr/share/fish/vendor_completions.d/qrdma-proxy.fish}
  - {src: completion.zsh, dst: /usr/share/zsh/vendor-completions/_qrdma-proxy, packager: deb}
  - {src: completion.zsh, dst: /usr/share/zsh/site-functions/_qrdma-proxy, packager: rpm}
