from parameterized import parameterized

from tests.optimization.optimizer_checks import OptimizerChecks, give_gradients
from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch, slow


if is_torch_available():
    import torch

    from transformers import RMSScaledAdamW, Trainer


@require_torch
class RMSScaledAdamWTest(OptimizerChecks, TestCasePlus):
    flags = {"optim": "adamw_rms"}

    def test_scaled_adafactor_is_refused_on_flat_buffers_too(self):
        args = self.trainer(optim="adafactor").args
        args.fsdp_plugin_args = {"fsdp_version": 1}
        Trainer.get_optimizer_cls_and_kwargs(args)
        args.optim_args = "scale_parameter=True"
        with self.assertRaisesRegex(ValueError, "FSDP2"):
            Trainer.get_optimizer_cls_and_kwargs(args)

    @slow
    def test_two_ranks(self):
        super().test_two_ranks()

    # A transposed tensor takes the multi-tensor path, which accelerators use.
    @parameterized.expand([(scaled, transposed) for scaled in (True, False) for transposed in (False, True)])
    def test_is_adamw_at_a_rate_for_each_tensor(self, scaled, transposed):
        torch.manual_seed(0)
        starts = [scale * torch.randn(6, 9, dtype=torch.float64) for scale in (1.0, 0.01, 0.0)]
        ours, theirs = ([(s.T if transposed else s).clone().requires_grad_() for s in starts] for _ in range(2))
        options = {"betas": (0.8, 0.95), "eps": 1e-3}
        optimizer = RMSScaledAdamW(ours, lr=0.05, weight_decay=0.1, scale_parameter=scaled, **options)
        reference = torch.optim.AdamW([{"params": [param]} for param in theirs], foreach=False, **options)
        for step in range(8):
            for params in (ours, theirs):
                give_gradients(params, step)
                if step == 2:
                    params[1].grad = None
            for group, param in zip(reference.param_groups, theirs):
                scale = max(param.square().mean().sqrt().item(), 1e-3) if scaled else 1.0
                group.update(lr=0.05 * scale, weight_decay=0.1 / scale)
            optimizer.step()
            reference.step()
        torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-12)

    def test_flags_reach_the_optimizer(self):
        optimizer = self.trainer(optim_args="min_scale=0.1", adam_beta2=0.98, adam_epsilon=1e-6).create_optimizer()
        decayed, undecayed = optimizer.param_groups
        self.assertEqual((decayed["min_scale"], decayed["betas"], decayed["eps"]), (0.1, (0.9, 0.98), 1e-6))
        self.assertEqual((decayed["weight_decay"], undecayed["weight_decay"]), (0.1, 0.0))
        with self.assertRaisesRegex(ValueError, "does not take. Use: min_scale"):
            self.trainer(optim_args="momentum=0.9").create_optimizer()

    @parameterized.expand([("lr", -1.0), ("betas", (0.9, 1.0)), ("min_scale", 0.0), ("weight_decay", float("nan"))])
    def test_bad_settings_are_refused(self, name, value):
        with self.assertRaisesRegex(ValueError, name):
            RMSScaledAdamW([torch.zeros(1)], **{name: value})

    def test_sparse_gradients_are_refused(self):
        table = torch.nn.Embedding(4, 2, sparse=True)
        table(torch.tensor([1])).sum().backward()
        with self.assertRaisesRegex(ValueError, "sparse=False"):
            RMSScaledAdamW(table.parameters()).step()
