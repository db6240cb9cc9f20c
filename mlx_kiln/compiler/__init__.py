"""Takes a static graph to a program: runs the passes, chooses variants, and fits the memory."""
