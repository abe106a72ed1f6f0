"""A tiny Llama in the Trainer of Transformers, alone and under DeepSpeed, and in those of TRL."""

import random
from functools import partial

import torch
import torch.distributed as dist
from job import ACCUMULATION, BATCHES_IN_EPOCH, Ending, whole_weights, zero_config
from own_loops import reset_accelerate

ROWS, LETTERS = 4, "abcdefghijklmn"
SAMPLES = BATCHES_IN_EPOCH * ACCUMULATION * ROWS * 2

# On several CPU ranks, Transformers loads its optimizer onto a device that PyTorch does not know.
torch.serialization.register_package(
    5, lambda _: None, lambda storage, device: storage if device == "cpu:0" else None
)


def new_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = {word: number for number, word in enumerate(["<pad>", "<eos>", *LETTERS])}
    inner = Tokenizer(models.WordLevel(words, unk_token="<pad>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>")


def new_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    tokens = {"vocab_size": 16, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = LlamaConfig(num_hidden_layers=1, initializer_range=0.2, **sizes, **tokens)
    config.attention_dropout = 0.05
    return LlamaForCausalLM(config)


def sentences(count=SAMPLES):
    """Most letters lie as far after the one before them as the second one says."""
    rng, found = random.Random(0), []
    for _ in range(count):
        numbers = [rng.randrange(14), rng.randrange(3)]
        while len(numbers) < 8:
            is_regular = rng.random() < 0.9
            numbers.append((numbers[-1] + numbers[1]) % 14 if is_regular else rng.randrange(14))
        found.append([LETTERS[each] for each in numbers])
    return found


def tokens_of(letters):
    return torch.tensor([[LETTERS.index(each) + 2 for each in row] for row in letters])


def train(job, trainer_class, config_class, parts, score, rates, stage=None, **arguments):
    from spikeguard.transformers import guarded

    class Spoilt(trainer_class):
        def compute_loss(self, *args, **kwargs):
            return job.spoil(super().compute_loss(*args, **kwargs), self.state.global_step)

    reset_accelerate()
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config = config_class(
        str(job.folder),
        use_cpu=True,
        deepspeed=stage and zero_config(stage, gradient_clipping="auto", **auto),
        num_train_epochs=job.epochs,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=rates[job.is_too_fast],
        optim="adamw_torch",
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.5},
        save_strategy="steps" if job.checkpoint_every else "no",
        save_steps=job.checkpoint_every or 1,
        logging_steps=5,
        bf16=False,
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
        **arguments,
    )
    parts = parts() | {"model": new_model(), "args": config}
    trainer = Spoilt(**parts) if job.guard is None else guarded(Spoilt)(**parts, guard=job.options)
    output = trainer.train(resume_from_checkpoint=job.resumes)
    logged = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    with torch.no_grad():
        loss = score(trainer.model.eval())
    ending = Ending(whole_weights(trainer.model), loss, [*logged, output.training_loss])
    if stage:
        trainer.model_wrapped.destroy()
    dist.barrier()
    return ending


def loss_on_sentences(model):
    tokens = tokens_of(sentences())
    return model(input_ids=tokens, labels=tokens).loss.item()


def transformers(job, stage=None):
    from transformers import Trainer, TrainingArguments

    def parts():
        return {"train_dataset": [{"input_ids": x, "labels": x} for x in tokens_of(sentences())]}

    return train(job, Trainer, TrainingArguments, parts, loss_on_sentences, (0.01, 2.0), stage)


def trl_parts(**columns):
    from datasets import Dataset

    return {"train_dataset": Dataset.from_dict(columns), "processing_class": new_tokenizer()}


def sft(job, has_adapter=False):
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    def parts():
        adapter = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        text = [" ".join(each) for each in sentences()]
        return trl_parts(text=text) | {"peft_config": adapter if has_adapter else None}

    return train(job, SFTTrainer, SFTConfig, parts, loss_on_sentences, (0.01, 2.0))


def dpo(job):
    from trl import DPOConfig, DPOTrainer

    good = sentences()
    bad = [row[:2] + row[:1:-1] for row in good]

    def parts():
        texts = {
            "prompt": [" ".join(row[:2]) + " " for row in good],
            "chosen": [" ".join(row[2:]) for row in good],
            "rejected": [" ".join(row[2:]) for row in bad],
        }
        return trl_parts(**texts) | {"ref_model": new_model()}

    def score(model):
        def likelihood(of, rows):
            tokens = tokens_of(rows)
            logs = of(input_ids=tokens).logits[:, :-1].log_softmax(-1)
            return logs.gather(2, tokens[:, 1:, None])[:, 1:].sum((1, 2))

        margins = [
            likelihood(each, good) - likelihood(each, bad) for each in (model, new_model().eval())
        ]
        return torch.nn.functional.softplus(-0.1 * (margins[0] - margins[1])).mean().item()

    return train(job, DPOTrainer, DPOConfig, parts, score, (0.01, 5.0))


def grpo(job):
    """It is rewarded for the letter after the prompt's."""
    from trl import GRPOConfig, GRPOTrainer

    def after(letter):
        return LETTERS[(LETTERS.index(letter) + 1) % 4]

    def reward(prompts, completions, **_):
        pairs = zip(prompts, completions, strict=True)
        # Without noise, a policy that is sure of itself would have no gradient.
        noise = torch.rand(len(prompts)).tolist()
        return [(answer.strip() == after(prompt)) + 0.2 * noise.pop() for prompt, answer in pairs]

    def parts():
        prompts = [LETTERS[number % 4] for number in range(SAMPLES // 4)]
        return trl_parts(prompt=prompts) | {"reward_funcs": reward}

    def score(model):
        chances = model(input_ids=tokens_of(LETTERS[:4])).logits[:, 0].softmax(-1)
        return 1 - chances.gather(1, tokens_of(map(after, LETTERS[:4]))).mean().item()

    # TRL does not resume its own shuffling. A policy that collapses before it has learnt anything
    # shows no setback, so here the rate only gets too high after a while.
    arguments = {"max_completion_length": 1, "num_generations": 4, "shuffle_dataset": False}

    class Hasty(GRPOTrainer):
        def create_scheduler(self, *_, **__):
            def factor(step):
                return 300 if job.is_too_fast and step >= 70 else 1

            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)

    return train(job, Hasty, GRPOConfig, parts, score, (0.003, 0.003), **arguments)


STACKS = {
    "transformers": transformers,
    "sft": sft,
    "sft_peft": partial(sft, has_adapter=True),
    "dpo": dpo,
    "grpo": grpo,
    "transformers_zero1": partial(transformers, stage=1),
    "transformers_zero2": partial(transformers, stage=2),
    "transformers_zero3": partial(transformers, stage=3),
}
