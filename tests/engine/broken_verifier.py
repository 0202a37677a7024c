"""A second SGLang plugin, for tests: it breaks our verifier in the way that a file names."""

import os
import shutil
from pathlib import Path

VARIABLE = "BROKEN_VERIFIER"  # the file, which is read at every step
# Added to the logit of each draft token. The last two leave the logprobs as they were.
BIASES = {"biased": 1.5, "lenient": 0.3, "accepts-samples": 100.0}


def environment(folder):
    """Makes an engine load it. Writing a fault's name to `folder`/fault turns that fault on."""
    info = folder / "broken-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nb = broken_verifier:register\n")
    (folder / "fault").touch()
    shutil.copy(__file__, folder)
    path = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
    return {"PYTHONPATH": path, VARIABLE: str(folder / "fault")}


def register():
    from spectre.engine_patches.sglang_plugin import hooks

    install = hooks.install_scheduler

    def install_scheduler():
        install()
        _break(Path(os.environ[VARIABLE]).read_text)

    hooks.install_scheduler = install_scheduler


def _break(fault):
    import torch

    from spectre.engine_patches.target.draft_table import DraftTable
    from spectre.engine_patches.verify.line_up import Chains
    from spectre.engine_patches.verify.sampler import Sampler

    draw, adjust, offer = Sampler.draw, Sampler.adjust, DraftTable.offer

    def biased_draw(sampler, logits, chains):
        if (name := fault()) in BIASES:
            logits = logits if name == "biased" else logits.clone()
            for index, length in enumerate(chains.lengths.tolist()):
                if name != "accepts-samples" or sampler.settings.temperatures[index] > 0:
                    draft = chains.tokens[index, 1:length]
                    logits[sampler.layout.grid()[index, : len(draft)], draft] += BIASES[name]
        elif name == "wrong-noise" and sampler.layout.width > 1:
            logits = logits + 5 * torch.randn_like(logits)
        return draw(sampler, logits, chains)

    def frozen_adjust(sampler, logits, chains):
        if fault() == "frozen-penalties":  # they count no token of the draft
            chains = Chains(chains.tokens, chains.lengths.clamp(max=1))
        adjust(sampler, logits, chains)

    def deaf_offer(table, *arguments):
        if fault() != "drops-drafts":
            offer(table, *arguments)

    Sampler.draw, Sampler.adjust, DraftTable.offer = biased_draw, frozen_adjust, deaf_offer
