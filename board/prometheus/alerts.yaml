# Prometheus alert rules for slotup's metrics. Add this file to `rule_files`. docs/osupgrade.md
# explains the metrics.
groups:
  - name: slotup
    rules:
      - alert: SlotupRolloutHalted
        # A node that has failed keeps retrying, and reports no reason during a retry. The rule
        # therefore looks back over 15 minutes.
        expr: max_over_time(slotup_reason{reason=~"RolloutHalted|SoakFailed|Unhealthy|KubeadmFailed"}[15m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "The rollout is halted at {{ $labels.instance }}: {{ $labels.reason }}"
          description: "`kubectl get osupgrade` names the node and the cause."

      - alert: SlotupNodeRolledBack
        expr: slotup_reason{reason=~"RolledBack|BootloaderIgnored"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has gone back to its old image: {{ $labels.reason }}"
          description: "`kubectl get osup -A -o wide` shows the message of the gate that failed."

      - alert: SlotupNodeStuck
        expr: slotup_phase{phase=~"Downloading|Writing|Verifying|Draining|Rebooting|Confirming|Upgrading"} == 1
        for: 1h
        labels: {severity: warning, by: phase}
        annotations:
          summary: "{{ $labels.instance }} has been {{ $labels.phase }} for an hour"

      - alert: SlotupNodeStuck
        # A node reports no reason during a retry, so the rule looks back over 20 minutes. The first
        # list leaves out reasons that are not faults of this node. The second list leaves out
        # reasons that have an alert of their own.
        expr: >-
          max_over_time(slotup_reason{
            reason!~"AlreadyNewer|Held|NotSelected|Paused|Superseded|OutsideWindow|WaitingFor.*|VersionSkew",
            reason!~"RolloutHalted|SoakFailed|Unhealthy|KubeadmFailed|RolledBack|BootloaderIgnored"
          }[20m]) == 1
        for: 1h
        labels: {severity: warning, by: reason}
        annotations:
          summary: "{{ $labels.instance }} has not got past {{ $labels.reason }} for an hour"

      - alert: SlotupNodeStuck
        # If slotup is not running, the metrics file stops changing and the soak never ends.
        expr: slotup_phase{phase="Soaking"} == 1 and ignoring (phase) changes(slotup_phase_duration_seconds[30m]) == 0
        for: 30m
        labels: {severity: warning, by: silence}
        annotations:
          summary: "{{ $labels.instance }} is soaking, and nothing checks it"

      - alert: SlotupNodeLost
        # A node can drain and reboot between two scrapes, so this also covers a node that was still
        # waiting when it was last scraped.
        expr: >-
          last_over_time(slotup_phase{phase!~"Completed|Skipped|Failed"}[7d]) == 1
          unless slotup_phase
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} was {{ $labels.phase }}, and has been silent since"
