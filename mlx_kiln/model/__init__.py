"""`Model` and its kinds: what `compile` returns. They join the stages."""
