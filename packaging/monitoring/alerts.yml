# Prometheus alert rules for Tearless (docs/reference/monitoring.md). The first one needs the scrape
# job to be named tearless. Alerts name the service and its machine: send them only where you would
# tell both.
groups:
  - name: tearless
    rules:
      - alert: TearlessNotScraped
        expr: up{job="tearless"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Tearless on {{ $labels.instance }} does not answer."
          description: Check that the daemon runs, and that its torrc has a MetricsPort.

      - alert: TearlessOffline
        expr: tearless_network_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Tearless on {{ $labels.instance }} can reach no relay."
          description: Check the machine's connection, and any firewall, proxy or bridge.

      - alert: OnionServiceDown
        expr: tearless_hs_state{state="down"} == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.onion }} is down on {{ $labels.instance }}."
          description: The log and tearless status say why.

      - alert: OnionServiceDegraded
        expr: tearless_hs_problem{cause=~"network|introduction_points|directories|clients"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.onion }} has a problem with its {{ $labels.cause }}."
          description: The log and tearless status give the details.

      - alert: OnionBackendFailing
        expr: tearless_hs_failing_backends > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.onion }} cannot reach a backend."
          description: Start the server behind the port that tearless status names.

      - alert: OnionServiceFlooded
        expr: tearless_hs_problem{cause=~"load|link"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.onion }} gets more requests than it can serve."
          description: Run tearless top to see who still gets in.

      - alert: OnionServiceAtLimit
        expr: tearless_hs_limit == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.onion }} is held back by its {{ $labels.limit }}."
          description: tearless status names the one thing to do about it.

      - alert: OnionPassHoldersDropped
        expr: rate(tearless_hs_lost_total{lane="pass", reason="dropped"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.onion }} drops requests that have a pass."
          description: Someone may be spending a hoard. Run tearless pass rotate twice to void it, with all other passes.

      - alert: OnionPassCapNearlyUsed
        expr: tearless_hs_passes_issued_this_hour / tearless_hs_passes_hourly_cap > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.onion }} has issued nearly all of this hour's passes."
          description: If visitors have not grown in step, someone is hoarding. Otherwise raise HiddenServiceOnionPassPerHour.

      - alert: OnionDescriptorOverwritten
        expr: increase(tearless_hs_descriptor_repairs_total[1h]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The descriptor of {{ $labels.onion }} keeps being lost or overwritten."
          description: Look for another machine that has its key. The log says which of the two it is.

      - alert: OnionDelegationEnding
        expr: tearless_hs_problem{cause="delegation"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The delegation of {{ $labels.onion }} needs renewing."
          description: Run tearless key delegate on the machine that has the identity key.

      - alert: OnionClusterStoreDown
        expr: tearless_hs_cluster_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the store of {{ $labels.onion }}."
          description: The log and tearless status say why.

      - alert: OnionClusterMachineOut
        expr: tearless_hs_cluster_members - tearless_hs_cluster_serving_members > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Not every machine of {{ $labels.onion }} takes visitors."
          description: tearless status shows each machine's health.
