"""The command takes the flags of the Flax scripts for T5 and BART."""

import pytest

from transformers.pretraining.command_line import main


FLAGS = """
    output_dir overwrite_output_dir do_train do_eval per_device_train_batch_size per_device_eval_batch_size
    learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon adafactor num_train_epochs warmup_steps
    logging_steps save_steps eval_steps seed push_to_hub hub_model_id hub_token
    model_name_or_path model_type config_name tokenizer_name cache_dir use_fast_tokenizer dtype token use_auth_token
    dataset_name dataset_config_name trust_remote_code train_file validation_file train_ref_file validation_ref_file
    overwrite_cache validation_split_percentage max_seq_length preprocessing_num_workers
    mlm_probability mean_noise_span_length permute_sentence_ratio poisson_lambda
""".split()


def test_the_command_has_each_of_them_and_evaluation_strategy(capsys):
    with pytest.raises(SystemExit):
        main(["--help_all"])
    listed = {line.split()[0].strip(",") for line in capsys.readouterr().out.splitlines() if line.startswith("  --")}
    assert {f"--{name}" for name in [*FLAGS, "evaluation_strategy"]} <= listed
