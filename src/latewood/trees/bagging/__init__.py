"""Random forest fitting. `fit.py` is the entry point, and `grower.py` holds the kernel that grows the trees."""
