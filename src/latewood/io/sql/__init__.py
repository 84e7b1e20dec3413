"""Reading from and writing to SQL databases."""
