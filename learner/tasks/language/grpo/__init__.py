"""Reinforcement learning from rewards, on TRL's `GRPOTrainer`."""
