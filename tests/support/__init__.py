"""Stand-ins and scripts that only tests use."""

import os
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
FAKES = Path(__file__).with_name("fakes")
SITE = Path(__file__).with_name("site")


def tool(name):
    """The path of a program from `make .tools/installed`, or of one on the PATH."""
    return shutil.which(name, path=f"{ROOT}/.tools/bin:{os.environ['PATH']}:/usr/sbin")


def only(named):
    (value,) = named.values()
    return value
