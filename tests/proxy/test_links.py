"""Links through reloads and restarts, in a real `spectre serve`."""

import signal

from tests.proxy.scripted import until


async def speculation(front):
    return (await front.status())["models"]["big"]["replicas"][0]["speculation"]


async def reaches(front, problem):
    async def there():
        now = (await speculation(front))["problem"]
        return now is None if problem is None else problem in (now or "")

    await until(there)


def models(target, tail, **more):
    return {"big": {"urls": target.url, "drafters": "small", **more}, "small": {"urls": tail.url}}


async def test_reloads_keep_the_link_and_speculate_0_stops_drafts(launch, lookalikes):
    target, tail, other = await lookalikes(plugin=True), await lookalikes(), await lookalikes()
    front = await launch(models=models(target, tail))
    await reaches(front, None)
    for share, problem in ((0, "speculate is 0"), (0.5, None)):
        changed = models(target, tail, speculate=share) | {f"new-{share}": {"urls": other.url}}
        front.file.write_text(front.text(models=changed))
        front.process.send_signal(signal.SIGHUP)
        await reaches(front, problem)
    assert (target.links, tail.paths.count("/server_info")) == (1, 1)


async def test_a_backend_that_restarts_has_its_vocabulary_checked_again(launch, lookalikes):
    target, tail = await lookalikes(plugin=True), await lookalikes()
    front = await launch(models=models(target, tail))
    await reaches(front, None)

    async def shares_its_ids():
        return (await speculation(front))["drafters"][0]["path"] == "ids"

    async def needs_translation():
        now = await speculation(front)
        return now["drafters"][0]["path"] == "translated" or "translating" in (now["problem"] or "")

    for server, state in ((target, needs_translation), (tail, shares_its_ids)):
        await server.stop()
        server.vocabulary = 2
        await server.start()
        await until(state)


async def test_lend_off_stops_drafts_without_a_new_probe(launch, lookalikes):
    target, tail = await lookalikes(plugin=True), await lookalikes()
    front = await launch(models=models(target, tail))
    await reaches(front, None)
    for lend, problem in (("off", "lend is off"), ("on", None)):
        changed = models(target, tail) | {"small": {"urls": tail.url, "lend": lend}}
        front.file.write_text(front.text(models=changed))
        front.process.send_signal(signal.SIGHUP)
        await reaches(front, problem)
    assert tail.paths.count("/server_info") == 1
