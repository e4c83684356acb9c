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
from relalign._runtime.engine.checks import check_jobs
from relalign.models import MODELS, PAPER_MODELS, Forecaster, mlp, recurrent, transformer
from relalign.study import Study, plots
from relalign.systems import sample_windows

study = Study(profile, out, changes, fresh=True)
print(study)

# %%
plots.source(Forecaster)

# %% [markdown]
# `forward` has no argument for the future, so no forecast can see it, in training or in testing.
#
# ## The study's models
#
# Ten models combine three families of encoder and decoder with a choice of propagator. The eleventh is an echo-state
# network. The cell below is a *definition*: the study trains exactly this table. Swap a part, say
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
# Each part is built from a config `c`, which holds the sizes. Here are the models at the default size;
# [notebook 03](03_training.ipynb) tunes it.

# %%
lorenz, L, H = ra.load_system("lorenz"), 32, 50
windows, sizes = sample_windows(lorenz.test, L, H, N=200), {}
for name in filter(MODELS.get, study.settings.models):
    check_jobs([study.job(lorenz, name, 0, L=L, H=H, loss="mse")])  # names a part that does not fit
    model = ra.make_model(name, d=3, L=L, H=H).eval()
    sizes[name] = {"k": model.encode(windows.past[:2]).shape[1], "weights": sum(p.numel() for p in model.parameters())}
pd.DataFrame(sizes).T

# %% [markdown]
# ## Three families
#
# What follows is the code that trains. Faster versions stand in for a part only as long as nobody has changed it
# ([notebook 13](your_work/13_speed.ipynb)). An **MLP** sees the window as one flat vector.

# %%
plots.source(mlp.mlp, mlp.MLPEncoder, mlp.MLPDecoder)

# %% [markdown]
# A **GRU** reads the window state by state. Its own propagator steps on with no input, $z_{h+1} = \mathrm{GRU}(z_h)$,
# or in `ar_gru` is fed its own output, $z_{h+1} = \mathrm{GRU}(\psi(z_h), z_h)$.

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
# The model must find coordinates in which the dynamics are linear.

# %%
plots.source(Koopman)

# %% [markdown]
# If $K$ is a quarter turn, four steps should carry $(1, 0)$ once around the circle.

# %%
koopman = Koopman(Config(d=1, H=4, k=2))
koopman.A.data = 4 * (torch.tensor([[0.0, -1], [1, 0]]) - torch.eye(2))  # A = H (K - I)
assert koopman(torch.tensor([[1.0, 0]]))[0].tolist() == [[0, 1], [-1, 0], [0, -1], [1, 0]]

# %% [markdown]
# ## Neural ODE: a learned flow
#
# $$\frac{dz}{dt} = f_\theta(z)$$
#
# `solver` names the integrator: any method of torchdiffeq, or `"fixed"`, the study's default, which takes ten
# Runge-Kutta steps and interpolates between them. The picture shows how far each is from a high-order solution.

# %%
plots.source(NeuralODE.__init__, NeuralODE.fixed_steps)

# %%
torch.manual_seed(0)
ode, z, paths = NeuralODE(Config(d=3, H=H)), torch.randn(50, 32), {}
for ode.solver in ("dopri8", "euler", "rk4", "fixed"):
    paths[ode.solver] = ode(z).detach()
errors = {solver: (path - paths["dopri8"]).abs().amax((0, 2)) for solver, path in paths.items() if solver != "dopri8"}
pd.DataFrame(errors, index=range(1, H + 1)).plot(logy=True, xlabel="step", ylabel="largest error", figsize=(6, 2.4))
assert errors["fixed"].max() < 1e-3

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
# `ra.train` trains a single model. One of each family gets a few seconds here, far less than in the study. Each then
# forecasts the same test window, in the system's own units, and beyond its horizon by feeding on its own output.

# %%
brief = {"L": L, "H": H, "batch": 32, "steps_per_epoch": 150, "max_epochs": 1, "windows": 200, "loss": "mse"}
brief["device"] = "cpu"  # runs this short gain nothing from a GPU
sizes = {"mlp": 32, "ar_gru": 32, "transformer": 32, "esn": 100}
runs = {name: ra.train(name, lorenz, k=k, **brief) for name, k in sizes.items()}

orbit = lorenz.test[3, 100 : 100 + L + 2 * H] * lorenz.std + lorenz.mean
forecasts = {name: run.forecast(orbit[None, :L], steps=2 * H)[0] for name, run in runs.items()}
fig, axes = plt.subplots(1, 3, figsize=(9, 2.9))
for channel, ax in enumerate(axes):
    [truth] = ax.plot(range(1 - L, 2 * H + 1), orbit[:, channel], color="0.8", lw=5, label="truth")
    for name, forecast in forecasts.items():
        ax.plot(range(1, 2 * H + 1), forecast[:, channel], color=plots.colour(name))
    ax.axvline(H, color="0.5", ls=":")
    ax.set(xlabel="steps after the window", title="xyz"[channel])
plots.model_legend(fig, runs, [truth, plots.key("the horizon H", ":")])
assert all(run.summary()["test_mse"] < 0.2 for name, run in runs.items() if MODELS[name] is PAPER_MODELS[name])

# %% [markdown]
# All four have learnt the flow, by very different means. Whether they also *represent* it alike is the question of
# the study.
#
# ## Your turn: a model of your own
#
# Any module with `encode` and `forward` will do. It may bring its own loss, and its own hyperparameters, which the
# sweep tunes. This LSTM pays for large latents. To put it into the study's figures, move the next cell's lines into
# the definition cell above, or tag that cell `definition` (right sidebar: the gear, Common Tools), and save.
#
# To change one part only, write `ra.add_model("mine", like="koopman_mlp", propagator=MyPart)`.


# %%
class LSTM(torch.nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.lstm, self.head, self.c = torch.nn.LSTM(c.d, c.k, batch_first=True), torch.nn.Linear(c.k, c.H * c.d), c

    def encode(self, past: torch.Tensor) -> torch.Tensor:  # (B, L, d) -> (B, k)
        return self.lstm(past)[0][:, -1]

    def forward(self, past: torch.Tensor) -> torch.Tensor:  # (B, L, d) -> (B, H, d)
        return self.head(self.encode(past)).unflatten(1, (self.c.H, -1))

    def loss(self, past: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
        z = self.encode(past)
        return (self.head(z) - future.flatten(1)).square().mean() + self.c.beta * z.square().mean()


ra.add_model("lstm", LSTM, search={"beta": [0.01, 0.1, 1.0]})

# %%
free, tight = (ra.train("lstm", lorenz, beta=beta, **brief) for beta in (0, 1))
assert tight.latents.square().mean() < free.latents.square().mean() / 2  # the penalty shrinks the latents
