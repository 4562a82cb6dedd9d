"""`skerry compare`. May import `local` and `watch`."""
