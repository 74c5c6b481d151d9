"""ResNet-50 training on made-up images, as anyone would write it. It needs torchvision and a GPU.

pretune try -- python examples/resnet50.py
"""

import torch
from torchvision.models import resnet50

model = resnet50().to("cuda", memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
images = torch.randn(128, 3, 224, 224).to("cuda", memory_format=torch.channels_last)
labels = torch.randint(1000, (128,), device="cuda")

for step in range(1, 1001):
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
