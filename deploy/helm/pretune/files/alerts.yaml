# Each alert has a row in docs/runbook.md. Call your scrape job `pretune`; the chart puts its own selector in its place.
groups:
  - name: pretune
    rules:
      - alert: PretuneMetricsMissing
        expr: absent(pretune_redis_up{job="pretune"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The metrics server is not being scraped, so the other alerts are blind.

      - alert: PretuneRedisDown
        expr: max by (namespace, job) (pretune_redis_up{job="pretune"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Redis cannot be read. Runtimes that start now use heuristics.

      - alert: PretuneRedisNearlyFull
        expr: max by (namespace, job) (pretune_redis_memory_ratio{job="pretune"}) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Redis uses over 85% of its maxmemory. When it is full, no job or plan can be stored.

      - alert: PretuneNoWorkers
        expr: >-
          max by (namespace, job, target) (pretune_jobs_queued{job="pretune"} + pretune_jobs_running{job="pretune"}) > 0
          and max by (namespace, job, target) (pretune_workers{job="pretune"}) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} has jobs and no worker."

      - alert: PretuneWorkersUnready
        expr: max by (namespace, job, target) (pretune_workers_unready{job="pretune"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} has a worker whose GPU is failing."

      - alert: PretuneQueueStalled
        expr: >-
          max by (namespace, job, target) (pretune_jobs_queued{job="pretune"} + pretune_jobs_running{job="pretune"}) > 0
          and max by (namespace, job, target) (pretune_workers{job="pretune"}) > 0
          unless max by (namespace, job, target) (increase(pretune_jobs_tuned_total{job="pretune"}[10m])) > 0
          unless max by (namespace, job, target) (increase(pretune_job_failures_total{job="pretune"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} has jobs and workers, and no job is ending."

      - alert: PretuneJobsFailing
        expr: >-
          max by (namespace, job, target, reason)
          (increase(pretune_job_failures_total{job="pretune", reason!="untunable"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.target }} have failed as {{ $labels.reason }}."

      - alert: PretuneVersionMismatch
        expr: max by (namespace, job, target) (pretune_version_mismatch{job="pretune"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Runtimes on {{ $labels.target }} get no plans: the workers have other library versions."

      - alert: PretuneLowHitRate
        expr: >-
          sum by (namespace, job, target) (increase(pretune_runtime_events_total{job="pretune", event="misses"}[1h])) > 100
          and sum by (namespace, job, target) (increase(pretune_runtime_events_total{job="pretune", event="misses"}[1h]))
          > sum by (namespace, job, target) (increase(pretune_runtime_events_total{job="pretune", event="hits"}[1h]))
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "Most lookups on {{ $labels.target }} miss."

      - alert: PretunePlansUnusable
        expr: >-
          max by (namespace, job, target, event)
          (increase(pretune_runtime_events_total{job="pretune", event=~"fallbacks|damaged"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Runtimes on {{ $labels.target }} could not use stored plans ({{ $labels.event }})."

      - alert: PretuneRuntimeTimeouts
        expr: >-
          max by (namespace, job, target)
          (increase(pretune_runtime_events_total{job="pretune", event="timeouts"}[30m])) > 10
        labels: {severity: warning}
        annotations:
          summary: "Runtimes on {{ $labels.target }} gave up waiting for Redis."
