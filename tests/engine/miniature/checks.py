"""What has to hold on every engine, whatever its flags. Each module runs these on its own."""

import asyncio
import itertools
import random

import pytest
from msgspec.structs import replace

from spectre.engine_patches.protocol import BRANCHES, Draft
from tests.engine.miniature import sabotage, sessions
from tests.engine.miniature.traffic import CONTEXT, POOL, Known, prompt, request
from tests.engine.scripted import ALL, KINDS, Scripted, corrections
from tests.engine.servers import until


class Ahead(Scripted):
    """Drafts the rest of the answer, with mistakes that branches correct. It asks for no wait."""

    def _drafts(self, sequence):
        followed, rand = self.open[sequence], self._random
        (answer,), at = self.answers[followed.name, followed.prompt], len(followed.output)
        tokens = [token if rand.random() < 0.93 else 0 for token in answer[at:]]
        limit = rand.randint(1, 7)
        branches = corrections(tokens, answer[at:], limit)
        return [Draft(sequence, at, tuple(tokens), limit, overrides=ALL, branches=branches)]


class Once(Scripted):
    """Drafts the whole answer at its start, wrong at `mistake`, and never asks to wait.

    An early mistake has a branch.
    """

    def __init__(self, url, script, mistake):
        super().__init__(url, "right", script)
        self._mistake = mistake

    def _drafts(self, sequence):
        followed = self.open[sequence]
        (answer,) = self.answers[followed.name, followed.prompt]
        tokens = tuple(token ^ (at == self._mistake) for at, token in enumerate(answer))
        branches = corrections(tokens, answer, limit=3)
        return [] if followed.output else [Draft(sequence, 0, tokens, 5, branches=branches)]


async def branch_follows_its_rollback_at_once(engine, known):
    """`known` has one long answer. No draft is sent after the first, so no wait can hide a gap."""
    async with Once(engine.url, known.script, mistake=8) as drafter:
        await known.replay(drafter)
    commits = [verdict.commits[0] for verdict in drafter.steps]
    after = [(each.verified, len(each.tokens)) for each in commits if each.position > 8]
    if drafter.hello.local_length:  # it says that it holds none, and does not
        assert BRANCHES not in drafter.hello.capabilities
        assert not any(verified for verified, _ in after)
    else:
        assert BRANCHES in drafter.hello.capabilities
        assert after[:5] == [(3, 4)] * 4 + [(0, 1)]


class Following(Scripted):
    """Right for `length` tokens, and then wrong if `misled`. The target always waits for it."""

    def __init__(self, url, script, length, misled=False, overrides=b""):
        super().__init__(url, "right", script)
        self._length, self._misled, self._overrides = length, misled, overrides

    def _drafts(self, sequence):
        tokens = self._rest(sequence)[: self._length + self._misled]
        if self._misled and tokens:
            tokens[-1] = (tokens[-1] + 1) % self.hello.vocab_size
        at, wait = len(self.open[sequence].output), 1.0 if tokens else 0.0
        return [Draft(sequence, at, tuple(tokens), wait=wait, overrides=self._overrides)]


class HardCases:
    replicas = 1
    soak_requests = 150

    @pytest.mark.parametrize("kind", KINDS)
    async def test_mixed_requests_with_chunks_and_retractions(self, engine, known, kind):
        # The wrong drafter's steps are the slowest, and show the least.
        names = list(known.bodies)[: 36 if kind == "wrong" else None]
        async with Scripted(engine.url, kind, known.script) as drafter:
            answers = await known.replay(drafter, names)
        assert sum(drafter.verified.values()) > 200
        assert (sum(drafter.accepted.values()) > 200) == (kind != "wrong")
        if kind == "right":
            assert any(answer["meta_info"]["num_retractions"] for answer in answers)
            assert "retracted" in drafter.reasons

    async def test_mixed_requests_with_drafts_that_are_never_waited_for(self, engine, known):
        """Under the overlap scheduler, these are lined up on the device."""
        async with Ahead(engine.url, "right", known.script) as drafter:
            await known.replay(drafter)
        assert 0 < sum(drafter.accepted.values()) < sum(drafter.verified.values())

    async def test_a_branch_follows_its_rollback_at_once(self, engine, reference):
        body = request(prompt(random.Random(5), 9), 40, ignore_eos=True)
        await branch_follows_its_rollback_at_once(engine, Known(reference, {"r": body}))

    async def test_the_context_limit_inside_a_run(self, engine, reference):
        rand = random.Random(1)
        bodies = {
            f"room{room}": request(prompt(rand, CONTEXT - room), None, ignore_eos=True)
            for room in range(12, 17)
        }
        known = Known(reference, bodies)
        overlong = {key: [answer + [1] * 8] for key, (answer,) in known.script.items()}
        async with Scripted(engine.url, "right", overlong) as drafter:
            await known.replay(drafter)
        assert all(drafter.accepted[name] for name in bodies)

    async def test_a_speculated_answer_is_a_sound_prefix(self, engine, reference):
        """KV of rejected drafts, and of tokens past the stop, lies next to what gets cached."""
        ids, route = (
            prompt(random.Random(2), 20),
            {"routed_dp_rank": 0} if self.replicas > 1 else {},
        )
        long = Known(reference, {"first": request(ids, 70, ignore_eos=True)})
        output = long.answers["first"]["output_ids"]
        stop = next(t for at, t in enumerate(output) if at > 40 and t not in output[:at])
        first = Known(reference, {"first": request(ids, 70, stop_token_ids=[stop])})
        answered = first.answers["first"]["output_ids"]
        second = Known(reference, {"second": request([*ids, *answered, 5], 12, logprobs=True)})
        for kind in ("right", "erratic"):
            salt = {"cache_salt": kind, **route}
            async with Scripted(engine.url, kind, long.script | second.script) as drafter:
                first.check("first", await drafter.generate("first", first.bodies["first"] | salt))
                answer = await drafter.generate("second", second.bodies["second"] | salt)
            second.check("second", answer)
            assert drafter.accepted["first"] > 0
            assert answer["meta_info"]["cached_tokens"] >= len(ids) + len(answered) - 16

    @pytest.mark.parametrize("kind", ["silent", "right"])
    async def test_a_streaming_session_keeps_only_kv_that_was_written(
        self, engine, reference, kind
    ):
        await sessions.check_turns(engine, reference, kind)

    async def test_the_kv_pool_is_whole_after_aborts_and_retractions(self, engine, known):
        rand, retractions = random.Random(3), 0
        names = itertools.islice(itertools.cycle(known.bodies), self.soak_requests)

        async def client(drafter):
            nonlocal retractions
            for name in names:
                body, fate = known.bodies[name], rand.random()
                if fate < 0.15:
                    await abandon(drafter, name, body, rand)
                elif fate < 0.3:
                    params = body["sampling_params"] | {"temperature": 0.8, "top_p": 0.9}
                    await drafter.generate(name, body | {"sampling_params": params})
                else:
                    answer = await drafter.generate(name, body)
                    known.check(name, answer)
                    retractions += answer["meta_info"]["num_retractions"]

        async with (
            Scripted(engine.url, "right", known.script) as right,
            Scripted(engine.url, "erratic", known.script) as erratic,
        ):
            await asyncio.gather(*(client(erratic if i % 4 == 0 else right) for i in range(128)))
            await right.all_closed()
            await erratic.all_closed()
        assert retractions > 0
        assert "abort" in right.reasons

        def free():
            kinds = "available", "evictable"
            return sum(engine.metric(f"sglang:kv_{kind}_tokens") for kind in kinds)

        # A leak would also fail SGLang's own check when idle, which ends the server.
        until(lambda: free() == POOL * self.replicas, "the whole KV pool to be free")
        assert engine.post("/generate", known.bodies["r0"])


async def abandon(drafter, name, body, rand):
    """Aborts in mid-answer, by id or by hanging up."""
    rid = f"{rand.getrandbits(64):016x}"
    body = body | {"stream": True, "rid": rid}
    async with drafter.http.post("/generate", json=body, headers=drafter.headers(name)) as response:
        await response.content.readany()
        if rand.random() < 0.5:
            async with drafter.http.post("/abort_request", json={"rid": rid}):
                await response.read()
        response.close()


class Saboteur(Scripted):
    """Drafts well for a while, then asks the second plugin for an exception."""

    def __init__(self, url, script, place):
        super().__init__(url, "right", script)
        self._limit = sabotage.LIMITS[place]

    def _drafts(self, sequence):
        (draft,) = super()._drafts(sequence)
        limit = self._limit if sum(self.accepted.values()) > 30 else draft.limit
        return [replace(draft, limit=limit)]


async def fault_turns_speculation_off(engine, known, place):
    """For good, so this is a module's last test."""
    assert engine.metric("spectre_plugin_faults_total") == 0
    async with Saboteur(engine.url, known.script, place) as drafter:
        await known.replay(drafter, list(known.bodies)[:18])
        later = await known.replay(drafter, ["r1", "r10", "r19", "r28"])
    assert {error.code for error in drafter.refusals} == {"disabled"}
    assert "ZeroDivisionError" in str(drafter.refusals[0])
    most = 1.2 + drafter.hello.local_length
    assert all(answer["meta_info"]["spec_accept_length"] <= most for answer in later)
    assert engine.metric("spectre_plugin_faults_total") == 1
    assert "SPECTRE turns speculation off" in engine.output()
