"""Alerts: what is judged, when it fires, and where it goes."""
