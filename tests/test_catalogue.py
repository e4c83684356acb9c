import numpy as np
import pytest
from scipy.spatial import KDTree

from relalign.errors import InputError
from relalign.study.survey import flow_data
from relalign.systems.catalogue import Flow, Unusable, flow_names, select_flows, separate


def test_shares_of_the_catalogue_cover_it_once():
    assert [name for i in range(1, 8) for name in select_flows([f"{i}/7"])] == flow_names() == select_flows(["1/1"])
    assert select_flows(["Chua", "dysts:Chen", "Chua"]) == ["Chen", "Chua"]


@pytest.mark.parametrize(
    ("item", "message"), [("Rosler", "Rossler"), ("0/3", "1 <= i"), ("4/3", "1 <= i"), ("1/999", "1 <= i")]
)
def test_a_bad_choice_of_flows_is_refused(item, message):
    with pytest.raises(InputError, match=message):
        select_flows([item])


@pytest.mark.parametrize("name", ["Duffing", "CaTwoPlusQuasiperiodic"])  # with a folded angle; with an inherited field
@pytest.mark.slow
def test_an_orbit_is_the_catalogues_own(name):
    flow = Flow(name)
    times, theirs = flow.definition.make_trajectory(50, return_times=True, method="LSODA", rtol=1e-10, atol=1e-12)
    ours = flow.orbit(np.stack([flow.start, 1.1 * flow.start]), 49, times[1])
    np.testing.assert_allclose(flow.observe(ours)[0], theirs[1:], atol=1e-5)


def test_the_growth_of_a_gap_gives_known_exponents():
    stretch = separate(lambda x: x * [0.5, 1.5], np.zeros((3, 2)), 40, 1e-3)
    np.testing.assert_allclose(stretch[20:], np.log(1.5), atol=1e-5)
    logistic = separate(lambda x: 4 * x * (1 - x), np.random.default_rng(0).uniform(size=(20, 1)), 200, 1e-10)
    assert logistic.mean() == pytest.approx(np.log(2), abs=0.01)
    assert separate(np.zeros_like, np.ones((1, 2)), 5, 1e-3).max() < -10  # twins that merge give no NaN


@pytest.mark.slow
def test_lorenz_is_sampled_at_fifty_steps_to_its_lyapunov_time(notebook):
    lyapunov_time = notebook("14").lyapunov_time
    flow = Flow("Lorenz")
    assert 1 / (time := lyapunov_time(flow)) == pytest.approx(0.906, rel=0.05)
    data = flow_data(flow, time, n=2, T=200)
    assert data.dt == time / 50 and data.train.shape == data.test.shape == (2, 200, 3)
    assert KDTree(data.train.flatten(0, 1)).query(data.test.flatten(0, 1))[0].min() > 0
    x = (data.test * data.std + data.mean).double().numpy()
    np.testing.assert_allclose(flow.orbit(x[:, 0], 10, data.dt), x[:, 1:11], atol=1e-3)


@pytest.mark.slow
def test_a_flow_is_dropped_by_its_dynamics_or_by_a_count(notebook):
    lyapunov_time = notebook("14").lyapunov_time
    with pytest.raises(Unusable, match="not chaotic"):
        lyapunov_time(Flow("KawczynskiStrizhak"))
    with pytest.raises(Unusable, match="leaves its chaos"):
        flow_data(Flow("KawczynskiStrizhak"), 5.0, n=1, T=500)
    with pytest.raises(Unusable, match="more than 5,000 evaluations"):
        lyapunov_time(slow := Flow("Lorenz", budget=5000))
    assert slow.evaluations <= 5002
    drifting = Flow("Duffing")
    drifting.observe = lambda states: states  # its phase is then not folded
    with pytest.raises(Unusable, match="drifts"):
        flow_data(drifting, 7.5, n=1, T=500)
