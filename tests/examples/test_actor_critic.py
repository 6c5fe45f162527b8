import re
import sys

import pytest

from nbreplay.examples import actor_critic

pytestmark = pytest.mark.compiled


def test_the_composite_action_is_learned(capsys):
    assert actor_critic.main(["--steps", "1000", "--seed", "0"]) == 0
    before, after = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert before < 5
    assert after > 95


def test_actor_critic_exits_with_1_unsolved(capsys):
    assert actor_critic.main(["--steps", "1"]) == 1
    assert "Not solved" in capsys.readouterr().out


def test_actor_critic_names_its_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(SystemExit, match="2"):
        actor_critic.main([])
    assert "nbreplay[gym]" in capsys.readouterr().err
