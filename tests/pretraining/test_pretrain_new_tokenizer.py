"""Pretrained weights under a tokenizer that is extended, replaced or named, and the text that a tokenizer loses."""

import json
import random
from itertools import pairwise
from pathlib import Path

import torch
from parameterized import parameterized
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import transformers
from tests.pretraining.families_helper import BART, FAMILIES, auto_class_of
from tests.pretraining.pretrain_helper import MODEL, SHORT, PretrainCase, make_texts, read, weights
from tests.pretraining.processes_helper import run_each
from tests.trainer.ranks_helper import on_ranks
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, BertTokenizer, T5Config, TrainerCallback
from transformers.data.corpus.tokenizing import DocumentEncoder
from transformers.data.denoising.collator_t5 import find_sentinel_ids
from transformers.testing_utils import slow


RNG = random.Random(1)
WORDS = ["".join(RNG.choices("abcdefőűи", k=RNG.randint(3, 7))) for _ in range(80)]
FOREIGN = [" ".join(RNG.choices(WORDS, k=12)) for _ in range(200)]
# With a rate of 0, the saved weights are those that the run began with.
STILL = SHORT | {"train_file": "foreign.txt", "max_steps": 1, "learning_rate": 0.0}


def tables(model):
    """Each has a row for each token."""
    head = model.get_output_embeddings()
    biases = [getattr(head, "bias", None), getattr(model, "final_logits_bias", None)]
    rows = [model.get_input_embeddings().weight, head.weight, *(each.flatten() for each in biases if each is not None)]
    rows += [each for name, each in model.state_dict().items() if name.endswith("embed_tokens.weight")]
    return [each.detach().clone() for each in rows]


def word_pieces():
    letters = [*"abcdefgh", *(f"##{letter}" for letter in "abcdefgh")]
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, "ab", "##cd"]
    return BertTokenizer(vocab={name: index for index, name in enumerate(names)}, do_lower_case=False)


def save_bart_with_word_pieces():
    sizes = {name: int(value) for name, value in (item.split("=") for item in BART.split(","))}
    (tokenizer := word_pieces()).save_pretrained("base")
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 3}
    transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, **ids)).save_pretrained("base")
    return tokenizer


def lower_casing_file(*special):
    backend = Tokenizer(models.Unigram())
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.UnigramTrainer(
        vocab_size=60, special_tokens=list(special), unk_token="<unk>", show_progress=False
    )
    backend.train_from_iterator(make_texts(), trainer)
    Path("own").mkdir()
    backend.save("own/tokenizer.json")
    return backend


class NewTokenizerCase(PretrainCase):
    def setUp(self):
        super().setUp()
        Path("foreign.txt").write_text("\n".join(FOREIGN), encoding="utf-8")

    def base(self, family, folder="base"):
        """No two of its rows or biases are alike."""
        flags = SHORT | FAMILIES[family] | {"train_file": "corpus.txt", "max_steps": 1, "output_dir": f"{folder}-run"}
        run = self.call(**flags, tokenizer=word_pieces() if family == "bert" else None)
        with torch.no_grad():
            for name, tensor in run.model.state_dict().items():
                if len(run.tokenizer) in tensor.shape and "bias" in name:
                    tensor.normal_()
        run.model.save_pretrained(folder)
        run.tokenizer.save_pretrained(folder)
        return run.tokenizer, tables(run.model)

    def saved(self, family, folder="out"):
        model = getattr(transformers, auto_class_of(family)).from_pretrained(folder)
        return AutoTokenizer.from_pretrained(folder), model

    def assert_carried(self, old, before, new, after):
        """Pieces that start a word are compared with the old tokenizer's own spelling of that word."""
        former, spelled = old.get_vocab(), 0
        for piece, index in new.get_vocab().items():
            text = new.convert_tokens_to_string([new.unk_token or new.eos_token, piece]).partition(" ")[2]
            ids = [former[piece]] if piece in former else old.encode(f" {text}", add_special_tokens=False)
            if piece in former or (text.isascii() and text.isalpha() and old.unk_token_id not in ids):
                spelled += piece not in former
                for one, other in zip(before, after, strict=True):
                    torch.testing.assert_close(other[index], one[ids].mean(0), msg=piece)
        self.assertGreater(spelled, 0)


class ChangedTokenizerTest(NewTokenizerCase):
    @parameterized.expand([("t5",), ("v1_1",), ("untied_switch",), ("bart",), ("bert",), ("llama",)])
    def test_extended(self, family):
        old, before = self.base(family)
        self.call("base", **STILL, extend_tokenizer=120)
        new, model = self.saved(family)
        self.assertLessEqual(old.get_vocab().items(), new.get_vocab().items())
        self.assertEqual((len(new), model.config.vocab_size, type(new)), (len(old) + 120, len(old) + 120, type(old)))
        self.assertEqual(
            (find_sentinel_ids(new), new.get_added_vocab()), (find_sentinel_ids(old), old.get_added_vocab())
        )
        ids = new.encode(FOREIGN[0], add_special_tokens=False)
        self.assertEqual(new.decode(ids), FOREIGN[0])
        self.assertLess(len(ids), 3 * 12)
        for text in make_texts(5):
            self.assertLessEqual(len(new.encode(text)), len(old.encode(text)) + (3 if family == "bert" else 0))
        self.assert_carried(old, before, new, tables(model))

    def test_missing_characters_come_first_and_start_like_any_embedding(self):
        old, [before, *_] = self.base("t5")
        run = self.call("base", **STILL, extend_tokenizer=3)
        self.assertEqual(run.tokenizer.get_vocab().keys() - old.get_vocab().keys(), set("őűи"))
        drawn = tables(run.model)[0][len(old) :]
        self.assertAlmostEqual(drawn.std().item() / before.std().item(), 1, delta=0.4)
        self.assert_refused(
            "--extend_tokenizer", self.call, model="base", **STILL | {"output_dir": "few"}, extend_tokenizer=1
        )

    @parameterized.expand(
        [("t5", 160), ("v1_1", 500), ("bart", 380), ("roberta", 380), ("modernbert", 450), ("gpt2", 300)]
    )
    def test_replaced(self, family, size):
        old, before = self.base(family)
        self.call("base", **STILL, replace_tokenizer=size)
        new, model = self.saved(family)
        self.assertEqual(model.config.vocab_size, len(new))
        self.assertTrue(len(new) == size or len(old) < len(new) < size)
        self.assertEqual(new.decode(new.encode(FOREIGN[0]), skip_special_tokens=True), FOREIGN[0])
        self.assert_carried(old, before, new, tables(model))

    def test_a_replaced_tokenizer_keeps_the_users_special_tokens(self):
        old = self.train(special_tokens=["<de>"], output_dir="base")
        new = self.call("base", **STILL, replace_tokenizer=170, special_tokens=["<hu>"])
        [before], [after, _] = (run.tokenizer.encode(tags)[:-1] for run, tags in ((old, "<de>"), (new, "<de><hu>")))
        torch.testing.assert_close(new.model.shared.weight[after], old.model.shared.weight[before])

    def test_a_named_tokenizer_of_the_same_size_scrambles_nothing(self):
        old, before = self.base("t5")
        new = transformers.train_t5_tokenizer(FOREIGN, len(old))
        new.save_pretrained("other")
        self.assertEqual(len(new), len(old))
        self.assert_carried(old, before, new, tables(self.call("base", "other", **STILL).model))
        model = AutoModelForSeq2SeqLM.from_pretrained("base")
        for _ in range(2):
            self.call(model, new, **STILL | {"output_dir": "object"}, kill_at=1)
            self.assert_carried(old, before, new, tables(model))

    def test_a_tokenizer_of_another_kind_moves_the_special_ids(self):
        old, before = self.base("gpt2")
        new = transformers.train_t5_tokenizer(FOREIGN, 200)
        model = self.call("base", new, **STILL).model
        for config in (model.config, model.generation_config):
            self.assertEqual((config.eos_token_id, config.pad_token_id), (new.eos_token_id, new.pad_token_id))
        after, ids = tables(model)[0], new.convert_tokens_to_ids(["</s>", "<pad>", "▁", "ő"])
        spelled = [[old.eos_token_id], [old.pad_token_id], old.encode(" "), old.encode("ő")]
        torch.testing.assert_close(after[ids], torch.stack([before[0][each].mean(0) for each in spelled]))

    def test_weights_without_a_tokenizer_are_taken_to_be_the_named_ones(self):
        _, before = self.base("t5")
        AutoModelForSeq2SeqLM.from_pretrained("base").save_pretrained("bare")
        run = self.call("bare", "base", **STILL | {"train_file": "corpus.txt"})
        torch.testing.assert_close(tables(run.model), before)

    def test_a_model_that_the_user_has_resized_is_left_alone(self):
        old, _ = self.base("t5")
        old.add_tokens(["<de>", "<hu>"])
        model = AutoModelForSeq2SeqLM.from_pretrained("base")
        before = model.resize_token_embeddings(len(old)).weight.detach().clone()
        self.call(model, old, **STILL | {"train_file": "corpus.txt"})
        torch.testing.assert_close(model.shared.weight, before)

    @parameterized.expand([("extend_tokenizer", 50), ("replace_tokenizer", 160)])
    def test_a_resume_is_exact_and_an_object_gets_the_result(self, name, size):
        self.base("t5")
        flags = SHORT | {"train_file": "foreign.txt", name: size}
        whole = self.call("base", **flags | {"output_dir": "whole"})
        self.assertEqual(self.watcher.args.learning_rate, 0.01)
        for kill_at in (4, None, None):
            model = AutoModelForSeq2SeqLM.from_pretrained("base")
            self.call(model, **flags, kill_at=kill_at)
        self.assertEqual((self.steps, weights("out")), ([], weights("whole")))
        torch.testing.assert_close(model.state_dict(), whole.model.state_dict())
        more = {"resume_from_checkpoint": "whole", "max_steps": 9}
        self.assert_refused("cannot change", self.call, **more, **{name: size + 1})
        self.assertEqual(self.call(**more).tokenizer.get_vocab(), whole.tokenizer.get_vocab())

    def test_a_stream_is_extended_for_its_transformed_text_and_survives_kills(self):
        self.base("t5")
        self.write_module("phonemes", "def spell(text): return text.replace('a', 'ə')")
        flags = SHORT | {"train_file": "corpus.txt", "streaming": True, "transform": "phonemes:spell"}
        self.assertIn("ə", self.call("base", **flags | {"output_dir": "whole"}, extend_tokenizer=60).tokenizer.vocab)
        for kill_at in (1, 4, None):
            self.call("base", **flags, extend_tokenizer=60, kill_at=kill_at)
        self.assertEqual(weights("out"), weights("whole"))

    @slow
    def test_two_sharded_processes_end_as_one_does(self):
        self.base("v1_1")
        flags = SHORT | {"model_name_or_path": "base", "train_file": "foreign.txt", "replace_tokenizer": 160}
        flags |= {"total_batch_size": 4, "config_overrides": "dropout_rate=0"}
        on_ranks(2, run_each, [flags | {"fsdp": True, "signal_at": 3}, flags | {"fsdp": True}])
        alone = self.call(**flags | {"output_dir": "alone"})
        torch.testing.assert_close(tables(self.saved("v1_1")[1]), tables(alone.model), atol=1e-4, rtol=1e-3)

    def test_flags_that_cannot_be_followed(self):
        self.base("byt5")
        for flags in (
            {"extend_tokenizer": 9},
            {"replace_tokenizer": 300},
            {"model": "base", "extend_tokenizer": 9},
            {"model": "base", "replace_tokenizer": 300, "extend_tokenizer": 9},
            {"model": "base", "replace_tokenizer": 300, "tokenizer": "bytes"},
            {"model": "base", "replace_tokenizer": 300, "do_eval": True},
        ):
            self.assert_refused("_tokenizer|--do_train", self.call, **STILL, **flags)

    @slow
    def test_t5_small_keeps_its_english_when_it_learns_new_letters(self):
        run = self.call("google-t5/t5-small", **STILL, extend_tokenizer=100)
        inputs = run.tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
        answer = run.tokenizer.decode(run.model.generate(**inputs, max_new_tokens=9)[0], skip_special_tokens=True)
        self.assertEqual((answer, run.tokenizer.get_vocab()["<extra_id_0>"]), ("Das Haus ist wunderbar.", 32099))


class LostTextTest(NewTokenizerCase):
    def test_a_run_stops_until_the_loss_is_accepted_and_the_card_states_it(self):
        self.base("t5")
        self.assert_refused(
            "'ő'.*--extend_tokenizer.*--replace_tokenizer.*--max_lost_share", self.call, model="base", **STILL
        )
        flags = SHORT | {"train_file": "foreign.txt", "max_lost_share": 0.5}
        self.call("base", **flags, kill_at=4)
        self.call("base", **flags)
        [[lost, _]] = read("out/run_flags.json")["lost_text"].values()
        text = "".join(FOREIGN).replace(" ", "")
        self.assertAlmostEqual(lost, sum(map(text.count, "őűи")) / len(text), delta=0.01)
        self.assertIn(f"{lost:.2%} of the characters", Path("out/README.md").read_text("utf-8"))

    def test_one_source_among_several_stops_it(self):
        self.base("t5")
        self.assert_refused(
            "foreign", self.call, model="base", **STILL | {"train_file": ["corpus.txt", "foreign.txt"]}
        )

    def test_a_source_that_is_only_scored_does_not(self):
        run = self.train(train_file=["corpus.txt", "foreign.txt"], source_weights=[1, 0])
        self.assertIn("eval_foreign_loss", run.metrics)

    def test_new_text_in_a_resume_is_checked_each_time(self):
        self.train(kill_at=4)
        for _ in range(2):
            self.assert_refused("'ő'", self.call, resume_from_checkpoint="out", train_file="foreign.txt")
        Path("foreign.txt").replace("corpus.txt")
        self.assert_refused("'ő'", self.call, resume_from_checkpoint="out")
        self.call(resume_from_checkpoint="out", max_lost_share=1)
        self.assertEqual(self.steps, [3, 4, 5, 6])

    def rows_of(self, lines, **flags):
        Path("lines.txt").write_text("\n".join(lines), encoding="utf-8")
        rows = []

        class Rows(TrainerCallback):
            def on_train_begin(self, *args, train_dataloader, **kwargs):
                rows.extend(row["input_ids"].tolist() for row in train_dataloader.dataset)

        flags = STILL | MODEL | {"train_file": "lines.txt", "data_order": "trainer"} | flags
        return self.call(**flags, callbacks=[Rows()]).tokenizer, sum(rows, [])

    def test_special_tokens_and_prefixes_in_the_corpus_stay_text(self):
        literal = "[S2S] a </s> <pad> <extra_id_0> b"
        tokenizer, ids = self.rows_of(
            [f"{text} {literal}" for text in make_texts()],
            objective="ul2",
            config_overrides=MODEL["config_overrides"] + ",vocab_size=200",
        )
        self.assertEqual(set(ids) & set(tokenizer.all_special_ids), {tokenizer.eos_token_id})
        self.assertIn(literal, tokenizer.decode(ids))

    def test_a_new_tokenizer_can_spell_special_tokens_that_its_text_lacked(self):
        tokenizer = transformers.train_t5_tokenizer(make_texts(), 400)
        self.assertNotIn(tokenizer.unk_token_id, DocumentEncoder(tokenizer)(["<pad> </s> <extra_id_17>"]))

    def test_lines_keep_their_indentation_under_a_lossless_tokenizer(self):
        lines, size = [f"    {text}" for text in make_texts()], MODEL["config_overrides"] + ",vocab_size=420"
        for flags in (
            {"lossless_tokenizer": True},
            {"tokenizer_name": "out", "output_dir": "named", "transform": "builtins:str"},
        ):
            tokenizer, ids = self.rows_of(lines, config_overrides=size, **flags)
            self.assertLessEqual(set(tokenizer.decode(ids).split("</s>")[:-1]), set(lines))

    def test_a_stored_run_goes_on_reading_its_text_as_it_did(self):
        lines = [f"    [S2S] {text}" for text in make_texts()]
        flags = {"config_overrides": MODEL["config_overrides"] + ",vocab_size=420", "lossless_tokenizer": True}
        self.rows_of(lines, **flags, objective="ul2")
        record = Path("out/run_flags.json")
        record.write_text(json.dumps(read(record) | {"format_version": 2, "contents": {}}), encoding="utf-8")
        tokenizer, ids = self.rows_of(lines, resume_from_checkpoint="out", max_steps=2, **flags)
        starts = {after for before, after in pairwise(ids) if before == tokenizer.eos_token_id}
        self.assertEqual(starts, {tokenizer.convert_tokens_to_ids("[S2S]")})


class TokenizerFileTest(NewTokenizerCase):
    def test_a_files_normalizer_holds(self):
        backend, text = lower_casing_file("<pad>", "</s>", "<unk>"), make_texts()[0].title()
        T5Config().save_pretrained("own")
        for name, folder in (("own", "out"), ("own/tokenizer.json", "bare")):
            self.assertEqual(
                self.train(tokenizer_name=name, output_dir=folder).tokenizer(text).input_ids,
                [*backend.encode(text).ids, 1],
            )

    def test_a_config_says_which_of_a_files_tokens_are_eos_and_padding(self):
        lower_casing_file("<unk>", "<stop>", "<fill>")
        T5Config(eos_token_id=1, pad_token_id=2).save_pretrained("own")
        tokenizer, config = self.train(tokenizer_name="own").tokenizer, AutoConfig.from_pretrained("out")
        self.assertEqual((tokenizer("a").input_ids[-1], config.eos_token_id, config.pad_token_id), (1, 1, 2))

    def test_a_bart_with_berts_tokenizer_keeps_its_eos(self):
        tokenizer = save_bart_with_word_pieces()
        run = self.call("base", **STILL | {"train_file": "corpus.txt"})
        self.assertEqual((run.model.config.eos_token_id, run.tokenizer.get_vocab()), (3, tokenizer.get_vocab()))
        self.assertEqual(AutoTokenizer.from_pretrained("out").eos_token, "[SEP]")
