import os
import pickle
from pathlib import Path

import torch

from tests.trainer import fsdp_helper
from tests.trainer.ranks_helper import on_ranks
from transformers.testing_utils import TestCasePlus, require_torch


FSDP_LAYOUTS = ("SHARDED_STATE_DICT", "FULL_STATE_DICT")


def save_in_each_layout(folder):
    return [fsdp_helper.train(f"{folder}/{layout}", "untied", layout) for layout in FSDP_LAYOUTS]


def resume_each_layout(folder, layout):
    saved = [f"{folder}/{each}/checkpoint-2" for each in (*FSDP_LAYOUTS, "plain")]
    return [fsdp_helper.train(folder, "untied", layout, each, {"save_strategy": "no"}) for each in saved]


class MakesAFolderWhenLoaded:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@require_torch
class FSDPLayoutsTest(TestCasePlus):
    def test_any_layout_resumes_with_and_without_fsdp(self):
        folder = self.get_auto_remove_tmp_dir()
        plain = fsdp_helper.train(f"{folder}/plain", "untied")
        saved = on_ranks(2, save_in_each_layout, folder)[0]
        sharded = on_ranks(2, resume_each_layout, folder, FSDP_LAYOUTS[0])[0]
        torch.testing.assert_close(sharded[:2], saved, rtol=0, atol=0)
        torch.testing.assert_close(sharded + resume_each_layout(folder, None), [plain] * 6, rtol=0, atol=1e-4)

        checkpoint = Path(folder, FSDP_LAYOUTS[0], "checkpoint-2")
        (checkpoint / "optimizer_0/.metadata").write_bytes(pickle.dumps(MakesAFolderWhenLoaded(f"{folder}/ran")))
        with self.assertRaises(ValueError):
            fsdp_helper.train(folder, "untied", None, str(checkpoint))
        self.assertFalse(os.path.exists(f"{folder}/ran"))
