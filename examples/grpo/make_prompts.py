"""Writes the prompts of recipe.yaml: `python make_prompts.py > sums.jsonl`."""

import json

for first in range(5, 20):
    for second in range(5, 20):
        print(json.dumps({"prompt": f"What is {first} + {second}?", "answer": first + second}))
