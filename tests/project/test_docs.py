import dataclasses
import re
from pathlib import Path

import pytest

import nbreplay as nr
from nbreplay import distributed, distributions
from nbreplay.compat import dqn, dreamer, sumtree
from nbreplay.integrations import minari, sb3

ROOT = Path(__file__).parents[2]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    assert len(blocks) == PAGES[page].count("```python")
    exec(compile("\n".join(blocks), f"the code of {page}", "exec"), {"__name__": "docs"})


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", PAGES[page]):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists()
        if anchor:
            assert f"#-{anchor}\n" in target.read_text("utf-8").lower().replace(" ", "-")


def test_every_public_name_is_documented():
    code = " ".join(re.findall(r"`([^`\n]+)`", "\n".join(PAGES.values())))
    names = {*nr.__all__, *nr.kernels.__all__, *dir(nr.ReplayBuffer)}
    for module in (
        distributions,
        distributions.kernels,
        dqn,
        dreamer,
        sumtree,
        minari,
        sb3,
        distributed,
    ):
        names |= set(module.__all__)
    names |= {*dir(distributions.ProbaDist), *dir(dqn.ReplayMemory), *dir(sumtree.SumTree)}
    names |= set(dir(distributed.ShardedReplayBuffer))
    kinds = filter(dataclasses.is_dataclass, vars(nr).values())
    names |= {field.name for kind in kinds for field in dataclasses.fields(kind)}
    assert {name for name in names if name[0] != "_"} <= set(re.findall(r"\w+", code))
