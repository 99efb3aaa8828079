"""Fits a line with accelerate."""

import torch
from accelerate import Accelerator

accelerator = Accelerator()
line = torch.nn.Linear(1, 1)
model, optimizer = accelerator.prepare(line, torch.optim.SGD(line.parameters(), lr=0.1))
for _ in range(100):
    inputs = torch.randn(16, 1, device=accelerator.device)
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(inputs), 3 * inputs + 1))
    optimizer.step()
print(f"rank {accelerator.process_index} of {accelerator.num_processes}: slope {line.weight.item():.2f}")
accelerator.end_training()
