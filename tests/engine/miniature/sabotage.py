"""A second plugin, for tests: it breaks ours when a request's tag or a draft asks for it.

`environment` makes an engine load it.
"""

import os
import shutil
from pathlib import Path

CAPTURED_WIDTHS = "SABOTAGE_CAPTURED_WIDTHS"  # take the GPU's path: a few widths, padding, masks
BIAS = 1.5  # added to the logit of each draft token of a request named "biased"
# A draft with one of these limits raises an exception in that place.
LIMITS = {"link": 101, "offer": 102, "plan": 103, "worker": 104}
# What makes a CPU engine behave as on a GPU, with the flag --page-size 16.
AS_ON_A_GPU = {"SPECTRE_CPU_OVERLAP": "1", CAPTURED_WIDTHS: "1", "LATE_DEVICE": "1"}
HOST_LENGTHS = "SABOTAGE_HOST_LENGTHS"  # attention plans from exact lengths, as FlashInfer does
FIRST_DRAFTS = "SABOTAGE_FIRST_DRAFTS"  # a target that never waits does, for each first draft
LAGS = "SABOTAGE_LAGS"  # on vLLM: a file that gets the lag of each plan
AS_MLA = "SABOTAGE_AS_MLA"  # on vLLM: attention reads lengths on the host
WARM_UP = "SABOTAGE_WARM_UP"  # on vLLM: run the steps with which a GPU compiles its kernels
EARLY_READ = "SABOTAGE_EARLY_READ"  # read a step's tokens without waiting for their event


def environment(folder):
    info = folder / "sabotage-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sabotage\nVersion: 0\n")
    (info / "entry_points.txt").write_text(
        "[sglang.srt.plugins]\nsabotage = sabotage:register\n"
        "[vllm.general_plugins]\nsabotage = sabotage:register_with_vllm\n"
    )
    shutil.copy(__file__, folder)
    shutil.copy(Path(__file__).with_name("late_device.py"), folder)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def _plant_faults():
    import numpy as np

    from spectre.engine_patches.target.draft_table import DraftTable
    from spectre.engine_patches.target.links import Links

    def linked(_, __, message):
        return any(draft.limit == LIMITS["link"] for draft in message.drafts)

    def offered(_, __, drafts):
        return LIMITS["offer"] in np.frombuffer(drafts.limits, np.int64)

    _raise_when(Links, "_pass_on", linked)
    _raise_when(DraftTable, "offer", offered)
    _raise_when(DraftTable, "plan", lambda table: LIMITS["plan"] in table._limits[:, 0])


def register_with_vllm():
    from spectre.engine_patches.target.draft_table import DraftTable
    from spectre.engine_patches.vllm_plugin import support, widths

    _plant_faults()
    if os.environ.get(AS_MLA):
        support.needs_exact_lengths = lambda model_config: True
    if os.environ.get(WARM_UP) and os.environ.get("SPECTRE_CPU"):
        from spectre.engine_patches.vllm_cpu.platform import Platform

        Platform.jit_warmup = True
    if os.environ.get(CAPTURED_WIDTHS):
        widths.has_full_graphs = lambda config: True
    make_plan = DraftTable.plan

    def noted_plan(table):
        if plan := make_plan(table):
            with open(os.environ[LAGS], "a") as file:
                print(plan.lag, file=file)
            if LIMITS["worker"] in table._limits[:, 0]:  # only a worker reads the rows
                return plan._replace(rows=plan.rows[:, :1])
        return plan

    DraftTable.plan = noted_plan


def register():
    import late_device

    from spectre.engine_patches.sglang_plugin import hooks

    _plant_faults()
    install = hooks.install_scheduler

    def install_scheduler():
        install()
        _bias()
        if os.environ.get(late_device.VARIABLE) and os.environ.get("SPECTRE_CPU"):
            late_device.attach(os.environ)
        if os.environ.get(HOST_LENGTHS):
            _check_host_lengths()
        if os.environ.get(EARLY_READ):
            _read_early()
        if os.environ.get(FIRST_DRAFTS):
            _await_first_drafts()

    hooks.install_scheduler = install_scheduler
    _let_the_controller_sleep()
    if os.environ.get(CAPTURED_WIDTHS):
        from spectre.engine_patches.sglang_plugin import widths

        widths.any_width = lambda: False


def _let_the_controller_sleep():
    """SGLang's data-parallel controller spins on its socket, and would take a rank's core."""
    from sglang.srt.managers import data_parallel_controller as controller

    receive = controller.sock_recv

    def when_ready(socket, **options):
        socket.poll(1000)
        return receive(socket, **options)

    controller.sock_recv = when_ready


def _raise_when(owner, name, condition):
    original = getattr(owner, name)

    def method(*arguments):
        if condition(*arguments):
            raise ZeroDivisionError("sabotage")
        return original(*arguments)

    setattr(owner, name, method)


def _bias():
    from spectre.engine_patches.sglang_plugin.requests import constants_of
    from spectre.engine_patches.sglang_plugin.verifier import Verifier

    sample = Verifier._sample

    def biased(worker, batch, output, sampler, chains, masks):
        for index, req in enumerate(batch.reqs):
            if constants_of(req).tag.endswith(".biased"):
                draft = chains.tokens[index, 1 : chains.lengths[index]]
                output.next_token_logits[sampler.layout.grid()[index, : len(draft)], draft] += BIAS
        return sample(worker, batch, output, sampler, chains, masks)

    Verifier._sample = biased


def _check_host_lengths():
    from spectre.engine_patches.cpu.attention import CpuAttention

    plan = CpuAttention.init_forward_metadata

    def checked(backend, batch):
        assert batch.seq_lens_cpu.tolist() == batch.seq_lens.tolist()
        plan(backend, batch)

    CpuAttention.needs_cpu_seq_lens, CpuAttention.init_forward_metadata = True, checked


def _await_first_drafts():
    """From patient gateways. To the plugin, those drafts have merely come at once."""
    import patience

    from spectre.engine_patches.sglang_plugin import ipc
    from spectre.engine_patches.sglang_plugin.scheduling import SchedulerHook

    receive, drafted = SchedulerHook.receive, set()

    def awaited(table, messages):
        for message in messages:
            if isinstance(message, ipc.LinkInput):
                drafted.update(message.drafts.sequences)
        if any(isinstance(message, ipc.LinkChanged) for message in messages):
            return False
        gateways = {name for name in table.links if name.startswith(patience.PATIENT)}
        return any(
            r.gateway in gateways and r.number not in drafted for r in table.requests.values()
        )

    def receive_first_drafts(hook, pull, receiver):
        def pull_until_drafted(receiver):
            messages = pull(receiver)
            while hook._table and awaited(hook._table, messages):
                assert hook._socket.poll(1000 * patience.SECONDS), "no first draft came"
                messages += pull(receiver)
            return messages

        return receive(hook, pull_until_drafted, receiver)

    SchedulerHook.receive = receive_first_drafts


def _read_early():
    """The next step's input comes by way of the host, which does not wait for it."""
    from spectre.engine_patches.sglang_plugin import worker
    from spectre.engine_patches.verify.transfer import HostCopy

    padded_runs = worker.padded_runs

    def through_the_host(accepted, width):
        runs = padded_runs(accepted, width)
        return runs.new_tensor(HostCopy(runs)._copy.tolist())

    worker.padded_runs = through_the_host
