"""Leaves its tracked loop when it has diverged, and then exits with an error."""

import sys

import torch

import elasticjob

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
has_diverged = False
for number in elasticjob.Run(model, optimizer).track(range(100)):
    model(torch.ones(1)).backward()
    optimizer.step()
    if has_diverged := number >= 3:
        break
sys.exit(has_diverged)
