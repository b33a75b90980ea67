# For `promtool test rules`. In the tenth minute, a fault begins on the machine `bad` and stays. The
# machine `good` has it only briefly, or only nearly, and must never be named.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="good", job="tearless"}', values: 1x9 0x0 1x30}
      - {series: 'up{instance="bad", job="tearless"}', values: 1x9 0x30}
      - {series: 'tearless_network_up{instance="good"}', values: 1x9 0x0 1x30}
      - {series: 'tearless_network_up{instance="bad"}', values: 1x9 0x30}
      - {series: 'tearless_hs_state{instance="good", onion="site", state="down"}', values: 0x9 1x0 0x30}
      - {series: 'tearless_hs_state{instance="bad", onion="site", state="down"}', values: 0x9 1x30}
      - {series: 'tearless_hs_state{instance="good", onion="site", state="reachable"}', values: 1x9 0x0 1x30}
      - {series: 'tearless_hs_state{instance="bad", onion="site", state="reachable"}', values: 1x9 0x30}
      - {series: 'tearless_hs_problem{instance="good", onion="site", cause="directories"}', values: 0x9 1x0 0x30}
      - {series: 'tearless_hs_problem{instance="bad", onion="site", cause="directories"}', values: 0x9 1x30}
      - {series: 'tearless_hs_failing_backends{instance="good", onion="site"}', values: 0x9 1x0 0x30}
      - {series: 'tearless_hs_failing_backends{instance="bad", onion="site"}', values: 0x9 1x30}
      - {series: 'tearless_hs_problem{instance="good", onion="site", cause="load"}', values: 0x9 1x0 0x30}
      - {series: 'tearless_hs_problem{instance="bad", onion="site", cause="load"}', values: 0x9 1x30}
      - {series: 'tearless_hs_limit{instance="good", onion="site", limit="cpu"}', values: 0x9 1x0 0x30}
      - {series: 'tearless_hs_limit{instance="bad", onion="site", limit="cpu"}', values: 0x9 1x30}
      - {series: 'tearless_hs_lost_total{instance="good", onion="site", lane="pass", reason="dropped"}', values: 0x9 5x30}
      - {series: 'tearless_hs_lost_total{instance="bad", onion="site", lane="pass", reason="dropped"}', values: 0x9 5+5x30}
      - {series: 'tearless_hs_lost_total{instance="good", onion="site", lane="work", reason="dropped"}', values: 0+900x40}
      - {series: 'tearless_hs_lost_total{instance="bad", onion="site", lane="work", reason="dropped"}', values: 0+900x40}
      - {series: 'tearless_hs_passes_issued_this_hour{instance="good", onion="site"}', values: 0x9 890x30}
      - {series: 'tearless_hs_passes_issued_this_hour{instance="bad", onion="site"}', values: 0x9 910x30}
      - {series: 'tearless_hs_passes_hourly_cap{instance="good", onion="site"}', values: 1000x40}
      - {series: 'tearless_hs_passes_hourly_cap{instance="bad", onion="site"}', values: 1000x40}
      - {series: 'tearless_hs_descriptor_repairs_total{instance="good", onion="site"}', values: 0x9 2x30}
      - {series: 'tearless_hs_descriptor_repairs_total{instance="bad", onion="site"}', values: 0x9 8x30}
      - {series: 'tearless_hs_problem{instance="good", onion="site", cause="delegation"}', values: 0x9 1x0 0x30}
      - {series: 'tearless_hs_problem{instance="bad", onion="site", cause="delegation"}', values: 0x9 1x30}
      - {series: 'tearless_hs_cluster_store_up{instance="good", onion="site"}', values: 1x9 0x0 1x30}
      - {series: 'tearless_hs_cluster_store_up{instance="bad", onion="site"}', values: 1x9 0x30}
      - {series: 'tearless_hs_cluster_members{instance="good", onion="site"}', values: 3x40}
      - {series: 'tearless_hs_cluster_members{instance="bad", onion="site"}', values: 3x40}
      - {series: 'tearless_hs_cluster_serving_members{instance="good", onion="site"}', values: 3x9 2x0 3x30}
      - {series: 'tearless_hs_cluster_serving_members{instance="bad", onion="site"}', values: 3x9 2x30}
    alert_rule_test:
      - {alertname: TearlessNotScraped, eval_time: 11m, exp_alerts: []}
      - alertname: TearlessNotScraped
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, job: tearless, severity: critical}
            exp_annotations:
              summary: Tearless on bad does not answer.
              description: Check that the daemon runs, and that its torrc has a MetricsPort.
      - {alertname: TearlessOffline, eval_time: 11m, exp_alerts: []}
      - alertname: TearlessOffline
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations:
              summary: Tearless on bad can reach no relay.
              description: Check the machine's connection, and any firewall, proxy or bridge.
      - {alertname: OnionServiceDown, eval_time: 12m, exp_alerts: []}
      - alertname: OnionServiceDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, state: down, severity: critical}
            exp_annotations:
              summary: site is down on bad.
              description: The log and tearless status say why.
      - {alertname: OnionServiceDegraded, eval_time: 24m, exp_alerts: []}
      - alertname: OnionServiceDegraded
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, cause: directories, severity: warning}
            exp_annotations:
              summary: site has a problem with its directories.
              description: The log and tearless status give the details.
      - {alertname: OnionBackendFailing, eval_time: 10m, exp_alerts: []}
      - alertname: OnionBackendFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, severity: warning}
            exp_annotations:
              summary: site cannot reach a backend.
              description: Start the server behind the port that tearless status names.
      - {alertname: OnionServiceFlooded, eval_time: 14m, exp_alerts: []}
      - alertname: OnionServiceFlooded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, cause: load, severity: warning}
            exp_annotations:
              summary: site gets more requests than it can serve.
              description: Run tearless top to see who still gets in.
      - {alertname: OnionServiceAtLimit, eval_time: 19m, exp_alerts: []}
      - alertname: OnionServiceAtLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, limit: cpu, severity: warning}
            exp_annotations:
              summary: site is held back by its cpu.
              description: tearless status names the one thing to do about it.
      - {alertname: OnionPassHoldersDropped, eval_time: 14m, exp_alerts: []}
      - alertname: OnionPassHoldersDropped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, lane: pass, reason: dropped, severity: critical}
            exp_annotations:
              summary: site drops requests that have a pass.
              description: Someone may be spending a hoard. Run tearless pass rotate twice to void it, with all other passes.
      - {alertname: OnionPassCapNearlyUsed, eval_time: 14m, exp_alerts: []}
      - alertname: OnionPassCapNearlyUsed
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, severity: warning}
            exp_annotations:
              summary: site has issued nearly all of this hour's passes.
              description: If visitors have not grown in step, someone is hoarding. Otherwise raise HiddenServiceOnionPassPerHour.
      - {alertname: OnionDescriptorOverwritten, eval_time: 14m, exp_alerts: []}
      - alertname: OnionDescriptorOverwritten
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, severity: warning}
            exp_annotations:
              summary: The descriptor of site keeps being lost or overwritten.
              description: Look for another machine that has its key. The log says which of the two it is.
      - {alertname: OnionDelegationEnding, eval_time: 14m, exp_alerts: []}
      - alertname: OnionDelegationEnding
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, cause: delegation, severity: critical}
            exp_annotations:
              summary: The delegation of site needs renewing.
              description: Run tearless key delegate on the machine that has the identity key.
      - {alertname: OnionClusterStoreDown, eval_time: 11m, exp_alerts: []}
      - alertname: OnionClusterStoreDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, severity: warning}
            exp_annotations:
              summary: bad cannot use the store of site.
              description: The log and tearless status say why.
      - {alertname: OnionClusterMachineOut, eval_time: 19m, exp_alerts: []}
      - alertname: OnionClusterMachineOut
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, onion: site, severity: warning}
            exp_annotations:
              summary: Not every machine of site takes visitors.
              description: tearless status shows each machine's health.
