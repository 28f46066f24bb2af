"""What `--recipe` stands for. A run records the flags themselves, so it keeps them if the recipe changes."""

from .flags import Flags, parse_overrides, without


# They were chosen by their scores on tasks.
NAMED_RECIPES: dict[str, Flags] = {
    "small": {
        "model_type": "t5",
        "config_overrides": (
            "vocab_size=4000,d_model=128,d_kv=32,d_ff=384,num_heads=4,num_layers=3,num_decoder_layers=2,dropout_rate=0"
        ),
        "objective": "bart",
        "max_seq_length": 64,
        "per_device_train_batch_size": 16,
    }
}


def with_named_recipe(flags: Flags, has_model: bool, has_objective: bool) -> Flags:
    """Any other flag wins over the recipe's, and `config_overrides` come after its own."""
    if "recipe" not in flags:
        return flags
    if has_model or flags.keys() & {"config_name", "model_name_or_path", "size"}:
        raise ValueError(
            "--recipe has a model of its own. For another, drop it and pass --model_type t5 --objective bart."
        )
    own = without(NAMED_RECIPES[flags["recipe"]], ["objective"] if has_objective else [])
    sizes = parse_overrides(own["config_overrides"]) | parse_overrides(flags.get("config_overrides"))
    overrides = ",".join(f"{name}={value}" for name, value in sizes.items())
    return own | without(flags, ["recipe"]) | {"config_overrides": overrides}
