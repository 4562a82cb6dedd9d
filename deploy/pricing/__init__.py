"""GPU types, their prices, and the best fleet for a budget. Imports only `common`."""
