# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: kernelspec,jupytext,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 2. Forecasters
#
# **What are the eleven models, and where in each is the latent space that we compare?**
#
# Every model turns $L$ past states into $H$ future ones, in three steps:
#
# $$\hat{x}_{t+1:t+H} = \psi(\mathcal{P}(\phi(x_{t-L+1:t}))) .$$
#
# The encoder $\phi$ compresses the window into a latent $z \in \mathbb{R}^k$, the propagator $\mathcal{P}$ moves
# $z$ through time, and the decoder $\psi$ reads states from the result. The study compares the $z$ of different
# models. Shapes use fixed letters: $B$ windows, $d$ channels, $k$ latent features.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import matplotlib.pyplot as plt
import pandas as pd
import torch

import relalign as ra
from relalign.data import sample_windows
from relalign.grid import train
from relalign.models import BUILT_IN, Config, Forecaster
from relalign.models.esn import ESN
from relalign.models.propagators import Koopman, NeuralODE
from relalign.models.recurrent import AutoregressiveGRU
from relalign.study import Study, plots
from relalign.training import Job

study = Study(profile, out, changes)

# %%
plots.source(Forecaster)

# %% [markdown]
# `forward` has no argument for the future, so no forecast can see it, in training or in testing.
#
# Ten models combine three families of encoder and decoder with a choice of propagator. The eleventh is an echo-state
# network. The table gives their parts at the default size; notebook 03 tunes the sizes.

# %%
lorenz, L, H = ra.load_system("lorenz"), 32, 50
windows = sample_windows(lorenz.test, L, H, N=200)
rows = {}
for name in BUILT_IN:
    model = ra.make_model(name, d=3, L=L, H=H)
    rows[name] = {role: type(part).__name__ for role, part in model.named_children() if role != "dropout"}
    rows[name] |= {
        "k": model.encode(windows.past[:2]).shape[1],
        "weights": sum(p.numel() for p in model.parameters()),
    }
pd.DataFrame(rows.values(), index=list(rows)).fillna("-")

# %% [markdown]
# ## Koopman: a linear step
#
# $$z_{h+1} = K z_h$$
#
# The model must find coordinates in which the dynamics are linear.

# %%
plots.source(Koopman)

# %% [markdown]
# If $K$ is a quarter turn, four steps should carry $(1, 0)$ once around the circle.

# %%
koopman = Koopman(Config(d=1, H=4, k=2))
koopman.A.data = 4 * (torch.tensor([[0.0, -1], [1, 0]]) - torch.eye(2))  # A = H (K - I)
print(koopman(torch.tensor([[1.0, 0]]))[0].int().tolist())

# %% [markdown]
# ## Neural ODE: a learned flow
#
# $$\frac{dz}{dt} = f_\theta(z)$$
#
# `solver` names the integrator: any method of torchdiffeq, or `"fixed"`, the study's default, which takes ten
# Runge-Kutta steps and interpolates between them. The picture shows how far each is from a high-order solution.

# %%
plots.source(NeuralODE.forward)

# %%
z = torch.randn(50, 32, generator=torch.Generator().manual_seed(0))
with torch.no_grad():
    paths = {s: ra.make_model("node_mlp", d=3, solver=s).propagator(z) for s in ("dopri8", "euler", "rk4", "fixed")}
errors = {solver: (path - paths["dopri8"]).abs().amax((0, 2)) for solver, path in paths.items() if solver != "dopri8"}
pd.DataFrame(errors, index=range(1, H + 1)).plot(logy=True, xlabel="step", ylabel="largest error", figsize=(6, 2.4))
print("the fixed solver is within 1e-3 of torchdiffeq's dopri8:", bool(errors["fixed"].max() < 1e-3))

# %% [markdown]
# ## Autoregression: feeding back one's own output
#
# $$z_{h+1} = \mathrm{GRU}(\psi(z_h), z_h)$$
#
# The plain `gru` takes the same step with no input. The loop below is the definition; `unroll` computes the same
# numbers faster, and the tests hold the two together.

# %%
plots.source(AutoregressiveGRU)

# %% [markdown]
# ## The echo-state network: no gradients
#
# $$r_t = (1 - a)\, r_{t-1} + a \tanh(W r_{t-1} + W_{\mathrm{in}} x_t + b), \qquad
# \hat{x}_{t+1} = W_{\mathrm{out}} r_t + b_{\mathrm{out}}$$
#
# The reservoir $W$ is random and stays so. Only the read-out is fitted, by ridge regression, so the ESN's latent
# space is the same before and after training.

# %%
plots.source(ESN.step, ESN.decode, ESN.fit)

# %% [markdown]
# ## Forecasts
#
# One model of each family trains here for a few seconds, far less than in the study. Each then forecasts the same
# test window.

# %%
small = Config(d=3, L=L, H=H)
brief = {"batch": 32, "steps_per_epoch": 150, "max_epochs": 1, "windows": 200}
jobs = [Job(lorenz, name, small, **brief) for name in ("mlp", "ar_gru", "transformer")]
runs = train([*jobs, Job(lorenz, "esn", Config(d=3, L=L, H=H, k=100), **brief)], label="four small models")

past, future = windows.past[60], windows.future[60]
fig, axes = plt.subplots(1, 3, figsize=(9, 2.9), sharey=True)
for channel, ax in enumerate(axes):
    [truth] = ax.plot(range(1 - L, H + 1), torch.cat([past, future])[:, channel], color="0.8", lw=5, label="truth")
    for run in runs:
        forecast = run.model()(past[None])[0].detach()
        ax.plot(range(1, H + 1), forecast[:, channel], color=plots.colour(run.job.model))
    ax.set(xlabel="steps after the window", title="xyz"[channel])
axes[0].set_ylabel("z-score")
plots.model_legend(fig, [run.job.model for run in runs], [truth])
print("all four have a test MSE under 0.2:", all(run.summary()["test_mse"] < 0.2 for run in runs))

# %% [markdown]
# ## Your turn: another propagator
#
# A propagator maps $(B, k)$ to $(B, H, k)$. This one can only rotate pairs of features, each at a learned speed: a
# Koopman operator whose eigenvalues stay on the unit circle. `add_model` puts it in place of `koopman_mlp`'s.


# %%
class Rotation(torch.nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.speed = torch.nn.Parameter(torch.linspace(0, 6, c.k // 2))
        self.register_buffer("times", torch.arange(1, c.H + 1)[:, None] / c.H)

    def forward(self, z: torch.Tensor) -> torch.Tensor:  # (B, k) -> (B, H, k)
        (x, y), angle = z[:, None].chunk(2, -1), self.times * self.speed
        return torch.cat([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], -1)


ra.add_model("rotation_mlp", like="koopman_mlp", propagator=Rotation)
[mine] = train([Job(lorenz, "rotation_mlp", small, **brief)], label="rotation_mlp")
print("test MSE under 0.2:", mine.summary()["test_mse"] < 0.2)
