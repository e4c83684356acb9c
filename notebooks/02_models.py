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
#     defines: models
#     main: true
#     name: 02_models
#     stage: definitions
#     uses:
#     - systems
#     - models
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
# The encoder $\phi$ compresses the window into a latent $z \in \mathbb{R}^k$, the propagator $\mathcal{P}$ moves $z$
# through time, and the decoder $\psi$ reads states from the result. The study compares the $z$ of different models. The
# published study has $L = 144$ and $H = 50$. Shapes use fixed letters: $B$ windows, $d$ channels, $k$ latent features.
#
# [The answer](#The-answer) is at the end.

# %% tags=["parameters"]
profile = None  # None reads the published study; "smoke", "quick" or "paper" runs your own
out = None  # where your own study is kept; None means runs/<profile>
changes = {}  # settings that differ from the profile, such as {"seeds": 3}

# %% tags=["setup"]
import matplotlib.pyplot as plt
import pandas as pd
import torch

import relalign as ra
from relalign.models import MODELS, PAPER_MODELS, Forecaster, check_shapes, family, mlp, recurrent, transformer
from relalign.study import Study, plots
from relalign.study.answers import FAMILY_NAMES, conclude, listing
from relalign.systems import sample_windows

study = Study(profile, out, changes, fresh=True)
print(study)

# %% [markdown]
# In code, the three steps are three torch modules in a row. This notebook prints each class from `lib/relalign/models`,
# so what you read is what trains. [Further down](#Your-turn:-edit-a-part), you take one into a cell and change it.

# %%
plots.source(Forecaster)

# %% [markdown]
# `forward` has no argument for the future, so no forecast can see it, in training or in testing.
#
# ## The study's models
#
# Ten models combine three families of encoder and decoder with a choice of propagator. The eleventh is an echo-state
# network (ESN). The cell below is a *definition*: the study trains exactly this table. Swap a part, say
# `partial(NeuralODE, activation=torch.nn.GELU)` for `NeuralODE`, or drop a line, and save the notebook. Every later
# notebook that has a `profile` follows, from [03](03_training.ipynb) on. Only the changed models are trained again.

# %% tags=["definition"]
from functools import partial

from relalign.models import Config, compose, readout
from relalign.models.esn import ESN
from relalign.models.mlp import MLPDecoder, MLPEncoder
from relalign.models.propagators import Identity, Koopman, NeuralODE
from relalign.models.recurrent import GRUDecoder, GRUEncoder, LatentGRU, ar_gru
from relalign.models.transformer import TransformerEncoder, latent_transformer, transformer_decoder
from relalign.study import define

define.models(
    {
        "mlp": compose(MLPEncoder, Identity, partial(MLPDecoder, steps=1)),
        "koopman_mlp": compose(MLPEncoder, Koopman, MLPDecoder),
        "node_mlp": compose(MLPEncoder, NeuralODE, MLPDecoder),
        "gru": compose(GRUEncoder, LatentGRU, readout),
        "ar_gru": ar_gru,
        "koopman_gru": compose(GRUEncoder, Koopman, GRUDecoder),
        "node_gru": compose(GRUEncoder, NeuralODE, GRUDecoder),
        "transformer": compose(TransformerEncoder, latent_transformer, readout),
        "koopman_transformer": compose(TransformerEncoder, Koopman, transformer_decoder),
        "node_transformer": compose(TransformerEncoder, NeuralODE, transformer_decoder),
        "esn": ESN,
    }
)

# %% [markdown]
# Each part is built from a `Config`, which holds the sizes. Here is every model at its default size, for the three
# channels of the Lorenz system. [Notebook 03](03_training.ipynb) tunes the sizes. The ESN has no weights that are
# trained by gradient.

# %%
L, H = 32, 50
lorenz = ra.load_system("lorenz")
windows = sample_windows(lorenz.test, L, H, N=8)
model_names = [name for name in study.settings.models if name in MODELS]

sizes = {}
for name in model_names:
    model = ra.make_model(name, d=lorenz.d, L=L, H=H)
    check_shapes(name, model, windows.past, windows.future)  # after an edit, this names a part that does not fit
    z = model.encode(windows.past)  # (B, k)
    sizes[name] = {"k": z.shape[1], "weights": sum(weight.numel() for weight in model.parameters())}
pd.DataFrame(sizes).T

# %% [markdown]
# ## Three families
#
# A **multilayer perceptron** (MLP) sees the window as one flat vector, and writes all $H$ states at once.

# %%
plots.source(mlp.mlp, mlp.MLPEncoder, mlp.MLPDecoder)

# %% [markdown]
# A **gated recurrent unit** (GRU) reads the window state by state, and the paper calls this family the RNNs, for
# recurrent neural networks. Its own propagator steps on with no input, $z_{h+1} = \mathrm{GRU}(0, z_h)$. In `ar_gru`,
# for *autoregressive* (AR), it is fed its own output, $z_{h+1} = \mathrm{GRU}(\psi(z_h), z_h)$.

# %%
plots.source(recurrent.GRUEncoder, recurrent.LatentGRU, recurrent.AutoregressiveGRU)

# %% [markdown]
# A **transformer** lets each step attend to the earlier ones. The latent is the last token's output.

# %%
plots.source(transformer.Block, transformer.CausalTransformer, transformer.TransformerEncoder)

# %% [markdown]
# ## Koopman: a linear step
#
# $$z_{h+1} = K z_h$$
#
# The encoder must find coordinates in which the dynamics are linear.

# %%
plots.source(Koopman)

# %% [markdown]
# If $K$ is a quarter turn, four steps should carry $(1, 0)$ once around the circle.

# %%
quarter_turn = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
koopman = Koopman(Config(d=1, H=4, k=2))
koopman.A.data = 4 * (quarter_turn - torch.eye(2))  # A = H (K - I)

start = torch.tensor([[1.0, 0.0]])  # (B, k), for one window
koopman(start)[0].int().tolist()

# %% [markdown]
# ## Neural ODE: a learned flow
#
# $$\frac{dz}{dt} = f_\theta(z)$$
#
# The names and the figures shorten this to NODE. The field $f_\theta$ is a small network, and `solver` names the method
# that integrates it. The study's default, `"fixed"`, takes ten Runge-Kutta steps and interpolates between them. The
# others are methods of torchdiffeq.

# %%
plots.source(NeuralODE.__init__, NeuralODE.fixed_steps)

# %% [markdown]
# Are ten steps enough? We integrate one untrained field from 50 random latents, and measure how far each solver is
# from `dopri8`, an adaptive method of high order. `euler` and `rk4` take one step for each of the $H$ outputs.

# %%
torch.manual_seed(0)
ode = NeuralODE(Config(d=3, H=H)).requires_grad_(False)
starts = torch.randn(50, 32)  # (B, k)

ode.solver = "dopri8"
reference_paths = ode(starts)  # (B, H, k)

largest_errors = {}
for solver in ("euler", "rk4", "fixed"):
    ode.solver = solver
    errors = (ode(starts) - reference_paths).abs()
    largest_errors[solver] = errors.amax(dim=(0, 2))  # (H,)
assert largest_errors["fixed"].max() < 1e-3

errors_by_step = pd.DataFrame(largest_errors, index=range(1, H + 1))
_ = errors_by_step.plot(logy=True, xlabel="step", ylabel="largest error", figsize=(6, 2.4))

# %% [markdown]
# ## The echo-state network: no gradients
#
# $$r_t = (1 - a)\, r_{t-1} + a \tanh(W r_{t-1} + W_{\mathrm{in}} x_t + b), \qquad
# \hat{x}_{t+1} = W_{\mathrm{out}} r_t + b_{\mathrm{out}}$$
#
# The latent is the state $r$ of a *reservoir*, and $a$ is its leak rate. The weights $W$, $W_{\mathrm{in}}$ and $b$ are
# random and stay so. Only the read-out is fitted, by ridge regression, so the ESN's latent space is the same before and
# after training.

# %%
plots.source(ESN.step, ESN.decode, ESN.fit)

# %% [markdown]
# ## Forecasts
#
# `ra.train` trains a single model. One of each family gets 150 steps here, far fewer than in the study.

# %%
brief_training = {
    "L": L,
    "H": H,
    "batch": 32,
    "steps_per_epoch": 150,
    "max_epochs": 1,
    "windows": 200,
    "loss": "mse",
    "device": "cpu",  # runs this short gain nothing from a GPU
}
latent_sizes = {"mlp": 32, "ar_gru": 32, "transformer": 32, "esn": 100}

runs = {}
for name, k in latent_sizes.items():
    runs[name] = ra.train(name, lorenz, k=k, **brief_training)
    if MODELS[name] is PAPER_MODELS[name]:  # a model that you have edited may do worse
        assert runs[name].summary()["test_mse"] < 0.2

# %% [markdown]
# Each model now forecasts from the same test window, in the system's own units. Beyond its horizon $H$, it goes on by
# reading its own forecast.

# %%
stretch = lorenz.test[3, 100 : 100 + L + 2 * H]  # (L + 2H, d), z-scored
truth = stretch * lorenz.std + lorenz.mean
past = truth[None, :L]  # (1, L, d)
forecasts = {name: run.forecast(past, steps=2 * H)[0] for name, run in runs.items()}

all_steps = range(1 - L, 2 * H + 1)
future_steps = range(1, 2 * H + 1)
figure, axes = plt.subplots(1, 3, figsize=(9, 2.9))
for channel, ax in enumerate(axes):
    [truth_line] = ax.plot(all_steps, truth[:, channel], color="0.8", lw=5, label="truth")
    for name, forecast in forecasts.items():
        ax.plot(future_steps, forecast[:, channel], color=plots.colour(name))
    ax.axvline(H, color="0.5", ls=":")
    ax.set(xlabel="steps after the window", title="xyz"[channel])
plots.model_legend(figure, runs, [truth_line, plots.key("the horizon H", ":")])

# %% [markdown]
# The ESN follows the flow closely. After so little training, the three networks catch only its rough course. In all
# four, the latent is what the model has made of the window, and the forecast depends on nothing else. Whether such
# different models *represent* the flow alike is the question of the study.
#
# ## Your turn: edit a part
#
# To change a part, copy its class from above into a cell, and edit it there. Below is `Koopman` with one edit. Its
# step is now $K = \exp((A - A^\top) / H)$, which is a rotation, so the latent can neither grow nor decay.

# %% tags=["edited-part"]
import torch
from torch import Tensor, nn


class Rotation(nn.Module):
    """A linear step that keeps the length of z, taken H times."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.A = nn.Parameter(0.5 * torch.randn(config.k, config.k) / config.k**0.5)
        self.H = config.H

    def forward(self, z: Tensor) -> Tensor:
        """The path that starts from each latent: (B, k) -> (B, H, k)."""
        K = torch.linalg.matrix_exp((self.A - self.A.T) / self.H)  # the edit
        path = []
        for _ in range(self.H):
            z = z @ K.T
            path.append(z)
        return torch.stack(path, dim=1)


# %% [markdown]
# `ra.add_model` makes a copy of a model with that part. After training, every step of a path should still be as long as
# the latent that it started from.

# %%
ra.add_model("rotation_mlp", like="koopman_mlp", propagator=Rotation)
rotating = ra.train("rotation_mlp", lorenz, **brief_training)

z = rotating.latents  # (N, k), of the test windows
path = rotating.model().propagator(z)  # (N, H, k)
growth = path.norm(dim=2) / z.norm(dim=1, keepdim=True)
assert (growth - 1).abs().max() < 1e-3

# %% [markdown]
# So far the edit holds only in this notebook. To put it into the study:
#
# 1. Paste the cell with the class into the definition cell, above `define.models`.
# 2. In the table there, write `Rotation` for `Koopman`, in one row or in all three.
# 3. Save the notebook, and run [notebook 03](03_training.ipynb).
#
# A part of your own trains as plain PyTorch. The parts that you left alone keep their
# [faster versions](../docs/kernels.md).
#
# ## Your turn: a whole model
#
# Any module with `encode` and `forward` will do. It may bring its own loss, and its own hyperparameters, which the
# sweep tunes. This LSTM's loss has a penalty on large latents, with the weight `beta`. To put it into the study's
# figures, move the next cell's lines into the definition cell, or tag that cell `definition` (right sidebar: the gear,
# Common Tools), and save.

# %%
from torch import Tensor, nn


class LSTM(nn.Module):
    """An LSTM reads the window, and one linear layer writes the whole forecast."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.lstm = nn.LSTM(config.d, config.k, batch_first=True)
        self.head = nn.Linear(config.k, config.H * config.d)
        self.H = config.H
        self.beta = config.beta

    def encode(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, k)
        hidden_states, _ = self.lstm(past)
        return hidden_states[:, -1]

    def decode(self, z: Tensor) -> Tensor:  # (B, k) -> (B, H, d)
        return self.head(z).unflatten(1, (self.H, -1))

    def forward(self, past: Tensor) -> Tensor:  # (B, L, d) -> (B, H, d)
        return self.decode(self.encode(past))

    def loss(self, past: Tensor, future: Tensor) -> Tensor:
        z = self.encode(past)
        error = (self.decode(z) - future).square().mean()
        return error + self.beta * z.square().mean()


ra.add_model("lstm", LSTM, search={"beta": [0.01, 0.1, 1.0]})

# %% [markdown]
# The penalty should shrink the latents.

# %%
without_penalty = ra.train("lstm", lorenz, beta=0, **brief_training)
with_penalty = ra.train("lstm", lorenz, beta=1, **brief_training)
assert with_penalty.latents.square().mean() < without_penalty.latents.square().mean() / 2

# %% [markdown]
# ## The answer

# %% tags=["answer"]
default_sizes = pd.DataFrame(sizes).T
smallest, largest = default_sizes.k.min(), default_sizes.k.max()
family_sizes = default_sizes.index.map(family).value_counts(sort=False)
families = [f"{FAMILY_NAMES.get(name, name)} ({count})" for name, count in family_sizes.items()]
conclude(
    [
        f"The study's {len(sizes)} models are {listing(families)}; within a family they differ in how they step the "
        f"latent forward in time.",
        f"Each encodes its window as a vector, of at least {smallest} and at most {largest} numbers at the default "
        f"sizes, and forecasts from that alone.",
        "That vector, taken straight after the encoder, is the latent that the study compares.",
    ]
)

# %% [markdown]
# **Next:** [3. Training](03_training.ipynb) — How is each forecaster tuned and trained, and what happens to its latent
# space on the way?
