"""A GPU's defaults, on the CPU."""

import multiprocessing
import sys
from unittest.mock import patch

import pytest
import torch
from parameterized import parameterized
from safetensors.torch import load_file
from torch._dynamo.backends.common import aot_autograd
from torch.nn.parallel import replicate
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretraining.families_helper import FAMILIES, OBJECTIVES, each_family, objectives_of
from tests.pretraining.gpu_helper import gpu_defaults
from tests.pretraining.pretrain_helper import MODEL, SHORT, PretrainCase, StepSeen, read, weights, write_corpus
from tests.pretraining.processes_helper import PORTABLE, ProcessesCase, run_each, without_dropout
from tests.trainer.ranks_helper import on_ranks
from transformers import T5ForConditionalGeneration, TrainerCallback, TrainingArguments
from transformers.integrations.t5_fast.ops import TrainingOps
from transformers.pretraining.training import fast_step
from transformers.testing_utils import slow


DEEP = MODEL["config_overrides"] + ",num_layers=3,vocab_size=400"


class Graphs:
    """A compiler that only counts what it is given, unless it `fails`."""

    def __init__(self, fails=False):
        self.fails, self.count = fails, 0

    def __call__(self, graph, _):
        if self.fails:
            raise RuntimeError("no compiler")
        self.count += 1
        return graph.forward


class SmallDevice(TorchDispatchMode):
    def __init__(self, most):
        super().__init__()
        self.most = most

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.numel() >= self.most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result


class RehearsalCase(PretrainCase):
    def step_taken(self, backend=None, callbacks=(), **flags):
        with gpu_defaults(backend):
            self.train(callbacks=[seen := StepSeen(), *callbacks], **{"max_steps": 2} | flags)
        return seen.step


class StepCheckTest(RehearsalCase):
    @parameterized.expand([({"bf16": False},), ({},), ({"objective": "prefix_lm"},)])
    def test_a_step_that_agrees_is_taken_and_the_check_leaves_no_trace(self, flags):
        self.assertEqual(self.step_taken(**flags), "compiled")
        with gpu_defaults(), patch.object(fast_step, "_is_tried", return_value=False):
            self.train(**flags, max_steps=2, output_dir="unchecked")
        torch.testing.assert_close(
            load_file("out/model.safetensors"), load_file("unchecked/model.safetensors"), rtol=0, atol=1e-3
        )

    def test_without_a_compiler_the_blocks_stay_eager(self):
        self.assertEqual(self.step_taken(Graphs(fails=True)), "fast")

    @parameterized.expand([(False,), (True,)])
    def test_attention_that_loses_the_biases_gradient_is_not_used(self, bf16):
        def faulty(query, key, value, bias, *others, attention=TrainingOps.attention):
            return attention(query, key, value, bias if bias is None else bias.detach(), *others)

        self.enterContext(patch.object(TrainingOps, "attention", faulty))
        self.assertEqual(self.step_taken(bf16=bf16), "ordinary")
        self.step_taken(bf16=bf16, fast_training=False, output_dir="ordinary")
        self.assertEqual(weights("out"), weights("ordinary"))
        self.assert_refused("--z_loss", self.step_taken, z_loss=1e-4, output_dir="z")

    def test_dropout_that_is_not_finite_is_not_used(self):
        self.enterContext(patch.object(TrainingOps, "dropout", lambda inputs, p: inputs * torch.nan if p else inputs))
        self.assertEqual(self.step_taken(), "ordinary")

    def test_a_batch_whose_logits_do_not_fit_is_checked_and_trains(self):
        sizes = MODEL["config_overrides"] + ",num_heads=1,vocab_size=400"
        flags = {"config_overrides": sizes, "tokenizer_name": "bytes", "per_device_train_batch_size": 64}
        with SmallDevice(64 * 8 * 384):
            self.assertEqual(self.step_taken(**flags), "compiled")

    def test_a_batch_that_will_be_lowered_is_checked(self):
        with SmallDevice(64 * 2 * 32 * 32):
            self.assertEqual(self.step_taken(per_device_train_batch_size=64, auto_find_batch_size=True), "compiled")

    def test_a_failure_of_the_ordinary_step_does_not_count_against_the_fast_one(self):
        def fail_when_ordinary(model, *args, forward=T5ForConditionalGeneration.forward, **kwargs):
            if model.training and model.fast_training is None:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return forward(model, *args, **kwargs)

        fail_when_ordinary.__module__ = T5ForConditionalGeneration.__module__
        self.enterContext(patch.object(T5ForConditionalGeneration, "forward", fail_when_ordinary))
        self.assertEqual((self.step_taken(), self.steps), ("fast", [1, 2]))


class Waits(TorchDispatchMode, TrainerCallback):
    """Notes the second step's operations up to the optimizer's. A GPU would be waited for in those that are `found`."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.__enter__()

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.__exit__(None, None, None)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(function)
        return function(*args, **kwargs or {})

    @property
    def found(self):
        return [
            each
            for each in self.seen
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(each.tags)
        ]


class WaitingTest(RehearsalCase):
    @parameterized.expand([("t5", "span"), ("v1_1", "ul2"), ("umt5", "bart")])
    def test_t5s_default_step_reads_no_value(self, family, objective):
        waits = Waits()
        self.step_taken(callbacks=[waits], **FAMILIES[family], objective=objective)
        self.assertIn(torch.ops.aten.mm.default, waits.seen)
        self.assertEqual(waits.found, [])


class WorkersTest(PretrainCase):
    def test_they_are_forked_whatever_pythons_default_is(self):
        self.addCleanup(
            multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True
        )
        multiprocessing.set_start_method("forkserver", force=True)
        kinds, callback = set(), TrainerCallback()
        before = set(multiprocessing.active_children())
        callback.on_step_end = lambda *_, **__: kinds.update(
            map(type, set(multiprocessing.active_children()) - before)
        )
        with gpu_defaults(workers=1):
            self.train(callbacks=[callback], max_steps=2)
        self.assertEqual(kinds, {multiprocessing.context.ForkProcess})


class AtTheStart(TrainerCallback):
    def __init__(self, action):
        self.on_train_begin = lambda *_, **__: action()


class CompilingTest(RehearsalCase):
    @slow
    def test_with_the_real_compiler_the_run_reuses_what_the_check_compiled(self):
        no_more = AtTheStart(lambda: self.enterContext(torch.compiler.set_stance("fail_on_recompile")))
        flags = {"config_overrides": DEEP + ",dropout_rate=0", "gradient_accumulation_steps": 2}
        self.assertEqual(self.step_taken("inductor", [no_more], **flags), "compiled")

    @parameterized.expand(OBJECTIVES)
    @slow
    def test_no_objective_reaches_the_limit_on_graphs(self, objective):
        self.enterContext(torch._dynamo.config.patch(fail_on_recompile_limit_hit=True))
        write_corpus(count=1500)
        flags = {"model_type": "t5", "config_overrides": DEEP, "max_seq_length": 128, "save_strategy": "no"}
        self.assertEqual(self.step_taken(Graphs(), objective=objective, max_steps=30, **flags), "compiled")

    @parameterized.expand([("fw_compiler",), ("bw_compiler",)])
    def test_a_compiler_that_fails_in_the_run_changes_nothing(self, part):
        compilers = {"fw_compiler": Graphs(), "bw_compiler": Graphs()}

        def fail_from_now_on():
            compilers[part].fails = True
            torch.compiler.reset()

        flags = {"config_overrides": MODEL["config_overrides"] + ",dropout_rate=0"}
        self.assertEqual(
            self.step_taken(aot_autograd(**compilers), [AtTheStart(fail_from_now_on)], **flags), "compiled"
        )
        self.step_taken(**flags, output_dir="eager")
        self.assertEqual(weights("out"), weights("eager"))


def run_as_on_gpus(commands):
    with gpu_defaults():
        return run_each(commands)


def count_graphs(flags):
    """Those that there are after the check, and after the run."""
    counts, graphs = [], Graphs()
    with gpu_defaults(graphs), patch.object(fast_step, "say", lambda _: counts.append(graphs.count)):
        run_each([flags])
    return counts[-1], graphs.count


class FamiliesTest(PretrainCase):
    def check_alone(self, family, objective):
        flags = SHORT | FAMILIES[family] | {"train_file": "corpus.txt", "objective": objective}
        with gpu_defaults(workers=1):
            self.call(**flags, logging_steps=1)
            self.call(resume_from_checkpoint="out/checkpoint-4", output_dir="again")
        self.assertEqual((self.steps, weights("again")), ([5, 6], weights("out")))
        self.assertEqual((self.watcher.args.bf16, self.watcher.args.dataloader_num_workers), (True, 1))

    def check_sharded(self, pairs):
        runs = [
            PORTABLE | FAMILIES[name] | {"objective": each, "fsdp": True, "logging_steps": 1} for name, each in pairs
        ]
        commands = [
            flags | {"output_dir": f"{folder}-{index}", "signal_at": stop}
            for index, flags in enumerate(runs)
            for folder, stop in (("whole", None), ("parts", 3), ("parts", None))
        ]
        results = on_ranks(2, run_as_on_gpus, commands)[0]
        self.assertEqual([len(steps) for steps, _ in results], [6, 3, 3] * len(runs))
        for index, pair in enumerate(pairs):
            self.assertEqual(weights(f"parts-{index}"), weights(f"whole-{index}"), pair)
            losses = torch.tensor(
                [each["loss"] for each in read(f"whole-{index}/trainer_state.json")["log_history"][:6]]
            )
            # The mean of two numbers of eight bits would have nine or ten.
            self.assertTrue((losses != losses.half()).any(), pair)

    @parameterized.expand(each_family())
    def test_each_trains_and_resumes_alone(self, family, objective):
        self.check_alone(family, objective)

    def test_routers_and_the_ordinary_step_train_and_resume_sharded(self):
        self.check_sharded([("switch", "span"), ("bart", "bart")])

    @slow
    def test_the_other_architectures_train_and_resume_sharded(self):
        self.check_sharded([("v1_1", "ul2"), ("umt5", "bart"), ("longt5", "span"), ("t5gemma", "prefix_lm")])

    @slow
    def test_a_batch_that_is_shorter_than_longt5s_global_block_in_one_process(self):
        flags = PORTABLE | FAMILIES["longt5"] | {"objective": "prefix_lm", "per_device_train_batch_size": 1}
        results = on_ranks(2, run_as_on_gpus, [flags, flags | {"fsdp": True, "output_dir": "sharded"}])[0]
        self.assertEqual([len(steps) for steps, _ in results], [6, 6])

    @slow
    def test_masked_and_causal_models_train_and_resume_sharded(self):
        self.check_sharded([("big_bird", "mlm"), ("llama", "causal_lm")])

    @parameterized.expand([*OBJECTIVES, "mlm", "causal_lm"])
    @slow
    @pytest.mark.sweep
    def test_each_with_every_objective(self, objective):
        self.check_sharded([(family, objective) for family in FAMILIES if objective in objectives_of(family)])

    @slow
    def test_a_sharded_run_reuses_what_the_check_compiled(self):
        flags = PORTABLE | {"fsdp": True, "config_overrides": DEEP}
        for checked, trained in on_ranks(2, count_graphs, flags):
            self.assertEqual((checked > 0, trained), (True, checked))


def on_copies(parallel, **inputs):
    """`DataParallel.forward` for four GPUs, with torch's own replicas, which hold copies on the CPU."""

    def broadcast(tensors, devices, detach=False):
        return [[each.detach().clone() if detach else each.clone() for each in tensors] for _ in devices]

    with patch.object(sys.modules[replicate.__module__], "_broadcast_coalesced_reshape", broadcast):
        replicas = replicate(parallel.module, range(4), detach=not torch.is_grad_enabled())
    # Counts of labels have a row for each replica, and all get what is no tensor.
    parts = zip(*(each.chunk(4) if torch.is_tensor(each) else [each] * 4 for each in inputs.values()))
    outputs = [replica(**dict(zip(inputs, part))) for replica, part in zip(replicas, parts)]
    names = [name for name in ("loss", "logits", "nats", "guesses") if name in outputs[0]]
    return {name: torch.cat([torch.atleast_1d(each[name]) for each in outputs]) for name in names}


class DataParallelTest(ProcessesCase):
    @parameterized.expand([("t5", "span"), ("v1_1", "ul2"), ("bart", "bart"), ("bert", "mlm"), ("gpt2", "causal_lm")])
    def test_four_replicas_end_as_one_device_does(self, family, objective):
        flags = without_dropout(family) | {"objective": objective, "bf16": False, "optim": "muon"}
        self.enterContext(gpu_defaults())
        self.on(1, flags | {"output_dir": "one"})
        with (
            patch.object(TrainingArguments, "n_gpu", 4),
            patch.object(torch.nn.DataParallel, "forward", autospec=True, side_effect=on_copies) as forward,
        ):
            self.on(1, flags)
        self.assertEqual(len(forward.call_args_list[0].kwargs["labels"]), 8)
        self.assert_same_model("out", "one", 1e-3)
