"""An ordinary PyTorch training script, which knows nothing of pretune.

    pretune try -- python examples/train.py

With no GPU, add `--device cpu` before the `--`.
"""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=100)
steps = parser.parse_args().steps

on_gpu = torch.cuda.is_available()
device, batch, pixels = ("cuda", 256, 224) if on_gpu else ("cpu", 4, 32)
classes = 1001

# A three-channel stem and an odd number of classes are shapes for which the libraries' first guess is poor.
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 64, 7, stride=2, padding=3),
    nn.ReLU(),
    nn.Conv2d(64, 128, 4, stride=4),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(2),
    nn.Flatten(),
    nn.Linear(512, classes),
).to(device, memory_format=torch.channels_last)
optimizer = torch.optim.Adam(model.parameters())
images = torch.randn(batch, 3, pixels, pixels).to(device, memory_format=torch.channels_last)
labels = torch.randint(classes, (batch,)).to(device)

for step in range(1, steps + 1):
    with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
        loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0 or step == steps:
        print(f"step {step}: loss {loss.item():.4f}")
