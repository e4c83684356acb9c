"""One model, from `ra.train` to a file and back."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from tiny_jobs import SMALL, lorenz

import relalign as ra
from relalign.errors import InputError
from relalign.models import BUILT_IN, MODELS, PAPER_MODELS, compose, readout
from relalign.models.recurrent import GRUEncoder, LatentGRU
from relalign.systems import sample_windows

FORMAT_1 = Path(__file__).parent / "format1"
MY_MODELS = """
import torch
import relalign as ra

class LSTM(torch.nn.Module):
    def __init__(self, c):
        super().__init__()
        self.c = c
        self.lstm = torch.nn.LSTM(c.d, c.k, batch_first=True)
        self.head = torch.nn.Linear(c.k, c.H * c.d)

    def encode(self, past):
        return self.lstm(past)[0][:, -1]

    def forward(self, past):
        return self.head(self.encode(past)).unflatten(1, (self.c.H, -1))

    def loss(self, past, future):
        return (self(past) - future).square().mean() + self.c.beta * self.encode(past).square().mean()

ra.add_model("lstm", LSTM, search={"beta": [0, 1 / 3, 2], "k": [6]})
"""


def raw_windows():
    windows, data = sample_windows(lorenz().test, 8, 6, 60), lorenz()
    return windows.past * data.std + data.mean, windows.future * data.std + data.mean


@pytest.mark.parametrize("model", BUILT_IN)
def test_a_saved_run_carries_its_sizes_and_scaling(model, tmp_path):
    options = {"leak": 0.3} if model == "esn" else {"dropout": 0.1}
    run, (past, future) = ra.train(model, lorenz(), seed=1, **options, **SMALL), raw_windows()
    run.save(tmp_path / "run.safetensors")
    loaded = ra.load(tmp_path / "run.safetensors")
    assert torch.equal(loaded.forecast(past, steps=15), run.forecast(past, steps=15))
    assert loaded.job.config == run.job.config and loaded.summary() == run.summary()
    pd.testing.assert_frame_equal(loaded.history, run.history)
    torch.testing.assert_close(loaded.encode(past).float(), run.latents, atol=1e-4, rtol=0)
    error = ((loaded.forecast(past) - future) / lorenz().std).square().mean()
    assert error == pytest.approx(run.summary()["test_mse"], rel=1e-3)


def test_beyond_the_horizon_a_forecast_feeds_on_itself():
    run, past = ra.train("mlp", lorenz(), **SMALL), raw_windows()[0].numpy()
    whole = run.forecast(past, steps=14)
    assert isinstance(whole, np.ndarray) and whole.shape == (60, 14, 3)
    np.testing.assert_allclose(whole[:, :6], run.forecast(past), rtol=1e-6)
    np.testing.assert_allclose(whole[:, 6:12], run.forecast(np.hstack([past, whole[:, :6]])[:, -8:]), atol=1e-4)


def test_a_recording_far_from_zero_is_forecast_in_its_own_units(tmp_path):
    x = 1e9 + 0.3 + np.sin(np.arange(1000) / 5)[:, None]
    np.save(tmp_path / "far.npy", x)
    ra.train("esn", tmp_path / "far.npy", L=20, H=10, k=50).save(tmp_path / "run.safetensors")
    forecast = ra.load(tmp_path / "run.safetensors").forecast(x[None, 900:920], steps=30)
    np.testing.assert_allclose(forecast[0] - 1e9, x[920:950] - 1e9, atol=0.02)


def test_an_added_model_must_be_registered_and_the_same(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(MY_MODELS)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("my_models")
    ra.train("lstm", "hopf(T=50)", beta=0.5, **SMALL).save(path := tmp_path / "run.safetensors")
    assert ra.load(path).job.config.beta == 0.5 and ra.make_model("lstm", d=2).c.beta == 0
    del MODELS["lstm"]
    with pytest.raises(InputError, match="added model 'lstm'.*first import my_models"):
        ra.load(path)

    def shifted(c):
        (encoder := GRUEncoder(c)).register_forward_hook(lambda module, args, z: z + 1)
        return encoder

    MODELS["gru"] = compose(shifted, LatentGRU, readout)
    ra.train("gru", lorenz(), **SMALL).save(path)
    MODELS["gru"] = PAPER_MODELS["gru"]
    with pytest.raises(InputError, match="trained with another definition of 'gru'"):
        ra.load(path)


def test_runs_of_format_1_keep_their_scores_and_name_what_they_lack():
    table = pd.read_csv(FORMAT_1 / "study" / "tables" / "runs.csv").set_index("model")
    with np.load(FORMAT_1 / "study" / "latents" / "hopf.npz") as latents:
        past = torch.tensor(latents["past"])
    runs = {run.job.model: run for run in map(ra.load, FORMAT_1.glob("study/store/*"))}
    for name, run in runs.items():
        assert run.summary()["alignment_true"] == pytest.approx(table.alignment_true[name], abs=1e-6)
        assert run.history.alignment_true.notna().all()
        torch.testing.assert_close(run.model().encode(past).float(), run.latents, atol=1e-5, rtol=0)
        with pytest.raises(InputError, match="saved without the scaling of its data"):
            run.forecast(past)
    assert runs["esn"].job.config.leak == 0.2
    with pytest.raises(InputError, match="kept no latents of epoch 1; choose from 0, 2"):
        runs["koopman_gru"].latents_at(1)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "damaged"), (b"\x80\x04K\x01.", "damaged"), (safetensors.torch.save({"w": torch.ones(1)}), "no run of")],
)
def test_another_kind_of_file_is_refused(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        ra.load(tmp_path / "file")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ra.train("gru", lorenz(), epochs=3), "unknown option 'epochs'; choose from L, H"),
        (lambda: ra.train("gru", lorenz(), loss="l1"), "unknown loss 'l1'"),
        (lambda: ra.train("gru", lorenz(), max_epochs=0), "max_epochs is 0"),
        (lambda: ra.train("gru", lorenz(), L=460), "keep L [+] H <= 500"),
        (lambda: ra.train("gru", "lorenz(20)"), r"write them as in lorenz\(rho=20"),
        (lambda: ra.train("transformer", lorenz(), width=7), "multiple of its 2 heads"),
        (lambda: ra.train("mlp", lorenz(), **SMALL).forecast(np.zeros((8, 3))), r"give \(B, 8, 3\)"),
        (lambda: ra.train("mlp", lorenz(), **SMALL).encode(np.full((2, 8, 3), np.nan)), "window 0 of past has a NaN"),
        (lambda: ra.add_model("mine", torch.nn.Linear(1, 1)), "give its class"),
        (lambda: ra.add_model("mine"), "either a whole model's class, or like="),
        (lambda: ra.add_model("mine", like="gru", search={"beta": 0.1}), "give a list"),
        (lambda: ra.add_model("mine", like="gru", search={"seed": [1]}), "cannot name a hyperparameter"),
        (lambda: ra.add_model("mine", like="gru", family="rnn"), "unknown family 'rnn'"),
        (lambda: (ra.add_model("mine", GRUEncoder), ra.train("mine", lorenz())), "methods encode and forward"),
        (lambda: (ra.add_model("mine", lambda c: c.beta), ra.train("mine", lorenz())), "name it in add_model's search"),
        (lambda: ra.add_loss("mse", min), "built-in loss"),
    ],
)
def test_bad_input_names_the_fix(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_hyperparameter_may_have_the_name_of_something_that_a_file_records(tmp_path):
    def scaled(c):
        (encoder := GRUEncoder(c)).gru.weight_ih_l0.data *= c.dt
        return encoder

    ra.add_model("mine", like="gru", encoder=scaled, search={"dt": [0.1]})
    ra.train("mine", lorenz(), dt=0.5, **SMALL).save(tmp_path / "run")
    assert (ra.load(tmp_path / "run").job.config.dt, ra.load(tmp_path / "run").job.data.dt) == (0.5, 0.01)


def test_a_run_of_format_1_is_not_loaded_into_an_edited_model():
    MODELS["koopman_gru"] = PAPER_MODELS["gru"]
    runs = {run.job.model: run for run in map(ra.load, FORMAT_1.glob("study/store/*"))}
    assert runs["koopman_gru"].job.builder is PAPER_MODELS["koopman_gru"]
