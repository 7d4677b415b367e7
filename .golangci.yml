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
    # Imports point one way: cmd, the pipelines, the public packages, the fabrics, cgo.
    depguard:
      rules:
        public:
          files: ["**/stream/*.go", "**/ramblocks/*.go", "**/rdmaproto/*.go", "**/qmp/*.go", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/ram/fault
            - github.com/qrdma/qrdma-proxy/stream
          deny:
            - pkg: github.com/qrdma/qrdma-proxy
              desc: a public package knows nothing of the pipelines
        stream:
          files: ["**/stream/*.go", "!$test"]
          deny:
            - pkg: net
              desc: the parser knows no socket
        fabric:
          files: ["**/internal/fabric/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/qrdma/qrdma-proxy/internal/fabric
            - github.com/qrdma/qrdma-proxy/internal/ram/fault
            - github.com/qrdma/qrdma-proxy/internal/ram
            - github.com/qrdma/qrdma-proxy/internal/fabric/memlock
            - github.com/qrdma/qrdma-proxy/internal/notify
            - github.com/qrdma/qrdma-proxy/internal/fabric/numa
            - github.com/qrdma/qrdma-proxy/internal/fabric/verbs
          deny:
            - pkg: github.com/qrdma/qrdma-proxy
              desc: a fabric knows nothing of the layers above it
        verbs:
          files: ["**/internal/fabric/verbs/*.go"]
          deny:
            - pkg: github.com/qrdma/qrdma-proxy
              desc: the cgo layer is the lowest
        cgo:
          files: ["!**/internal/fabric/verbs/*.go", "!**/internal/fabric/rdma/*.go", "!$test"]
          deny:
            - pkg: C
              desc: all cgo is in internal/fabric/verbs
            - pkg: github.com/qrdma/qrdma-proxy/internal/fabric/verbs
              desc: only the RDMA fabric calls verbs
