"""Installed outside the checkout, the package runs the same job."""

import shutil
import sys
import zipfile

import pytest
from helpers import ON_CPU, ROOT, SMALL, argv, execute, metrics
from processes import finish, free_port

pytestmark = pytest.mark.slow


def pip(*words):
    done = execute([sys.executable, "-m", "pip", *map(str, words)])
    assert done.returncode == 0, done.stderr[-3000:]


def test_the_installed_package_runs_under_torchrun(tiny, tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (package,) = tmp_path.glob("*.whl")
    assert all(name.startswith("plainkd") for name in zipfile.ZipFile(package).namelist())
    pip("install", "--no-deps", "--target", tmp_path / "site", package)
    flags = {"teacher": tiny(seed=1, spell={}), "student": tiny(spell={}), "steps": 2, "max_prompt_length": 400}
    flags |= {"dropout": 0, "eval_every": 0}  # on the bundled sample
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    words = [*launcher, "--master_addr=127.0.0.1", "-m", "plainkd.promptkd", *argv(**SMALL | flags, out="installed")]
    done = execute(words, cwd=tmp_path, env=ON_CPU | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.returncode == 0, done.stderr[-3000:]
    shutil.copy(ROOT / "promptkd.py", tmp_path / "fork.py")  # One file, beside another project's common.py.
    (tmp_path / "common.py").write_text("ANSWER = 42\n")
    words = [sys.executable, "fork.py", *argv(**SMALL | flags, out="forked")]
    done = execute(words, cwd=tmp_path, env=ON_CPU | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.returncode == 0, done.stderr[-3000:]
    assert metrics(tmp_path / "forked", "loss") == pytest.approx(metrics(tmp_path / "installed", "loss"), rel=1e-3)
    finish("promptkd", tmp_path / "checkout", **flags)
    assert metrics(tmp_path / "installed", "loss") == pytest.approx(metrics(tmp_path / "checkout", "loss"), rel=1e-3)
