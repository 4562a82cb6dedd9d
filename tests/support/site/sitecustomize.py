"""Gives torchrun and the tests' own scripts the quick start that Skerry's commands have."""

import atexit
import gc

gc.set_threshold(700, 10, 500)
atexit.register(gc.freeze)
