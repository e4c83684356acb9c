import shutil

import numpy as np
import pytest
import torch

import relalign as ra
from relalign.errors import InputError
from relalign.systems import equations, make_dataset, registry, sample_windows, sampling, wake
from relalign.toolkit import sources


def raw(data, split="train"):
    return (getattr(data, split).double() * data.std + data.mean).numpy()


def polar(x):
    return np.hypot(x[..., 0], x[..., 1]), np.unwrap(np.arctan2(x[..., 1], x[..., 0]))


TIMES = 0.01 * np.arange(500)


def test_limit_cycle_matches_its_exact_solution():
    r, theta = polar(raw(ra.load_system("limit_cycle")))
    np.testing.assert_allclose(r, 1 + (r[:, :1] - 1) * np.exp(-TIMES), atol=1e-5)
    np.testing.assert_allclose(theta, theta[:, :1] + TIMES, atol=1e-5)


@pytest.mark.parametrize("mu", [0, 1])
def test_hopf_matches_its_exact_solution(mu):
    r, theta = polar(raw(ra.load_system("hopf", mu=mu)))
    start = r[:, :1] ** -2
    inverse_square = 1 + (start - 1) * np.exp(-2 * TIMES) if mu else start + 2 * TIMES
    np.testing.assert_allclose(r, inverse_square**-0.5, atol=1e-5)
    np.testing.assert_allclose(theta, theta[:, :1] + TIMES, atol=1e-5)


def test_logistic_map_obeys_its_equation():
    x = raw(ra.load_system("logistic_map"))
    np.testing.assert_allclose(x[:, 1:], 3.57 * x[:, :-1] * (1 - x[:, :-1]), atol=1e-6)


def test_lorenz_exponent_is_near_the_known_value(notebook):
    start = np.random.default_rng(0).uniform(-20, 20, (3, 40))
    assert notebook("01").lyapunov(equations.lorenz, start).mean() == pytest.approx(0.91, abs=0.04)


@pytest.mark.parametrize("reach", [np.radians(20), np.pi])
def test_pendulum_keeps_its_energy(notebook, reach):
    start = np.random.default_rng(0).uniform(-reach, reach, (4, 60))
    states = equations.integrate(equations.double_pendulum, start, 500, 0.01)
    assert notebook("01").energy_drift(states).max() < 1e-6


CHANNELS = {
    "lorenz": 3,
    "double_pendulum": 4,
    "skew_product": 6,
    "cylinder_wake": 3,
    "limit_cycle": 2,
    "hopf": 2,
    "logistic_map": 1,
    "double_pendulum_chaotic": 4,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_splits_are_disjoint_and_scaled_by_the_training_part(name):
    data = ra.load_system(name)
    d = CHANNELS[name]
    splits = [data.train, data.val, data.test]
    assert all(s.shape == (10 if name == "cylinder_wake" else 20, 500, d) for s in splits)
    torch.testing.assert_close(data.train.double().mean((0, 1)).float(), torch.zeros(d), atol=1e-5, rtol=0)
    torch.testing.assert_close(data.train.double().std((0, 1), correction=0).float(), torch.ones(d))
    assert data.test.double().mean((0, 1)).abs().max() > 1e-5
    # The logistic map's attractor is so thin that single float32 values recur: compare its starts.
    kept = slice(1) if name == "logistic_map" else slice(None)
    snapshots = [{tuple(row) for row in s[:, kept].flatten(0, 1).tolist()} for s in splits]
    assert len(set.union(*snapshots)) == sum(map(len, snapshots))


def test_one_seed_gives_one_data_set():
    a, b, c = (ra.load_system("hopf", seed=seed).train for seed in (1, 1, 2))
    assert torch.equal(a, b) and not torch.equal(a, c)


@pytest.mark.parametrize("seed", range(6))
def test_skew_product_is_driven_one_way_by_another_founder(seed):
    field, state = equations.draw_skew_product(np.random.default_rng(seed))
    drive, _, response = field.__doc__.split()
    assert drive != response

    def change(i):
        return np.subtract(field(state + np.eye(6)[i]), field(state))

    np.testing.assert_allclose(change(0)[3:], [0.05, 0, 0], atol=1e-12)
    assert not np.any([change(i)[:3] for i in (3, 4, 5)])


def test_a_still_skew_trajectory_is_resampled_once_then_refused():
    starts = set()

    def still(state):
        starts.add(tuple(state))
        return np.zeros(6)

    with pytest.raises(InputError, match="twice"):
        sampling._skew_trajectory(registry.SYSTEMS["skew_product"], still, np.ones(6), np.random.default_rng(0))
    assert len(starts) == 2


def test_every_wake_split_has_transients_and_the_real_period():
    data = ra.load_system("cylinder_wake")
    for split in ("train", "val", "test"):
        x = raw(data, split)
        assert (x[..., 2].min(1) < -50).sum() >= 3
        peaks = np.flatnonzero(np.diff(np.sign(x[5, :, 0])))
        assert np.diff(peaks) == pytest.approx(151, abs=2)


def test_wake_from_a_named_folder_is_checked(tmp_path, monkeypatch):
    for name in wake.FILES:
        shutil.copy(wake.wake_folder() / name, tmp_path)
    monkeypatch.setenv("RELALIGN_WAKE_DIR", str(tmp_path))
    assert wake.wake_folder() == tmp_path
    (tmp_path / "PODcoefficients.mat").write_bytes(b"not the data")
    with pytest.raises(InputError, match="PODcoefficients.mat is missing or altered"):
        ra.load_system("cylinder_wake")


@pytest.mark.slow
def test_wake_offline_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.delenv("RELALIGN_WAKE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(InputError, match="set RELALIGN_WAKE_DIR"):
        ra.load_system("cylinder_wake")


def test_windows_are_consecutive_and_stay_inside_ragged_trials():
    trials = [100 * i + np.arange(float(T))[:, None] for i, T in enumerate([12, 7, 9])]
    data = make_dataset("ramps", trials, trials, trials, dt=1)
    w = sample_windows(data.test, L=4, H=3)
    x = (torch.cat([w.past, w.future], 1) * data.std + data.mean).round()[..., 0]
    assert w.trial.bincount().tolist() == [6, 1, 3]
    assert torch.equal(x, (100 * w.trial + w.time)[:, None] + torch.arange(-3.0, 4))


def test_added_flows_and_maps():
    ra.add_flow("decay", lambda x: -x, lambda rng: rng.uniform(1, 2), dt=0.01)
    x = raw(ra.load_system("decay"))[..., 0]
    np.testing.assert_allclose(x, x[:, :1] * np.exp(-TIMES), atol=1e-6)
    ra.add_map("swap", lambda x: x[::-1], lambda rng: rng.normal(size=2))
    x = raw(ra.load_system("swap"))
    np.testing.assert_allclose(x[:, 1:], x[:, :-1, ::-1], atol=1e-6)
    with pytest.raises(InputError, match="splits would be equal"):
        ra.add_map("fixed", lambda x: x, lambda rng: [1.0])
    with pytest.raises(InputError, match="has 2 values but its rule returns 1"):
        ra.add_flow("short", lambda x: x[:1], lambda rng: rng.normal(size=2), dt=0.1)


def test_a_dysts_flow_has_about_a_hundred_steps_to_a_turn():
    np.random.seed(5)
    x = ra.load_system("dysts:Rossler", n=5).train[..., 0]
    assert np.random.rand() == np.random.RandomState(5).rand()  # the global generator is left alone
    turns = ((x[:, :-1] < 0) & (x[:, 1:] >= 0)).sum(1).float().mean()
    assert 4 < turns < 6
    with pytest.raises(InputError, match="choose from .*Rossler"):
        ra.load_system("dysts:Rosler")


def test_parameters_and_sampling_reach_the_equations():
    data = ra.load_system("limit_cycle", mu=2, R=3, omega=0.5, n=4, T=30, dt=0.1)
    (r, theta), times = polar(raw(data)), 0.1 * np.arange(30)
    assert data.val.shape == (4, 30, 2) and data.dt == 0.1
    np.testing.assert_allclose(r, 3 + (r[:, :1] - 3) * np.exp(-2 * times), atol=1e-5)
    np.testing.assert_allclose(theta, theta[:, :1] + 0.5 * times, atol=1e-5)
    later = ra.load_system("limit_cycle", mu=2, R=3, omega=0.5, n=4, T=20, dt=0.1, warmup=10)
    np.testing.assert_allclose(raw(later), raw(data)[:, 10:], atol=1e-5)
    at_rest = raw(ra.load_system("lorenz", rho=10, n=2, T=300, dt=0.1))[:, -1]  # x = y = ±sqrt(beta (rho - 1))
    np.testing.assert_allclose(np.abs(at_rest), [[24**0.5, 24**0.5, 9]] * 2, atol=1e-3)
    every, second = (raw(ra.load_system("cylinder_wake", n=2, T=T, dt=dt))[0] for T, dt in [(40, 0.02), (20, 0.04)])
    np.testing.assert_allclose(second, every[::2], atol=1e-4)
    plain, other = (ra.load_system("dysts:Rossler", n=1, T=50, **c).std for c in ({}, {"c": 3}))
    assert not torch.allclose(plain, other, rtol=0.01)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lorenz(mu=1)", "no parameter 'mu'; choose from sigma, rho, beta, n, T, dt, warmup"),
        ("lorenz(rho='high')", "rho is 'high'; give a number"),
        ("lorenz(rho=20", "cannot be read"),
        ("lorenz(20)", "cannot be read"),
        ("lorenz(rho=1/0)", "cannot be read"),
        ("lorenz(rho=20)(n=2)", "cannot be read"),
        ("lorentz(rho=20)", "unknown system 'lorentz'"),
        ("lorenz(dt=0)", "positive time step"),
        ("lorenz(T=1000000000)", "more than 30,000,000 states"),
        ("logistic_map(r=5)", "grows without bound"),
        ("triple", "grows without bound"),
        ("cylinder_wake(n=50)", "lower n, T, dt or warmup"),
        ("cylinder_wake(dt=0.03)", "a multiple of that"),
    ],
)
def test_bad_parameters_are_named(source, message):
    ra.add_map("triple", lambda x: 3 * x, lambda rng: rng.uniform(1, 2))
    with pytest.raises(InputError, match=message):
        sources.load_source(source, 8, 8)


def test_names_of_files_keep_their_commas_and_brackets_and_never_pass_for_a_system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hopf").mkdir()
    for name in ("a, b (1).npy", "x(n=2).npy", "hopf/1.npy"):
        np.save(name, np.sin(np.arange(300.0)))
    listed = sources.split_list("lorenz(rho=20, n=2), a, b (1).npy,x(n=2).npy,hopf,./hopf")
    data = [sources.load_source(source, 8, 8) for source in listed]
    assert [d.name for d in data] == ["lorenz(rho=20, n=2)", "a, b (1)", "x(n=2)", "hopf", "hopf_recording"]
    assert "write ./hopf" in data[3].note


def test_a_misspelt_system_is_refused_but_no_path_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trials").mkdir()
    ra.add_map("halving", lambda x: x / 2, lambda rng: rng.uniform(1, 2))
    for name in ("lorenz", "halving", "dysts:Chen", "trials", "missing.csv", "missing/trials"):
        sources.check_system_name(name)
    for name in ("lorentz", "x" * 300):
        with pytest.raises(InputError, match="choose from lorenz, .*halving, dysts:NAME, or the path of a recording"):
            sources.check_system_name(name)


def test_options_may_follow_the_key_of_an_array(tmp_path):
    np.savez(tmp_path / "eeg (1).npz", left=np.zeros(3))
    path = f"{tmp_path}/eeg (1).npz:left"
    assert sources.split_options(path) == (path, {})
    assert sources.split_options(f"{path}(raw=True)") == (path, {"raw": True})
