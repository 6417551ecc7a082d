# Alert rules for slotup's metrics; docs/metrics.md explains them.
groups:
  - name: slotup
    rules:
      - alert: SlotupRolloutHalted
        # A node that does not work keeps trying, and hides its reason meanwhile.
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
          description: "`kubectl get osup -A -o wide` has the words of the gate that failed."

      - alert: SlotupNodeStuck
        expr: slotup_phase{phase=~"Downloading|Writing|Verifying|Draining|Rebooting|Confirming|Upgrading"} == 1
        for: 1h
        labels: {severity: warning, by: phase}
        annotations:
          summary: "{{ $labels.instance }} has been {{ $labels.phase }} for an hour"

      - alert: SlotupNodeStuck
        # Each new try hides the reason for a while. The ones left out are no faults of
        # this node, or have an alert of their own.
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
        # No slotup runs, so the file stands still and the soak never ends.
        expr: slotup_phase{phase="Soaking"} == 1 and ignoring (phase) changes(slotup_phase_duration_seconds[30m]) == 0
        for: 30m
        labels: {severity: warning, by: silence}
        annotations:
          summary: "{{ $labels.instance }} is soaking, and nothing checks it"

      - alert: SlotupNodeLost
        # A drain and a reboot may fall between two scrapes, so waiting counts too.
        expr: >-
          last_over_time(slotup_phase{phase!~"Completed|Skipped|Failed"}[7d]) == 1
          unless slotup_phase
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} was {{ $labels.phase }}, and has been silent since"
