"""`skerry run`, `demo`, `doctor`, `check`, `export` and `eval`. May import `watch`."""
