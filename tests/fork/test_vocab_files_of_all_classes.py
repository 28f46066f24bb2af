"""Each kind of tokenizer reads in its constructor what it reads in `from_pretrained`."""

import importlib
import pickle
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

import transformers
from transformers import AutoTokenizer, BigBirdTokenizer, GPT2Tokenizer
from transformers.testing_utils import slow


spm = pytest.importorskip("sentencepiece")

LINES = sorted({" ".join(line.split()) for text in topics.values() for line in text.splitlines()})[1:][::12]
TEXT = "the value of an object is assigned to the name"
BYTE_LEVEL = ["vocab.json", "merges.txt"]
# Camembert's and LayoutLMv3's signatures do not start with the vocabulary, and DistilBert's is `*args`.
FILES = {
    "BigBirdTokenizer": ["unigram.model"],
    "T5Tokenizer": ["unigram.model"],
    "XLMRobertaTokenizer": ["unigram.model"],
    "CamembertTokenizer": ["unigram.model"],
    "LlamaTokenizer": ["bpe.model"],
    "SpeechT5Tokenizer": ["unigram.model"],
    "DistilBertTokenizer": ["vocab.txt"],
    "RobertaTokenizer": BYTE_LEVEL,
    "LayoutLMv3Tokenizer": BYTE_LEVEL,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabularies")
    layout = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": 3, "control_symbols": "[CLS],[SEP],[MASK]"}
    for name, options in {"unigram": {}, "bpe": {"model_type": "bpe"}, "reserved": layout}.items():
        spm.SentencePieceTrainer.train(
            sentence_iterator=iter(LINES), model_prefix=str(folder / name), vocab_size=300, minloglevel=2, **options
        )
    special = "[PAD] [UNK] [CLS] [SEP] [MASK] <s> </s> <unk> <|endoftext|>".split()
    for tokenizer in (ByteLevelBPETokenizer(), BertWordPieceTokenizer()):
        tokenizer.train_from_iterator(LINES, vocab_size=400, show_progress=False, special_tokens=special)
        tokenizer.save_model(str(folder))
    return folder


def outcome(tokenizer):
    ids = tokenizer.backend_tokenizer.encode(TEXT).ids if tokenizer.is_fast else tokenizer.encode(TEXT)
    return tokenizer.get_vocab(), ids, tokenizer.all_special_tokens


def check_against_from_pretrained(cls, paths, tmp_path):
    keywords = dict(zip(["vocab_file", "merges_file"], paths))
    for name, path in keywords.items():
        shutil.copy(path, tmp_path / cls.vocab_files_names[name])
    expected = outcome(cls.from_pretrained(tmp_path))
    assert len(expected[0]) >= 300
    assert outcome(cls(*map(str, paths))) == outcome(cls(*paths)) == outcome(cls(**keywords)) == expected
    with pytest.raises((OSError, RuntimeError)):
        cls(**{name: tmp_path / "absent" / path.name for name, path in keywords.items()})


@pytest.mark.parametrize("name", FILES)
def test_the_constructor_reads_what_from_pretrained_reads(name, folder, tmp_path):
    check_against_from_pretrained(getattr(transformers, name), [folder / file for file in FILES[name]], tmp_path)


@slow
def test_every_class_on_the_tokenizers_backend(folder, tmp_path_factory):
    # These need a package or a further file, or have no constructor of their own that takes a vocabulary.
    left_out = ("cpm", "roformer", "markuplm", "luke", "mluke", "parakeet")
    checked = 0
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")):
        if file.parent.name in left_out or "(TokenizersBackend)" not in file.read_text("utf-8"):
            continue
        module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
        cls = getattr(module, module.__all__[0])
        name = cls.vocab_files_names.get("vocab_file", "")
        if name.endswith(".model"):
            files = ["bpe.model" if getattr(cls.model, "__name__", "") == "BPE" else "reserved.model"]
        else:
            files = {"vocab.txt": ["vocab.txt"], "vocab.json": BYTE_LEVEL}.get(name)
        if files:
            check_against_from_pretrained(cls, [folder / each for each in files], tmp_path_factory.mktemp(file.stem))
            checked += 1
    assert checked > 35


@pytest.mark.parametrize("name", ["my.model", "my.spm", "pieces"])
def test_the_ids_are_sentencepieces_whatever_the_file_is_called(name, folder, tmp_path):
    path = shutil.copy(folder / "unigram.model", tmp_path / name)
    expected = spm.SentencePieceProcessor(model_file=str(path)).encode(TEXT)
    for tokenizer in (BigBirdTokenizer(path), BigBirdTokenizer.from_pretrained(path)):
        assert tokenizer.encode(TEXT, add_special_tokens=False) == expected


def test_it_outlives_its_file(folder, tmp_path):
    path = shutil.copy(folder / "unigram.model", tmp_path / "my.model")
    tokenizer = BigBirdTokenizer(path, "<unk>", additional_special_tokens=["<url>"], model_max_length=77)
    path.unlink()
    tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert "<url>" in loaded.all_special_tokens and loaded.model_max_length == 77
    for copy in (loaded, pickle.loads(pickle.dumps(tokenizer)), BigBirdTokenizer(tmp_path / "tokenizer.json")):
        assert outcome(copy)[:2] == outcome(tokenizer)[:2]
    assert 100 < len(tokenizer.train_new_from_iterator(LINES, 150)) <= 160


def test_without_a_file_it_is_the_empty_tokenizer_that_training_starts_from():
    assert GPT2Tokenizer().vocab_size == 0
    assert len(GPT2Tokenizer().train_new_from_iterator(LINES, 300)) == 300


@pytest.mark.parametrize(
    "arguments, error",
    [
        ({"vocab": "absent.model"}, FileNotFoundError),
        ({"tokenizer_file": "absent.json"}, FileNotFoundError),
        ({"vocab_file": "."}, FileNotFoundError),
        ({"vocab_file": "unigram.vocab"}, ValueError),
    ],
)
def test_a_wrong_file_is_an_error(arguments, error, folder):
    with pytest.raises(error):
        BigBirdTokenizer(**{name: folder / file for name, file in arguments.items()})


@pytest.mark.parametrize("file", ["unigram.model", "bpe.model"])
def test_a_constructor_follows_the_models_algorithm(file, folder):
    expected = spm.SentencePieceProcessor(model_file=str(folder / file)).encode(TEXT)
    assert BigBirdTokenizer(folder / file).encode(TEXT, add_special_tokens=False) == expected


def test_a_users_subclass_reads_its_own_arguments(folder):
    class Named(BigBirdTokenizer):
        def __init__(self, vocab):
            super().__init__(vocab_file=folder / f"{vocab}.model")

    assert Named("unigram").vocab_size == 300
