"""Changes the weights of a graph as a frontend made it: by name, and by low-rank adapters."""
