"""Tests that results on a Dask cluster equal local results, even if workers are killed."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from distributed import Client, LocalCluster

import latewood as lw
from latewood.core.executor import Executor
from tests.datasets import make_auctions


@pytest.fixture(scope="module")
def client():
    """A client of a local cluster with two worker processes, which Dask restarts if they die."""
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def count_executed_tasks(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def get_worker_pids(client):
    return list(client.run(os.getpid).values())


def test_train_and_predict_on_cluster_match_local_results(client, run_cli, tmp_path):
    frame = make_auctions(800, inflation=0.2)
    frame.write_csv(tmp_path / "sales.csv")
    initial_task_count = count_executed_tasks(client)
    local_run = lw.train(tmp_path / "sales.csv", "price", time="sold", out=tmp_path / "local")
    arguments = ["train", "sales.csv", "--target", "price", "--time", "sold", "--out", "distributed"]
    run_cli(*arguments, "--cluster", client.scheduler.address)
    # Equal results would prove nothing if the command had ignored the cluster.
    assert count_executed_tasks(client) > initial_task_count + 20
    assert (tmp_path / "local/model.lw").read_bytes() == (tmp_path / "distributed/model.lw").read_bytes()
    assert local_run.model.predict(frame, cluster=client).equals(local_run.model.predict(frame))


@pytest.mark.filterwarnings("error::UserWarning")
def test_map_tasks_uses_every_worker_and_survives_loss_of_all_workers(client):
    def get_pid_and_element(shared_array, index):
        return os.getpid(), shared_array[index]

    client.wait_for_workers(2)
    executor = Executor(1, client)
    shared_array = np.arange(2_000_000)
    pids, elements = zip(*executor.map_tasks(get_pid_and_element, (shared_array,), range(20)), strict=True)
    assert elements == tuple(range(20))
    assert set(pids) == set(get_worker_pids(client))

    # This destroys every copy of the array on the cluster.
    for pid in set(pids):
        os.kill(pid, signal.SIGKILL)
    results = executor.map_tasks(get_pid_and_element, (shared_array,), range(20))
    assert [element for _, element in results] == list(range(20))
    client.wait_for_workers(2)


def test_fit_is_unaffected_by_killed_worker(client):
    frame = make_auctions(30_000)
    plan = lw.Plan("price", time=("sold",), trees=300, leaf=10)
    worker_pid = get_worker_pids(client)[0]
    initial_task_count = count_executed_tasks(client)
    worker_killed = threading.Event()

    def kill_worker_during_fit():
        # Wait for 60 tasks, so that the fit is under way.
        while count_executed_tasks(client) < initial_task_count + 60:
            time.sleep(0.02)
        os.kill(worker_pid, signal.SIGKILL)
        worker_killed.set()

    threading.Thread(target=kill_worker_during_fit, daemon=True).start()
    distributed_model = lw.fit(frame, plan, cluster=client)
    assert worker_killed.is_set()
    assert distributed_model.predict(frame[:500]).equals(lw.fit(frame, plan).predict(frame[:500]))
