"""Models of images, trained on Fashion-MNIST."""

import torch
import torch.nn.functional as F
from torch import nn

from corpus.recipes.loop import train


def ddpm(run):
    """The settings of diffusers' example for unconditional generation."""
    import diffusers

    model = diffusers.UNet2DModel(
        sample_size=14,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
    )
    noiser = diffusers.DDPMScheduler()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.95, 0.999), weight_decay=1e-6)
    scheduler = diffusers.optimization.get_scheduler("cosine", optimizer, None, 100, 1000)

    def loss_of_batch():
        images = 2 * F.interpolate(run.images(16)[0], 14) - 1
        noise, times = torch.randn_like(images), torch.randint(1000, (16,))
        return F.mse_loss(model(noiser.add_noise(images, noise, times), times).sample, noise)

    train(run, model, [optimizer], loss_of_batch, 1000, [scheduler], max_norm=1.0)


class ResidualBlock(nn.Module):
    """As in torchvision, one ReLU module is called twice."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        nn.init.zeros_(self.bn2.weight)
        self.shortcut = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x):
        branch = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        return self.relu(branch + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16))
        sizes = [(16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)]
        self.blocks = nn.Sequential(*(ResidualBlock(*size) for size in sizes))
        self.fc = nn.Linear(64, 10)

    def forward(self, images):
        return self.fc(self.blocks(self.stem(images).relu()).mean((2, 3)))


def resnet(run):
    """SGD with momentum and weight decay, and a rate that falls tenfold twice."""
    model = ResNet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [600, 900])

    def loss_of_batch():
        images, labels = run.images(64)
        return F.cross_entropy(model((images - 0.29) / 0.35), labels)

    train(run, model, [optimizer], loss_of_batch, 1200, [scheduler])


def dit(run):
    """Flow matching with a constant rate and no clipping. The blocks' gates start at zero."""
    import diffusers

    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=32,
        in_channels=1,
        num_layers=3,
        sample_size=28,
        patch_size=4,
        num_embeds_ada_norm=10,
    )
    for layer in (model.proj_out_2, *(block.norm1.linear for block in model.transformer_blocks)):
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)

    def loss_of_batch():
        images, labels = run.images(32)
        images, noise, times = 2 * images - 1, torch.randn_like(images), torch.randn(32).sigmoid()
        mixed = torch.lerp(images, noise, times.view(-1, 1, 1, 1))
        return F.mse_loss(model(mixed, 1000 * times, labels).sample, noise - images)

    train(run, model, [optimizer], loss_of_batch, 1000, [])


def convnext(run):
    """Layer scales that start at 1e-6, stochastic depth, and smoothed labels."""
    import transformers

    config = transformers.ConvNextConfig(
        num_channels=1,
        num_stages=2,
        hidden_sizes=[32, 64],
        depths=[2, 2],
        drop_path_rate=0.1,
        num_labels=10,
    )
    model = transformers.ConvNextForImageClassification(config)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, weight_decay=0.05)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 80, 1200)

    def loss_of_batch():
        images, labels = run.images(64)
        return F.cross_entropy(model((images - 0.29) / 0.35).logits, labels, label_smoothing=0.1)

    train(run, model, [optimizer], loss_of_batch, 1200, [scheduler])
