"""Nothing in upstream's common test mixins that passes on stock fails on the fork."""

import importlib
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from composer.editable import composed_package, pristine_package
from composer.patches import load_patches

from transformers import AutoConfig
from transformers.models.t5.modeling_t5 import T5Block
from transformers.testing_utils import slow


ROOT = Path(__file__).parents[2]
SUITE = Path(__file__).with_name("common_suite.py")
# The mixins import these from upstream's tests/ subfolders, which the archive lacks.
STAND_INS = {
    "__init__.py": "",
    "exporters/test_export.py": "class ExportTesterMixin: ...",
    "generation/test_utils.py": "class GenerationTesterMixin: ...",
    "utils/test_configuration_utils.py": "config_common_kwargs = {'output_hidden_states': True, 'dtype': 'float16'}",
}
# Their inputs are not text. Their blocks are changed only because upstream keeps them as copies of T5's.
T5_COPIES = {"pop2piano": "Pop2PianoBlock", "udop": "UdopBlock"}
QUICK = (
    "ConfigOf or TokenizerProphetNet or TokenizerNllb or "
    "(ModelT5v11 or ModelProphetNet or ModelBigBirdSparse) and (tied or save_load or determinism or attention_outputs)"
)
FULL = ["ConfigOf", "Tokenizer", "ModelT5", "ModelMT5 or ModelUMT5", "ModelLongT5 or ModelSwitch", "ModelProphetNet"]
FULL += ["ModelBigBird", "ModelPegasus", "ModelEncoderDecoder or ModelSpeech"]


@pytest.fixture
def suite(release, tmp_path):
    tests = shutil.copytree(release / "tests", tmp_path / "tests")
    for path, text in (STAND_INS | {"fixtures/sample_text.txt": (release / "LICENSE").read_text("utf-8")}).items():
        (tests / path).parent.mkdir(exist_ok=True)
        (tests / path).write_text(text, "utf-8")
    return shutil.copyfile(SUITE, tests / "suite.py")


def outcomes(suite, package, selection):
    """For each selected test on `package`: "passed", "skipped", or its error."""
    folder = suite.parents[1]
    # A few of the tests would download. They fail on both sides instead.
    settings = {"PYTHONPATH": str(package.parent), "HF_HUB_OFFLINE": "1", "RUN_SLOW": "0", "CUDA_VISIBLE_DEVICES": ""}
    arguments = ["tests/suite.py", "-k", selection, "--junitxml=report.xml", "--tb=no"]
    command = [sys.executable, "-m", "pytest", *arguments]
    result = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    found = {}
    for case in ElementTree.parse(folder / "report.xml").iter("testcase"):
        errors = [each.get("message")[:300] or each.tag for each in case if each.tag in ("failure", "error")]
        outcome = errors[0] if errors else "passed" if case.find("skipped") is None else "skipped"
        found[f"{case.get('classname').rpartition('.')[2]}.{case.get('name')}"] = outcome
    return found


def compare(suite, selection):
    stock, fork = (outcomes(suite, package(ROOT), selection) for package in (pristine_package, composed_package))
    passing = [name for name, outcome in stock.items() if outcome == "passed"]
    for side, found in (("stock", stock), ("fork", fork)):
        print(side, dict(Counter(each if each in ("passed", "skipped") else "failed" for each in found.values())))
    assert {name: fork[name] for name in passing if fork[name] != "passed"} == {}
    # A case that is set up wrongly would fail on both sides, and so prove nothing.
    ran = Counter(name.partition(".")[0] for name, outcome in stock.items() if outcome != "skipped")
    passed = Counter(name.partition(".")[0] for name in passing)
    assert ran and [case for case in ran if 2 * passed[case] < ran[case]] == []


@slow
def test_quick_selection(suite):
    compare(suite, QUICK)


@slow
@pytest.mark.sweep
@pytest.mark.parametrize("selection", FULL)
def test_everything(suite, selection):
    compare(suite, selection)


def test_every_changed_model_is_driven():
    files = {edit.get("file", "") for patch in load_patches(ROOT).values() for edit in patch.edit}
    families = {path.split("/")[1].replace("_", "") for path in files if path.startswith("models/")}
    assert families - set(re.findall(r'"(\w+)"', SUITE.read_text("utf-8").lower())) == set(T5_COPIES)


@pytest.mark.parametrize("family", T5_COPIES)
def test_a_copy_of_t5s_block_still_computes_as_that_does(family):
    config = AutoConfig.for_model(family, d_model=8, d_ff=8, d_kv=4, num_heads=2, feed_forward_proj="relu")
    config._attn_implementation = "eager"
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    copy, original = getattr(module, T5_COPIES[family])(config).eval(), T5Block(config).eval()
    original.load_state_dict(copy.state_dict())
    hidden = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(copy(hidden)[0], original(hidden)[0])
