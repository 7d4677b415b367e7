# Prometheus alert rules for qrdma-proxy. Name this file in rule_files, and scrape each
# host's metrics-listen in a job called qrdma-proxy.
groups:
  - name: qrdma-proxy
    rules:
      - alert: QrdmaDaemonDown
        # A host that was cordoned when it was last seen is down for its maintenance.
        expr: up{job="qrdma-proxy"} == 0 unless on (instance) last_over_time(qrdma_cordoned[4h]) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} does not answer, so no guest can leave or arrive"
          description: "See `journalctl -u qrdma-proxy` there."

      - alert: QrdmaOutcomeUnknown
        expr: increase(qrdma_migrations_total{result="unknown"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A migration on {{ $labels.instance }} has ended with its guest on either host"
          description: "`qrdma-proxy status` names the domain. Run `virsh domstate --reason` for it on both hosts."

      - alert: QrdmaMigrationBypassed
        expr: increase(qrdma_migrations_total{result="bypassed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A migration has gone past the daemon on {{ $labels.instance }}"
          description: "`qrdma-proxy status` gives the cause, and says whether it was encrypted."

      - alert: QrdmaMigrationsFailing
        expr: sum without (result) (increase(qrdma_migrations_total{role="source", result=~"failed|refused"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Migrations from {{ $labels.instance }} keep failing or being refused"
          description: "`qrdma-proxy status` gives each cause and its remedy."

      - alert: QrdmaLinkDown
        expr: qrdma_migration_outage_seconds{role="source"} > 20
        labels: {severity: critical}
        annotations:
          summary: "The link of {{ $labels.domain }}'s migration from {{ $labels.instance }} is down"
          description: "Mend the link. In postcopy, the guest stands still until it is back."

      - alert: QrdmaNotConverging
        expr: avg_over_time(qrdma_migration_converging{role="source"}[2m]) < 0.5 and qrdma_migration_converging
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The migration of {{ $labels.domain }} from {{ $labels.instance }} does not converge"
          description: "`qrdma-proxy status` says what downtime it needs. max-downtime lets the daemon allow that."

      - alert: QrdmaMigrationsWaiting
        expr: qrdma_migrations_waiting > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Migrations from {{ $labels.instance }} have been waiting their turn for 30 minutes"
          description: "`qrdma-proxy status` names the host that is at its max-migrations."

      - alert: QrdmaPeerDown
        # One alert stands for all the hosts that miss a peer. The wait outlasts a reboot.
        expr: count by (peer) (qrdma_peer_up == 0)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} hosts do not reach the daemon of {{ $labels.peer }}"
          description: "Run `qrdma-proxy doctor --peer {{ $labels.peer }}` on one of them."

      - alert: QrdmaRedirectBlocked
        expr: count without (peer) (qrdma_peer_redirected == 0 and qrdma_peer_up == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The firewall of {{ $labels.instance }} keeps migrations from its daemon"
          description: "`qrdma-proxy doctor` there names the rule to add."

      - alert: QrdmaCertificateExpiresSoon
        expr: min without (certificate) (qrdma_certificate_expiry_timestamp_seconds) - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A certificate of {{ $labels.instance }}, or its CA, ends within 30 days"
          description: "`qrdma-proxy doctor` there says how to renew it. Reload the daemon afterwards."

      - alert: QrdmaCertificateExpiring
        expr: min without (certificate) (qrdma_certificate_expiry_timestamp_seconds) - time() < 3 * 86400
        labels: {severity: critical}
        annotations:
          summary: "A certificate of {{ $labels.instance }}, or its CA, ends within 3 days, and all migrations with it"
          description: "`qrdma-proxy doctor` there says how to renew it. Reload the daemon afterwards."

      - alert: QrdmaReloadFailed
        expr: qrdma_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} runs on old settings, and may not start again"
          description: "`qrdma-proxy doctor` there names the mistake. Mend it, and reload."

      - alert: QrdmaDrainingLong
        expr: qrdma_draining == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} has been shutting down for 10 minutes, and systemd ends it after 15"
          description: "`qrdma-proxy status` shows the migrations that it waits for."

      - alert: QrdmaCordonedLong
        expr: qrdma_cordoned == 1
        for: 24h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been cordoned for a day"
          description: "If its maintenance is over, run `qrdma-proxy restore` there."
