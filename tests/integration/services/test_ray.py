"""On real Ray. `scripts/test-ray` runs these, cut off from the network. Elsewhere they are skipped."""

import ipaddress
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from runs import ids, manifest, manifests, stopping_before, tables, train_until
from served import is_gone, until

from grpo_flow.flows.api import advance, audit, export, train
from grpo_flow.grpo_stages.execution.executor import Executor
from grpo_flow.storage import GrpoFlowError, UserError, read_status
from grpo_flow.storage.run_folder import RunFolder

pytestmark = pytest.mark.skipif("IN_TEST_NAMESPACE" not in os.environ, reason="see scripts/test-ray")
TWO = ["learner.processes=2", "sampling.replicas=2"]


@pytest.fixture(autouse=True)
def cut_off(monkeypatch):
    assert {name for name, state in psutil.net_if_stats().items() if state.isup} == {
        "lo",
        "outward",
        "nowhere",
    }
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists()
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")  # The actors are to find it.


@pytest.fixture
def silence():
    """For the Ray that grpo-flow starts. One from Ray's own test kit asks the name server."""

    def sent():
        return psutil.net_io_counters(pernic=True)["outward"].packets_sent

    before = sent()
    yield
    assert sent() == before


@pytest.fixture
def cluster(request):
    """Two nodes, each with room for one rank and its sampler. The second may have an address of its own."""
    from ray.cluster_utils import Cluster

    nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    nodes.add_node(num_cpus=1, **getattr(request, "param", {}))
    yield nodes
    nodes.shutdown()


class Saboteur:
    """At an address, freezes a victim just before a call goes out, and kills it while that call waits."""

    def __init__(self, monkeypatch, cluster, plan):
        from grpo_flow.grpo_stages.scaling.ray_host import RayHost
        from grpo_flow.grpo_stages.scaling.sampler_pool import SamplerPool

        self.cluster, self.plan, self.killed_at, self.nodes = cluster, dict(plan), [], set()
        perform, call, sample = Executor.perform, RayHost.call, SamplerPool.sample

        def performing(executor, job):
            self.address = str(job.address)
            if len(cluster.list_all_nodes()) < 2:
                cluster.add_node(num_cpus=1, wait=False)
            return perform(executor, job)

        def calling(host, target, name, *rest):
            if name == "backward":
                self.strike(host.workers.ranks)
            return call(host, target, name, *rest)

        def sampling(pool, *arguments):
            self.strike(pool._workers.samplers)
            return sample(pool, *arguments)

        monkeypatch.setattr(Executor, "perform", performing)
        monkeypatch.setattr(RayHost, "call", calling)
        monkeypatch.setattr(SamplerPool, "sample", sampling)

    def strike(self, actors):
        import ray

        if (victim := self.plan.pop(self.address, None)) is None:
            return
        (node,) = self.cluster.worker_nodes
        asking = [
            actor.__ray_call__.remote(lambda _: (ray.get_runtime_context().get_node_id(), os.getpid()))
            for actor in actors
        ]
        pids = dict(ray.get(asking))
        assert len(pids) == 2, "the two are not on two nodes"
        os.kill(pids[node.node_id], signal.SIGSTOP)

        def kill():
            self.killed_at.append(time.time())
            if victim == "node":
                self.cluster.remove_node(node, allow_graceful=False)
            if psutil.pid_exists(pids[node.node_id]):
                os.kill(pids[node.node_id], signal.SIGKILL)

        threading.Timer(0.5, kill).start()


def losses(run):
    return [event for event in RunFolder(run).record().events if event.kind == "worker_lost"]


KILLS = {
    "round-001/step-0002/update": "actor",
    "round-001/step-0004/sample": "actor",
    "round-002/step-0003/update": "node",
}


def test_two_nodes_outlive_a_rank(cluster, tmp_path, monkeypatch):
    """The next test, at a size that every change can afford."""
    Saboteur(monkeypatch, cluster, {"round-001/step-0002/update": "actor"})
    settings = [
        "sft.steps=30",
        "rounds=1",
        "steps_per_round=2",
        "prompts_per_step=3",
        "evaluation.max_prompts=4",
    ]
    settings += ["reward_model.initial_prompts=4", "reward_model.heldout_prompts=2", *TWO]
    assert train("tiny", tmp_path, [*settings, f"ray.address={cluster.address}"], direct=True).steps_done == 2
    assert len(losses(tmp_path)) == 1
    assert tables(tmp_path, "*/*/update/metrics").grad_norm.min() > 0
    result = audit(tmp_path, recompute=True)
    assert result.sound and result.recomputed > 10


@pytest.mark.slow
def test_with_a_lag_the_sampler_works_while_the_rank_trains(silence, small, tmp_path, monkeypatch):
    from grpo_flow.grpo_stages.scaling.ray_host import RayHost
    from grpo_flow.grpo_stages.scaling.sampler_pool import SamplerPool

    settings = [*small, "rounds=1", "steps_per_round=4", "overlap.lag=1", "sampling.devices=own"]
    train("tiny", tmp_path / "serial", [*settings, "overlap.concurrent=false"], direct=True)
    call, sample, has_stepped, batches = RayHost.call, SamplerPool.sample, threading.Semaphore(0), []

    def calling(host, target, name, *rest):
        result = call(host, target, name, *rest)
        if name == "step":
            has_stepped.release()
        return result

    def sampling(pool, *arguments):
        """From the second step on, it starts only once the step before has changed the weights."""
        if threading.current_thread() is not threading.main_thread():
            batches.append(not batches or has_stepped.acquire(timeout=60))
        return sample(pool, *arguments)

    monkeypatch.setattr(RayHost, "call", calling)
    monkeypatch.setattr(SamplerPool, "sample", sampling)
    train("tiny", tmp_path / "run", settings, direct=True)
    assert batches == [True] * 4
    assert ids(tmp_path / "run") == ids(tmp_path / "serial")


@pytest.mark.slow
def test_tiny_on_two_nodes_outlives_a_rank_a_sampler_and_a_node(cluster, tmp_path, monkeypatch):
    saboteur = Saboteur(monkeypatch, cluster, KILLS)
    status = train("tiny", tmp_path, [*TWO, f"ray.address={cluster.address}"], direct=True)
    assert (status.state, status.steps_done) == ("finished", 12)
    assert [event.details["at"] for event in losses(tmp_path)] == list(KILLS)
    delays = [each.at.timestamp() - at for each, at in zip(losses(tmp_path), saboteur.killed_at, strict=True)]
    print("Seconds from each kill to the stage's failure:", delays)
    assert max(delays) < 120  # Not a collective's timeout.
    assert not (tmp_path / "superseded").exists()  # Every replay gave the recorded bits.
    assert {each["runtime"]["ranks"] for each in manifests(tmp_path).values()} == {2}
    assert tables(tmp_path, "*/*/update/metrics").logprob_gap_max.max() < 1e-3
    accuracy = tables(tmp_path, "*/evaluate/metrics").accuracy
    assert accuracy.iloc[-1] > accuracy.iloc[0]
    result = audit(tmp_path, recompute=True)  # In one process, on each stored batch.
    assert result.sound and result.recomputed > 60
    assert len(list(tmp_path.glob("round-003/checkpoint/optimizer/*.safetensors"))) == 2

    assert (
        advance(
            tmp_path, 1, ["learner.processes=1", "sampling.replicas=null", "ray={}"], direct=True
        ).rounds_done
        == 4
    )
    assert manifest(tmp_path, "round-004/checkpoint")["runtime"]["ranks"] is None
    assert audit(tmp_path).sound


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [["algorithm.name=ppo"], ["lora={}", "reward_model.lora={}", "algorithm.name=gspo"]], ids=str
)
@pytest.mark.parametrize("cluster", [{"node_ip_address": "127.0.0.2"}], indirect=True, ids=["two hosts"])
def test_a_run_that_lost_workers_equals_an_unbroken_one(more, cluster, small, tmp_path, monkeypatch):
    settings = [*small, *TWO, *more, f"ray.address={cluster.address}"]
    train("tiny", tmp_path / "unbroken", settings, direct=True)
    Saboteur(monkeypatch, cluster, {"round-002/step-0002/update": "actor"})
    train("tiny", tmp_path / "broken", settings, direct=True)
    assert len(losses(tmp_path / "broken")) == 1
    assert ids(tmp_path / "broken") == ids(tmp_path / "unbroken")

    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    result = audit(tmp_path / "broken", recompute=True, processes=2)
    assert result.sound and result.recomputed and not result.not_reproducible_here
    export(tmp_path / "broken", tmp_path / "end")
    export(tmp_path / "broken", tmp_path / "rounded", "round-002/step-0002/update")
    export(tmp_path / "broken", tmp_path / "middle", "round-002/step-0002/update", processes=2)
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("middle", "end")]
    assert weights[0] != weights[1]


@pytest.mark.slow
def test_with_no_retries_or_no_room_it_stops_and_says_why(cluster, small, tmp_path, monkeypatch):
    settings = [*small, *TWO, f"ray.address={cluster.address}"]
    with pytest.raises(UserError, match="needs 0 GPUs and 4 CPUs, and Ray has 0 and 2"):
        train("tiny", tmp_path, [*settings, "sampling.devices=own", "ray.wait_seconds=1"], direct=True)
    Saboteur(monkeypatch, cluster, {"round-001/step-0001/update": "actor"})
    with pytest.raises(GrpoFlowError, match="step-0001/update has lost its workers"):
        train("tiny", tmp_path, [*settings, "ray.retries=0"], direct=True)
    assert read_status(tmp_path).state == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["frozen", "blocked"])
def test_a_rank_that_hangs_but_lives_is_replaced(how, silence, small, tmp_path, monkeypatch):
    from grpo_flow.grpo_stages.scaling.ray_host import RayHost

    call, struck = RayHost.call, []

    def hang(actor):
        if how == "frozen":
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGSTOP)).start()
            time.sleep(0.1)
        else:  # As in a kernel that never ends.
            for held in actor._objects.values():
                held.backward = lambda *_: threading.Event().wait()

    def calling(host, target, name, *rest):
        if name == "backward" and not struck:
            struck.append(host.workers.ranks[1].__ray_call__.remote(hang))
        return call(host, target, name, *rest)

    monkeypatch.setattr(RayHost, "call", calling)
    settings = [*small, *TWO, "rounds=1", "steps_per_round=1", "ray.stall_seconds=20"]
    assert train("tiny", tmp_path, settings, direct=True).state == "finished"
    (loss,) = losses(tmp_path)
    assert "rank 1" in loss.details["cause"] and "no progress for 20 s" in loss.details["cause"]


@pytest.mark.slow
def test_a_run_changes_its_ranks_in_mid_round(silence, small, tmp_path):
    train_until("round-001/step-0002/update", tmp_path, small)
    with stopping_before("round-002/step-0002/update"):
        train("tiny", tmp_path, [*small, *TWO, "sampling.devices=own"], direct=True)
    assert train("tiny", tmp_path, small, direct=True).state == "finished"
    ranks = [manifest(tmp_path, f"round-00{n}/checkpoint")["runtime"]["ranks"] for n in (1, 2)]
    assert ranks == [2, None]
    assert not (tmp_path / "superseded").exists()
    assert audit(tmp_path, recompute=True).sound


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, "retry"])
def test_local_ray_under_prefect_stays_on_loopback_and_ends_with_the_run(ending, silence, small, tmp_path):
    run, environment = tmp_path / "run", dict(os.environ)
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    train_until("round-001/step-0001/sample", run, small)
    command = [
        sys.executable,
        "-m",
        "grpo_flow.flows.cli",
        "train",
        "tiny",
        "--run",
        run,
        "--set",
        *small,
        *TWO,
    ]
    with subprocess.Popen(command, env=environment) as process:
        until(lambda: process.poll() is not None or (run / "round-001/step-0001/update").exists())
        children = psutil.Process(process.pid).children(recursive=True)
        listening = [each.laddr.ip for each in psutil.net_connections("tcp") if each.status == "LISTEN"]
        (head,) = (child for child in children if child.name() == "gcs_server")
        home = Path(head.environ()["HOME"])
        assert home != Path.home() and (home / "ray_bootstrap_config.yaml").exists()
        actor = next(child for child in children if child.name().startswith("ray::Actor"))
        if ending == signal.SIGTERM:  # It must get through in the middle of a call that would never end.
            actor.suspend()
            time.sleep(3)
        if ending == "retry":
            actor.kill()
        else:
            process.send_signal(ending)
        process.wait(180)
    addresses = map(ipaddress.ip_address, listening)
    assert listening and all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)
    until(lambda: all(map(is_gone, children)))
    assert read_status(run).state == ("finished" if ending == "retry" else "interrupted")
    assert len(losses(run)) == (ending == "retry")


@pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")
@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 2])
def test_vllm_as_the_sampler_actor(width, silence, small, tmp_path):
    settings = [*small, "learner.processes=2", "sampling.engine=vllm", "sampling.replicas=1", "rounds=1"]
    settings += [f"sampling.vllm.tensor_parallel_size={width}", "optimizer.learning_rate=1e-3"]
    assert train("tiny", tmp_path, settings, direct=True).state == "finished"
    assert manifest(tmp_path, "round-001/step-0003/sample")["summary"]["engine"] == "vllm"
    metrics = tables(tmp_path, "*/*/update/metrics")
    assert metrics.kl.max() > 1e-3
    assert metrics.logprob_gap_max.max() < 1e-3
    assert audit(tmp_path).sound


@pytest.mark.slow
def test_tools_with_two_ranks_and_two_samplers(silence, with_tools, tmp_path):
    for name, more in {"alone": [], "spread": TWO}.items():
        train("tiny", tmp_path / name, [*with_tools, "rounds=1", *more], direct=True)
    alone, spread = (tables(tmp_path / name, "*/*/sample/rollouts") for name in ("alone", "spread"))
    assert alone.completion.str.contains("[result]", regex=False).any()
    assert alone.completion.tolist() == spread.completion.tolist()
    alone, spread = (tables(tmp_path / name, "*/*/update/metrics") for name in ("alone", "spread"))
    assert spread.grad_norm.tolist() == pytest.approx(alone.grad_norm.tolist(), rel=1e-3)
    assert audit(tmp_path / "spread").sound
