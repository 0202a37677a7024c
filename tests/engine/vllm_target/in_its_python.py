"""What needs vLLM's classes but no server. `test_start_up` runs it in vLLM's environment.

It prints what it finds as one line of JSON.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

from vllm.config.compilation import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs

from spectre.engine_patches.vllm_plugin import hooks
from spectre.engine_patches.vllm_plugin.widths import Widths


def configure(model, options):
    return EngineArgs(model=model, dtype="float32", **options).create_engine_config()


def outcome(model, options):
    """The widths, or the refusal."""
    try:
        return Widths(configure(model, options)).all
    except ValueError as error:
        return str(error)


def with_graphs(model, options):
    """The config as on a GPU."""
    config = configure(model, options)
    config.model_config.enforce_eager = False
    compilation = config.compilation_config
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    compilation.splitting_ops = list(compilation._attention_ops)
    config._set_cudagraph_sizes()
    return config


def limits(model):
    widths = Widths(with_graphs(model, {"max_num_seqs": 256}))
    return {batch: widths.limit(batch) for batch in (64, 65, 100, 101, 166, 167)}


def graphs(model, options, support):
    """For each width, the largest batch up to which all get a full graph, on a made-up GPU."""
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.worker.gpu import cudagraph_utils

    from spectre.engine_patches.vllm_plugin.worker.graphs import Graphs

    config = with_graphs(model, options | {"max_num_seqs": 100})
    compilation = config.compilation_config
    widths = Widths(config)
    ours, kind = Graphs(widths), cudagraph_utils.CudaGraphManager
    choose = type(compilation).resolve_cudagraph_mode_and_sizes
    known = AttentionCGSupport[support], "made-up", widths.widest
    mode = ours.choose_mode(choose, compilation, *known, use_v2_model_runner=True)
    ranks, listed = SimpleNamespace(is_first_rank=True, is_last_rank=True), kind._init_candidates
    with (
        patch.object(cudagraph_utils, "get_pp_group", lambda: ranks),
        patch.object(cudagraph_utils, "current_platform"),
        patch.object(kind, "_init_candidates", lambda own: ours.list_for_each_width(listed, own)),
    ):
        manager = kind(config, "cpu", mode, widths.widest)
    manager._graphs_captured = True

    def has_full_graph(width, batch):
        graph = manager.dispatch(batch, batch * width, width, 0)
        return graph in manager._capture_descs[CUDAGraphMode.FULL]

    return {
        width: next(batch for batch in range(1, 102) if not has_full_graph(width, batch)) - 1
        for width in widths.all
    }


def missing():
    from vllm.v1.engine.core import EngineCoreProc

    del EngineCoreProc._process_input_queue, EngineCoreProc.has_work
    try:
        hooks.install()
    except RuntimeError as error:
        return str(error)


if __name__ == "__main__":
    model, configs, devices = json.loads(sys.argv[1])
    found = {name: outcome(model, options) for name, options in configs.items()}
    found |= {name: graphs(model, *device) for name, device in devices.items()}
    print(json.dumps(found | {"limits": limits(model), "missing": missing()}))
