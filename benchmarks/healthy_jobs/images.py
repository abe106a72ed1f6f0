"""Image models, on drawn digits that are turned, stretched and moved at random."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import MultiStepLR

from .job import Job, Metric, mlp, warm_cosine

SIDE = 12
# The rows and columns of each bar of a seven-segment display, and the bars of each digit.
BARS = {
    "a": (2, slice(3, 9)),
    "b": (slice(2, 7), 8),
    "c": (slice(6, 11), 8),
    "d": (10, slice(3, 9)),
    "e": (slice(6, 11), 3),
    "f": (slice(2, 7), 3),
    "g": (6, slice(3, 9)),
}
DIGITS = ("abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg")


def distort(images: Tensor, amount: float) -> Tensor:
    maps = torch.eye(2, 3) + amount * torch.randn(len(images), 2, 3)
    grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


class Digits:
    """A training set that is shuffled for each epoch, and a held-out set."""

    def __init__(self, epoch_batches: int, batch_size: int, epochs: int, noise: float) -> None:
        glyphs = torch.zeros(10, 1, SIDE, SIDE)
        for glyph, bars in zip(glyphs, DIGITS, strict=True):
            for bar in bars:
                glyph[0][BARS[bar]] = 1

        def draw(count: int) -> tuple[Tensor, Tensor]:
            labels = torch.randint(10, (count,))
            images = distort(glyphs[labels], 0.1)
            return images + noise * torch.randn_like(images), labels

        size = epoch_batches * batch_size
        self.images, self.labels = draw(size)
        self.held_out_images, self.held_out_labels = draw(2000)
        self.order = torch.cat([torch.randperm(size) for _ in range(epochs)]).view(-1, batch_size)

    def __getitem__(self, batch: int) -> tuple[Tensor, Tensor]:
        return self.images[self.order[batch]], self.labels[self.order[batch]]


class Cnn(Job):
    """BatchNorm, and SGD with momentum, weight decay and two steps down in the rate."""

    batches = 1600
    metric = Metric("accuracy", higher_is_better=True, bar=0.93)

    def __init__(self) -> None:
        super().__init__()
        self.data = Digits(epoch_batches=200, batch_size=32, epochs=8, noise=0.25)
        self.network = nn.Sequential()
        for inputs, outputs, stride in (1, 8, 1), (8, 16, 2), (16, 32, 2):
            self.network.append(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False))
            self.network.extend([nn.BatchNorm2d(outputs), nn.ReLU()])
        self.network.extend([nn.Flatten(), nn.Linear(32 * 3 * 3, 10)])
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
        self.optimizers, self.schedulers = [optimizer], [MultiStepLR(optimizer, [800, 1200])]

    def loss(self, batch: int) -> Tensor:
        images, labels = self.data[batch]
        return functional.cross_entropy(self.network(images), labels)

    def quality(self) -> float:
        guesses: Tensor = self.network(self.data.held_out_images).argmax(1)
        return (guesses == self.data.held_out_labels).float().mean().item()


class Vae(Job):
    """The weight of the KL term grows from 0 to 1 over the first half of the run."""

    batches = 2400
    metric = Metric("negative ELBO", higher_is_better=False, bar=32)

    def __init__(self) -> None:
        super().__init__()
        self.data = Digits(epoch_batches=200, batch_size=64, epochs=12, noise=0)
        self.encoder = mlp(SIDE**2, 96, 2 * 8)
        self.decoder = mlp(8, 96, SIDE**2)
        self.optimizers = [torch.optim.Adam(self.parameters(), lr=2e-3)]

    def loss_of(self, images: Tensor, kl_weight: float) -> Tensor:
        pixels = (images.flatten(1) > 0.4).float()
        mean, log_variance = self.encoder(pixels).chunk(2, 1)
        logits = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        error = functional.binary_cross_entropy_with_logits(logits, pixels, reduction="sum")
        kl = torch.sum(mean**2 + log_variance.exp() - log_variance - 1) / 2
        return (error + kl_weight * kl) / len(pixels)

    def loss(self, batch: int) -> Tensor:
        return self.loss_of(self.data[batch][0], min(1, 2 * batch / self.batches))

    def quality(self) -> float:
        return self.loss_of(self.data.held_out_images, 1).item()


class Contrastive(Job):
    """InfoNCE between two views of each image, without labels."""

    batches = 1600
    metric = Metric("nearest-neighbour accuracy", higher_is_better=True, bar=0.95)

    def __init__(self) -> None:
        super().__init__()
        self.data = Digits(epoch_batches=100, batch_size=64, epochs=16, noise=0.05)
        self.encoder = nn.Sequential(nn.Flatten(), mlp(SIDE**2, 128, 64, 32))
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        self.optimizers, self.schedulers = [optimizer], [warm_cosine(optimizer, self.batches)]

    def embed(self, images: Tensor) -> Tensor:
        return functional.normalize(self.encoder(images))

    def loss(self, batch: int) -> Tensor:
        images, _ = self.data[batch]
        views = self.embed(distort(images.repeat(2, 1, 1, 1), 0.1))
        logits = (views @ views.T / 0.2).fill_diagonal_(-torch.inf)
        return functional.cross_entropy(logits, torch.arange(len(views)).roll(len(images)))

    def quality(self) -> float:
        # Only a few images are labelled, so that the score depends on the embedding.
        known, labels = self.embed(self.data.images[:200]), self.data.labels[:200]
        nearest = (self.embed(self.data.held_out_images) @ known.T).argmax(1)
        return (labels[nearest] == self.data.held_out_labels).float().mean().item()
