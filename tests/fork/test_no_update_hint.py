from unittest.mock import patch

import pytest

from transformers.cli import transformers as command


def test_the_command_does_not_look_for_a_release_to_replace_the_fork():
    with patch.object(command, "check_cli_update") as check, patch("sys.argv", ["transformers", "version"]):
        with pytest.raises(SystemExit, match="0"):
            command.main()
    check.assert_not_called()
