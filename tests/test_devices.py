"""Choosing a device on machines that we do not have, and refusing a job that would fail on a GPU."""

import ast
import functools
import shutil
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import relalign as ra
from relalign import grid
from relalign._runtime import notebooks
from relalign._runtime.announcement import announcement
from relalign._runtime.engine import device_checks, devices, job_queue
from relalign._runtime.engine.device_checks import check_job_on
from relalign._runtime.engine.devices import choose_device
from relalign._runtime.resolve import resolve_settings
from relalign._runtime.results.machine import machine_record
from relalign.errors import InputError
from relalign.models import BUILT_IN, Config
from relalign.study import Study
from relalign.training import Job, mse

pytestmark = pytest.mark.slow

needs_gpu = pytest.mark.skipif(devices.gpu_problem() is not None, reason="needs a CUDA GPU")
lorenz = functools.cache(lambda: ra.load_system("lorenz", n=3, T=300))


def job(model="mlp", **options):
    config = Config(d=3, L=8, H=6, k=8, width=8, dropout=0.1)
    return Job(lorenz(), model, config, batch=8, steps_per_epoch=2, max_epochs=1, windows=20, anchors=5, **options)


# Machines

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver."
OLD_CARD = "CUDA error: no kernel image is available for execution on the device\nSearch for it in the manual."
MACHINES = {  # is_available(), device_count(), whether it has nvidia-smi, and what a kernel raises
    "working": (True, 1, True, None),
    "no GPU": (False, 0, False, RuntimeError("Found no NVIDIA driver on your system.")),
    "old driver": (False, 1, False, RuntimeError(OLD_DRIVER)),
    "old card": (True, 1, True, RuntimeError(OLD_CARD)),
    "full card": (True, 1, True, RuntimeError("CUDA error: out of memory")),
    "torch for the CPU": (False, 0, True, AssertionError("Torch not compiled with CUDA enabled")),
}
BROKEN = {  # the cause and the fix
    "old driver": ('too old (found version 11040)"', "update the NVIDIA driver"),
    "old card": ("no kernel image", "a build of torch that supports this card"),
    "full card": ("out of memory", "name a free card"),
    "torch for the CPU": ("not compiled with CUDA", "a build of torch for CUDA"),
}


@pytest.fixture
def machine(monkeypatch):
    """`machine("old card")` makes torch behave as on that machine. It returns a list of what has started CUDA."""

    def become(name):
        available, count, has_nvidia_smi, failure = MACHINES[name]
        started_by = []
        ones = torch.ones

        def start_cuda(caller):
            started_by.append(caller)
            if failure is not None:
                warnings.warn("a dozen lines from torch", stacklevel=1)
                raise failure

        def ones_on_any_device(*shape, device=None, **options):
            if device == "cuda":
                start_cuda("a kernel")
            return ones(*shape, **options)

        def is_available():
            started_by.append("is_available")
            return available

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(shutil, "which", lambda program: program if has_nvidia_smi else None)
        monkeypatch.setattr(torch, "ones", ones_on_any_device)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index=0: start_cuda("its name") or "A card")
        return started_by

    devices._try_a_kernel.cache_clear()
    yield become
    devices._try_a_kernel.cache_clear()


@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.filterwarnings("error")
def test_auto_takes_the_cpu_and_says_why_once(machine, capsys, name):
    machine(name)
    assert [choose_device("auto"), choose_device("auto")] == ["cpu", "cpu"]
    [line] = capsys.readouterr().err.splitlines()
    cause, fix = BROKEN[name]
    assert line.startswith("Using the CPU") and cause in line and fix in line


@pytest.mark.parametrize("name", BROKEN)
def test_cuda_is_refused_with_the_cause_unless_a_cluster_trains(machine, name):
    machine(name)
    with pytest.raises(InputError) as refusal:
        ra.train("mlp", lorenz(), device="cuda")
    [line] = str(refusal.value).splitlines()
    cause, fix = BROKEN[name]
    assert cause in line and fix in line
    assert choose_device("cuda", remote=True) == "cuda"


def test_a_working_gpu_is_tried_once_and_chosen(machine, capsys):
    started_by = machine("working")
    assert [choose_device("auto"), choose_device("cuda")] == ["cuda", "cuda"]
    assert started_by.count("a kernel") == 1 and capsys.readouterr().err == ""


def test_nothing_is_said_where_there_is_no_gpu_or_it_is_hidden(machine, monkeypatch, capsys):
    machine("no GPU")
    assert choose_device("auto") == "cpu"
    machine("torch for the CPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto") == "cpu"
    assert capsys.readouterr().err == ""


def describe(**changes):
    settings = resolve_settings("smoke", changes)
    return machine_record(settings.device, bool(settings.scheduler))["hardware"], announcement(settings)


@pytest.mark.parametrize("name", ["working", "old driver", "old card"])
def test_a_study_on_the_cpu_leaves_cuda_alone(machine, name):
    describe(device="cpu")  # some of torch's modules ask about CUDA as they are imported
    started_by = machine(name)
    hardware, words = describe(device="cpu")
    assert hardware["gpus"] == [] and words.startswith("Training on the CPU")
    assert started_by == []


@pytest.mark.parametrize(
    ("name", "changes", "gpus", "place"),
    [
        ("working", {}, ["A card"], "1 x A card"),
        ("old driver", {}, [], "the CPU"),
        ("old card", {}, [], "the CPU"),
        ("old driver", {"device": "cuda", "scheduler": "tcp://127.0.0.1:1"}, [], "the cuda workers"),
    ],
)
def test_a_study_describes_any_machine(machine, name, changes, gpus, place):
    machine(name)
    hardware, words = describe(**{"device": "auto"} | changes)
    assert hardware["gpus"] == gpus and words.startswith(f"Training on {place}")


@needs_gpu
def test_a_study_on_the_cpu_does_not_start_a_real_gpu(tmp_path):
    script = (
        "import sys, torch; from relalign.study import Study;"
        "from relalign._runtime.results.machine import machine_record;"
        "study = Study('smoke', 'out', {'device': 'cpu'}); study.check(); machine_record('cpu', False);"
        "sys.exit(torch.cuda.is_initialized())"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


# Notebooks


def trainings_that_choose_for_themselves(source):
    """The lines of each `ra.train(...)` that names no device, neither itself nor in a dict that it unpacks."""
    nodes = list(ast.walk(ast.parse(source)))
    with_a_device = set()
    for node in nodes:
        if isinstance(node, ast.Assign) and any(text in ast.unparse(node) for text in ["'device'", *with_a_device]):
            with_a_device.add(ast.unparse(node.targets[0]).partition("[")[0])

    lines = []
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "ra.train":
            named = {keyword.arg for keyword in node.keywords}
            unpacked = {ast.unparse(keyword.value) for keyword in node.keywords if keyword.arg is None}
            if "device" not in named and not unpacked & with_a_device:
                lines.append(node.lineno)
    return lines


def test_no_notebook_lets_ra_train_choose_a_device():
    """`ra.train` knows nothing of the study, so its `auto` would take the GPU under `-p device cpu`."""
    assert trainings_that_choose_for_themselves("brief = {'L': 8}\nra.train('mlp', data, **brief)") == [2]
    scripts = [notebook.path.with_suffix(".py") for notebook in notebooks.find().values()]
    found = {path.name: trainings_that_choose_for_themselves(path.read_text()) for path in scripts}
    assert len(found) > 20
    assert {name: lines for name, lines in found.items() if lines} == {}


@pytest.mark.parametrize("number", ["02", "12", "13", "14c"])
def test_with_device_cpu_a_notebook_trains_on_the_cpu_beside_a_gpu(machine, lab, monkeypatch, number):
    class TrainingBegins(BaseException):
        pass

    def stop(work, client, device, slice_length):
        raise TrainingBegins(device)

    machine("working")
    monkeypatch.setattr(job_queue, "train_all", stop)
    with pytest.raises(TrainingBegins, match="cpu"):
        lab.run(number, tags=None, device="cpu")


def test_printing_a_study_on_the_cpu_does_not_try_the_gpu(machine, tmp_path):
    started_by = machine("working")
    print(Study("smoke", tmp_path, {"device": "cpu"}))
    assert started_by == []


# Jobs that would fail on a GPU


class Small(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.gru = nn.GRU(c.d, c.k, batch_first=True)
        self.head = nn.Linear(c.k, c.H * c.d)
        self.H = c.H

    def encode(self, past):
        return self.gru(past)[1][0]

    def forward(self, past):
        return self.head(self.encode(past)).unflatten(1, (self.H, -1))


class PlainAttribute(Small):
    def __init__(self, c):
        super().__init__(c)
        self.mixing = torch.eye(c.k)

    def encode(self, past):
        return super().encode(past) @ self.mixing


class PadsInEvaluation(Small):
    def encode(self, past):
        if not self.training:
            past = torch.cat([torch.zeros(len(past), 1, 3), past], 1)
        return super().encode(past)


class FitsWithAnIdentity(Small):
    def fit(self, past, future):
        latents = self.encode(past)
        torch.linalg.inv(latents.T @ latents + torch.eye(latents.shape[1]))


def noise_on_the_cpu(model, past, future):
    return mse(model, past + 0.1 * torch.randn(past.shape), future)


def weights_on_the_cpu(model, past, future):
    return ((model(past) - future).square().mean((0, 1)) * torch.tensor([1.0, 2.0, 3.0])).sum()


MIXING = {
    "randn": {"loss": noise_on_the_cpu},
    "tensor": {"loss": weights_on_the_cpu},
    "error": {"error": weights_on_the_cpu},
    "attribute": {"builder": PlainAttribute},
    "evaluation": {"builder": PadsInEvaluation},
    "fit": {"builder": FitsWithAnIdentity},
}


class Packed(Small):
    def encode(self, past):
        lengths = torch.full((len(past),), past.shape[1])  # torch wants these on the CPU
        return self.gru(pack_padded_sequence(past, lengths, batch_first=True))[1][0]


def with_noise(noise):
    return lambda model, past, future: mse(model, past + noise(past), future)


def shuffled(model, past, future):
    order = torch.randperm(len(past))
    return mse(model, past[order], future[order])


def branching(model, past, future):
    error = mse(model, past, future)
    return error if error.item() < 1 else error.sqrt()


def tries_and_recovers(past):
    noise = torch.randn(past.shape)
    try:
        return 0 * past + noise
    except RuntimeError:
        return noise.to(past)


def by_name(past):
    return torch.randn(past.shape, device="cuda" if past.device.type == "cuda" else "cpu")


WORKING = {
    "device=": {"loss": with_noise(lambda x: torch.randn(x.shape, device=x.device))},
    "to": {"loss": with_noise(lambda x: torch.randn(x.shape).to(x.device))},
    "type_as": {"loss": with_noise(lambda x: torch.randn(x.shape).type_as(x))},
    "copy_": {"loss": with_noise(lambda x: torch.empty_like(x).copy_(torch.randn(x.shape)))},
    "a number": {"loss": with_noise(lambda x: torch.randn(()))},
    "is_cuda": {"loss": with_noise(lambda x: torch.randn(x.shape).cuda() if x.is_cuda else torch.randn(x.shape))},
    "by number": {"loss": with_noise(lambda x: torch.randn(x.shape).cuda() if x.get_device() >= 0 else torch.ones(3))},
    "by name": {"loss": with_noise(by_name)},
    "through NumPy": {"loss": with_noise(lambda x: torch.from_numpy(x.cpu().numpy()).to(x.device))},
    "recovers": {"loss": with_noise(tries_and_recovers)},
    "indices": {"loss": shuffled},
    "item": {"loss": branching},
    "lengths": {"builder": Packed},
}


@pytest.fixture(params=["only a cluster has GPUs", pytest.param("a GPU is at hand", marks=needs_gpu)])
def either_way(request, monkeypatch):
    if request.param == "only a cluster has GPUs":
        monkeypatch.setattr(device_checks, "gpu_problem", lambda: "torch finds no GPU")


@pytest.mark.parametrize("options", MIXING.values(), ids=MIXING)
def test_a_cpu_tensor_is_refused_in_one_line_that_names_its_place_and_device(either_way, options):
    check_job_on(job(**options), "cpu")
    with pytest.raises(InputError, match=r"\(line \d+ of test_devices.py\); give each new tensor a device=") as refusal:
        check_job_on(job(**options), "cuda")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("options", WORKING.values(), ids=WORKING)
def test_what_works_on_a_gpu_is_let_through(either_way, options):
    check_job_on(job(**options), "cuda")


@pytest.mark.parametrize("model", BUILT_IN)
def test_each_built_in_model_is_tried_to_the_end_of_its_loss_and_let_through(either_way, model):
    def mixes_at_the_end(model, past, future):
        return (mse(model, past, future) * torch.ones(2)).sum()

    check_job_on(job(model), "cuda")
    with pytest.raises(InputError, match="device="):
        check_job_on(job(model, error=mixes_at_the_end), "cuda")


def test_a_bad_job_is_refused_before_any_job_trains_or_a_cluster_is_called(either_way, monkeypatch):
    monkeypatch.setattr(job_queue, "connect", lambda *arguments: pytest.fail("training began"))
    with pytest.raises(InputError, match="device="):
        grid.train([job(), job(loss=noise_on_the_cpu)], device="cuda", scheduler="tcp://127.0.0.1:1")
