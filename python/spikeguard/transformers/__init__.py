"""The full guard for the Trainer of Hugging Face Transformers and its subclasses, as in TRL."""

from ._mixin import GuardMixin, guarded

__all__ = ["GuardMixin", "guarded"]
