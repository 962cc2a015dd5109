# Prometheus alert rules for kvferry. The first group needs only the workers' /metrics, and the second the front end's.
# The thresholds are a starting point.
groups:
  - name: kvferry
    rules:
      - alert: KVFerryTransfersFail
        expr: |
          sum by (job, instance) (rate(kvferry_transfers_total{status="failed",error!="PeerCancelledError"}[5m]))
            / sum by (job, instance) (rate(kvferry_transfers_total[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the transfers of {{ $labels.instance }} fail"
          description: Its log names each one's cause. `kvferry doctor --peer` tries the path to a peer.

      - alert: KVFerryWrongBytes
        expr: |
          sum by (job, instance) (increase(kvferry_transfers_total{error="ChecksumError"}[15m]))
          > 0
        labels: {severity: critical}
        annotations:
          summary: "A cache arrived damaged at {{ $labels.instance }}"
          description: Its request failed. Suspect the link's hardware, or an engine that writes blocks which it has offered.

      - alert: KVFerryOffersWait
        expr: |
          max by (job, instance) (kvferry_oldest_offer_seconds)
          > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has held a request's blocks for {{ $value | humanizeDuration }}"
          description: Decode has no room for more requests, or they are lost between prefill and decode.

      - alert: KVFerryTransfersAreSlow
        expr: |
          sum by (job, instance) (rate(kvferry_slow_transfers_total{kind="receive"}[5m]))
            / sum by (job, instance) (rate(kvferry_transfers_total{kind="receive"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the receives of {{ $labels.instance }} take longer than slow_s"
          description: Its log and kvferry_phase_seconds_total say where the time goes.

  - name: kvferry-serve
    rules:
      - alert: KVFerryNoWorker
        expr: |
          sum by (job, instance, role) (kvferry_serve_worker_healthy)
          < 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no healthy {{ $labels.role }} worker"
          description: Every request gets 503. /cluster_info says why each worker is out.

      - alert: KVFerryWorkerIsOut
        expr: |
          kvferry_serve_worker_healthy
          < 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} worker {{ $labels.url }} is out of the rotation"
          description: /cluster_info on the front end says why.

      - alert: KVFerryRequestsFail
        expr: |
          sum by (job, instance) (rate(kvferry_serve_requests_total{outcome="failed"}[5m]))
            / sum by (job, instance) (rate(kvferry_serve_requests_total[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} fail"
          description: The access log has each one's id, workers and error.
