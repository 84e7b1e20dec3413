"""The lowest layer: errors, findings, configuration, metrics, parallel execution and safe file output."""
