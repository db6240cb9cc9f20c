"""The three ways to run a kernel's text."""
