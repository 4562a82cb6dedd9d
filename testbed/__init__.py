"""What tests and benchmarks share: real processes, tiny models and the simulator."""
