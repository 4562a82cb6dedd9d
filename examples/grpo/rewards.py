"""A reward of one's own, with TRL's signature."""


def brief(completion_ids, **_):
    """From 1 for a single token, down to 0 for sixteen."""
    return [max(0, 16 - len(ids)) / 15 for ids in completion_ids]
