"""Directories of the checkout that tests read."""

from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[1]
FIXTURES_DIRECTORY = PROJECT_DIRECTORY / "tests" / "fixtures"
