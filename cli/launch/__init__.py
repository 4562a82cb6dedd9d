"""`skerry launch`, `logs`, `down` and `smoke`. May import `local`, `plan` and `watch`."""
