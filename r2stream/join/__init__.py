"""Pairing predictions with labels that arrive apart from them. docs/labels.md has the rules."""
