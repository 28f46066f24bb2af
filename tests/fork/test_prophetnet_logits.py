"""With its fixes together, ProphetNet gives the logits of the release before the faults, with or without a cache."""

import json
from pathlib import Path

import torch
from parameterized import parameterized

from tests.fork.record_prophetnet_logits import reference_outputs
from tests.models.prophetnet.prophetnet_helper import SOURCE, TARGET, make_model
from transformers.testing_utils import TestCasePlus


class ProphetNetLogitsTest(TestCasePlus):
    def test_outputs_equal_release_4_26_1(self):
        path = Path(__file__).parents[1] / "fixtures" / "prophetnet_4_26_1_logits.json"
        recorded = json.loads(path.read_text(encoding="utf-8"))
        self.assertEqual(recorded["transformers"], "4.26.1")
        for key, values in reference_outputs().items():
            torch.testing.assert_close(torch.tensor(values), torch.tensor(recorded[key]), atol=1e-5, rtol=0)

    @parameterized.expand([(1,), (7,)])
    def test_cached_steps_equal_teacher_forcing(self, pad_token_id):
        model = make_model(pad_token_id=pad_token_id)
        source, target = torch.tensor(SOURCE), torch.tensor(TARGET)
        cache, steps = None, []
        for token in target.split(1, dim=1):
            outputs = model(input_ids=source, decoder_input_ids=token, cache=cache, use_cache=True)
            cache = outputs.cache
            steps.append(outputs.logits)
        torch.testing.assert_close(torch.cat(steps, dim=1), model(input_ids=source, decoder_input_ids=target).logits)
