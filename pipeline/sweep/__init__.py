"""`parley sweep`: a grid of params and seeds, run as DVC experiments, and its page."""
