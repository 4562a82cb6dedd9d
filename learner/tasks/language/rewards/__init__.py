"""The rewards of a recipe, which score a language model's answers."""
