"""Steps of whole models, written as users write them."""

import torch
from torch import nn
from torch.nn import functional

CASES = (
    "mobilenet_v2", "unet2d", "convnext_t", "resnet50-inference", "decoder", "wav2vec2", "llama-small", "gpt2-4-layers",
)  # fmt: skip


class Step(nn.Module):
    """With labels, a training step's forward pass under bf16 autocast, which gives the loss. Without, inference."""

    def __init__(self, model, labels=None):
        super().__init__()
        self.model, self.labels, self.autocast = model, labels, labels is not None

    def forward(self, x):
        if self.labels is None:
            return self.model(x)
        with torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, enabled=self.autocast):
            return functional.cross_entropy(self.model(x), self.labels)

    def run(self, x):
        with torch.set_grad_enabled(self.labels is not None):
            output = self(x)
        if self.labels is not None:
            output.backward()
        return output


def build(case, tiny=False):
    """The step and its input, on the default device. Tiny ones are for trying the benchmark out with no GPU."""
    if case == "unet2d":
        batch, size, width = (2, 8, 4) if tiny else (16, 320, 64)
        return Step(UNet2d(width), torch.randint(2, (batch, size, size))), torch.randn(batch, 3, size, size)
    if case == "decoder":
        size, widths = (2, (64, 32)) if tiny else (64, (512, 512, 256, 128))
        return Step(latent_decoder(widths).half()), torch.randn(2, 4, size, size, dtype=torch.float16)
    if case == "wav2vec2":
        sound, channels, width, layers = ((2, 1, 1200), 8, 64, 1) if tiny else ((32, 1, 160000), 512, 768, 12)
        return Step(Wav2Vec2(channels, width, layers).half()), torch.randn(sound, dtype=torch.float16)
    if case == "llama-small":
        length, vocabulary, width, layers = (8, 100, 64, 1) if tiny else (2048, 128256, 1024, 4)
        blocks = (LlamaBlock(width, length) for _ in range(layers))
        head = nn.RMSNorm(width, 1e-5), nn.Linear(width, vocabulary, bias=False), nn.Flatten(0, 1)
        model, tokens = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, *head), (2, length)
        return Step(model, torch.randint(vocabulary, (2 * length,))), torch.randint(vocabulary, tokens)
    if case == "gpt2-4-layers":
        tokens, vocabulary, width, layers = ((2, 8), 101, 64, 1) if tiny else ((16, 1024), 50257, 768, 4)
        labels = torch.randint(vocabulary, tokens).flatten()
        return Step(Gpt2(vocabulary, tokens[1], width, layers), labels), torch.randint(vocabulary, tokens)
    import torchvision

    if case == "resnet50-inference":
        model = torchvision.models.resnet50().eval().to(torch.bfloat16, memory_format=torch.channels_last)
        x = torch.randn((2, 3, 32, 32) if tiny else (64, 3, 224, 224), dtype=torch.bfloat16)
        return Step(model), x.to(memory_format=torch.channels_last)
    if case == "mobilenet_v2":
        model, batch, layout = torchvision.models.mobilenet_v2(dropout=0.0), 256, torch.contiguous_format
    else:
        model, batch, layout = torchvision.models.convnext_tiny(stochastic_depth_prob=0.0), 128, torch.channels_last
    x = torch.randn((2, 3, 32, 32) if tiny else (batch, 3, 224, 224)).to(memory_format=layout)
    return Step(model.to(memory_format=layout), torch.randint(1000, (len(x),))), x


class UNet2d(nn.Module):
    def __init__(self, width):
        super().__init__()

        def block(inputs, outputs):
            convs = (nn.Conv2d(each, outputs, 3, padding=1, bias=False) for each in (inputs, outputs))
            return nn.Sequential(*(part for conv in convs for part in (conv, nn.BatchNorm2d(outputs), nn.ReLU(True))))

        self.encoders = nn.ModuleList([block(3, width), block(width, 2 * width)])
        self.middle = block(2 * width, 2 * width)
        self.decoders = nn.ModuleList([block(4 * width, width), block(2 * width, width)])
        self.down, self.up = nn.MaxPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skipped = []
        for encoder in self.encoders:
            skipped.append(encoder(x))
            x = self.down(skipped[-1])
        x = self.middle(x)
        for decoder in self.decoders:
            x = decoder(torch.cat([self.up(x), skipped.pop()], 1))
        return self.head(x)


def latent_decoder(widths):
    """With widths of 512, 512, 256 and 128 it has the shape of Stable Diffusion's."""
    width = widths[0]
    layers = [nn.Conv2d(4, width, 3, padding=1), Residual(width, width), PixelAttention(width), Residual(width, width)]
    for level, wanted in enumerate(widths):
        if level:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)]
        layers += [Residual(width, wanted), Residual(wanted, wanted), Residual(wanted, wanted)]
        width = wanted
    return nn.Sequential(*layers, *normed_conv(width, 3))


def normed_conv(inputs, outputs):
    return nn.GroupNorm(32, inputs, 1e-6), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(*normed_conv(inputs, outputs), *normed_conv(outputs, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return self.shortcut(x) + self.body(x)


class PixelAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = nn.GroupNorm(32, width), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x).flatten(2).mT[:, None]).chunk(3, -1)
        return x + self.out(functional.scaled_dot_product_attention(q, k, v)[:, 0]).mT.reshape(x.shape)


class LlamaBlock(nn.Module):
    """Heads of 64 with rotary positions, and a gated feed-forward layer."""

    def __init__(self, width, length):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate_and_up, self.down = nn.Linear(width, 8 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        angles = torch.outer(torch.arange(length), 500000 ** -(torch.arange(32) / 32))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotated(self, x):
        (a, b), cos, sin = x.chunk(2, -1), self.cos.to(x.dtype), self.sin.to(x.dtype)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def forward(self, x):
        q, k, v = self.qkv(self.first_norm(x)).unflatten(2, (-1, 64)).transpose(1, 2).chunk(3, 1)
        mixed = functional.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Wav2Vec2(nn.Module):
    """With 512 channels and 12 layers of 768, it has the shape of the base model for speech recognition."""

    def __init__(self, channels, width, layers):
        super().__init__()
        first = nn.Conv1d(1, channels, 10, 5, bias=False), nn.GroupNorm(channels, channels), nn.GELU()
        convs = (nn.Conv1d(channels, channels, taps, 2, bias=False) for taps in (3, 3, 3, 3, 2, 2))
        self.features = nn.Sequential(*first, *(part for conv in convs for part in (conv, nn.GELU())))
        self.projection = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, width))
        self.positions = nn.Conv1d(width, width, 128, padding=64, groups=16)
        blocks = (TransformerBlock(width, is_causal=False) for _ in range(layers))
        self.encoder = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, 32))

    def forward(self, sound):
        x = self.projection(self.features(sound).mT)
        return self.encoder(x + functional.gelu(self.positions(x.mT)[..., :-1]).mT)


class Gpt2(nn.Module):
    def __init__(self, vocabulary, length, width, layers):
        super().__init__()
        self.positions, self.norm = nn.Parameter(torch.zeros(length, width)), nn.LayerNorm(width)
        self.words = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.blocks = nn.Sequential(*(TransformerBlock(width, is_causal=True) for _ in range(layers)))

    def forward(self, tokens):
        x = self.blocks(functional.embedding(tokens, self.words) + self.positions)
        return functional.linear(self.norm(x), self.words).flatten(0, 1)


class TransformerBlock(nn.Module):
    def __init__(self, width, *, is_causal):
        super().__init__()
        self.is_causal = is_causal
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (-1, 64)).transpose(1, 2).chunk(3, 1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)
