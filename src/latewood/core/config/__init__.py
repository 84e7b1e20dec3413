"""A model's configuration (`Plan`), and the constants of the hyperparameter search."""
