"""How often an ablation's interval excludes zero between conditions that differ only by chance.

`python tests/ablation_calibration.py` prints the table of docs/ablations.md. The tests run a part of it.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch

import relalign as ra
from relalign.ablation.effects import MEASURES, Scores, paired_effects, score_cell
from relalign.models import PAPER_MODELS
from relalign.systems import equations
from relalign.systems.registry import SYSTEMS
from relalign.systems.sampling import System

Draw = Callable[[np.random.Generator, int], tuple[Scores, Scores]]  # (rng, seeds) -> two conditions


def simulated(rng, seeds, spread=0.5, diverging=0.0):
    """Three models. A run is a unit vector: the truth, plus parts of its model, of its seed, and of its own.

    The size of its own part is log-normal, so that a bad run aligns badly with all others. Its errors are log-normal.
    """
    models = np.repeat(np.arange(3), seeds)
    seed = np.tile(np.arange(seeds), 3)
    truth = np.ones(30)
    common = truth + 0.5 * rng.normal(size=(3, 30))[models] + 0.3 * rng.normal(size=(seeds, 30))[seed]

    def unit_vectors():
        vectors = common + rng.lognormal(-0.7, spread, (len(seed), 1)) * rng.normal(size=common.shape)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def condition():
        trained = unit_vectors()
        runs = {"model": models, "seed": seed, "diverged": rng.random(len(seed)) < diverging}
        runs |= {name: rng.lognormal(0, 2 * spread, len(seed)) for name in ("val_mse", "test_mse")}
        runs |= {"alignment_true": trained @ truth / 30**0.5, "alignment_untrained": unit_vectors() @ truth / 30**0.5}
        return Scores(pd.DataFrame(runs), trained @ trained.T)

    return condition(), condition()


def salted(name, config):
    """One of the paper's models, from other initial weights for each value of `salt`."""
    torch.manual_seed(torch.initial_seed() + 1_000_003 * config.salt)
    return PAPER_MODELS[name](config)


def rough_lorenz(system, rng):
    """Lorenz at a looser tolerance, since most of the time would otherwise go into simulating the draws."""
    starts = rng.uniform(-20, 20, (3, system.count))
    return equations.integrate(system.rule, starts, system.steps, system.dt, rtol=1e-5, atol=1e-7)


def trained_pool(vary, seeds, data="lorenz"):
    """Train once. Each draw then takes two of the conditions, and some of the seeds."""
    for name in ("mlp", "gru"):
        ra.add_model(f"salted_{name}", partial(salted, name), search={"salt": [0]})
    sizes = {"L": 8, "H": 10, "k": 8, "batch": 32, "max_epochs": 2, "windows": 200, "anchors": 20}
    result = ra.ablate(data, ["salted_mlp", "salted_gru"], vary, seeds=seeds, **sizes)
    pool = [score_cell(cell) for cell in result.cells]

    def draw(rng, seed_count):
        rows = np.flatnonzero(pool[0].runs.seed.isin(rng.choice(seeds, seed_count, replace=False)))
        first, later = (pool[index] for index in rng.choice(len(pool), 2, replace=False))
        return tuple(Scores(scores.runs.iloc[rows], scores.between[np.ix_(rows, rows)]) for scores in (first, later))

    return draw


def false_alarms(draw: Draw, seeds: int, repeats: int) -> pd.Series:
    """For each measure, the share of the finite intervals that exclude zero."""
    rng = np.random.default_rng(seeds)
    effects = pd.DataFrame([row for _ in range(repeats) for row in paired_effects(*draw(rng, seeds))])
    effects = effects[np.isfinite(effects.low)]
    excludes_zero = (effects.low > 0) | (effects.high < 0)
    return excludes_zero.groupby(effects.measure).mean().reindex(MEASURES)


if __name__ == "__main__":
    SYSTEMS["rough_lorenz"] = System(rough_lorenz, equations.lorenz, warmup=1000)
    draws = {
        "simulated": simulated,
        "simulated, with outliers and divergence": partial(simulated, spread=1.0, diverging=0.1),
        "trained": trained_pool({"salt": range(8)}, seeds=30),
        # Other stretches of one attractor. Over the warm-up, chaos parts the trajectories of two such values of rho.
        "trained, by warmup": trained_pool({"warmup": [1000, 1500, 2000, 2500]}, seeds=25, data="rough_lorenz"),
        "trained, by rho": trained_pool({"rho": [28, 28.001, 28.002, 28.003]}, seeds=25, data="rough_lorenz"),
    }
    shares = {(name, seeds): false_alarms(draw, seeds, 2000) for name, draw in draws.items() for seeds in (2, 3, 5, 10)}
    print((100 * pd.DataFrame(shares).T).round(1).to_string())
