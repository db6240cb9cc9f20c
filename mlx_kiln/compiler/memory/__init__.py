"""Predicts a program's peak memory, and orders and splits it to fit a limit."""
