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
#     stage: definitions
#     uses:
#     - systems
# ---

# %% [markdown]
# # 1. Dynamical systems
#
# **What do the forecasters learn from, and is it as chaotic as the paper says?**
#
# The paper uses seven systems, from periodic to chaotic: two spirals in the plane (*limit cycle* and *Hopf*), the wake
# behind a cylinder, a double pendulum, the logistic map, Lorenz's system, and a *skew product*, in which one chaotic
# flow drives another. The `paper` profile, and so the published study, adds an eighth: the double pendulum released
# from any angle. This notebook makes their data, checks it against exact solutions, and measures Lyapunov exponents and
# energy drift.
#
# [The answer](#The-answer) is at the end.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns

import relalign as ra
from relalign.study import Study, plots
from relalign.systems import equations
from relalign.systems.equations import Rule, integrate

study = Study(profile, out, changes, fresh=True)
print(study)

# %% [markdown]
# ## The study's systems
#
# The cell below is a *definition*: the study runs on this table of the paper's seven. Change a parameter, drop a line
# or add one, save the notebook, and every later notebook that has a `profile` follows, from [03](03_training.ipynb) on.
# Only the systems that changed are trained again.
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
# mean and standard deviation of the training split alone. The cylinder wake is not simulated here: it is the data of
# Brunton, Proctor and Kutz (2016), fetched at first use and cut into blocks that do not overlap.

# %%
sizes = []
for name, data in study.data.items():
    if data.note:
        print(data.note)
    trajectory_counts = {"train": len(data.train), "val": len(data.val), "test": len(data.test)}
    sizes.append({"system": name, **trajectory_counts, "T": data.train.shape[1], "d": data.d, "dt": data.dt})
pd.DataFrame(sizes).set_index("system")

# %% [markdown]
# Each panel shows one training trajectory. The shaded stretches are one example for a forecaster: it sees $L$
# states (grey) and must predict the next $H$ (yellow).


# %%
def draw_examples() -> plt.Figure:
    L = study.settings.L
    H = study.settings.H
    figure, axes = plots.panels(len(study.data), columns=2, size=(4.6, 1.6))
    for ax, (name, data) in zip(axes, study.data.items(), strict=True):
        ax.plot(data.train[-1, :1000], linewidth=0.4 if name == "logistic_map" else 1)
        ax.axvspan(0, L, color="0.9", zorder=0)
        ax.axvspan(L, L + H, color="#fdf0b8", zorder=0)
        ax.set(title=plots.label(name), xlabel="step", ylabel="z-score")
    return figure


study.show(draw_examples)

# %% [markdown]
# ## How chaotic are they?
#
# Nearby trajectories of a chaotic system part exponentially, $\lVert \delta(t) \rVert \approx \lVert \delta(0) \rVert
# e^{\lambda t}$, where $\lambda$ is the largest Lyapunov exponent. The paper quotes about 0.91 for Lorenz and about 1.5
# for the double pendulum. But it starts the pendulum within ±20°, where it mostly swings like two coupled oscillators.
# `double_pendulum_chaotic` starts it anywhere within ±π. Here are 20 starts of each, and how far a close neighbour
# drifts from them.

# %%
FIELDS = {
    "lorenz": equations.lorenz,
    "double_pendulum": equations.double_pendulum,
    "double_pendulum_chaotic": equations.double_pendulum,
}
QUOTED_EXPONENTS = {"lorenz": 0.91, "double_pendulum": 1.5, "double_pendulum_chaotic": 1.5}


def starting_states(n: int = 20) -> dict[str, np.ndarray]:
    """For each of the three cases, n states (d, n). They are the same at every call."""
    rng = np.random.default_rng(0)
    small_angles = np.radians(rng.uniform(-20, 20, (2, n)))
    velocities = rng.uniform(-1, 1, (2, n))
    return {
        "double_pendulum": np.vstack([small_angles, velocities]),
        "double_pendulum_chaotic": rng.uniform(-np.pi, np.pi, (4, n)),
        "lorenz": rng.uniform(-20, 20, (3, n)),
    }


def distance_to_neighbour(field: Rule, start: np.ndarray, T: int, dt: float, gap: float) -> np.ndarray:
    """(d, n) -> (n, T): how far each trajectory is from one that starts `gap` away."""
    neighbour = start + gap / np.sqrt(len(start))
    both = integrate(field, np.hstack([start, neighbour]), T, dt, rtol=1e-7, atol=1e-9)  # (2 n, T, d)
    trajectories, neighbours = np.split(both, 2)
    return np.linalg.norm(neighbours - trajectories, axis=-1)


# %%
times = 0.1 * np.arange(100)
gap = 1e-7
figure, axes = plt.subplots(1, 3, figsize=(9, 2.7), sharey=True)
for ax, (name, field) in zip(axes, FIELDS.items(), strict=True):
    distances = distance_to_neighbour(field, starting_states()[name], len(times), dt=0.1, gap=gap)
    ax.semilogy(times, distances.T, color="C0", linewidth=0.5, alpha=0.6)
    ax.semilogy(times, gap * np.exp(QUOTED_EXPONENTS[name] * times), "--", color="C3")
    ax.set(title=plots.label(name), xlabel="time")
axes[0].set_ylabel("distance to the neighbour")
_ = axes[0].legend(handles=[plots.key("one start", "-", "C0"), plots.key("the paper's exponent", "--", "C3")])

# %% [markdown]
# To measure $\lambda$ over a long time, the neighbour must stay close. So after each unit of time, note how far the two
# have parted, and pull the neighbour back.


# %%
def lyapunov(field: Rule, start: np.ndarray, duration: int = 60, gap: float = 1e-7) -> np.ndarray:
    """One exponent for each of the n starting states (d, n). The first fifth of the time is a warm-up."""
    state = start
    direction = np.ones_like(start) / np.sqrt(len(start))
    growth = []
    for _ in range(duration):
        neighbour = state + gap * direction
        both = integrate(field, np.hstack([state, neighbour]), T=2, dt=1, rtol=1e-7, atol=1e-9)  # (2 n, 2, d)
        state, neighbour = np.hsplit(both[:, -1].T, 2)
        distance = np.linalg.norm(neighbour - state, axis=0)
        direction = (neighbour - state) / distance
        growth.append(np.log(distance / gap))
    return np.mean(growth[duration // 5 :], axis=0)


assert np.allclose(lyapunov(lambda x: -x / 2, np.ones((1, 1)), duration=10), -0.5, atol=1e-3)  # dx/dt = -x / 2

# %% [markdown]
# ## Two more that are tamer than they sound
#
# The skew product draws a driver and a response from three chaotic flows, those of Lorenz, Rössler and Chen, and
# jitters their parameters. The paper's recipe starts each near a given state, and drops 50 steps. But Rössler's is next
# to a fixed point, which it leaves too slowly for 500 steps to show, and the study's jittered Chen flow settles on a
# cycle. The study keeps that draw, of seed 0. Beside it is the first seed whose two flows are both chaotic, after a
# long warm-up. Each panel has two trajectories.

# %%
SKEW_PRODUCTS = {
    "skew_product": {"seed": 0, "warmup": 50},
    "skew_product(seed=3, warmup=3000)": {"seed": 3, "warmup": 3000},
}


def skew_product(seed: int, warmup: int) -> tuple[Rule, np.ndarray]:
    """The vector field that a seed draws, and two of its trajectories (2, T, 6) in their own units."""
    field, _ = equations.draw_skew_product(np.random.default_rng(seed))
    data = ra.load_system("skew_product", seed, warmup=warmup, n=2)
    return field, (data.train * data.std + data.mean).numpy()


figure, axes = plt.subplots(2, 2, figsize=(8, 3.6), sharex=True)
for (top, bottom), recipe in zip(axes.T, SKEW_PRODUCTS.values(), strict=True):
    field, trajectories = skew_product(**recipe)
    top.plot(trajectories[..., 0].T, linewidth=0.8)
    top.set(ylabel="driver's x", ylim=(-22, 22))
    top.set_title(f"seed {recipe['seed']}, {recipe['warmup']} steps of warm-up: {field.__doc__}")
    bottom.plot(trajectories[..., 3].T, linewidth=0.8)
    bottom.set(xlabel="step", ylabel="response's x")

# %% [markdown]
# The logistic map at $r = 3.57$ is just past the onset of chaos. Its exponent is the mean of $\ln |r (1 - 2x)|$ along
# an orbit, and its state hops from one side of the mean to the other at every step.


# %%
def logistic_orbit() -> np.ndarray:
    """4,000 states, after 1,000 of warm-up."""
    return equations.iterate(equations.logistic_map, 0.3, 5000)[1000:, 0]


def logistic_exponent(orbit: np.ndarray, r: float = 3.57) -> float:
    return np.log(np.abs(r * (1 - 2 * orbit))).mean()


orbit = logistic_orbit()
is_above_the_mean = orbit > orbit.mean()
assert (is_above_the_mean[1:] != is_above_the_mean[:-1]).all()

# %% [markdown]
# ## Does the pendulum keep its energy?
#
# $$E = \omega_1^2 + \tfrac12 \omega_2^2 + \omega_1 \omega_2 \cos(\theta_1 - \theta_2) + 2g (1 - \cos\theta_1)
# + g (1 - \cos\theta_2)$$
#
# is conserved, so any drift is the integrator's error. The paper names the method but no tolerance. At SciPy's default
# tolerances, the drift within one trajectory of the study is plain to see. `integrate` uses far tighter ones.


# %%
def energy_drift(states: np.ndarray) -> np.ndarray:
    """(n, T, 4) -> (n, T): the change in energy since the start, relative to the energy above rest."""
    theta1, theta2, omega1, omega2 = np.moveaxis(states, -1, 0)
    kinetic = omega1**2 + omega2**2 / 2 + omega1 * omega2 * np.cos(theta1 - theta2)
    potential = equations.G * (2 * (1 - np.cos(theta1)) + (1 - np.cos(theta2)))
    energy = kinetic + potential
    return np.abs(energy / energy[:, :1] - 1)


def largest_drift(name: str, **tolerances: float) -> np.ndarray:
    """(500,): at each step, the largest drift over the starts of one of the two pendulums."""
    states = integrate(equations.double_pendulum, starting_states()[name], T=500, dt=0.01, **tolerances)
    return energy_drift(states).max(axis=0)


PENDULUMS = {"double_pendulum": "within ±20°", "double_pendulum_chaotic": "within ±π"}
figure, ax = plt.subplots(figsize=(7.5, 2.6))
for name, release in PENDULUMS.items():
    drift = largest_drift(name, rtol=1e-3, atol=1e-6)
    ax.semilogy(0.01 * np.arange(1, 500), drift[1:], label=f"released {release}")
    assert drift.max() > 1e-6
ax.set(title="at SciPy's default tolerances", xlabel="time", ylabel="largest relative drift")
_ = ax.legend()

# %% [markdown]
# ## The table `systems`
#
# It holds every exponent, and the energy drift at our own tolerances.

# %% tags=["result"]
EXPONENT = "mean Lyapunov exponent"
DRIFT = "largest energy drift"


def make_systems() -> pd.DataFrame:
    exponents = {name: lyapunov(field, starting_states()[name]) for name, field in FIELDS.items()}
    assert exponents["double_pendulum"].max() < 0.1  # released as in the paper, it is chaotic from no start
    rows = [(name, EXPONENT, by_start.mean()) for name, by_start in exponents.items()]

    for name, recipe in SKEW_PRODUCTS.items():
        field, trajectories = skew_product(**recipe)
        last_state = trajectories[:1, -1].T.astype(float)  # (6, 1)
        rows.append((name, EXPONENT, lyapunov(field, last_state, duration=25).mean()))

    rows.append(("logistic_map", EXPONENT, logistic_exponent(logistic_orbit())))
    rows += [(name, DRIFT, largest_drift(name).max()) for name in PENDULUMS]
    return pd.DataFrame(rows, columns=["system", "quantity", "value"])


measured = study.result("systems", make_systems)
measured[["system", "quantity"]].assign(value=measured.value.map("{:.2g}".format))


# %%
def draw_exponents(systems: pd.DataFrame) -> plt.Figure:
    exponents = systems[systems.quantity == EXPONENT]
    names = exponents.system.map(plots.label)
    figure, ax = plt.subplots(figsize=(7.5, 2.4))
    sns.barplot(x=exponents.value, y=names, errorbar=None, color="C0", width=0.6, label="measured", ax=ax)
    quoted = exponents.system.map(QUOTED_EXPONENTS)
    ax.plot(quoted, range(len(quoted)), "|", color="C3", markersize=16, markeredgewidth=2, label="the paper")
    ax.set(xlabel="largest Lyapunov exponent", ylabel="")
    ax.legend(loc="lower right", markerscale=0.6)
    return figure


study.show(draw_exponents)

# %% [markdown]
# Chaos makes the last digits differ between computers, so the next cell checks only bounds.
# [The protocol](../docs/protocol.md) lists every point on which a system is not what the paper says.

# %%
exponents = measured[measured.quantity == EXPONENT].set_index("system").value
assert abs(exponents["lorenz"] - 0.91) < 0.05
assert exponents["double_pendulum"] < 0.1 and exponents["double_pendulum_chaotic"] > 0.5
assert exponents["skew_product"] < 0.2 and exponents["skew_product(seed=3, warmup=3000)"] > 0.4
assert 0 < exponents["logistic_map"] < 0.02
assert measured.value[measured.quantity == DRIFT].max() < 1e-6

# %% [markdown]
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
figure, axes = plt.subplots(1, 2, figsize=(6.4, 2.8))
for ax, mu in zip(axes, (0.5, 2), strict=True):
    oscillator = ra.load_system("van_der_pol", mu=mu, n=5)
    ax.plot(oscillator.train[..., 0].T, oscillator.train[..., 1].T, color="0.3", linewidth=0.5)
    ax.set(xlabel="x (z-scored)", ylabel="v (z-scored)", title=f"van der Pol, μ = {mu}")

# %% [markdown]
# ## The answer


# %% tags=["answer"]
def answer(systems: pd.DataFrame) -> list[str]:
    """The bounds that were asserted above vouch for these words."""
    exponent = systems[systems.quantity == EXPONENT].set_index("system").value
    return [
        f"The forecasters learn from trajectories of {len(study.systems)} systems, of which Lorenz is as chaotic as "
        f"the paper says: its Lyapunov exponent, the rate at which nearby trajectories part, is "
        f"{exponent['lorenz']:.2f}.",
        f"The pendulum, released as in the paper, has an exponent of only {exponent['double_pendulum']:z.2f} where the "
        f"paper quotes 1.5, and the skew product ({exponent['skew_product']:z.2f}) and the logistic map "
        f"({exponent['logistic_map']:.2f}) are hardly chaotic either.",
        f"So the full study adds a pendulum that is released from any angle, with an exponent of "
        f"{exponent['double_pendulum_chaotic']:.1f}.",
    ]


study.conclude(answer)

# %% [markdown]
# **Next:** [2. Forecasters](02_models.ipynb) — What are the eleven models, and where in each is the latent space that
# we compare?
