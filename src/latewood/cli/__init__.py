"""The command line. Each command imports its dependencies when it runs, so that `--help` is instant."""
