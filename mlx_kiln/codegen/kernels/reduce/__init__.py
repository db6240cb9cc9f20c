"""The variants of reductions, over whole axes and over sliding windows."""
