"""Runs the recipe's own script as a learner, and scores its model."""
