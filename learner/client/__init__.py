"""The session with the syncer, uploads and downloads. May import `core`, and not torch."""
