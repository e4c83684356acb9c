"""The textbook models, against their equations and against other libraries, and the registry that names them."""

import numpy as np
import pytest
import torch
from fast_parts import noise
from reservoirpy.nodes import Reservoir
from torch import nn

import relalign as ra
from relalign.errors import InputError
from relalign.grid import train
from relalign.models import BUILT_IN, Config, check_shapes, family
from relalign.models.propagators import Koopman
from relalign.models.transformer import CausalTransformer
from relalign.systems import sample_windows
from relalign.training import Job


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_forecast_depends_on_its_own_window_through_the_latent_alone(name):
    model = ra.make_model(name, d=2, L=9, H=7, k=6).eval()
    if name == "esn":
        model.fit(noise(30, 9, 2), noise(30, 7, 2))
    past = noise(5, 9, 2)
    z = model.encode(past)
    forecast = model(past)

    assert z.shape == (5, 6)
    assert forecast.shape == (5, 7, 2)
    torch.testing.assert_close(forecast, model.decode(z))
    torch.testing.assert_close(forecast[3:4], model(past[3:4]))


def test_a_seed_fixes_the_weights_and_a_family_does_not_share_them():
    def latents(name, seed):
        return ra.make_model(name, d=3, seed=seed).encode(noise(2, 144, 3))

    generator_before = torch.get_rng_state()
    assert torch.equal(latents("gru", 0), latents("gru", 0))
    assert not torch.allclose(latents("gru", 0), latents("gru", 1))
    assert not torch.allclose(latents("gru", 0), latents("ar_gru", 0))
    assert torch.equal(generator_before, torch.get_rng_state())


@pytest.mark.parametrize("H", [1, 2, 7, 50])
def test_koopman_is_the_matrix_power(H):
    koopman = Koopman(Config(d=1, H=H, k=4)).double()
    z = noise(3, 4).double()
    K = torch.eye(4) + koopman.A / H
    powers = [z @ torch.linalg.matrix_power(K, h + 1).T for h in range(H)]
    torch.testing.assert_close(koopman(z), torch.stack(powers, 1))


def test_the_ode_integrates_the_field_that_it_has():
    ode = ra.make_model("node_mlp", d=3, H=20).propagator
    z = noise(4, 32)
    with_tanh = ode(z)
    ode.field[1] = nn.GELU()
    with_gelu = ode(z)
    ode.solver = "dopri8"

    assert (with_gelu - ode(z)).abs().max() < 1e-4
    assert (with_gelu - with_tanh).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("system", ["lorenz", "logistic_map"])
def test_fixed_steps_agree_with_torchdiffeq_after_training(system):
    data = ra.load_system(system)
    job = Job(data, "node_mlp", Config(data.d, L=16), batch=16, steps_per_epoch=150, max_epochs=1, windows=100)
    [run] = train([job])
    ode = run.model().propagator.requires_grad_(False)
    fixed = ode(run.latents)
    ode.solver = "dopri8"

    error = (fixed - ode(run.latents)).norm()
    distance_travelled = (fixed - run.latents[:, None]).norm()
    assert error < 1e-3 * distance_travelled


def test_transformer_is_causal():
    net = CausalTransformer(Config(d=1, layers=2), T=8, inputs=3, outputs=2)
    x = noise(2, 8, 3)
    changed = x.clone()
    changed[:, 5] += 1
    has_moved = (net(x) - net(changed)).abs().amax(dim=(0, 2)) > 1e-6
    assert has_moved.tolist() == [False] * 5 + [True] * 3


def test_esn_states_match_reservoirpy():
    esn = ra.make_model("esn", d=2, k=40, leak=0.3, radius=0.8)
    peer = Reservoir(W=esn.W.numpy(), Win=esn.W_in.numpy(), bias=esn.bias.numpy(), lr=0.3)
    x = noise(1, 60, 2).double()

    np.testing.assert_allclose(esn.states(x)[0], peer.run(x[0].numpy()), atol=1e-12)
    assert np.abs(np.linalg.eigvals(esn.W)).max() == pytest.approx(0.8)
    assert (esn.W != 0).float().mean() < 0.2


def test_esn_first_output_is_the_next_state():
    data = ra.load_system("lorenz")
    fitted = sample_windows(data.train, 32, 5, 300)
    test = sample_windows(data.test, 32, 5, 300)
    esn = ra.make_model("esn", d=3, L=32, H=5, k=100)
    esn.fit(fitted.past, fitted.future)
    first_output = esn(test.past)[:, 0]

    def error_against(state):
        return (first_output - state).square().mean()

    assert error_against(test.future[:, 0]) < error_against(test.state) / 50
    assert error_against(test.future[:, 0]) < error_against(test.future[:, 1]) / 50


def test_a_part_that_does_not_fit_is_named_before_training():
    ra.add_model("mine", like="gru", encoder=lambda config: nn.Linear(config.d, config.k))
    with pytest.raises(InputError, match=r"mine: the encoder returns \(64, 144, 32\), not \(64, k\)"):
        ra.train("mine", "lorenz(n=1)")


@pytest.mark.parametrize(
    ("role", "part", "message"),
    [
        ("encoder", nn.GRU(3, 6, batch_first=True), r"the encoder returns a tuple, not \(5, k\)"),
        ("propagator", nn.Linear(7, 6), r"the propagator, given \(5, 6\), fails with RuntimeError"),
        ("propagator", nn.GRU(6, 6), "the propagator returns a tuple, not a tensor"),
        ("decoder", nn.Linear(6, 2), r"the decoder returns \(5, 4, 2\), not \(5, 4, 3\)"),
    ],
)
def test_check_shapes_names_the_part_and_what_is_wrong(role, part, message):
    model = ra.make_model("gru", d=3, L=8, H=4, k=6)
    setattr(model, role, part)
    with pytest.raises(InputError, match=message):
        check_shapes("mine", model, noise(5, 8, 3), noise(5, 4, 3))


def test_a_class_that_cannot_be_built_from_a_config_is_named():
    ra.add_model("mine", like="gru", decoder=nn.Linear)
    with pytest.raises(InputError, match="mine: building it from the config fails with TypeError.*one argument"):
        ra.make_model("mine", d=3)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("gru", {"like": "mlp"}, "built-in"),
        ("mine", {"like": "gru", "encoder": nn.Linear(3, 32)}, "give its class"),
        ("mine", {}, "give either"),
        ("mine", {"model": Koopman, "like": "gru"}, "give either"),
        ("mine", {"model": Koopman, "propagator": Koopman}, "give either"),
        ("mine", {"like": "esn"}, "unknown model to start from"),
        ("mine", {"like": "gru", "family": "rnn"}, "unknown family"),
        ("mine", {"like": "gru", "search": {"seed": [1, 2]}}, "cannot name a hyperparameter"),
        ("mine", {"like": "gru", "search": {"beta": 0.1}}, "give a list"),
    ],
)
def test_add_model_refuses_what_it_cannot_use(name, arguments, message):
    with pytest.raises(InputError, match=message):
        ra.add_model(name, **arguments)


def test_a_copy_of_an_added_model_inherits_its_search_and_may_join_a_family():
    ra.add_model("first", like="gru", search={"k": np.array([5, 7])})
    ra.add_model("second", like="first", propagator=Koopman, family="gru")
    assert ra.make_model("second", d=3).propagator.A.shape == (5, 5)
    assert (family("first"), family("second")) == ("first", "gru")


@pytest.mark.slow
def test_the_edited_part_of_notebook_02_enters_the_study_as_its_steps_say(lab):
    [part] = lab.open("02").cells("edited-part")
    lab.edit("02", "define.models(\n", f"{part}\n\ndefine.models(\n")
    lab.edit("02", "compose(MLPEncoder, Koopman, MLPDecoder)", "compose(MLPEncoder, Rotation, MLPDecoder)")
    lab.train(models="koopman_mlp")

    newest_file = max(lab.out.glob("store/*.safetensors"), key=lambda file: file.stat().st_mtime_ns)
    run = ra.load(newest_file)
    path = run.model().propagator(run.latents)
    torch.testing.assert_close(path[:, -1].norm(dim=1), run.latents.norm(dim=1), rtol=1e-3, atol=0)
