"""What every optimizer of Trainer's should do."""

import copy
from types import SimpleNamespace

from tests.trainer.ranks_helper import on_ranks
from transformers import T5Config, Trainer, TrainingArguments, is_torch_available
from transformers.testing_utils import require_torch_gpu


if is_torch_available():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from transformers import T5ForConditionalGeneration


ROWS = [{"input_ids": [i, i + 1, i + 2, 1], "labels": [i + 1, i, 1]} for i in range(2, 26)]


def tiny_t5(seed=0):
    torch.manual_seed(seed)
    # Odd sizes give uneven shards.
    sizes = {"vocab_size": 31, "d_model": 15, "d_ff": 21, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def make_trainer(folder, model, **kwargs):
    defaults = {"learning_rate": 0.02, "weight_decay": 0.1, "max_steps": 6, "use_cpu": True, "disable_tqdm": True}
    return Trainer(model, TrainingArguments(folder, **defaults | kwargs), train_dataset=ROWS)


def give_gradients(params, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param)


class OptimizerChecks:
    """A mixin for `TestCasePlus`. `flags` holds the `TrainingArguments` that choose the optimizer."""

    flags = {}

    def trainer(self, model=None, **kwargs):
        return make_trainer(self.get_auto_remove_tmp_dir(), model or tiny_t5(), **self.flags | kwargs)

    def check_learns_and_resumes_exactly(self, dtype=None, **kwargs):
        whole = self.trainer(tiny_t5().to(dtype), max_steps=12, save_steps=4, logging_steps=3, **kwargs)
        whole.train()
        losses = [entry["loss"] for entry in whole.state.log_history if "loss" in entry]
        self.assertLess(losses[-1], losses[0] - 0.1)
        resumed = self.trainer(tiny_t5(seed=1).to(dtype), max_steps=12, **kwargs)
        resumed.train(resume_from_checkpoint=f"{whole.args.output_dir}/checkpoint-4")
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)

    def test_learns_and_resumes_exactly(self):
        self.check_learns_and_resumes_exactly()

    def test_learns_and_resumes_exactly_with_bfloat16_weights(self):
        self.check_learns_and_resumes_exactly(torch.bfloat16)

    @require_torch_gpu
    def test_learns_and_resumes_exactly_on_a_gpu(self):
        self.check_learns_and_resumes_exactly(use_cpu=False, bf16=True)

    @require_torch_gpu
    def test_a_gpu_agrees_with_the_cpu_and_is_not_waited_for(self):
        models = [tiny_t5(), tiny_t5().cuda()]
        optimizers = [self.trainer(m, use_cpu=m.device.type == "cpu").create_optimizer() for m in models]
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        for step in range(3):
            for model, optimizer in zip(models, optimizers):
                give_gradients(model.parameters(), step)
                torch.cuda.set_sync_debug_mode("error" if step else "default")
                optimizer.step()
                torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(models[1].cpu().state_dict(), models[0].state_dict(), rtol=0, atol=1e-3)

    def test_a_step_reads_no_value_from_an_accelerator(self):
        # A meta tensor has no values, so reading one raises. It takes the path of every device but the CPU.
        model = tiny_t5()
        first, second = self.trainer(), self.trainer(model)
        give_gradients(first.model.parameters(), 0)
        first.create_optimizer().step()
        model.to("meta").tie_weights()
        optimizer = second.create_optimizer()
        optimizer.load_state_dict(first.optimizer.state_dict())
        give_gradients(model.parameters(), 1)
        operations = []

        class Record(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                operations.append(operation.__name__)
                return operation(*args, **kwargs or {})

        with Record():
            optimizer.step()
        self.assertIn("_foreach_addcdiv_.ScalarList", operations)

    def test_parameters_without_a_gradient_stay(self):
        model = tiny_t5()
        before = copy.deepcopy(model.encoder.block.state_dict())
        optimizer = self.trainer(model).create_optimizer()
        give_gradients(model.decoder.parameters(), 0)
        self.assertEqual(optimizer.step(lambda: 7), 7)
        torch.testing.assert_close(model.encoder.block.state_dict(), before, rtol=0, atol=0)

    def test_another_optimizers_state_is_refused(self):
        other = self.trainer(optim="adamw_torch", optim_args=None).create_optimizer()
        with self.assertRaisesRegex(ValueError, "the `optim` that wrote"):
            self.trainer().create_optimizer().load_state_dict(other.state_dict())

    def test_flattened_parameters_are_refused(self):
        args = self.trainer().args
        wrapper = type("FullyShardedDataParallel", (torch.nn.Sequential,), {})
        with self.assertRaisesRegex(ValueError, "FSDP2"):
            Trainer.get_optimizer_cls_and_kwargs(args, wrapper(tiny_t5()))
        args.deepspeed_plugin = SimpleNamespace()
        with self.assertRaisesRegex(ValueError, "DeepSpeed"):
            Trainer.get_optimizer_cls_and_kwargs(args, tiny_t5())

    def test_deepspeeds_own_optimizer_is_not_given_the_rate(self):
        trainer = self.trainer()
        trainer.is_deepspeed_enabled = True
        with self.assertRaisesRegex(ValueError, "FSDP2"):
            trainer._prepare_for_training(6, None, None)

    def test_two_ranks(self):
        on_ranks(2, check_ranks, self.get_auto_remove_tmp_dir(), self.flags)


def check_ddp(folder, flags):
    whole = make_trainer(folder, tiny_t5(), save_steps=3, per_device_train_batch_size=4, **flags)
    whole.train()
    weights = torch.nn.utils.parameters_to_vector(whole.model.parameters()).detach()
    assert torch.equal(*whole.accelerator.gather(weights[None])), "The ranks drifted apart"
    resumed = make_trainer(f"{folder}/resumed", tiny_t5(seed=1), per_device_train_batch_size=4, **flags)
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-3")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def check_fsdp2(folder, flags):
    from torch.distributed import checkpoint, init_device_mesh
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor

    mesh = init_device_mesh("cpu", (2,))

    def build(sharded, seed=0):
        trainer = make_trainer(folder, tiny_t5(seed), **flags)
        if sharded:
            fully_shard(trainer.model, mesh=mesh)
        return trainer.model, trainer.create_optimizer()

    def step(model, optimizer, seed):
        generator = torch.Generator().manual_seed(seed)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=generator)
            param.grad = distribute_tensor(grad, mesh, param.placements) if hasattr(param, "placements") else grad
        optimizer.step()
        optimizer.zero_grad()

    plain, sharded, resumed = build(False), build(True), build(True, seed=1)
    for seed in range(2):
        step(*plain, seed)
        step(*sharded, seed)
    checkpoint.save(dict(zip("mo", get_state_dict(*sharded))), checkpoint_id=f"{folder}/sharded")
    state = dict(zip("mo", get_state_dict(*resumed)))
    checkpoint.load(state, checkpoint_id=f"{folder}/sharded")
    set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    for pair in (plain, sharded, resumed):
        step(*pair, 2)
    for expected, actual, again in zip(*(model.parameters() for model, _ in (plain, sharded, resumed))):
        torch.testing.assert_close(actual.full_tensor(), expected)
        assert torch.equal(again.to_local(), actual.to_local()), "A sharded checkpoint resumed differently"


def check_ranks(folder, flags):
    check_ddp(folder, flags)
    check_fsdp2(folder, flags)
