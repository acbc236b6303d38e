"""The sdist, the wheel and a git URL each install, and run the example outside the checkout."""

import pathlib
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv

import pytest

import shardscope

ROOT = pathlib.Path(__file__).parents[2]
RELEASE = f"shardscope-{shardscope.__version__}"


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(package):
    files = [path for path in package.rglob("*") if "__pycache__" not in path.parts]
    return {path.relative_to(package): path.read_bytes() for path in files if path.is_file()}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the checkout as it is now, with the sdist and the wheel in ``dist``."""
    copy = tmp_path_factory.mktemp("release") / "repository"
    ignored = [line.rstrip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", *ignored))
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Release", cwd=copy)
    run(sys.executable, "-m", "build", cwd=copy)
    return copy


def test_the_sdist_has_the_manual_and_the_examples(repository):
    with tarfile.open(repository / "dist" / f"{RELEASE}.tar.gz") as sdist:
        names = {name.removeprefix(f"{RELEASE}/") for name in sdist.getnames()}
    assert {"CHANGELOG.md", "LICENSE", "docs/images/tab.png", "examples/find_the_bug.py"} <= names


@pytest.mark.parametrize("source", ["sdist", "wheel", "git"])
def test_an_install_runs_the_example(repository, tmp_path, source):
    requirement = {
        "sdist": repository / "dist" / f"{RELEASE}.tar.gz",
        "wheel": repository / "dist" / f"{RELEASE}-py3-none-any.whl",
        "git": f"git+{repository.as_uri()}",
    }[source]
    # The new environment borrows torch from this one, but not the editable shardscope.
    venv.create(tmp_path / "env")
    python, [site] = tmp_path / "env/bin/python", (tmp_path / "env").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement, cwd=tmp_path
    )
    assert files_in(site / "shardscope") == files_in(ROOT / "monitor/shardscope")
    assert files_in(site / "shardscope_hooks") == files_in(ROOT / "hooks/shardscope_hooks")
    where = run(python, "-c", "import shardscope; print(shardscope.__file__)", cwd=tmp_path)
    assert where.startswith(str(site))

    shutil.copy(ROOT / "examples/tensor_parallel.py", tmp_path)
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run(*torchrun, "--nproc-per-node=2", "tensor_parallel.py", "--steps=3", cwd=tmp_path)
    command = tmp_path / "env/bin/shardscope"
    assert run(command, "--version", cwd=tmp_path).strip() == shardscope.__version__
    report = run(command, "report", "runs/demo", cwd=tmp_path)
    assert "2 ranks as tp=2" in report and "step  loss" in report
