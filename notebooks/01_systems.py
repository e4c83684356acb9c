# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,relalign,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
#   relalign:
#     defines: systems
#     main: true
#     makes:
#     - systems
#     name: 01_systems
#     uses:
#     - systems
# ---

# %% [markdown]
# # 1. Dynamical systems
#
# **What do the forecasters learn from, and is it as chaotic as the paper says?**
#
# The study uses seven systems, from periodic to chaotic. This notebook makes their data, checks it against exact
# solutions, and measures Lyapunov exponents and energy drift.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import relalign as ra
from relalign.study import Study, plots
from relalign.systems import equations
from relalign.systems.equations import Rule, integrate

study = Study(profile, out, changes, fresh=True)
print(study)

# %% [markdown]
# ## The study's systems
#
# The cell below is a *definition*: the study runs on exactly this table. Change a parameter, drop a line or add one,
# save the notebook, and every later notebook that has a `profile` follows, from [03](03_training.ipynb) on. Only the
# systems that changed are trained again.
#
# Beside the parameters of its equations, a system takes `n` trajectories for each split, of `T` steps that are `dt`
# apart, after `warmup` steps. A line may also name `"dysts:Rossler"`, or the path of a recording.

# %% tags=["definition"]
from relalign.study import define

define.systems(
    {
        "lorenz": {"sigma": 10, "rho": 28, "beta": 8 / 3, "n": 20, "T": 500, "dt": 0.01, "warmup": 0},
        "double_pendulum": {"g": 9.81},
        "skew_product": {"epsilon": 0.05, "warmup": 50},
        "cylinder_wake": {"n": 10, "dt": 0.02},
        "limit_cycle": {"mu": 1, "R": 1, "omega": 1},
        "hopf": {"mu": 0, "omega": 1},
        "logistic_map": {"r": 3.57},
    }
)

# %% [markdown]
# ## From an equation to a trajectory
#
# A flow is a vector field, $\dot{x} = f(x)$. Lorenz's is
#
# $$\dot{x} = \sigma (y - x), \qquad \dot{y} = x (\rho - z) - y, \qquad \dot{z} = xy - \beta z ,$$
#
# and SciPy's Runge-Kutta method turns it into states at even times.

# %%
plots.source(equations.lorenz, integrate)

# %% [markdown]
# The Hopf system can be solved on paper, which gives a check. At the paper's $\mu = 0$ its radius obeys
# $\dot{r} = -r^3$, so $r(t) = r_0 / \sqrt{1 + 2 r_0^2 t}$. From $r_0 = 2$ it should reach $2/3$ at $t = 1$ and $2/5$
# at $t = 3$. Notice that it passes 1 and keeps falling: at $\mu = 0$ there is no unit cycle, although the paper
# describes one. Set `"mu": 1` above to have it.

# %%
radius = np.linalg.norm(integrate(equations.hopf, [2, 0], T=4, dt=1), axis=1)
print("radius at t = 0, 1, 2, 3:", radius.round(6))
assert np.allclose(radius[[1, 3]], [2 / 3, 2 / 5])

# %% [markdown]
# ## The data sets
#
# Each system has separate trajectories for training, validation and testing. Every channel is z-scored with the
# mean and deviation of the training split alone. The cylinder wake is not simulated here: it is the data of Brunton,
# Proctor and Kutz (2016), fetched at first use and cut into blocks that do not overlap.

# %%
for data in study.data.values():
    if data.note:
        print(data.note)
pd.DataFrame(
    {"system": name, "train": len(d.train), "val": len(d.val), "test": len(d.test), "T": d.train.shape[1]}
    | {"d": d.d, "dt": d.dt}
    for name, d in study.data.items()
).set_index("system")

# %% [markdown]
# Each panel shows one training trajectory. The shaded stretches are one example for a forecaster: it sees $L$
# states (grey) and must predict the next $H$ (yellow).

# %%
L, H = study.settings.L, study.settings.H
fig, axes = plots.panels(len(study.data), columns=2, size=(4.6, 1.6))
for ax, (name, data) in zip(axes, study.data.items(), strict=True):
    ax.plot(data.train[-1, :1000], lw=0.4 if name == "logistic_map" else 1)
    ax.axvspan(0, L, color="0.9", zorder=0)
    ax.axvspan(L, L + H, color="#fdf0b8", zorder=0)
    ax.set(title=plots.label(name), xlabel="step", ylabel="z-score")

# %% [markdown]
# ## How chaotic are they?
#
# Nearby trajectories of a chaotic system part exponentially, $\lVert \delta(t) \rVert \approx \lVert \delta(0) \rVert
# e^{\lambda t}$. To measure the largest Lyapunov exponent $\lambda$, follow a state and a close neighbour, and after
# each unit of time note how far they have parted and pull the neighbour back.


# %%
def lyapunov(field: Rule, start: np.ndarray, duration: int = 60, gap: float = 1e-7) -> np.ndarray:
    """One exponent for each of the n starting states (d, n). The first fifth of the time is a warm-up."""
    x, direction, growth = start, np.ones_like(start) / np.sqrt(len(start)), []
    for _ in range(duration):
        both = integrate(field, np.hstack([x, x + gap * direction]), T=2, dt=1, rtol=1e-7, atol=1e-9)
        x, neighbour = np.hsplit(both[:, -1].T, 2)
        distance = np.linalg.norm(neighbour - x, axis=0)
        direction = (neighbour - x) / distance
        growth.append(np.log(distance / gap))
    return np.mean(growth[duration // 5 :], axis=0)


assert np.allclose(lyapunov(lambda x: -x / 2, np.ones((1, 1)), duration=10), -0.5, atol=1e-3)  # dx/dt = -x / 2

# %% [markdown]
# The paper quotes about 0.91 for Lorenz and about 1.5 for the double pendulum. But it starts the pendulum within
# ±20°, where it mostly swings like two coupled oscillators. The third row starts it anywhere within ±π, as
# `double_pendulum_chaotic` does.

# %%
rng, n = np.random.default_rng(0), 20
gentle = np.vstack([np.radians(rng.uniform(-20, 20, (2, n))), rng.uniform(-1, 1, (2, n))])
wild = rng.uniform(-np.pi, np.pi, (4, n))
cases = {  # field, starting states, the exponent that the paper quotes
    "lorenz": (equations.lorenz, rng.uniform(-20, 20, (3, n)), 0.91),
    "double_pendulum": (equations.double_pendulum, gentle, 1.5),
    "double_pendulum_chaotic": (equations.double_pendulum, wild, 1.5),
}
exponents = {name: lyapunov(field, start) for name, (field, start, _) in cases.items()}

fig, ax = plt.subplots(figsize=(7.5, 2.2))
for row, (name, values) in enumerate(exponents.items()):
    ax.plot(values, row + rng.uniform(-0.15, 0.15, n), ".", color="C0", label="one start" if row == 0 else None)
    ax.plot(cases[name][2], row, "|", color="C3", ms=22, mew=2, label="the paper" if row == 0 else None)
ax.set_yticks(range(3), [f"{plots.label(name)} (mean {v.mean():.2f})" for name, v in exponents.items()])
ax.set(xlabel="largest Lyapunov exponent", ylim=(2.5, -0.5))
fig.legend(loc="outside upper right", ncols=2, markerscale=0.6)

assert abs(exponents["lorenz"].mean() - 0.91) < 0.05
assert exponents["double_pendulum"].max() < 0.1  # as written, it is chaotic from no start
assert exponents["double_pendulum_chaotic"].max() > 1

# %% [markdown]
# ## Two more that are tamer than they sound
#
# The skew product couples two chaotic "founders", with jittered parameters. The paper's recipe starts them at nominal
# states and drops 50 steps. Rössler's nominal state is next to a fixed point, which it leaves too slowly for 500 steps
# to show, and the study's jittered Chen system settles on a cycle. The study keeps that draw, of seed 0. Beside it is
# the first seed whose two founders are both chaotic, after a long warm-up.

# %%
draws = {"skew_product": (0, 50), "skew_product(seed=3, warmup=3000)": (3, 3000)}
fig, axes = plt.subplots(2, 2, figsize=(8, 3.6), sharex=True)
for column, (name, (seed, warmup)) in zip(axes.T, draws.items(), strict=True):
    data = ra.load_system("skew_product", seed, warmup=warmup, n=2)
    x = (data.train * data.std + data.mean).numpy()
    field, _ = equations.draw_skew_product(np.random.default_rng(seed))
    exponents[name] = lyapunov(field, x[:1, -1].T.astype(float), duration=25)
    column[0].plot(x[..., 0].T, lw=0.8)
    column[1].plot(x[..., 3].T, lw=0.8)
    column[0].set(title=f"seed {seed}, {warmup} steps of warm-up: {field.__doc__}", ylabel="driver's x", ylim=(-22, 22))
    column[1].set(xlabel="step", ylabel="response's x")
assert exponents["skew_product"] < 0.2 and exponents[name] > 0.4

# %% [markdown]
# The logistic map at $r = 3.57$ is just past the onset of chaos. Its exponent is the mean of $\ln |r (1 - 2x)|$ along
# an orbit, and its state hops from one side of the mean to the other at every step.

# %%
orbit = equations.iterate(equations.logistic_map, 0.3, 5000)[1000:, 0]
exponents["logistic_map"] = np.log(np.abs(3.57 * (1 - 2 * orbit)))
assert 0 < exponents["logistic_map"].mean() < 0.02 and (np.diff(orbit > orbit.mean())).all()

# %% [markdown]
# ## Does the pendulum keep its energy?
#
# $$E = \omega_1^2 + \tfrac12 \omega_2^2 + \omega_1 \omega_2 \cos(\theta_1 - \theta_2) + 2g (1 - \cos\theta_1)
# + g (1 - \cos\theta_2)$$
#
# is conserved, so any drift is the integrator's error. The paper names the method but no tolerance.


# %%
def energy_drift(states: np.ndarray) -> np.ndarray:
    """(n, T, 4) -> (n, T): the change in energy since the start, relative to the energy above rest."""
    a, b, u, v = np.moveaxis(states, -1, 0)
    E = u**2 + v**2 / 2 + u * v * np.cos(a - b) + equations.G * (2 * (1 - np.cos(a)) + (1 - np.cos(b)))
    return np.abs(E / E[:, :1] - 1)


fig, ax = plt.subplots(figsize=(7.5, 2.6))
drifts = {}
for (name, start), colour in zip({"±20°": gentle, "±π": wild}.items(), ["C0", "C3"], strict=True):
    for tolerances, options, style in [
        ("SciPy's default", {"rtol": 1e-3, "atol": 1e-6}, ":"),
        ("our", {}, "-"),
    ]:
        drift = energy_drift(integrate(equations.double_pendulum, start, T=500, dt=0.01, **options)).max(0)
        drifts[name, tolerances] = drift.max()
        ax.semilogy(0.01 * np.arange(1, 500), drift[1:], style, color=colour, label=f"{name}, {tolerances} tolerances")
        assert (drift.max() < 1e-6) == (tolerances == "our")
ax.set(xlabel="time", ylabel="largest relative drift")
fig.legend(loc="outside right center")

measured = [{"system": name, "quantity": "mean Lyapunov exponent", "value": v.mean()} for name, v in exponents.items()]
for name, start in [("double_pendulum", "±20°"), ("double_pendulum_chaotic", "±π")]:
    measured.append({"system": name, "quantity": "largest energy drift", "value": drifts[start, "our"]})
study.save_table("systems", pd.DataFrame(measured))

# %% [markdown]
# Chaos makes the last digits above differ between computers, so the cells only assert bounds. These are the values
# that the study recorded:

# %%
study.table("systems").drop(columns="profile").assign(value=lambda t: t.value.map("{:.2g}".format))

# %% [markdown]
# ## What it shows
#
# Lorenz is as chaotic as the paper says. The pendulum, released as the paper releases it, is not chaotic at all, nor
# is the skew product; the logistic map barely is, and the Hopf system has no cycle.
# [The protocol](../docs/protocol.md) lists every such point.
#
# ## Your turn: another system
#
# A flow needs a vector field, a way to draw a starting state, and a time step; further arguments of the field become
# its parameters. Here is the van der Pol oscillator. To put it through the study, move the first cell's lines into
# the definition cell above, or tag that cell `definition` (right sidebar: the gear, Common Tools), and save.


# %%
def van_der_pol(state: np.ndarray, mu: float = 2) -> list:
    x, v = state
    return [v, mu * (1 - x**2) * v - x]


ra.add_flow("van_der_pol", van_der_pol, start=lambda rng: rng.uniform(-3, 3, 2), dt=0.02)

# %%
fig, axes = plt.subplots(1, 2, figsize=(6.4, 2.8))
for ax, mu in zip(axes, (0.5, 2), strict=True):
    mine = ra.load_system("van_der_pol", mu=mu, n=5)
    ax.plot(mine.train[..., 0].T, mine.train[..., 1].T, color="0.3", lw=0.5)
    ax.set(xlabel="x (z-scored)", ylabel="v (z-scored)", title=f"van der Pol, μ = {mu}")
