"""Models with random weights, in bf16 or under autocast."""

import torch
from torch import nn

from benchmarks import whole_steps

CASES = {  # the architecture and the batch
    "resnet50": ("resnet50", 128),
    "convnext_tiny": ("convnext_tiny", 128),
    "r3d_18": ("r3d_18", 16),
    "vit_b_16": ("vit_b_16", 64),
    "gpt2": ("gpt2", 8),
    "llama-8b-2-layers": ("llama", 2),
    "unet3d": ("unet3d", 2),
    "resnet50-batch-8": ("resnet50", 8),
    # These three models need larger batches to keep an H200 busy behind a slow host.
    "resnet50-batch-256": ("resnet50", 256),
    "vit_b_16-batch-192": ("vit_b_16", 192),
    "gpt2-batch-16": ("gpt2", 16),
}


def build(case, device="cuda"):
    """The model, with no randomness in its forward pass, and its input."""
    torch.manual_seed(0)
    with torch.device(device):
        if case in whole_steps.CASES:
            return whole_steps.build(case, tiny=device == "cpu")
        name, batch = CASES[case]
        if name == "unet3d":
            return UNet3d(), torch.randn(batch, 1, 128, 128, 128, dtype=torch.bfloat16)
        model, x = _language(name, batch) if name in ("gpt2", "llama") else _vision(name, batch)
    return model.to(torch.bfloat16), x


def _vision(name, batch):
    import torchvision

    model = torchvision.models.get_model(name, **({"stochastic_depth_prob": 0.0} if "convnext" in name else {}))
    if name == "vit_b_16":
        torch.nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts at zero, and so would every gradient
    x = torch.randn(batch, 3, *((16, 112, 112) if name == "r3d_18" else (224, 224)), dtype=torch.bfloat16)
    if name in ("resnet50", "convnext_tiny"):
        return model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    return model, x


def _language(name, batch):
    import transformers

    if name == "gpt2":
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
        return transformers.GPT2LMHeadModel(config), torch.randint(config.vocab_size, (batch, 1024))
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
    return transformers.LlamaModel(config), torch.randint(config.vocab_size, (batch, 2048))


def forward_and_backward(model, x):
    """Cross-entropy against fixed labels. Returns the model's output."""
    if isinstance(model, whole_steps.Step):
        return model.run(x)
    output = model(x)
    output = output if isinstance(output, torch.Tensor) else output[0]
    rows = output.flatten(0, -2)
    labels = torch.arange(len(rows), device=rows.device) % rows.shape[1]
    torch.nn.functional.cross_entropy(rows, labels).backward()
    return output


class UNet3d(nn.Module):
    """Channels first, with f32 weights. It runs under autocast if its input is bf16."""

    def __init__(self):
        super().__init__()

        def block(inputs, width):
            return nn.Sequential(
                nn.Conv3d(inputs, width, 3, padding=1),
                nn.ReLU(True),
                nn.Conv3d(width, width, 3, padding=1),
                nn.ReLU(True),
            )

        self.encoders, self.middle = nn.ModuleList([block(1, 32), block(32, 64)]), block(64, 128)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, 2) for width in (64, 32))
        self.decoders = nn.ModuleList(block(2 * width, width) for width in (64, 32))
        self.head = nn.Conv3d(32, 2, 1)

    def forward(self, x):
        with torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, enabled=x.dtype == torch.bfloat16):
            skipped = []
            for encoder in self.encoders:
                skipped.append(encoder(x))
                x = nn.functional.max_pool3d(skipped[-1], 2)
            x = self.middle(x)
            for up, decoder in zip(self.ups, self.decoders, strict=True):
                x = decoder(torch.cat([up(x), skipped.pop()], 1))
            return self.head(x)
