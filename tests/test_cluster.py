import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import dask.config
import psutil
import pytest
from distributed import LocalCluster, SpecCluster
from tiny_jobs import assert_same, job

from relalign import training
from relalign._runtime.engine import job_queue, keys
from relalign._runtime.engine.workers import connect
from relalign.errors import Interrupted
from relalign.grid import train
from relalign.models import MODELS

pytestmark = pytest.mark.slow


def test_a_grid_survives_a_killed_worker(tmp_path):
    died = tmp_path / "died"

    def fatal(c):
        """An ordinary MLP, except that the first worker to reach its 20th forward pass is killed."""
        model, calls = MODELS["mlp"](c), []

        def count(*_):
            calls.append(1)
            if len(calls) == 20 and "DASK_TEST_WORKER" in os.environ and not died.exists():
                died.write_text(str(os.getpid()))
                os.kill(os.getpid(), 9)

        model.register_forward_hook(count)
        return model

    jobs = [
        job("gru"),
        job(builder=fatal, steps_per_epoch=100),
        job("esn"),
        job("node_mlp"),
        job("transformer"),
    ]
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, env={"DASK_TEST_WORKER": "1"}, **options) as cluster:
        spread = train(jobs, tmp_path / "store", scheduler=cluster.scheduler_address, checkpoint_seconds=0.5)
    assert int(died.read_text()) != os.getpid()
    for a, b in zip(spread, train(jobs), strict=True):
        assert_same(a.state, b.state)


def test_the_stop_button_waits_for_the_workers_to_start_and_then_ends_them(monkeypatch, request):
    earlier_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier_handler))
    start_cluster = SpecCluster.__init__
    workers = []

    def stop_while_starting(cluster, *arguments, **options):
        signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
        start_cluster(cluster, *arguments, **options)
        workers.extend(psutil.Process(nanny.pid) for nanny in cluster.workers.values())

    monkeypatch.setattr(SpecCluster, "__init__", stop_while_starting)
    with pytest.raises(Interrupted, match="2 of 2 runs to go"):
        train([job(), job(seed=1)], workers=2)
    assert len(workers) == 2 and not any(worker.is_running() for worker in workers)


def test_a_worker_that_rounds_new_weights_otherwise_still_trains(monkeypatch, capsys):
    """Only this process hashes the built model, so here it can be given a hash that no worker would find."""
    monkeypatch.setattr(keys, "_built_model_hash", lambda job: "another processor's")
    train([job(builder=lambda c: MODELS["mlp"](c), seed=seed) for seed in (0, 1)], workers=2)
    assert "trains alone" not in capsys.readouterr().err


def test_local_workers_listen_on_loopback_run_the_code_of_this_process_and_end(monkeypatch, capsys):
    def with_l1(job, model, past, future):
        return (model(past) - future).abs().mean()

    me, jobs = psutil.Process(), [job(), job(loss=lambda model, past, future: (model(past) - future).abs().mean())]
    with connect("cpu", 2, "") as client:
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        listening = [c for p in (me, *workers) for c in p.net_connections("tcp") if c.status == "LISTEN"]
        assert len(workers) == 2 and {c.laddr.ip for c in listening} == {"127.0.0.1"}
        for worker in workers:
            worker.send_signal(signal.SIGINT)  # as the stop button does

        monkeypatch.setattr(
            job_queue, "connect", lambda device, count, scheduler: nullcontext(client if count > 1 else None)
        )
        plain, l1 = train(jobs, workers=2)
        assert_same(l1.state, train(jobs[1:])[0].state)
        assert set(client.run(os.getpid).values()) == {worker.pid for worker in workers}
        assert "trains alone" not in capsys.readouterr().err
        monkeypatch.setattr(training, "batch_loss", with_l1)  # the workers have imported the loop without this
        patched, _ = train([job(), job(seed=1)], workers=2)
        assert patched.key != plain.key and "trains alone" in capsys.readouterr().err
        assert_same(patched.latents, l1.latents, tolerance=1e-4)
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a shell and setsid")
def test_the_slurm_recipe_with_a_stand_in_sbatch(tmp_path, monkeypatch, capsys):
    """The stand-in runs the job script on this machine, in a folder of its own. The first job expires at once."""
    from dask_jobqueue import SLURMCluster

    def expiring(c):
        if os.getcwd() == str(tmp_path) and not (tmp_path / "expired").exists():
            (tmp_path / "expired").touch()
            os.killpg(os.getpgrp(), 9)
        return MODELS["mlp"](c)

    scripts = {
        "sbatch": f'cp "$1" {tmp_path}/job; cd {tmp_path}; echo $$ >>submitted\n'
        "setsid bash job >log 2>&1 </dev/null & echo $!",
        "scancel": 'kill "$1" 2>/dev/null; true',
    }
    for name, line in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    loopback = {
        "scheduler_options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        "worker_extra_args": ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"],
    }
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "0.2s"}),
        SLURMCluster(cores=1, processes=1, memory="4GB", **loopback) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(
            train, [job(builder=expiring)], scheduler=cluster.scheduler_address
        )  # before any worker exists
        cluster.adapt(minimum_jobs=1, maximum_jobs=1)
        assert_same(waiting.result(timeout=120)[0].state, train([job()])[0].state)
    assert len((tmp_path / "submitted").read_text().split()) >= 2 and "has no workers" in capsys.readouterr().err
    assert "#SBATCH" in (tmp_path / "job").read_text()
