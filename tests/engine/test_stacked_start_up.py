"""What SPECTRE_TARGET does to a server's arguments, and that its schedulers come to know of it."""

import pytest

from tests.engine.gpu.starting import CHAIN, EAGLE3, NEXTN, faked_gpu
from tests.engine.miniature import heads, models
from tests.engine.miniature.conftest import LIMITS
from tests.engine.miniature.traffic import Known, mixed
from tests.engine.scripted import KINDS, Scripted
from tests.engine.servers import NO_FORK_VARIABLE, STACKED, Engine, gpus, two_cores

LLAMA, DEEPSEEK = "llama-3.1-8b", "deepseek-v3"
WIDTH = "--speculative-num-draft-tokens"
DRAFT_SETTINGS = "speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens"


@pytest.fixture(scope="module")
def resolve(new_log):
    """On a faked GPU, since the CPU platform has refusals of its own."""
    with faked_gpu(new_log("arguments"), only_arguments=True) as start:

        def resolve(*flags, model=LLAMA, variable="1", **options):
            return start("H100", model, *flags, variable=variable, **options)

        yield resolve


def drafts(found):
    return tuple(found["settings"][name] for name in DRAFT_SETTINGS)


REFUSED = {
    "--speculative-eagle-topk above 1": ("--speculative-eagle-topk", 4, WIDTH, 8),
    "--speculative-num-steps 0": ("--speculative-num-steps", 0),
    "--speculative-accept-threshold-single below 1": ("--speculative-accept-threshold-single", 0.9),
    "--speculative-accept-threshold-acc below 1": ("--speculative-accept-threshold-acc", 0.9),
    "--enable-mixed-chunk": ("--enable-mixed-chunk",),
    "--enable-multi-layer-eagle": ("--enable-multi-layer-eagle",),
    "--speculative-use-block-verification": ("--speculative-use-block-verification",),
    "--speculative-use-rejection-sampling": ("--speculative-use-rejection-sampling",),
    "--speculative-adaptive": ("--speculative-adaptive",),
    "--enable-deterministic-inference": ("--enable-deterministic-inference",),
    f"{WIDTH} above 64": (WIDTH, 65),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_stacked_is_refused_by_name(resolve, name):
    refusal = resolve(*EAGLE3, *REFUSED[name], fails=True)["error"].splitlines()[-1]
    assert refusal.startswith("ValueError: SPECTRE does not work with") and name in refusal


def test_another_algorithm_is_refused_with_those_that_would_do(resolve):
    error = resolve("--speculative-algorithm", "NGRAM", fails=True)["error"]
    assert "--speculative-algorithm NGRAM (it stacks on EAGLE, EAGLE3, NEXTN, STANDALONE)" in error


def test_a_misspelt_value_is_refused(resolve):
    assert "SPECTRE_TARGET is 1 or 0, not 'on'" in resolve(variable="on", fails=True)["error"]


def test_with_no_algorithm_it_means_spectre(resolve):
    flags = "--random-seed", 1
    implied, named = (
        resolve(*flags),
        resolve(*flags, "--speculative-algorithm", "SPECTRE", variable=""),
    )
    assert implied["settings"]["speculative_algorithm"] == "SPECTRE"
    differ = {
        name for name, value in named["settings"].items() if implied["settings"][name] != value
    }
    assert differ <= {"model_path", "tokenizer_path", "served_model_name"}


def test_0_leaves_sglang_as_it_is(resolve):
    assert resolve(variable="0")["settings"]["speculative_algorithm"] is None
    tree = resolve("--speculative-algorithm", "EAGLE3", variable="0")
    assert (drafts(tree), tree["widest"]) == ((5, 4, 8), 8)


def test_llamas_default_tree_becomes_a_chain_with_a_warning(resolve):
    warning = "SPECTRE sets --speculative-num-steps 3 --speculative-eagle-topk 1"
    llama = resolve("--speculative-algorithm", "EAGLE3")
    deepseek = resolve("--speculative-algorithm", "NEXTN", model=DEEPSEEK)
    assert drafts(llama) == drafts(deepseek) == (3, 1, 4)
    assert warning in llama["log"] and warning not in deepseek["log"]


@pytest.mark.parametrize(("given", "widest"), [(None, 16), (4, 16), (5, 5), (64, 64)])
def test_a_width_above_the_chains_is_the_widest_step(resolve, given, widest):
    found = resolve(*EAGLE3, *((WIDTH, given) if given else ()))
    assert (drafts(found), found["widest"]) == ((3, 1, 4), widest)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("qwen3-next-80b", ("--speculative-algorithm", "EAGLE", *CHAIN)),
        (DEEPSEEK, (*NEXTN, "--speculative-moe-a2a-backend", "deepep")),
    ],
    ids=["recurrent", "the-heads-own-dispatch"],
)
def test_state_that_is_laid_out_for_one_width_keeps_it(resolve, model, flags):
    assert resolve(*flags, WIDTH, 12, model=model)["widest"] == 4


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.save_llama(tmp_path_factory.mktemp("llama")) / "model"


@pytest.fixture(scope="module")
def known(llama, new_log):
    with Engine(llama, *LIMITS, log=new_log("stock")) as stock:
        return Known(stock, mixed(9))


async def test_a_spawned_scheduler_has_the_hooks_and_the_width(
    llama, known, new_log, tmp_path, monkeypatch
):
    """A forked one would inherit both."""
    monkeypatch.setenv(NO_FORK_VARIABLE, "1")
    _, flags = heads.eagle3(llama, tmp_path)
    with Engine(llama, *flags, WIDTH, 6, *LIMITS, log=new_log("spawned"), env=STACKED) as engine:
        async with Scripted(engine.wait().url, "right", known.script) as drafter:
            await known.replay(drafter)
    assert drafter.hello.widths[-1] == 6
    assert max(len(commit.tokens) for each in drafter.steps for commit in each.commits) == 6


@pytest.mark.skipif(gpus() == 1, reason="needs two GPUs")
async def test_two_tensor_parallel_ranks_give_stocks_answers(llama, known, new_log, tmp_path):
    _, flags = heads.eagle3(llama, tmp_path)
    flags = *flags, *LIMITS, "--tp-size", 2
    with Engine(llama, *flags, log=new_log("ranks"), env=STACKED | two_cores()) as engine:
        for kind in KINDS:
            async with Scripted(engine.wait().url, kind, known.script) as drafter:
                await known.replay(drafter)
            assert (sum(drafter.accepted.values()) > 0) == (kind != "wrong")
