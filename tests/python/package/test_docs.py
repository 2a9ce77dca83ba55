"""The manual's programs run, its links lead somewhere, and `help()` names every option."""

import inspect
import re
import subprocess
from pathlib import Path

import pytest
import torch

import slimstep
import slimstep.temporal

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = slimstep, slimstep.distributed, slimstep.hf, slimstep.temporal
PUBLIC = [it for module in MODULES for it in map(vars(module).get, module.__all__) if callable(it)]


def code_in(page, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def losses_in(output):
    return [float(it) for it in re.findall(r"loss ([\d.]+)", output)]


def test_the_readmes_optimizer_steps_in_backward():
    names = {"model": torch.nn.Linear(4, 4)}
    before = names["model"].weight.clone()
    exec(code_in("README.md"), names)
    names["model"](torch.ones(4)).sum().backward()
    assert not names["model"].weight.equal(before)


def test_the_quick_start_learns_and_resumes_exactly(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    program = code_in("docs/quick-start.md")
    for _ in range(2):
        exec(program, {})
    Path("checkpoint.pt").unlink()
    exec(program.replace("first + 50", "100"), {})
    first, resumed, unbroken = losses_in(capsys.readouterr().out)
    assert unbroken == resumed < first


def test_the_fine_tuning_program_learns(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    from tiny_model import save_tiny_model

    monkeypatch.chdir(tmp_path)
    save_tiny_model("tiny")
    exec(re.sub(r'name = ".*"', 'name = "tiny"', code_in("docs/fine-tuning.md")), {})
    losses = losses_in(capsys.readouterr().out)
    assert losses[-1] < losses[0] and Path("tuned/model.safetensors").exists()


@pytest.mark.slow
def test_the_libtorch_program_compiles():
    folders = Path(slimstep.__file__).parent, Path(torch.__file__).parent
    includes = [f"-I{it}/include" for it in folders] + [
        f"-I{folders[1]}/include/torch/csrc/api/include"
    ]
    command = ["c++", "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"]
    subprocess.run(command, input=code_in("docs/libtorch.md", "cpp"), text=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_no_link_is_broken(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in titles], path


def test_the_readme_links_every_page():
    text = (ROOT / "README.md").read_text()
    assert [it.name for it in ROOT.glob("docs/*") if f"docs/{it.name}" not in text] == []


@pytest.mark.parametrize("public", PUBLIC, ids=lambda it: it.__name__)
def test_a_docstring_names_each_option(public):
    if isinstance(public, type) and issubclass(public, torch.optim.Optimizer):
        options = {"max_grad_norm", *public(torch.nn.Linear(2, 2)).defaults}
    else:
        parameters = inspect.signature(public).parameters.values()
        options = {it.name for it in parameters if it.default is not it.empty}
    assert public.__doc__ and not public.__doc__.startswith(f"{public.__name__}(")
    assert options - set(re.findall(r"\w+", public.__doc__)) == set()
