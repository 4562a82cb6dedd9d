"""Base models coming in, and exports going out. May import `device` and `weights`."""
