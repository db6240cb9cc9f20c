"""Decides which nodes share a step."""
