version: "2"

formatters:
  enable: [gofmt]

linters:
  enable: [depguard, errorlint, misspell, unconvert]
  exclusions:
    presets: [std-error-handling]
  settings:
    misspell:
      mode: restricted
    # Imports point down the list of packages in docs/architecture.md.
    depguard:
      rules:
        product:
          files: ["!**/tests/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/tests, desc: only tests import what is under tests}
        daemon:
          files: ["**/internal/daemon/**", "**/internal/config/**", "**/internal/certs/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal/command, desc: the commands are on top}
        platform:
          files: ["**/internal/platform/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/config
            - github.com/qrdma/qrdma-proxy/internal/host
            - github.com/qrdma/qrdma-proxy/internal/intake
            - github.com/qrdma/qrdma-proxy/internal/notify
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal, desc: a platform knows its guests and nothing of the peers}
        settings:
          files: ["**/internal/config/**", "**/internal/certs/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal/daemon, desc: settings know nothing of what uses them}
            - {pkg: github.com/qrdma/qrdma-proxy/internal/source, desc: settings know nothing of what uses them}
            - {pkg: github.com/qrdma/qrdma-proxy/internal/dest, desc: settings know nothing of what uses them}
        pipelines:
          files: ["**/internal/source/**", "**/internal/dest/**", "**/internal/tunnel/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/host
            - github.com/qrdma/qrdma-proxy/internal/intake
            - github.com/qrdma/qrdma-proxy/internal/report
            - github.com/qrdma/qrdma-proxy/internal/session
            - github.com/qrdma/qrdma-proxy/internal/lane
            - github.com/qrdma/qrdma-proxy/internal/placement
            - github.com/qrdma/qrdma-proxy/internal/handover
            - github.com/qrdma/qrdma-proxy/internal/flow
            - github.com/qrdma/qrdma-proxy/internal/shrink
            - github.com/qrdma/qrdma-proxy/internal/ram
            - github.com/qrdma/qrdma-proxy/internal/notify
            - github.com/qrdma/qrdma-proxy/internal/descriptor
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal, desc: a pipeline knows neither the other nor who runs it}
        host:
          files: ["**/internal/host/**", "**/internal/intake/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/advice
            - github.com/qrdma/qrdma-proxy/internal/descriptor
            - github.com/qrdma/qrdma-proxy/internal/host/
            - github.com/qrdma/qrdma-proxy/internal/intake
            - github.com/qrdma/qrdma-proxy/internal/handover
            - github.com/qrdma/qrdma-proxy/internal/notify
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal, desc: a host knows QEMU and nothing of the peer's link}
        report:
          files: ["**/internal/report/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/session
            - github.com/qrdma/qrdma-proxy/internal/handover
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal, desc: a report only reads}
        session:
          files: ["**/internal/session/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/advice
            - github.com/qrdma/qrdma-proxy/internal/descriptor
            - github.com/qrdma/qrdma-proxy/internal/lane
            - github.com/qrdma/qrdma-proxy/internal/handover
            - github.com/qrdma/qrdma-proxy/internal/fabric
            - github.com/qrdma/qrdma-proxy/internal/notify
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal, desc: a session knows nothing of QEMU}
        lane:
          files: ["**/internal/lane/**", "**/internal/placement/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/fabric
            - github.com/qrdma/qrdma-proxy/internal/flow
            - github.com/qrdma/qrdma-proxy/internal/notify
            - github.com/qrdma/qrdma-proxy/internal/shrink
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal, desc: these know only the fabric and how to shrink pages}
        fabric:
          files: ["**/internal/fabric/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/descriptor
            - github.com/qrdma/qrdma-proxy/internal/fabric
            - github.com/qrdma/qrdma-proxy/internal/gcm
            - github.com/qrdma/qrdma-proxy/internal/notify
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal, desc: a fabric knows nothing of the layers above it}
        leaves:
          files: ["**/internal/advice/**", "**/internal/descriptor/**", "**/internal/handover/**", "**/internal/notify/**", "**/internal/shrink/**", "**/internal/gcm/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/gcm
            - github.com/qrdma/qrdma-proxy/internal/notify
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal, desc: these are the lowest}
        ram:
          files: ["**/internal/ram/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/host/proc
            - github.com/qrdma/qrdma-proxy/internal/ram/fault
            - github.com/qrdma/qrdma-proxy/internal/notify
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy/internal, desc: a store knows QEMU's process and nothing else}
        machines:
          files: ["**/internal/handover/*.go", "!**/loop.go", "!$test"]
          list-mode: lax
          deny:
            - {pkg: context, desc: "a machine has no I/O, locks or clock"}
            - {pkg: io, desc: "a machine has no I/O, locks or clock"}
            - {pkg: net, desc: "a machine has no I/O, locks or clock"}
            - {pkg: os, desc: "a machine has no I/O, locks or clock"}
            - {pkg: sync, desc: "a machine has no I/O, locks or clock"}
            - {pkg: time, desc: "a machine has no I/O, locks or clock"}
            - {pkg: github.com/qrdma/qrdma-proxy, desc: "a machine has no I/O, locks or clock"}
        flow:
          files: ["**/internal/flow/*.go", "!$test"]
          list-mode: strict
          allow: [cmp, math, time]
        public:
          files: ["**/stream/*.go", "**/ramblocks/*.go", "**/rdmaproto/*.go", "**/qmp/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/ram/fault
            - github.com/qrdma/qrdma-proxy/stream
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy, desc: a public package knows nothing of the pipelines}
        stream:
          files: ["**/stream/*.go", "!$test"]
          list-mode: lax
          deny:
            - {pkg: net, desc: the parser knows no socket}
        verbs:
          files: ["**/internal/fabric/verbs/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/fabric/memlock
            - github.com/qrdma/qrdma-proxy/internal/fabric/numa
          deny:
            - {pkg: github.com/qrdma/qrdma-proxy, desc: the cgo layer is the lowest}
        cgo:
          files: ["!**/internal/fabric/verbs/*.go", "!**/internal/fabric/rdma/*.go", "!**/internal/gcm/*.go", "!**/tests/internal/nic/*.go", "!$test"]
          list-mode: lax
          deny:
            - {pkg: C, desc: all cgo is in internal/fabric/verbs and internal/gcm}
            - {pkg: github.com/qrdma/qrdma-proxy/internal/fabric/verbs, desc: only the RDMA fabric calls verbs}
