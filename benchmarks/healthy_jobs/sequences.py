"""Sequence models. Their text is Python's own, so it differs a little between its versions."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

from .job import Job, Metric, mlp, warm_cosine

ALPHABET = 128
MODULES = (
    "argparse ast calendar configparser dataclasses difflib doctest enum ftplib gettext imaplib "
    "inspect ipaddress mailbox optparse pdb pickle shutil smtplib statistics subprocess "
    "tarfile tempfile threading traceback"
)


def encode(text: str) -> Tensor:
    # Without this, most of what there is to predict would be indentation.
    dense = text.replace("    ", "\t").encode("ascii", "ignore")
    return torch.frombuffer(bytearray(dense), dtype=torch.uint8).long()


def source_code() -> tuple[Tensor, Tensor]:
    """Training and held-out text: every 20th passage of 1,024 characters is held out."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = [library / f"{module}.py" for module in MODULES.split()]
    text = encode("".join(path.read_text("utf-8") for path in paths))
    held_out = torch.arange(len(text)) // 1024 % 20 == 0
    return text[~held_out], text[held_out]


def windows(text: Tensor, count: int, length: int) -> Tensor:
    """Random rows of `length` inputs and one more character."""
    return text[torch.randint(len(text) - length, (count, 1)) + torch.arange(length + 1)]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class CharLstm(Job):
    """Truncated backpropagation with RMSprop. Each row reads on through the files, unshuffled."""

    batches = 1500
    metric = Metric("nats per character", higher_is_better=False, bar=2.2)
    max_grad_norm = 5.0
    ROWS, LENGTH, WIDTH = 16, 32, 96

    def __init__(self) -> None:
        super().__init__()
        self.text, self.held_out = source_code()
        self.starts = torch.randint(len(self.text), (self.ROWS, 1))
        self.embedding = nn.Embedding(ALPHABET, 24)
        self.lstm = nn.LSTM(24, self.WIDTH, batch_first=True)
        self.head = nn.Linear(self.WIDTH, ALPHABET)
        self.carried = nn.Buffer(torch.zeros(2, 1, self.ROWS, self.WIDTH))
        self.optimizers = [torch.optim.RMSprop(self.parameters(), lr=3e-3, alpha=0.95)]

    def loss(self, batch: int) -> Tensor:
        places = self.starts + batch * self.LENGTH + torch.arange(self.LENGTH + 1)
        rows = self.text[places % len(self.text)]
        outputs, state = self.lstm(self.embedding(rows[:, :-1]), self.carried.clone().unbind())
        self.carried.copy_(torch.stack(state).detach())
        return cross_entropy(self.head(outputs), rows[:, 1:])

    def quality(self) -> float:
        rows = windows(self.held_out, 128, 128)
        outputs, _ = self.lstm(self.embedding(rows[:, :-1]))
        return cross_entropy(self.head(outputs), rows[:, 1:]).item()


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), mlp(width, 3 * width, width, activation=nn.GELU)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        x = x + self.feed(x)
        return x


class Gpt(Job):
    """AdamW with warm-up and cosine decay, on source code. One batch in 16 is English instead."""

    batches = 1400
    metric = Metric("nats per character", higher_is_better=False, bar=2.4)
    max_grad_norm = 1.0
    LENGTH, WIDTH = 32, 48

    def __init__(self) -> None:
        super().__init__()
        self.code, self.held_out = source_code()
        self.prose = encode("".join(topics.values()))
        self.tokens = nn.Embedding(ALPHABET, self.WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.05)
        self.places = nn.Parameter(0.02 * torch.randn(self.LENGTH, self.WIDTH))
        self.blocks = nn.Sequential(
            Block(self.WIDTH, 3), Block(self.WIDTH, 3), nn.LayerNorm(self.WIDTH)
        )
        optimizer = torch.optim.AdamW(self.parameters(), 4e-3, (0.9, 0.95), weight_decay=0.1)
        self.optimizers, self.schedulers = [optimizer], [warm_cosine(optimizer, self.batches)]

    def loss_of(self, rows: Tensor) -> Tensor:
        features = self.blocks(self.tokens(rows[:, :-1]) + self.places)
        return cross_entropy(features @ self.tokens.weight.T, rows[:, 1:])

    def loss(self, batch: int) -> Tensor:
        text = self.prose if torch.rand(()) < 1 / 16 else self.code
        return self.loss_of(windows(text, 8, self.LENGTH))

    def quality(self) -> float:
        return self.loss_of(windows(self.held_out, 512, self.LENGTH)).item()


class Curriculum(Job):
    """An encoder and a decoder learn to sort digits. The lists grow longer in four stages."""

    batches = 1600
    metric = Metric("digit accuracy", higher_is_better=True, bar=0.9)
    LENGTHS = (4, 6, 8, 10)
    START = 10

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(self.START + 1, 16)
        self.encoder = nn.LSTM(16, 48, batch_first=True)
        self.decoder = nn.LSTM(16, 48, batch_first=True)
        self.head = nn.Linear(48, 10)
        self.optimizers = [torch.optim.Adam(self.parameters(), lr=3e-3)]

    def logits_and_targets(self, count: int, length: int) -> tuple[Tensor, Tensor]:
        digits = torch.randint(10, (count, length))
        targets = digits.sort().values
        _, state = self.encoder(self.embedding(digits))
        previous = functional.pad(targets[:, :-1], (1, 0), value=self.START)
        outputs, _ = self.decoder(self.embedding(previous), state)
        return self.head(outputs), targets

    def loss(self, batch: int) -> Tensor:
        length = self.LENGTHS[batch * len(self.LENGTHS) // self.batches]
        return cross_entropy(*self.logits_and_targets(32, length))

    def quality(self) -> float:
        logits, targets = self.logits_and_targets(1000, self.LENGTHS[-1])
        return (logits.argmax(2) == targets).float().mean().item()
