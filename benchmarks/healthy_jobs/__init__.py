"""Small training jobs with nothing wrong in them. No constant of the guard is fitted to these."""

from .control import Dqn, Ppo
from .images import Cnn, Contrastive, Vae
from .job import Job
from .points import Diffusion, Flow, Gan, HeavyTails
from .sequences import CharLstm, Curriculum, Gpt

__all__ = ["JOBS", "Job"]

JOBS: dict[str, type[Job]] = {
    "char-lstm": CharLstm,
    "gpt": Gpt,
    "curriculum": Curriculum,
    "cnn": Cnn,
    "vae": Vae,
    "contrastive": Contrastive,
    "diffusion": Diffusion,
    "gan": Gan,
    "flow": Flow,
    "heavy-tails": HeavyTails,
    "dqn": Dqn,
    "ppo": Ppo,
}
