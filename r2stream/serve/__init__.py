"""The JSON API, Prometheus metrics and the dashboard."""
