"""Where the shipped weights, the starter scenes and the example file are installed."""

from pathlib import Path

ASSETS = Path(__file__).parent
