"""The HTML report of a run, rendered from its record alone. Nothing here fits a model or reads rows."""
