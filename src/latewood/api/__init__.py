"""The public functions and `Model`: each checks its arguments, calls the layers below and wraps the result."""
