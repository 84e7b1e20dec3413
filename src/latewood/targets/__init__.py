"""Target types, and the checks of their labels: outliers, sentinel values and label delay."""
