"""What scripts/bench reports: each figure, the program that measures it, and its bar."""

from dataclasses import dataclass, replace
from enum import Enum

from paired import Paired


class Kind(Enum):
    """How a figure follows from a measurement. Only a speed-up is better when it is larger."""

    TIME_RATIO = "{:.3f} x the time"
    SPEEDUP = "{:.1f} x faster"
    NANOSECONDS = "{:.0f} ns"
    ERROR = "off by {:.1e}"
    MEMORY_SHARE = "{:.1%} of it"
    MEMORY_RATIO = "{:.2f} x the memory"


@dataclass(frozen=True)
class Figure:
    program: str
    kind: Kind
    peer: str
    bar: float | None = None

    def value(self, result: Paired) -> float:
        if self.kind is Kind.SPEEDUP:
            return 1 / result.ratio
        if self.kind is Kind.NANOSECONDS:
            return result.ours * 1e9
        return result.ours if self.kind is Kind.ERROR else result.ratio

    def worst(self, values: list[float]) -> float:
        return min(values) if self.kind is Kind.SPEEDUP else max(values)

    def verdict(self, value: float) -> str:
        if self.bar is None:
            return ""
        if self.kind is Kind.SPEEDUP:
            return f"{'meets' if value >= self.bar else 'MISSES'} at least {self.bar:g}"
        return f"{'meets' if value <= self.bar else 'MISSES'} at most {self.bar:g}"

    def amount(self, measured: float) -> str:
        if self.kind is Kind.ERROR:
            return f"{measured:.1e}"
        if self.kind in (Kind.MEMORY_SHARE, Kind.MEMORY_RATIO):
            return f"{measured / 1e6:.1f} MB"
        for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
            if measured >= 0.9995 * size:
                return f"{measured / size:.3g} {unit}"
        return f"{measured * 1e9:.3g} ns"


FIGURES = {
    "scan_vs_read": Figure("scan", Kind.TIME_RATIO, "a plain read", 1.1),
    "scan_vs_isfinite": Figure("scan", Kind.SPEEDUP, "isfinite().all() per tensor", 20),
    "scan_vs_foreach_norm": Figure("scan", Kind.SPEEDUP, "_foreach_norm", 1),
    "norm_error": Figure("scan", Kind.ERROR, "_foreach_norm", 1e-6),
    "verdict_vs_allreduce": Figure("verdict", Kind.TIME_RATIO, "a polled all-reduce", 2),
    "python_vs_lightning": Figure("callback", Kind.SPEEDUP, "Lightning's SpikeDetection", 20),
    "python_vs_lightning_gloo": Figure("callback_gloo", Kind.SPEEDUP, "Lightning's SpikeDetection"),
    "step_overhead": Figure("step", Kind.TIME_RATIO, "an unguarded step", 1.01),
    "host_time": Figure("host_time", Kind.TIME_RATIO, "clip_grad_norm_", 0.25),
    "step_vs_clip": Figure("whole_step", Kind.TIME_RATIO, "a step with clip_grad_norm_"),
    "step_vs_olmo": Figure("whole_step", Kind.TIME_RATIO, "a step under OLMo-core's rule"),
    "unfused_step": Figure("whole_step", Kind.TIME_RATIO, "an unfused step with clip_grad_norm_"),
    "young_recover": Figure("whole_step", Kind.TIME_RATIO, "the mean of those steps"),
    "small_vs_foreach_norm": Figure("scan", Kind.SPEEDUP, "_foreach_norm on 10,000 small tensors"),
    "cached_vs_foreach_norm": Figure("scan", Kind.SPEEDUP, "_foreach_norm on a million elements"),
    "cached_vs_read": Figure("scan", Kind.TIME_RATIO, "a plain read of a million elements"),
    "detector_ns": Figure("detector", Kind.NANOSECONDS, "six sigmas of a window of 256", 50),
    "tenfold_model": Figure("scan", Kind.TIME_RATIO, "ten scans of a tenth"),
    "tenfold_log": Figure("growth", Kind.TIME_RATIO, "ten replays of a tenth"),
    "tenfold_exclusions": Figure("growth", Kind.TIME_RATIO, "ten restarts with a tenth"),
    "probe_cost": Figure("probes", Kind.TIME_RATIO, "a guarded step"),
    "libtorch_anomaly_cost": Figure("probes", Kind.TIME_RATIO, "a guarded step"),
    "check_memory": Figure("memory", Kind.MEMORY_SHARE, "the size of the gradients"),
    "snapshot_vs_copy": Figure("snapshots", Kind.TIME_RATIO, "_foreach_copy_ of the same", 1.3),
    "save_vs_async_save": Figure("saves", Kind.TIME_RATIO, "a bare async_save", 1.2),
    "first_save_vs_async_save": Figure("saves", Kind.TIME_RATIO, "a first bare async_save", 1.2),
    "save_memory": Figure("save_memory", Kind.MEMORY_RATIO, "the peak before any save"),
    "folder_memory": Figure("folder_memory", Kind.MEMORY_RATIO, "the peak before any save"),
}

# scripts/check-gpu measures these.
GPU_FIGURES = {
    "gpu_step_vs_clip": replace(FIGURES["step_vs_clip"], bar=1.005),
    **{f"gpu_{key}": FIGURES[key] for key in ("step_vs_olmo", "unfused_step", "young_recover")},
}
