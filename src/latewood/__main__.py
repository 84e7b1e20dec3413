"""The entry point of `python -m latewood`."""

from latewood.cli.app import main

main()
