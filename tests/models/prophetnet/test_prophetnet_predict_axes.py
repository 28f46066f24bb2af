from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from tests.models.prophetnet.prophetnet_helper import SOURCE, TARGET, make_model
    from transformers import ProphetNetForCausalLM


@require_torch
class ProphetNetPredictAxesTest(TestCasePlus):
    @parameterized.expand([(1,), (2,), (3,)])
    def test_padding_and_other_rows_change_nothing(self, ngram):
        model = make_model(ngram=ngram)
        alone = model(input_ids=torch.tensor([SOURCE[0][:4]]), labels=torch.tensor([TARGET[0][:5]]))
        input_ids = torch.tensor([SOURCE[0], SOURCE[0][:4] + [0] * 3])
        labels = torch.tensor([TARGET[0], TARGET[0][:5] + [-100] * 4])
        padded = model(input_ids=input_ids, attention_mask=input_ids.ne(0).long(), labels=labels)
        torch.testing.assert_close(padded.logits[1:, :5], alone.logits)
        if ngram > 1:
            torch.testing.assert_close(padded.logits_ngram[1:, :, :5], alone.logits_ngram)

    def test_future_tokens_change_nothing(self):
        target = torch.tensor(TARGET)
        changed = torch.cat([target[:, :2], target[:, 2:].flip(1)], dim=1)
        seq2seq, decoder = make_model(), make_model(ProphetNetForCausalLM)
        for run in (lambda ids: seq2seq(input_ids=torch.tensor(SOURCE), decoder_input_ids=ids), decoder):
            first, second = run(target).logits, run(changed).logits
            torch.testing.assert_close(first[:, :2], second[:, :2])
            self.assertFalse(torch.allclose(first[:, 2:], second[:, 2:]))

    @parameterized.expand([(1,), (2,), (3,)])
    def test_cached_generation_equals_teacher_forcing(self, ngram):
        model = make_model(ngram=ngram)
        input_ids = torch.tensor([SOURCE[0], SOURCE[0][:4] + [0] * 3])
        inputs = {"input_ids": input_ids, "attention_mask": input_ids.ne(0).long()}
        torch.manual_seed(0)
        generated = model.generate(
            **inputs,
            do_sample=True,
            min_new_tokens=20,
            max_new_tokens=20,
            output_logits=True,
            return_dict_in_generate=True,
        )
        forced = model(**inputs, decoder_input_ids=generated.sequences[:, :-1], use_cache=False).logits
        torch.testing.assert_close(torch.stack(generated.logits, dim=1), forced)
