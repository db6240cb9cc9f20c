"""Patterns, and the rewriter that applies rules made from them."""
