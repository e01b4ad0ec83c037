"""The examples in the manual and in examples/ run."""

import os
import re
import subprocess
import sys

import pytest

from tools.native_build import ROOT

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


def run(*arguments, folder):
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "KERAS_BACKEND": "torch",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    """A page's blocks are one program."""
    if page.stem == "keras":
        pytest.importorskip("h5py", reason="needs keras")
    (script := tmp_path / "page.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    )
    run(script, folder=tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {name}#{anchor}"


def test_demo_learns_the_same_as_torch(tmp_path):
    accuracies = re.search(
        r"test accuracy +(\S+)% +(\S+)% +(\S+)%", run(ROOT / "examples/digits.py", folder=tmp_path)
    ).groups()
    assert float(accuracies[0]) > 90
    assert float(accuracies[2]) == pytest.approx(float(accuracies[0]), abs=0.6)


TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


@pytest.mark.parametrize(
    ("launcher", "name", "share"),
    [([], "sparse_embedding", 1 / 3), (TORCHRUN, "fsdp2", 1 / 3), ([], "muon", 0.55)],
    ids=["sparse_embedding", "fsdp2", "muon"],
)
def test_loss_falls(launcher, name, share, tmp_path):
    first, *_, last = map(
        float,
        re.findall(r"loss (\S+)", run(*launcher, ROOT / f"examples/{name}.py", folder=tmp_path)),
    )
    assert last < first * share
