"""The real coordinator, store and replica, on a simulated clock, network and disk."""
