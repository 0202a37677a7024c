"""A tail whose calls vanish for a while, in virtual time."""

import pytest

from tests.speculation.world import Script, World


class Partitioned(World):
    healed = recovered = float("inf")

    def start(self, call):
        if not self.healed - 5 <= self.clock.now < self.healed:
            super().start(call)

    def stepped(self, step):
        if self.clock.now > self.healed and step.width > 1:
            self.recovered = min(self.recovered, self.clock.now)


@pytest.mark.parametrize("healed", [20.2, 22.8])
def test_an_outage_is_not_taken_for_slowness(healed):
    world = Partitioned(
        "auto", step=lambda rows: 0.17 + 0.03 * rows, call=lambda n: 0.025 + 0.06 * n
    )
    world.healed = healed
    world.run([Script(230, 0.65)])
    assert world.recovered - healed < 5
