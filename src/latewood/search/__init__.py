"""The search for a plan (a model configuration): feature selection, tuning and ensemble selection."""
