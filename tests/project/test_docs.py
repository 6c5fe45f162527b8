import re
import tomllib
from pathlib import Path

import pytest

from nbreplay.compat.dqn import ReplayMemory
from nbreplay.compat.sumtree import SumTree
from nbreplay.distributed import ShardedReplayBuffer
from nbreplay.distributions import ProbaDist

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


@pytest.mark.parametrize("kind", [ProbaDist, ReplayMemory, SumTree, ShardedReplayBuffer])
def test_members_that_the_api_reference_leaves_out_are_documented(kind):
    code = " ".join(re.findall(r"`([^`\n]+)`", "\n".join(PAGES.values())))
    assert {name for name in dir(kind) if name[0] != "_"} <= set(re.findall(r"\w+", code))


def test_every_extra_that_an_error_or_a_page_names_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    sources = [path.read_text("utf-8") for path in ROOT.glob("nbreplay/**/*.py")]
    named = re.findall(r"nbreplay\[([\w,]+)\]", "\n".join([*sources, *PAGES.values()]))
    assert set(",".join(named).split(",")) <= set(project["optional-dependencies"])
