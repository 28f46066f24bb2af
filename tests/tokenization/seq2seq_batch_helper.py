SOURCES, TARGETS = ["a b a b a b", "b"], ["b", "a a b a b a b"]


class Seq2SeqBatchTesterMixin:
    """Checks of `prepare_seq2seq_batch`. A test case supplies `make_tokenizer`, two `languages` and their `codes`."""

    def prepare(self, tokenizer, sources=SOURCES, targets=TARGETS, **options):
        return tokenizer.prepare_seq2seq_batch(sources, self.languages[0], targets, self.languages[1], **options)

    def test_each_side_has_its_own_language(self):
        tokenizer = self.make_tokenizer()
        batch = self.prepare(tokenizer, label_pad_token_id=None)
        for key, code in zip(("input_ids", "labels"), self.codes):
            for row in batch[key]:
                self.assertEqual(set(tokenizer.convert_ids_to_tokens(row)) & set(self.codes), {code})
        self.assertEqual(dict(batch), dict(tokenizer(SOURCES, text_target=TARGETS, padding=True)))

    def test_languages_default_to_the_tokenizers_own(self):
        tokenizer = self.make_tokenizer()
        tokenizer.src_lang, tokenizer.tgt_lang = self.languages
        self.assertEqual(tokenizer.prepare_seq2seq_batch(SOURCES, tgt_texts=TARGETS), self.prepare(tokenizer))

    def test_lengths(self):
        tokenizer = self.make_tokenizer()
        for max_target_length, expected in ((None, 5), (7, 7)):
            batch = self.prepare(tokenizer, max_length=5, max_target_length=max_target_length, return_tensors="np")
            self.assertEqual([batch["input_ids"].shape, batch["labels"].shape], [(2, 5), (2, expected)])

    def test_label_padding_spares_real_tokens(self):
        tokenizer = self.make_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token
        short, long = self.prepare(tokenizer, padding=False)["labels"]
        padded = self.prepare(tokenizer)["labels"]
        self.assertEqual(padded, [short + [-100] * (len(long) - len(short)), long])

    def test_single_text(self):
        tokenizer = self.make_tokenizer()
        labels = self.prepare(tokenizer, "a", "b")["labels"]
        self.assertEqual(self.prepare(tokenizer, "a", "b", return_tensors="np")["labels"].tolist(), [labels])

    def test_without_targets(self):
        self.assertEqual(set(self.prepare(self.make_tokenizer(), targets=None)), {"input_ids", "attention_mask"})

    def test_unequal_numbers_of_texts(self):
        with self.assertRaisesRegex(ValueError, "2 `src_texts` but 1 `tgt_texts`"):
            self.prepare(self.make_tokenizer(), targets=["a"])
