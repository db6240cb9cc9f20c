"""Writes Metal text. Every kernel family uses it."""
