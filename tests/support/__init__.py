"""Stand-ins and scripts that only tests use."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FAKES = Path(__file__).with_name("fakes")
SITE = Path(__file__).with_name("site")
