"""A tiny Llama for torchtitan's own Trainer, on CPU ranks with gloo and FSDP2.

Import this before torchtitan, whose modules copy the device at import. End a Trainer with
`close()`, which leaves the default process group alone.
"""

# ruff: noqa: E402
import json
import os
import random
import string
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, models
from torch.distributed import pipelining
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.tools import utils

# torchtitan is written for torch 2.15. Only its pipelined MoE uses these names.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, None)
# It knows accelerators only, and asks them for more than torch.cpu has.
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    # Each new Trainer calls this first. DTensor's cache would hand it the last one's mesh.
    set_device=lambda _: _clear_sharding_prop_cache(),
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: {},
    **dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats"), lambda: None),
)

from torchtitan import trainer
from torchtitan.components import checkpointer, data, loss, optim
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import fsdp
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.llama3 import flavors

WIDTH, HEADS, CONTEXT, TOKENS = 32, 2, 16, 64
VOCABULARY = [*string.ascii_lowercase, "<s>", "</s>"]


def attend(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **options):
    """Causal attention within each document: the varlen kernel has no CPU version."""
    places = torch.arange(len(q_THK))
    document = torch.bucketize(places, attention_metadata.cu_seq_q, right=True)
    mask = (document[:, None] == document).tril()
    heads = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
    return scaled_dot_product_attention(*heads, mask, scale=scale).transpose(0, 1)


def sum_gradients(model):
    """As torchtitan does, but with a plain sum: gloo has no PREMUL_SUM."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


VarlenInnerAttention.forward = attend
fsdp.disable_fsdp_gradient_division = sum_gradients
# An argument new in torch 2.15, and None for a Llama.
fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **rest: MixedPrecisionPolicy(**rest)
# Rank 0 would sleep for 2 s at the end of every `train`.
trainer.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda _: None)


def new_loader(folder):
    """Writes sentences of a few made-up words, and a tokenizer with one token a letter."""
    folder.mkdir(parents=True, exist_ok=True)
    Tokenizer(models.BPE({t: i for i, t in enumerate(VOCABULARY)}, [])).save(
        str(folder / "tokenizer.json")
    )
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(16)]
    lines = (json.dumps({"text": "".join(rng.choices(words, k=12))}) for _ in range(2000))
    (folder / "corpus.jsonl").write_text("\n".join(lines))
    source = data.IndexedJsonlSource.Config(patterns=(str(folder / "corpus.jsonl"),))
    text = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    return data.GrainDataLoader.Config(dataset=data.ConcatThenSplitPackingConfig(dataset=text))


def new_model():
    """The smallest flavor has six million parameters, so it is cut down."""
    model = flavors.build_model_config("debugmodel", parallelism=ParallelismConfig())
    embedding, head = model.tok_embeddings, model.lm_head
    model.dim = model.norm.normalized_shape = embedding.embedding_dim = head.in_features = WIDTH
    model.vocab_size = embedding.num_embeddings = head.out_features = len(VOCABULARY)
    model.max_context_length, model.local_compile_regions = CONTEXT, []
    rope = flavors.ComplexRoPE.Config(dim=WIDTH // HEADS, max_context_length=CONTEXT)
    sizes = {"n_layers": 1, "dim": WIDTH, "n_heads": HEADS, "hidden_dim": 2 * WIDTH}
    model.layers = flavors._build_llama3_layers(
        **sizes, rope=rope, attn_backend="varlen", enable_sp=True
    )
    return model


def new_config(folder, steps, rate, checkpoint_every=0, accumulate=1):
    """A run that, if it keeps checkpoints, resumes from the newest one in `folder`."""
    # A copy for each rank, so that none reads what another is still writing.
    assets = Path(folder) / f"assets{os.environ['RANK']}"
    training = TrainingConfig(max_context_length=CONTEXT, mixed_precision_param="float32")
    training.steps, training.num_tokens_per_microbatch_per_dp_rank = steps, TOKENS
    training.num_tokens_per_train_step = TOKENS * accumulate * int(os.environ["WORLD_SIZE"])
    config = trainer.Trainer.Config(model=new_model(), training=training, activation_remat=None)
    config.dump_folder, config.hf_assets_path = str(folder), str(assets)
    config.dataloader, config.loss = new_loader(assets), loss.CrossEntropyLoss.Config()
    config.debug.seed, config.debug.deterministic = 0, True
    # On the CPU, one seed would give every rank's shard the same initial values.
    config.debug.distinct_seed_mesh_axes = ["dp_shard"]
    config.parallelism.fsdp_reshard_after_forward = "never"
    config.optim.optimizer.optimizers = [optim.AdamW.Config(pattern=".*", lr=rate)]
    # A constant rate, so that a short run is the beginning of a longer one.
    config.optim.lr_scheduler.warmup_steps, config.optim.lr_scheduler.decay_ratio = 0, 0.0
    if checkpoint_every:
        config.checkpointer = checkpointer.CheckpointManager.Config(
            interval=checkpoint_every, last_save_model_only=False
        )
    return config
