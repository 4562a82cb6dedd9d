import sys
import time

import torch
import transformers

from skerry.learner import connect

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(10)[None]
with connect(model) as fleet:
    while not fleet.finished:
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad(), time.sleep(0.1)
        fleet.step(tokens=10)
