"""A second SGLang plugin, for tests: it breaks ours when a request's tag or a draft asks for it.

`environment` makes an engine load it.
"""

import os
import shutil

CAPTURED_WIDTHS = "SABOTAGE_CAPTURED_WIDTHS"  # take the GPU's path: a few widths, padding, masks
BIAS = 1.5  # added to the logit of each draft token of a request named "biased"
# A draft with one of these limits raises an exception in that place.
LIMITS = {"link": 101, "offer": 102, "plan": 103}


def environment(folder):
    info = folder / "sabotage-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: sabotage\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[sglang.srt.plugins]\nsabotage = sabotage:register\n")
    shutil.copy(__file__, folder)
    return {"PYTHONPATH": str(folder)}


def register():
    from spectre.engine_patches.sglang_plugin import desk, hooks, links

    _raise_when(links.Links, "_pass_on", lambda _, __, message: _asks(message.drafts, "link"))
    _raise_when(desk.Desk, "offer", lambda _, __, drafts: _asks(drafts, "offer"))
    _raise_when(desk.Followed, "usable", lambda followed: _asks([followed.draft], "plan"))
    install = hooks.install_scheduler

    def install_scheduler():
        install()
        _bias()

    hooks.install_scheduler = install_scheduler
    if os.environ.get(CAPTURED_WIDTHS):
        from spectre.engine_patches.sglang_plugin import widths

        widths.any_width = lambda: False


def _asks(drafts, place):
    return any(draft and draft.limit == LIMITS[place] for draft in drafts)


def _raise_when(owner, name, condition):
    original = getattr(owner, name)

    def method(*arguments):
        if condition(*arguments):
            raise ZeroDivisionError("sabotage")
        return original(*arguments)

    setattr(owner, name, method)


def _bias():
    from spectre.engine_patches.sglang_plugin import sampling
    from spectre.engine_patches.sglang_plugin.sequence import sequence_of

    choose = sampling.choose

    def biased(batch, output, layout, *rest):
        for req, draft, start in zip(batch.reqs, layout.drafts, layout.starts, strict=True):
            if sequence_of(req).tag.endswith(".biased"):
                for row, token in enumerate(draft, start):
                    output.next_token_logits[row, token] += BIAS
        return choose(batch, output, layout, *rest)

    sampling.choose = biased
