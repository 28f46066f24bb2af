"""What a resume carries over besides weights and data, and which of its new arguments win over the checkpoint's."""
