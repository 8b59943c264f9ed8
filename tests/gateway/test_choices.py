import math

import pytest

from gateway.chat.choices import choose, distribution


@pytest.mark.parametrize(
    ("temperature", "share"), [(0, 1), (1e-9, 1), (0.5, 0.9), (1, 0.75), (50, 0.5)]
)
def test_a_scored_choice_is_drawn_at_the_temperature(temperature, share):
    scored = distribution(["a", "b"], [[math.log(0.1)], [math.log(0.6), math.log(0.5)]])
    picks = [choose(scored, temperature, seed) for seed in range(2000)]
    assert sum(picks) / len(picks) == pytest.approx(share, abs=0.03)
