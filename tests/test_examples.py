import re

import pytest

from examples import nnx_model, own_defense, own_loop, own_loss, whole_attack


@pytest.mark.parametrize("example", [own_loop, nnx_model, own_loss])
def test_crafting_lowers_the_loss(example, capsys):
    example.main()
    before, after = map(float, re.search(r"from (\S+) to (\S+)", capsys.readouterr().out).groups())
    assert after < before / 2


def test_whole_attack_scores_a_victim_and_a_control(capsys):
    whole_attack.main(train_size=64, epochs=1, steps=3)
    assert re.findall(r"(\w+): \d+% of held-out", capsys.readouterr().out) == ["victim", "control"]


def test_own_defense_drops_the_mislabelled_first(capsys):
    own_defense.main(train_size=320, epochs=6)
    caught, lost = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert caught > 3 * lost
