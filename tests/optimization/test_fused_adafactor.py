import copy
from unittest.mock import patch

from parameterized import parameterized

from tests.trainer.ranks_helper import on_ranks
from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch, require_torch_gpu


if is_torch_available():
    import torch

    from transformers import Adafactor, FusedAdafactor, Trainer, TrainingArguments, optimization_adafactor
    from transformers.optimization import AdafactorSchedule

SHAPES = [(6, 5)] * 3 + [(5, 6), (40, 9), (7,), (7,), (3,), (), (2, 4, 3), (2, 4, 3), (1, 8)]
FIXED = {"lr": 0.02, "relative_step": False}
OPTIONS = [
    ("defaults", {}),
    ("warmup", {"warmup_init": True}),
    ("scaled", FIXED),
    ("unscaled", {**FIXED, "scale_parameter": False}),
    ("decayed", {**FIXED, "weight_decay": 0.3, "clip_threshold": 0.5, "decay_rate": -0.6, "eps": (1e-3, 0.5)}),
    ("momentum", {**FIXED, "beta1": 0.9}),
]


def make(optimizer_class, options=FIXED, **placement):
    torch.manual_seed(0)
    params = [torch.nn.Parameter((torch.randn(shape) * number).to(**placement)) for number, shape in enumerate(SHAPES)]
    return optimizer_class(params, **options)


def params_of(optimizer):
    return optimizer.param_groups[0]["params"]


def set_gradients(optimizer, step):
    """They swing in size, so that updates are clipped. Some are missing, all zero, or zero in a row."""
    torch.manual_seed(step)
    params = params_of(optimizer)
    for param in params:
        param.grad = (torch.randn(param.shape) * 10.0 ** (step % 3 - 2)).to(param)
    params[4].grad[3:30] = 0
    params[3].grad *= step > 1
    if step % 2:
        params[1].grad = None


def train(optimizer, steps):
    for step in steps:
        set_gradients(optimizer, step)
        optimizer.step()
    return params_of(optimizer), optimizer.state_dict()["state"]


def check_sharded_steps():
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (2,))

    def shard(tensor):
        return distribute_tensor(tensor.detach().clone(), mesh, [Shard(0)]) if tensor.ndim else tensor.detach().clone()

    for _, options in OPTIONS:
        whole = make(Adafactor, options)
        sharded = FusedAdafactor([torch.nn.Parameter(shard(param)) for param in params_of(whole)], **options)
        for step in range(4):
            set_gradients(whole, step)
            for param, part in zip(params_of(whole), params_of(sharded)):
                part.grad = None if param.grad is None else shard(param.grad)
            whole.step()
            sharded.step()
        found = [part.full_tensor() if part.ndim else part for part in params_of(sharded)]
        torch.testing.assert_close(found, params_of(whole), atol=1e-6, rtol=1e-5)


@require_torch
class FusedAdafactorTest(TestCasePlus):
    def test_equals_adafactor_on_sharded_tensors(self):
        on_ranks(2, check_sharded_steps)

    @parameterized.expand(OPTIONS)
    def test_equals_adafactor(self, _, options):
        expected = train(make(Adafactor, options), range(7))
        for block in (1, 70, 10**6):
            with patch.object(optimization_adafactor, "_CPU_BLOCK", block):
                actual = train(make(FusedAdafactor, options), range(7))
            torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-5)

    def test_equals_adafactor_in_bfloat16(self):
        results = [train(make(cls, dtype=torch.bfloat16), range(3)) for cls in (FusedAdafactor, Adafactor)]
        torch.testing.assert_close(*results, atol=0, rtol=0)

    @parameterized.expand([(True, True), (True, False), (False, True)])
    def test_resumes(self, fused_before, fused_after):
        first, second = (make(FusedAdafactor if fused else Adafactor) for fused in (fused_before, fused_after))
        train(first, range(3))
        path = f"{self.get_auto_remove_tmp_dir()}/optimizer.pt"
        torch.save(first.state_dict(), path)
        second.load_state_dict(torch.load(path, weights_only=True))
        for source, target in zip(params_of(first), params_of(second)):
            target.data.copy_(source)
        tolerance = 0 if fused_before == fused_after else 1e-5
        torch.testing.assert_close(
            train(second, range(3, 6)), train(first, range(3, 6)), atol=tolerance, rtol=tolerance
        )

    def test_leaves_the_gradients_alone(self):
        optimizer = make(FusedAdafactor)
        set_gradients(optimizer, 2)
        before = copy.deepcopy([param.grad for param in params_of(optimizer)])
        optimizer.step()
        torch.testing.assert_close([param.grad for param in params_of(optimizer)], before, atol=0, rtol=0)

    @parameterized.expand([(None,), (0.9,)])
    def test_runs_the_closure_and_the_hooks_once(self, beta1):
        make(Adafactor)
        optimizer, calls = make(FusedAdafactor, {"beta1": beta1}), []
        optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

        def closure():
            calls.append("closure")
            params_of(optimizer)[0].sum().backward()
            return 5.0

        self.assertEqual(optimizer.step(closure), 5.0)
        self.assertEqual(calls, ["closure", "hook"])

    def test_works_with_adafactor_schedule(self):
        rates = []
        for optimizer in (make(FusedAdafactor, {}), make(Adafactor, {})):
            schedule = AdafactorSchedule(optimizer)
            train(optimizer, range(3))
            rates.append(schedule.get_lr())
        torch.testing.assert_close(*rates)

    def test_trainer_picks_it_for_the_scaled_recipe_and_on_a_gpu_only_after_a_trial(self):
        def on_the_cpu(optimizer_class, _, trial=optimization_adafactor._trial):
            return trial(optimizer_class, "cpu")

        self.addCleanup(optimization_adafactor.works_on.cache_clear)
        self.enterContext(patch.object(optimization_adafactor, "_trial", on_the_cpu))
        for optim_args, device, step, expected in [
            (None, "cpu", FusedAdafactor.step, Adafactor),
            ("scale_parameter=True", "cpu", FusedAdafactor.step, FusedAdafactor),
            ("scale_parameter=True", "cuda:0", FusedAdafactor.step, FusedAdafactor),
            ("scale_parameter=True", "cuda:1", lambda _: None, Adafactor),
        ]:
            args = TrainingArguments(self.get_auto_remove_tmp_dir(), optim="adafactor", optim_args=optim_args)
            with (
                patch.object(TrainingArguments, "device", torch.device(device)),
                patch.object(FusedAdafactor, "step", step),
            ):
                self.assertIs(Trainer.get_optimizer_cls_and_kwargs(args)[0], expected)

    def test_reads_no_value_from_the_device(self):
        """A tensor on the meta device has no values, so whatever would wait for a GPU raises."""
        _, state = train(make(FusedAdafactor, {**FIXED, "weight_decay": 0.1}, device="meta"), range(2))
        self.assertEqual(state[0]["step"], 2)
        with self.assertRaisesRegex(RuntimeError, "meta"):
            train(make(Adafactor, device="meta"), range(2))

    @require_torch_gpu
    def test_equals_adafactor_on_a_gpu_without_waiting_for_it(self):
        optimizer = make(FusedAdafactor, {**FIXED, "weight_decay": 0.1}, device="cuda")
        expected = train(make(Adafactor, {**FIXED, "weight_decay": 0.1}, device="cuda"), range(5))
        torch.testing.assert_close(train(optimizer, range(5)), expected, atol=1e-5, rtol=1e-5)
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        optimizer.step()
