"""Bulk readers that turn Arrow text into numbers, times, JSON members and codes."""
