"""SGLang with its own NGRAM speculation on the CPU platform, for greedy requests and chains.

    SPECTRE_CPU=1 python benchmarks/harness/ngram_on_cpu.py serve ... --speculative-algorithm NGRAM

The corpus, the matching and the worker are SGLang's. Its four tree kernels need a GPU, and for a
chain each is a line or two of torch. SGLang's child processes import this file again.
"""

import importlib
import sys
from types import SimpleNamespace

import torch
from sglang.cli.main import main


def chain_positions(mask, lengths, positions, index, child, sibling, batch, width):
    positions.copy_((lengths[:, None] + torch.arange(width)).flatten())


def slots(req_pool_indices, req_to_token, start_offset, draft_token_num, **_):
    columns = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], columns].flatten().long()


def accept(verify_input, batch, logits_output, *_, **__):
    drafts = verify_input.draft_token.view(-1, verify_input.draft_token_num)
    chosen = logits_output.next_token_logits.argmax(-1).view_as(drafts)
    counts = 1 + (drafts[:, 1:] == chosen[:, :-1]).cumprod(1).sum(1)
    rows = torch.arange(drafts.numel()).view_as(drafts)
    kept = torch.where(torch.arange(drafts.shape[1]) < counts[:, None], rows, -1)
    return chosen.flatten().int(), counts.int(), kept.int()


sys.modules["sglang.kernels.ops.speculative.reconstruct_tree"] = SimpleNamespace(
    reconstruct_indices_from_tree_mask_func=chain_positions
)
ngram_worker = importlib.import_module("sglang.srt.speculative.ngram_worker")
ngram_worker.assign_extend_cache_locs_func = slots
ngram_worker.eagle_sample = accept
ngram_worker.move_accept_tokens_to_target_kvcache = lambda *_: None  # a chain's are in place

if __name__ == "__main__":
    main()
