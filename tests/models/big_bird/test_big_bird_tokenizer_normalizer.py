import pytest

from transformers import BigBirdTokenizer


spm = pytest.importorskip("sentencepiece")

LINES = ["the first line of a file", "a fine field", "of the last line"]


@pytest.mark.parametrize("rule", ["nmt_nfkc", "nmt_nfkc_cf", "identity"])
def test_text_is_normalized_as_sentencepiece_does(rule, tmp_path):
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_prefix=str(tmp_path / "spiece"),
        vocab_size=18,
        normalization_rule_name=rule,
        minloglevel=2,
    )
    text = "The \ufb01rst line\nof\ta\u00a0file"
    expected = spm.SentencePieceProcessor(model_file=str(tmp_path / "spiece.model")).encode(text)
    tokenizer = BigBirdTokenizer.from_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path / "saved")
    for each in (tokenizer, BigBirdTokenizer.from_pretrained(tmp_path / "saved")):
        assert each.encode(text, add_special_tokens=False) == expected
