import re

from examples import own_loop, whole_attack


def test_own_loop_lowers_the_loss(capsys):
    own_loop.main()
    before, after = map(float, re.search(r"from (\S+) to (\S+)", capsys.readouterr().out).groups())
    assert after < before / 2


def test_whole_attack_scores_a_victim_and_a_control(capsys):
    whole_attack.main(train_size=64, epochs=1, steps=3)
    assert re.findall(r"(\w+): \d+% of held-out", capsys.readouterr().out) == ["victim", "control"]
