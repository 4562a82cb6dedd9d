"""`connect` and what a user's loop gets with it. May import `weights` and what that does."""
