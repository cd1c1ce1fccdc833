groups:
  - name: r2stream
    rules:
      - alert: R2Low
        # Windows of rows have no age, and so are never stale.
        expr: >-
          r2stream_r2_high < 0.8
          unless r2stream_score_age_seconds > on (job, instance, monitor) group_left r2stream_score_max_age_seconds
        annotations:
          summary: The whole 95% interval for R² is below 0.8.
      - alert: R2Stale
        expr: r2stream_score_age_seconds > on (job, instance, monitor) group_left r2stream_score_max_age_seconds
        annotations:
          summary: The newest settled window is older than the labels' delay explains.
      - alert: R2InvalidPredictions
        expr: r2stream_window_skipped_rows > 0.05 * (r2stream_window_rows + r2stream_window_skipped_rows)
        for: 1m
        annotations:
          summary: Over 5% of a window's rows are invalid.
      - alert: R2NotReading
        expr: r2stream_unread_sources > 0
        for: 1m
        annotations:
          summary: A file is set aside, or a partition cannot be read.
      - alert: R2NotJudging
        expr: r2stream_alerts_firing{rule="not_judging"} > 0
        annotations:
          summary: The monitor cannot judge its scores, so its silence means nothing. Its page says why.
      - alert: R2NotDelivering
        expr: r2stream_failing_couriers > 0
        for: 1m
        annotations:
          summary: An address of --alert-to is not taking the monitor's own alerts.
      - alert: R2MonitorDown
        expr: up{job="r2stream"} == 0 or r2stream_failed == 1 or r2stream_commit_age_seconds > 60
        for: 1m
        annotations:
          summary: The monitor is down, or has stopped committing.
