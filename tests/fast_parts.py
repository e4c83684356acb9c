"""Small models, and a way to see which of their fast paths run. Tests list some of these names as parameters."""

import torch

from relalign._runtime.fast import cpu, guard, launches
from relalign.models import MODELS, Config, build

PATHS = {"cpu": cpu.PATHS, "cuda": launches.PATHS}  # those for CUDA are plain torch, so they run on the CPU as well
ALL_PARTS = ["gru", "ar_gru", "koopman_gru", "transformer", "node_transformer"]  # models that hold every fast part
CONFIG = Config(d=3, L=5, H=4, k=6, width=8, dropout=0.1)


def noise(*shape):
    """Normal random numbers, which are the same at every call with this shape."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def small(name, config=CONFIG):
    """A textbook model, with the same weights at every call. Unlike `make_model`, it accepts sizes that go unread."""
    return build(name, MODELS[name], config, seed=0).eval()


def speed_up(model, device="cpu"):
    """Install the fast paths. Gives a set, which each module joins when its fast path has run."""
    served = set()

    def watch(fast_path):
        def watched(module, *args, **options):
            result = fast_path(module, *args, **options)
            if result is not NotImplemented:
                served.add(module)
            return result

        return watched

    guard.install(model, {key: watch(fast_path) for key, fast_path in PATHS[device].items()})
    return served
