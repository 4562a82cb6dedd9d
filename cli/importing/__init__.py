"""`skerry import`, which translates a recipe of axolotl 0.18."""
