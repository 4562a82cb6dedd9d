"""From files to rows, token ids and images. May import `core`."""
