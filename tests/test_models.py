import numpy as np
import pytest
import torch
from reservoirpy.nodes import Reservoir
from torch import nn

import relalign as ra
from relalign.errors import InputError
from relalign.grid import train
from relalign.models import BUILT_IN, Config
from relalign.models.propagators import Koopman
from relalign.models.transformer import CausalTransformer
from relalign.systems import sample_windows
from relalign.training import Job


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_forecast_depends_on_its_own_window_through_the_latent_alone(name):
    model, past = ra.make_model(name, d=2, L=9, H=7, k=6).eval(), noise(5, 9, 2)
    if name == "esn":
        model.fit(noise(30, 9, 2), noise(30, 7, 2))
    z = model.encode(past)
    assert z.shape == (5, 6) and model(past).shape == (5, 7, 2)
    torch.testing.assert_close(model(past), model.decode(z))
    torch.testing.assert_close(model(past)[3:4], model(past[3:4]))


def test_a_seed_fixes_the_weights_and_a_family_does_not_share_them():
    before, past = torch.get_rng_state(), noise(2, 144, 3)
    runs = [("gru", 0), ("gru", 0), ("gru", 1), ("ar_gru", 0)]
    first, again, *others = (ra.make_model(name, d=3, seed=seed).encode(past) for name, seed in runs)
    assert torch.equal(first, again) and not any(torch.allclose(first, other) for other in others)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("system", ["lorenz", "logistic_map"])
def test_fixed_steps_agree_with_torchdiffeq_after_training(system):
    data = ra.load_system(system)
    job = Job(data, "node_mlp", Config(data.d, L=16), batch=16, steps_per_epoch=150, max_epochs=1, windows=100)
    [run] = train([job])
    ode = run.model().propagator.requires_grad_(False)
    fixed = ode(run.latents)
    ode.solver = "dopri8"
    assert (fixed - ode(run.latents)).norm() < 1e-3 * (fixed - run.latents[:, None]).norm()


@pytest.mark.parametrize("H", [1, 2, 7, 50])
def test_koopman_is_the_matrix_power(H):
    koopman, z = Koopman(Config(d=1, H=H, k=4)).double(), noise(3, 4).double()
    K = torch.eye(4) + koopman.A / H
    powers = [z @ torch.linalg.matrix_power(K, h + 1).T for h in range(H)]
    torch.testing.assert_close(koopman(z), torch.stack(powers, 1))


def test_transformer_is_causal():
    net, x = CausalTransformer(Config(d=1, layers=2), T=8, inputs=3, outputs=2), noise(2, 8, 3)
    changed = x.clone()
    changed[:, 5] += 1
    moved = (net(x) - net(changed)).abs().amax((0, 2)) > 1e-6
    assert moved.tolist() == [False] * 5 + [True] * 3


def test_esn_states_match_reservoirpy():
    esn, x = ra.make_model("esn", d=2, k=40, leak=0.3, radius=0.8), noise(1, 60, 2).double()
    peer = Reservoir(W=esn.W.numpy(), Win=esn.W_in.numpy(), bias=esn.bias.numpy(), lr=0.3)
    np.testing.assert_allclose(esn.states(x)[0], peer.run(x[0].numpy()), atol=1e-12)
    assert np.abs(np.linalg.eigvals(esn.W)).max() == pytest.approx(0.8)
    assert (esn.W != 0).float().mean() < 0.2


def test_esn_first_output_is_the_next_state():
    data = ra.load_system("lorenz")
    fit, test = (sample_windows(split, 32, 5, 300) for split in (data.train, data.test))
    esn = ra.make_model("esn", d=3, L=32, H=5, k=100)
    esn.fit(fit.past, fit.future)
    first = esn(test.past)[:, 0]
    now, following, later = ((first - x).square().mean() for x in (test.state, *test.future.unbind(1)[:2]))
    assert following < min(now, later) / 50


def test_a_part_that_does_not_fit_is_named():
    ra.add_model("mine", like="gru", encoder=lambda c: nn.Linear(c.d, c.k))
    with pytest.raises(InputError, match=r"mine: the encoder returns \(64, 144, 32\), not \(64, k\)"):
        ra.train("mine", "lorenz(n=1)")
    with pytest.raises(InputError, match="give its class"):
        ra.add_model("mine", like="gru", encoder=nn.Linear(3, 32))
    with pytest.raises(InputError, match="built-in"):
        ra.add_model("gru", like="mlp")


def test_the_ode_integrates_the_field_that_it_has():
    ode, z = ra.make_model("node_mlp", d=3, H=20).propagator, noise(4, 32)
    with_tanh, ode.field[1] = ode(z), nn.GELU()
    with_gelu, ode.solver = ode(z), "dopri8"
    assert (with_gelu - ode(z)).abs().max() < 1e-4 < 0.01 < (with_gelu - with_tanh).abs().max()
