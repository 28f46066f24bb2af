from unittest import mock

from parameterized import parameterized

from tests.optimization.optimizer_checks import OptimizerChecks, give_gradients, tiny_t5
from tests.trainer.ranks_helper import on_ranks
from transformers import BertConfig, GPT2Config, is_torch_available
from transformers.testing_utils import TestCasePlus, require_peft, require_torch


if is_torch_available():
    import torch

    from transformers import BertForSequenceClassification, GPT2LMHeadModel, Muon, optimization_muon


def matrix_names(model, *args):
    chosen = set(Muon.hidden_matrices(model, *args))
    return {name for name, param in model.named_parameters() if param in chosen}


def count_orthogonalized():
    """The matrices that this rank works on in a step, if they are replicated, sharded, or both."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.distributed.init_process_group("gloo")
    ranks, optimization_muon._working_dtype = torch.distributed.get_world_size(), lambda _: torch.float32
    line, square = (torch.distributed.init_device_mesh("cpu", shape) for shape in ((ranks,), (2, ranks // 2)))

    def step(place, **options):
        torch.manual_seed(0)
        params = [torch.nn.Parameter(place(torch.randn(shape))) for shape in [(7, 5)] * 5 + [(3, 9)] * 3]
        for param in params:
            param.grad = place(torch.randn(param.shape))
        with mock.patch.object(optimization_muon, "orthogonalize", wraps=optimization_muon.orthogonalize) as calls:
            Muon(params, params, lr=0.1, scale_parameter=True, **options).step()
        whole = [param.full_tensor() if hasattr(param, "full_tensor") else param for param in params]
        return whole, sum(len(call.args[0]) for call in calls.call_args_list)

    expected, _ = step(torch.clone)
    results = [
        step(torch.clone, replicas=torch.distributed.group.WORLD),
        step(lambda tensor: distribute_tensor(tensor, line, [Shard(0)])),
        step(lambda tensor: distribute_tensor(tensor, square, [Replicate(), Shard(0)])),
    ]
    torch.testing.assert_close([weights for weights, _ in results], [expected] * 3)
    return [count for _, count in results]


@require_torch
class MuonTest(OptimizerChecks, TestCasePlus):
    flags = {"optim": "muon", "optim_args": "scale_parameter=True"}

    @parameterized.expand([(2,), (4,)])
    def test_each_matrix_is_orthogonalized_by_one_rank(self, ranks):
        self.assertEqual(on_ranks(ranks, count_orthogonalized), [[8 // ranks] * 3] * ranks)

    @parameterized.expand([(nesterov, dtype) for nesterov in (True, False) for dtype in ("float32", "bfloat16")])
    def test_agrees_with_torchs_muon_and_adamw(self, nesterov, dtype):
        if not hasattr(torch.optim, "Muon"):
            self.skipTest("This version of torch has no Muon.")
        torch.manual_seed(0)
        starts = [0.1 * torch.randn(shape) for shape in [(16, 48), (16, 48), (16, 48), (48, 16), (8, 16), (16,)]]
        ours, theirs = ([start.clone().requires_grad_() for start in starts] for _ in range(2))
        options = {"lr": 0.01, "weight_decay": 0.5}
        optimizers = [
            Muon(ours, ours[:4], nesterov=nesterov, **options),
            torch.optim.Muon(theirs[:4], nesterov=nesterov, adjust_lr_fn="match_rms_adamw", **options),
            torch.optim.AdamW(theirs[4:], **options),
        ]
        patches = {"_working_dtype": lambda device: getattr(torch, dtype), "_CPU_BATCH": 2 * 16 * 48}
        with mock.patch.multiple(optimization_muon, **patches):
            for step in range(5):
                give_gradients(ours, step)
                give_gradients(theirs, step)
                for optimizer in optimizers:
                    optimizer.step()
        torch.testing.assert_close(ours[4:], theirs[4:])
        for actual, expected, start in zip(ours[:4], theirs, starts):
            # torch's rounding to bfloat16 accounts for about 2%.
            self.assertLess((actual - expected).norm(), 0.04 * (expected - start).norm())

    def test_scaled_steps_follow_the_first_rms(self):
        scales = [1.0, 0.01, 0.0]
        params = [torch.full((16, 32), scale, requires_grad=True) for scale in scales]
        optimizer = Muon(params, params, lr=0.1, scale_parameter=True)
        for step in range(2):
            before = [param.detach().clone() for param in params]
            give_gradients(params, step)
            optimizer.step()
            for param, start, scale in zip(params, before, scales):
                moved = (param - start).square().mean().sqrt().item()
                self.assertAlmostEqual(moved / (0.1 * 0.2 * (scale or 0.02)), 1.0, delta=0.25)
                param.data.mul_(10)

    @parameterized.expand([(False,), (True,)])
    def test_a_zero_gradient_moves_nothing_and_nan_raises_nothing(self, halley):
        params = [torch.ones(4, 4, requires_grad=True) for _ in range(2)]
        params[0].grad, params[1].grad = torch.zeros(4, 4), torch.full((4, 4), torch.nan)
        Muon(params, params, halley=halley).step()
        self.assertTrue(torch.equal(params[0], torch.ones(4, 4)))
        self.assertTrue(params[1].isnan().all())

    @parameterized.expand(
        [(shape, size) for shape in [(64, 64), (32, 200), (200, 32), (47, 90)] for size in (1e-9, 1.0, 1e9)]
    )
    def test_halleys_step_keeps_the_singular_vectors_and_evens_out_the_values(self, shape, size):
        torch.manual_seed(0)
        left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
        values = torch.cat([torch.logspace(0, -1.8, min(shape) - 4), torch.zeros(4)])
        result = optimization_muon.orthogonalize_in_one_step((left * values * size @ right)[None])[0]
        new_values = (left.T @ result @ right.T).diagonal()
        torch.testing.assert_close(result, left * new_values @ right, rtol=0, atol=1e-3)
        self.assertTrue(0.63 < new_values[:-4].min() < new_values.max() < 1.27)
        self.assertLess(new_values[-4:].abs().max(), 1e-3)

    def test_halleys_step_learns_and_resumes_exactly(self):
        self.check_learns_and_resumes_exactly(optim_args="scale_parameter=True,halley=True")

    def test_embeddings_heads_and_norms_are_left_to_adamw(self):
        t5 = tiny_t5()
        t5.lm_head.weight = torch.nn.Parameter(t5.shared.weight.clone())
        self.assertEqual({name.split(".")[-2] for name in matrix_names(t5)}, {"q", "k", "v", "o", "wi", "wo"})
        gpt2 = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
        self.assertEqual({name.split(".")[-2] for name in matrix_names(gpt2)}, {"c_attn", "c_proj", "c_fc"})
        bert = BertForSequenceClassification(BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1))
        self.assertEqual({name.split(".")[1] for name in matrix_names(bert)}, {"encoder", "pooler"})

    @require_peft
    def test_lora_trains_its_adapters(self):
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(tiny_t5(), LoraConfig(task_type="SEQ_2_SEQ_LM", r=2))
        self.assertEqual({name.split(".")[-3] for name in matrix_names(model)}, {"lora_A", "lora_B"})
        self.trainer(model).train()
        self.assertTrue(all(param.any() for name, param in model.named_parameters() if "lora_B" in name))

    def test_flags_reach_the_optimizer(self):
        trainer = self.trainer(optim_args="momentum=0.9,nesterov=False,ns_steps=3", optim_target_modules=["wi"])
        groups = trainer.create_optimizer().param_groups
        self.assertEqual([(g["use_muon"], g["weight_decay"]) for g in groups], [(True, 0.1), (False, 0.1), (False, 0)])
        self.assertEqual([tuple(param.shape) for param in groups[0]["params"]], [(21, 15)] * 2)
        self.assertEqual([groups[0][key] for key in ("momentum", "nesterov", "ns_steps")], [0.9, False, 3])
        self.assertCountEqual([id(p) for g in groups for p in g["params"]], map(id, trainer.model.parameters()))

    @parameterized.expand(
        [
            ({"optim_args": "ns_steps=2.5"}, "whole number"),
            ({"optim_args": "ns_steps=2,halley=True"}, "takes the place"),
            ({"optim_args": "momentum=1"}, "momentum"),
            ({"optim_args": "min_scale=0.1"}, "only with `scale_parameter=True`"),
            ({"optim_args": "beta=0.9"}, "does not take"),
            ({"optim_target_modules": ["nothing"]}, "no trainable hidden linear layer"),
        ]
    )
    def test_bad_flags_are_refused(self, flags, message):
        with self.assertRaisesRegex(ValueError, message):
            self.trainer(**flags).create_optimizer()
