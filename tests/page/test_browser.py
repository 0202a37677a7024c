"""The page in Chromium, served by a real `spectre serve`."""

import signal

from playwright.async_api import expect

from benchmarks.harness.servers import free_port
from tests.proxy.scripted import PATIENCE, Front, until
from tests.shadow.test_baseline import AVERAGE, HEAD

expect.set_options(timeout=1000 * PATIENCE)
MARKUP = "<img src=x onerror=alert(1)>"


async def visit(browser, port):
    page = await browser.new_page(viewport={"width": 1100, "height": 700})
    page.urls, page.faults = [], []
    page.on("request", lambda request: page.urls.append(request.url))
    page.on("pageerror", lambda error: page.faults.append(error))
    page.on("console", lambda line: "Failed to load" in line.text or page.faults.append(line.text))
    await page.clock.install()
    await page.goto(f"http://127.0.0.1:{port}/spectre/")
    return page


async def shows(page, selector, text):
    """Runs the page's clock fast, so that its polls are not waited for."""

    async def there():
        if text in "".join((await page.locator(selector).all_text_contents())[:1]):
            return True
        await page.clock.run_for(250)

    await until(there)


async def test_the_page_follows_a_gateway_through_its_states(browser, launch, lookalikes, stepper):
    tail = await lookalikes(enable_priority_scheduling=True)
    stock, status_port = await lookalikes(), free_port()
    models = {
        "big": {"urls": stepper.url, "drafters": "small"},
        "stock": {"urls": stock.url, "drafters": "small"},
        "tried": {"urls": stock.url, "drafters": "small", "shadow": "100%"},
        "small": {"urls": tail.url, "max_slowdown": "15%"},
        "alone-" + "x" * 80: {"urls": stock.url},
    }
    settings = {"models": models, "status_listen": status_port, "client_keys": ["unasked"]}
    front = await launch(**settings)
    status = Front(status_port)
    await until(lambda: status.metric("spectre_drafting", model="big"))
    assert (await front.ask("/spectre/")).error == (404, "not_found")

    page = await visit(browser, status_port)
    await shows(page, ".target", "Ready, with no traffic")
    await shows(page, ".target:nth-child(2)", "SPECTRE_TARGET=1")
    await shows(page, ".target tbody tr", f"small{tail.url}")
    await shows(page, ".tail", "of a budget of 15%")
    await shows(page, ".tail", "lent to big, stock, tried")
    await shows(page, ".target:nth-child(3)", "it is in shadow mode100% of its answers")
    await shows(page, ".target:nth-child(3) tbody", "0 answers, 0 tokens")
    await shows(page, ".tail .hazards", "add --disable-priority-preemption")
    await front.ask("/api/generate", {"model": "tried"}, headers={"x-api-key": "unasked"})
    await shows(page, ".target:nth-child(3) .reasons tbody", "1routeShadow mode does not read")

    await stepper.steps(status, 10, tokens=1, seconds=0.02)
    await stepper.steps(status, 10, tokens=4, seconds=0.03)
    await page.reload()  # a page that has just been opened has the history
    await shows(page, ".target figure", "2.00\u00d7estimated")
    await shows(page, ".target .state", "Sped up")
    assert await page.locator("path.estimated").first.get_attribute("d")

    backgrounds = set()
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    front.file.write_text(front.text(**settings, **{MARKUP: 1}))
    front.process.send_signal(signal.SIGHUP)
    await shows(page, ".banner.warning", MARKUP)
    assert await page.locator("img").count() == 0
    await page.set_viewport_size({"width": 320, "height": 600})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 320

    front.process.send_signal(signal.SIGSTOP)
    try:
        await shows(page, "#outage", "not answering (timed out). These figures are from")
        await shows(page, "main.stale", "Sped up")
    finally:
        front.process.send_signal(signal.SIGCONT)
    await shows(page, "#outage[hidden] ~ main:not(.stale)", "Sped up")

    await stepper.open(sequence=2)  # the tail has no route for drafts
    await shows(page, ".target .reasons", "Without drafts now")

    own = f"http://127.0.0.1:{status_port}/spectre/"
    assert (set(page.urls), page.faults) == ({own, own + "page.json"}, [])
    await page.evaluate("url => fetch(url).catch(() => null)", tail.url + "/elsewhere")
    assert "/elsewhere" not in tail.paths  # the policy forbids it


async def test_the_page_asks_for_a_client_key(browser, serve, engine):
    front = await serve(models={"secret-name": {"urls": engine.url}}, client_keys=["right"])
    assert (await front.ask("/spectre/page.json")).error == (401, "invalid_api_key")
    assert b"secret-name" not in (await front.ask("/spectre/")).body

    page = await visit(browser, front.port)
    await expect(page.locator("#login")).to_be_visible()
    await expect(page.locator("#refused")).to_be_hidden()
    await page.fill("#key", "wr\u20acng")
    await page.press("#key", "Enter")
    await expect(page.locator("#refused")).to_be_visible()
    await page.fill("#key", "right")
    await page.press("#key", "Enter")
    await shows(page, "main", "secret-name is not sped up: the config gives it no drafters")
    await page.reload()
    await shows(page, "main", "secret-name")
    await expect(page.locator("#login")).to_be_hidden()
    assert not [url for url in page.urls if "right" in url]
    assert page.faults == []


async def test_every_gain_is_said_to_be_over_the_targets_own_drafter(
    browser, launch, stepper, servers
):
    head = await servers(**HEAD, **AVERAGE)
    tail = await servers()
    models = {
        "big": {"urls": stepper.url, "lookup": "on"},
        "tried": {"urls": head.url, "drafters": "small", "shadow": "100%"},
        "small": {"urls": tail.url},
    }
    stepper.local_length = 3
    front = await launch(models=models)
    await until(lambda: front.metric("spectre_drafting", model="big"))
    await stepper.open(1)
    await stepper.steps(front, 1, tokens=4, seconds=0.02)
    page = await visit(browser, front.port)
    await shows(page, ".target figure", "Speed-up over its own drafter1.00\u00d7estimated")
    await shows(page, ".target tbody", "localthe target\u2019s own drafter")

    await shows(page, ".target:nth-child(2) tbody .state", "in shadow mode")
    await front.ask("/v1/completions", {"model": "tried", "prompt": "a", "lora_path": MARKUP})
    groups = ".target:nth-child(2) table:nth-of-type(2)"
    await shows(page, groups, f"{MARKUP}adapter")
    await shows(page, groups, "1.50 tokens a step (the server\u2019s average, not these")
    assert not page.faults
